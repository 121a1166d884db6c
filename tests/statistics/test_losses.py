import numpy as np
import pytest
from scipy import stats

from meshrun.statistics.losses import FEWEST_PIECES, PairedLosses, rate_interval

TRIALS = 2000


def pieces(random, count, ratio=1.0):
    """Documents of very unequal length and difficulty. Our true loss is `ratio` times theirs."""
    sizes = random.lognormal(6, 1, count)
    common = sizes * random.gamma(20, 0.1, count)
    ours, theirs = (common * random.gamma(400, 1 / 400, count) for _ in range(2))
    return PairedLosses(ratio * ours, theirs), sizes


@pytest.mark.parametrize(("count", "margin"), [(FEWEST_PIECES, 0), (200, 0), (48, 0.02)])
def test_a_model_that_is_no_better_than_required_passes_one_time_in_twenty(count, margin):
    random = np.random.default_rng(0)
    trials = (pieces(random, count, 1 + margin)[0] for _ in range(TRIALS))
    assert 0.025 < np.mean([each.p_value(-margin) <= 0.05 for each in trials]) < 0.062


def test_it_is_scipys_paired_test_and_the_least_gain_just_passes():
    paired, _ = pieces(np.random.default_rng(1), 50, 0.99)
    assert paired.p_value() == pytest.approx(stats.ttest_rel(*paired, alternative="less").pvalue)
    shift = (paired.least_gain(0.95) - paired.gain) * paired.theirs.mean()
    assert PairedLosses(paired.ours - shift, paired.theirs).p_value() == pytest.approx(0.05)


def test_few_pieces_equal_losses_and_a_diverged_model_show_nothing():
    paired, _ = pieces(np.random.default_rng(2), FEWEST_PIECES, 0.5)
    assert paired.p_value() < 0.01
    assert PairedLosses(paired.ours[1:], paired.theirs[1:]).p_value() == 1
    assert PairedLosses(paired.ours, paired.ours).p_value() == 1
    assert PairedLosses(paired.ours * np.nan, paired.theirs).p_value() == 1


def test_the_interval_mostly_holds_the_true_rate():
    random = np.random.default_rng(3)
    trials = (pieces(random, 200) for _ in range(500))
    intervals = [rate_interval(paired.ours, sizes) for paired, sizes in trials]
    assert 0.91 < np.mean([low < 2 < high for low, high in intervals]) < 0.98
