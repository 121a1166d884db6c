"""Intervals and a paired test for losses that are summed over independent pieces of text."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_PIECES = 20  # with fewer, skewed differences make Student's test too hopeful
Sums = NDArray[np.float64]  # one a piece


def _error(values: Sums) -> float:
    """The standard error of their mean."""
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def _half_width(values: Sums, level: float) -> float:
    from scipy.special import stdtrit  # slow, and a mistake in params.yaml should not wait for it

    return float(stdtrit(len(values) - 1, level)) * _error(values)


def rate_interval(losses: Sums, sizes: Sums, confidence: float = 0.95) -> tuple[float, float]:
    """Of the total loss divided by the total size, by the delta method."""
    rate = float(losses.sum() / sizes.sum())
    half_width = _half_width(losses - rate * sizes, (1 + confidence) / 2) / float(sizes.mean())
    return max(0.0, rate - half_width), rate + half_width


class PairedLosses(NamedTuple):
    """Two models on the same pieces. A gain is the share by which our total loss is lower."""

    ours: Sums
    theirs: Sums

    @property
    def gain(self) -> float:
        return 1 - float(self.ours.sum()) / (float(self.theirs.sum()) or math.ulp(1))

    def p_value(self, floor: float = 0) -> float:
        """Against the true gain being `floor` or less: Student's paired test, one-sided."""
        from scipy.special import stdtr

        excess = (1 - floor) * self.theirs - self.ours
        if len(excess) < FEWEST_PIECES or not np.isfinite(excess).all():
            return 1.0
        if not (error := _error(excess)):
            return float(excess[0] <= 0)
        return float(stdtr(len(excess) - 1, -excess.mean() / error))

    def least_gain(self, confidence: float) -> float:
        """The smallest gain that would pass as one, where the pieces differ as much as these."""
        half_width = _half_width(self.theirs - self.ours, confidence)
        return half_width / (float(self.theirs.mean()) or math.ulp(1))
