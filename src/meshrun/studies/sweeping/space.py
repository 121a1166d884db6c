"""`--vary KEY=LOW..HIGH`, `KEY=log:LOW..HIGH` and `KEY=A,B`: the settings that a sweep may try."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from meshrun.config import grid
from meshrun.config.params import blame
from meshrun.errors import InputError
from meshrun.planning.job import Job

_NUMBER = r"\s*([-+]?(?:\d*\.)?\d+(?:[eE][-+]?\d+)?)\s*"
_RANGE = re.compile(rf"(log:)?{_NUMBER}\.\.{_NUMBER}", re.ASCII)
_LIKE_A_RANGE = re.compile(r"log:|[-+\d.eE]*\d\s*\.\.|\.\.\s*\d")


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    whole: bool
    multiple: int = 1  # of which each whole number is one

    def rounded(self, value: float) -> float:
        """To about three digits, so that what is shown is what ran."""
        if self.whole:
            return min(max(round(value / self.multiple) * self.multiple, self.low), self.high)
        width = min(value, self.high - self.low) if self.log else self.high - self.low
        return min(max(round(value, 2 - math.floor(math.log10(width))), self.low), self.high)


Space = dict[str, Range | list[Any]]


def parse(job: Job, axes: Mapping[str, list[Any]]) -> Space:
    """It refuses an end or a choice that no trial could have."""
    if not axes:
        raise InputError(
            "there is nothing to search. Give --vary KEY=LOW..HIGH, KEY=log:LOW..HIGH or KEY=A,B, "
            "such as --vary optimizer.learning_rate=log:1e-4..1e-1."
        )
    space: Space = {key: _range(job, key, values) or values for key, values in axes.items()}
    pairs = _ends(space)
    for key, value in pairs:
        try:
            trial_job(job, {key: value})
        except InputError as error:  # it may need another key's value, as momentum needs sgd
            if not any(_is_valid(job, {k: v, key: value}) for k, v in pairs if k != key):
                problem = f"{key}={grid.format_value(value)}: {job.without_origin(error)}"
                raise InputError(f"--vary {problem}") from None
    try:
        json.dumps(axes, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("--vary: values are finite numbers, text, lists or maps.") from None
    return space


def _ends(space: Space) -> list[tuple[str, Any]]:
    ends = {key: list(each[:2]) if isinstance(each, Range) else each for key, each in space.items()}
    return [(key, value) for key, values in ends.items() for value in values]


def extremes(job: Job, space: Space) -> list[Job]:
    """`job` with each choice and each end of a range, where that needs no other key to vary."""
    return [trial_job(job, {k: v}) for k, v in _ends(space) if _is_valid(job, {k: v})]


def with_batches_of(space: Space, multiple: int) -> Space:
    """A batch must divide over the devices and the microbatches."""
    if not isinstance(sizes := space.get("batch_size"), Range):
        return space
    low, high = math.ceil(sizes.low / multiple) * multiple, sizes.high // multiple * multiple
    if low > high:
        raise InputError(f"--vary batch_size: it must be a multiple of {multiple} here. Widen it.")
    return space | {
        "batch_size": Range(low, high, sizes.log, True, multiple) if low < high else [low]
    }


def trial_job(job: Job, settings: Mapping[str, Any]) -> Job:
    overrides, varied = dict(settings), job
    if grid.NAMED in overrides:
        with blame():
            named = job.params.variant(str(overrides.pop(grid.NAMED)))
        varied = job.varied(named)
    varied = varied.varied(overrides)
    for key in ("dataset", "monitor"):
        if getattr(varied.config, key) != getattr(job.config, key):
            raise InputError(
                f"a sweep ranks its trials by one score on one validation split, so {key} cannot "
                "vary. `meshrun compare` can vary it."
            )
    return varied


def size(space: Space) -> float:
    """How many different trials there are."""
    return math.prod(
        ((each.high - each.low) // each.multiple + 1 if each.whole else math.inf)
        if isinstance(each, Range)
        else len(each)
        for each in space.values()
    )


def _range(job: Job, key: str, values: list[Any]) -> Range | None:
    texts = [each for each in values if isinstance(each, str) and _LIKE_A_RANGE.match(each)]
    if not texts:
        return None
    if len(values) > 1 or not (found := _RANGE.fullmatch(texts[0])):
        raise InputError(
            f"--vary {key}: write one range as LOW..HIGH or log:LOW..HIGH, such as 0.1..0.5; "
            f"got {grid.format_value(values)[1:-1]:.200}."
        )
    log, low, high = bool(found[1]), float(found[2]), float(found[3])
    if not (low < high and math.isfinite(high - low)):
        raise InputError(
            f"--vary {key}: LOW should be under HIGH, and both finite; got {found[0]}."
        )
    if log and low <= 0:
        raise InputError(f"--vary {key}: a log range starts above 0; got {found[0]}.")
    whole = low.is_integer() and high.is_integer()
    if whole and _takes_whole_numbers(job, key, low, high, "." in found[2] + found[3]):
        return Range(int(low), int(high), log, True)
    return Range(low, high, log, False)


def _takes_whole_numbers(job: Job, key: str, low: float, high: float, has_point: bool) -> bool:
    """Only a model's builder checks its arguments, so for those the present value decides."""
    if not key.startswith("model."):
        return not _is_valid(job, {key: low + 0.5})
    if has_point or (low, high) == (0, 1):  # the latter is a rate, whatever is written for it
        return False
    with suppress(KeyError, TypeError):
        return not isinstance(reduce(dict.__getitem__, key.split(".")[1:], job.config.model), float)
    return True


def _is_valid(job: Job, settings: Mapping[str, Any]) -> bool:
    with suppress(InputError):
        return bool(trial_job(job, settings))
    return False
