"""What a trial must have scored at a validation to go on."""

import math
import statistics
from collections.abc import Mapping, Sequence

from meshrun.studies.sweeping.trials import Trial

_LEAST_FINISHED = 3  # trials, before any is pruned
_GRACE = 0.25  # the share of its steps in which no trial is pruned: a high rate may start badly
_MOST_CHECKS = 100


def needed_scores(trials: Sequence[Trial], period: int, last_step: int) -> Mapping[int, float]:
    """By step, the median of what the finished trials had reached by that share of their steps.

    This is Optuna's median rule. A worker gets it beforehand, and so stops at the very validation.
    """
    curves = [each.curve for each in trials if each.status == "ok"]
    stride, needed = period * math.ceil(last_step / period / _MOST_CHECKS), {}
    for step in range(stride, last_step, stride):
        done = step / last_step
        earlier = ([score for share, score in curve if share <= done] for curve in curves)
        reached = [scores[-1] for scores in earlier if scores]
        if done >= _GRACE and len(reached) >= _LEAST_FINISHED:
            needed[step] = statistics.median(reached)
    return needed
