"""The learning rate of each step."""

import math
from collections.abc import Mapping
from typing import Any


def rate_factor(
    schedule: Mapping[str, Any], steps_done: int, steps_per_epoch: int, epochs: int
) -> float:
    """What the optimizer's learning rate is multiplied by, after `steps_done` steps."""
    if schedule["name"] == "constant":
        return 1.0
    if schedule["name"] == "exponential":
        epoch = steps_done / steps_per_epoch
        return float(schedule["decay"] ** (math.floor(epoch) if schedule["staircase"] else epoch))
    total = steps_per_epoch * epochs
    warmup: int = math.floor(schedule["warmup"] * total)
    if steps_done < warmup:
        return (steps_done + 1) / (warmup + 1)
    fallen = (steps_done - warmup) / (total - warmup)
    return 1 - fallen if schedule["name"] == "one_cycle" else (1 + math.cos(math.pi * fallen)) / 2
