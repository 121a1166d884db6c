"""A sweep's page: the score of its trials against each setting."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.ticker import LogLocator

from meshrun.config.grid import format_value
from meshrun.formats.comparable import lower_is_better
from meshrun.reports import curves, sweep_table
from meshrun.reports.curves import BOTTOM, LEFT, RIGHT, TOP
from meshrun.reports.page import render

Row = Mapping[str, Any]
_MARGIN = 20  # beyond the worst score on the axis, for trials that are off it or have none


def write_sweep_page(path: Path, experiment: str, document: Row) -> None:
    trials, monitor = document["trials"], document["monitor"]
    charts = [
        _chart(key, values, [trial["settings"][key] for trial in trials], document)
        for key, values in document["space"].items()
    ]
    numbers = [trial["number"] for trial in trials]
    order = {"low": 0, "high": len(trials) + 1, "log": False, "whole": True}
    render(
        "sweep.html",
        path,
        experiment=experiment,
        sweep=document,
        charts=[*charts, _chart("trial", order, numbers, document)],
        rows=sweep_table.trial_rows(document),
        test_score=sweep_table.test_score,
        outcome=lambda trial: sweep_table.outcome_of(trial, monitor),
    )


def _chart(key: str, values: Row | list[Any], settings: Sequence[Any], document: Row) -> Row:
    trials, best = document["trials"], document["best"]
    is_loss = lower_is_better(document["monitor"])
    low, high = _shown(trials)
    ends = (BOTTOM - 6, TOP + _MARGIN) if is_loss else (BOTTOM - _MARGIN, TOP)
    up, y = _axis(low, high, is_loss and 0 < 10 * low < high, *ends, rounded=True)

    def height(score: float | None) -> float:
        if score is not None and low <= score <= high:
            return y(score)
        return TOP if is_loss else BOTTOM - 4

    if isinstance(values, list):
        names = list(map(format_value, values))
        places = [LEFT + (RIGHT - LEFT) * (at + 0.5) / len(names) for at in range(len(names))]
        xs = [places[names.index(format_value(each))] for each in settings]
        most = max(3, 70 // len(names))
        across = [(at, _shortened(name, most)) for at, name in zip(places, names, strict=True)]
    else:
        marks, x = _axis(values["low"], values["high"], values["log"], LEFT + 8, RIGHT - 8)
        xs = list(map(x, settings))
        across = [(x(at), f"{at:g}") for at in marks if at.is_integer() or not values["whole"]]
    return {
        "key": key + " (log scale)" * (not isinstance(values, list) and values["log"]),
        "box": (LEFT, RIGHT, TOP, BOTTOM),
        "across": across,
        "up": [(y(at), f"{at:g}" if is_loss else f"{100 * at:g}%") for at in up],
        "points": [
            {
                "x": at,
                "y": height(trial["score"]),
                "kind": "best" if best and best["number"] == trial["number"] else trial["status"],
                "trial": trial,
            }
            for at, trial in zip(xs, trials, strict=True)
        ],
    }


def _shown(trials: Sequence[Row]) -> tuple[float, float]:
    """A pruned trial that is far worse would squeeze the finished ones together."""
    scores = [trial["score"] for trial in trials if trial["score"] is not None] or [0, 1]
    finished = [trial["score"] for trial in trials if trial["status"] == "ok"] or scores
    room = 2 * (max(finished) - min(finished)) or math.inf
    near = [x for x in scores if min(finished) - room <= x <= max(finished) + room]
    return min(near), max(near)


def _axis(
    low: float, high: float, is_log: bool, start: float, end: float, *, rounded: bool = False
) -> tuple[list[float], Callable[[float], float]]:
    """Its marks, and where a value lies. If `rounded`, it ends at marks."""
    marks = curves.ticks(low, high)
    if is_log and high > 5 * low:
        steps = (1, 2, 5) if high < 300 * low else (1,)
        marks = [float(x) for x in LogLocator(subs=steps, numticks=9).tick_values(low, high)]
    if rounded:
        low = max((x for x in marks if x <= low), default=low)
        high = min((x for x in marks if x >= high and x > low), default=high)
    high = high if high > low else low + 1e-6
    scale = math.log if is_log else float

    def place(value: float) -> float:
        share = (scale(value) - scale(low)) / (scale(high) - scale(low))
        return round(start + (end - start) * share, 1)

    inside = [x for x in marks if low < x < high or math.isclose(x, low) or math.isclose(x, high)]
    return inside, place


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
