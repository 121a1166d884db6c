"""Find the host that the others wait for."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Rates = dict[str, list[float]]  # each figure, for each host

_LEAST_TIMINGS = 6
_SLOWER, _HUNGRIER = 0.6, 0.2


class Lag(NamedTuple):
    host: int
    finding: str


def lag_in(timings: Sequence[Rates]) -> Lag | None:
    if len(timings) < _LEAST_TIMINGS:
        return None
    rates = {name: [each[name] for each in timings] for name in timings[0]}
    # Times are added up, since a host that is held up now and then lags too. The worst is chance.
    speeds = 1 / np.sort(1 / np.array(rates["flops_alone"]), axis=0)[:-1].mean(axis=0)
    waits = np.mean(rates["data_wait_share"], axis=0)
    slowest, hungriest = int(speeds.argmin()), int(waits.argmax())
    if waits[hungriest] > statistics.median(np.delete(waits, hungriest)) + _HUNGRIER:
        return Lag(hungriest, f"it waits for its data for {waits[hungriest]:.0%} of the time.")
    if (share := speeds[slowest] / statistics.median(np.delete(speeds, slowest))) < _SLOWER:
        return Lag(slowest, f"by itself, it computes at {share:.0%} of their speed.")
    return None
