"""The geometry of a line chart, for a page that draws it as SVG."""

from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

Line = Sequence[Sequence[float]]
LEFT, RIGHT, TOP, BOTTOM = 52, 500, 10, 230  # in a box of 520 by 270


def ticks(low: float, high: float) -> list[float]:
    """Round numbers, from `low` or below to `high` or above."""
    return [float(tick) for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)]


def chart(lines: Sequence[Line], y_style: str) -> dict[str, Any]:
    xs, ys = ([point[axis] for line in lines for point in line] for axis in (0, 1))
    across, up = ticks(0, max(xs)), ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - across[0]) / (across[-1] - across[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    return {
        "box": (LEFT, RIGHT, TOP, BOTTOM),
        "across": [(x(tick), f"{tick:,g}") for tick in across],
        "up": [(y(tick), y_style.format(tick * (100 if "%" in y_style else 1))) for tick in up],
        "lines": [[(x(a), y(b)) for a, b in line] for line in lines],
    }
