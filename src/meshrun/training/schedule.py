"""The learning rate of each step."""

import math
from collections.abc import Mapping
from typing import Any


def rate_factor(
    schedule: Mapping[str, Any], steps_done: int, steps_per_epoch: int, steps: int
) -> float:
    """What the optimizer's learning rate is multiplied by, after `steps_done` of `steps`."""
    if schedule["name"] == "constant":
        return 1.0
    floor: float = schedule.get("floor", 0)
    if schedule["name"] == "exponential":
        epoch = steps_done / steps_per_epoch
        left = float(schedule["decay"] ** (math.floor(epoch) if schedule["staircase"] else epoch))
        return max(floor, left)
    warmup: int = math.floor(schedule["warmup"] * steps)
    if steps_done < warmup:
        return (steps_done + 1) / (warmup + 1)
    fallen = (steps_done - warmup) / (steps - warmup)
    left = 1 - fallen if schedule["name"] == "one_cycle" else (1 + math.cos(math.pi * fallen)) / 2
    return floor + (1 - floor) * left
