import numpy as np
import pytest
from scipy import stats

from meshrun.statistics.accuracy import Paired, wilson


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (12, 4), (3, 9), (1, 1)])
def test_the_test_of_a_gain_is_the_exact_sign_test(wins, losses):
    expected = stats.binomtest(wins, wins + losses, alternative="greater").pvalue
    assert Paired(wins, losses, 200).p_value() == pytest.approx(expected)


def test_models_that_never_differ_show_no_gain_and_need_examples_to_show_a_margin():
    assert Paired(0, 0, 50).p_value() == 1
    assert Paired(0, 0, 50).p_value(-0.02) > 0.05 > Paired(0, 0, 200).p_value(-0.02)


@pytest.mark.parametrize(("wins", "losses", "margin"), [(0.05, 0.05, 0), (0.03, 0.05, 0.02)])
def test_a_challenger_at_the_limit_passes_about_as_rarely_as_stated(wins, losses, margin):
    draws = np.random.default_rng(0).multinomial(400, [wins, losses, 1 - wins - losses], 4000)
    passed = [Paired(w, lost, 400).p_value(-margin) <= 0.05 for w, lost, _ in draws.tolist()]
    assert 0.025 < np.mean(passed) < 0.06


def test_the_smallest_gain_is_the_first_that_passes():
    assert Paired(0, 0, 100).least_gain(0.95) == 0.05  # 1/32 is under 0.05, and 1/16 is not
    assert Paired(0, 4, 100).least_gain(0.95) == 0.08
    assert Paired(11, 4, 100).p_value() > 0.05 > Paired(12, 4, 100).p_value()
    assert Paired(0, 0, 4).least_gain(0.95) is None


@pytest.mark.parametrize(("right", "count"), [(0, 10), (97, 128), (50, 50)])
def test_wilsons_interval_is_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson(right / count, count) == pytest.approx(tuple(expected), abs=1e-9)
