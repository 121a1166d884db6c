"""Spend little on padding: sort rows by length, and cut each batch to one of a few lengths.

The loss is a sum over rows, and a row's random numbers do not depend on its padding. So this
changes a result only by rounding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.formats.text_task import PADDING
from meshrun.objectives.interface import Arrays
from meshrun.sharding.plan import Layout

_MOST_GROUPS, _FEWEST_ROWS = 4, 8  # on a device; fewer rows make its products slow


def group_count(layout: Layout) -> int:
    """Into how many microbatches a step is cut. An accelerator needs all its rows at once."""
    rows = layout.batch_at_once // layout.ways(layout.batch_axes)
    most = min(_MOST_GROUPS, rows // _FEWEST_ROWS) if layout.accelerator == "cpu" else 1
    return layout.accumulate * max((n for n in range(1, most + 1) if rows % n == 0), default=1)


def longest_first(batch: Arrays, field: str) -> NDArray[np.intp]:
    return np.argsort(-(batch[field] != PADDING).sum(axis=1), kind="stable")


def cut(batch: Arrays, field: str, lengths: Sequence[int]) -> dict[str, NDArray[Any]]:
    """To the first of `lengths` that leaves out only padding."""
    needed = (batch[field] != PADDING).any(axis=0).sum()
    length = next(each for each in lengths if each >= needed)
    return {name: x[:, :length] if x.ndim == 2 else x for name, x in batch.items()}


def grouped(batch: Arrays, field: str, lengths: Sequence[int], size: int) -> list[Arrays]:
    """Batches of `size` rows, the longest first. The last may have fewer."""
    order = longest_first(batch, field)
    groups = (order[start : start + size] for start in range(0, len(order), size))
    return [cut({name: x[rows] for name, x in batch.items()}, field, lengths) for rows in groups]
