from collections import Counter

import numpy as np
import pytest

from meshrun.statistics.ratios import RISK, estimate, risk_at


def verdicts(truth, noise, trials):
    found = Counter()
    for ratios in truth * np.exp(np.random.default_rng(0).normal(0, noise, (trials, 40))):
        looks = (estimate(ratios[:count].tolist()).verdict(0.95) for count in range(2, 41))
        found[next((each for each in looks if each != "inconclusive"), "inconclusive")] += 1
    return found


def test_the_looks_share_one_risk():
    assert sum(map(risk_at, range(2, 100_000))) == pytest.approx(RISK, rel=1e-3)


def test_looking_after_every_round_is_wrong_no_more_often_than_stated():
    found = verdicts(0.95, 0.03, 400)
    assert 0 < found["ok"] <= RISK * 400
    assert 0 < found["regression"] <= RISK * 400


def test_clear_cases_are_decided():
    assert verdicts(1, 0.03, 100) == {"ok": 100}
    assert verdicts(0.8, 0.05, 100) == {"regression": 100}
