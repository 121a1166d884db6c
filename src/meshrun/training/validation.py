"""Score the validation split, and say which validation was best."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Forward
from meshrun.models.interface import Model
from meshrun.objectives.interface import FIRST_OUTPUTS, Objective
from meshrun.training.program import as_columns
from meshrun.training.recorder import diverged, ratios
from meshrun.training.scoring import outputs_of

# The first outputs of the first examples are recorded, and the saved model must give them again.
_EXAMPLES = 8


def validation_rows(model: Model, objective: Objective) -> Forward:
    """Each metric's value and weight, and then the first outputs.

    So only a few numbers an example leave the devices, however large the output is.
    """

    def rows(trainable: list[Array], others: list[Array], batch: Batch) -> Array:
        output = outputs_of(model, objective.inputs)(trainable, others, batch)
        sums, summary = objective.validated(output, batch)
        columns = ops.stack(as_columns(sums), axis=1)
        return ops.concatenate([columns, summary[:, :FIRST_OUTPUTS]], 1)

    return rows


def validate(
    rows: Iterator[NDArray[Any]], metrics: Sequence[str], step: int
) -> tuple[dict[str, float], list[list[float]]]:
    """The scores, and the first examples' outputs. `rows` come a batch at a time."""
    totals, outputs = np.zeros(2 * len(metrics)), list[list[float]]()
    for batch in rows:
        totals += batch[:, : len(totals)].sum(axis=0, dtype=np.float64)
        if not math.isfinite(totals[0]):
            raise diverged("the validation loss", math.nan, step)
        first = np.nan_to_num(batch[: _EXAMPLES - len(outputs), len(totals) :])  # JSON has no NaN
        outputs += [[float(f"{x:.6g}") for x in row] for row in first]
    scores = zip(metrics, ratios(totals.tolist()), strict=True)
    return {f"validation_{name}": score for name, score in scores}, outputs


class BestValidation:
    def __init__(
        self, monitor: str, patience: int | None, number: int = 0, scores: Mapping[str, float] = {}
    ) -> None:
        self._monitor, self._patience = monitor, patience
        self.number, self.scores = number, dict(scores)

    def improved(self, number: int, scores: Mapping[str, float]) -> bool:
        if not self.scores or self._rank(scores) < self._rank(self.scores):
            self.number, self.scores = number, dict(scores)
        return self.number == number

    def _rank(self, scores: Mapping[str, float]) -> tuple[float, float]:
        """On a few examples a metric often ties, and then the loss decides."""
        first = 0 if self._monitor == "validation_loss" else -scores[self._monitor]
        return first, scores["validation_loss"]

    def is_worse_than(self, score: float) -> bool:
        ours = self.scores[self._monitor]
        return ours > score if self._monitor == "validation_loss" else ours < score

    def should_stop(self, number: int) -> bool:
        return self._patience is not None and number - self.number >= self._patience
