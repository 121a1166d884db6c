"""Score the validation split after each epoch, and say which epoch was best."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from meshrun.training.recorder import diverged


def balanced_weights(labels: NDArray[np.int32], classes: int) -> NDArray[np.float32]:
    """Each class counts as much in all, and the mean example as much as it did."""
    counts = np.bincount(labels, minlength=classes)
    weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return np.asarray(weights, np.float32)


def validate(
    outputs: Iterator[NDArray[Any]],
    labels: NDArray[np.int32],
    smoothing: float,
    class_weights: NDArray[np.float32] | None,
    step: int,
) -> dict[str, float]:
    started = time.perf_counter()
    count, right, loss, weight = 0, 0, 0.0, 0.0
    for logits in outputs:
        if not np.isfinite(logits).all():
            raise diverged("the validation loss", math.nan, step)
        truth = labels[count : count + len(logits)]
        surprise = -log_softmax(logits.astype(np.float64), axis=1)
        losses = (1 - smoothing) * surprise[np.arange(len(truth)), truth]
        losses += smoothing * surprise.mean(axis=1)
        weights = np.ones(len(truth)) if class_weights is None else class_weights[truth]
        loss += float(losses @ weights)
        weight += float(weights.sum())
        right += int((logits.argmax(axis=1) == truth).sum())
        count += len(truth)
    return {
        "validation_loss": loss / weight,
        "validation_accuracy": right / count,
        "validation_examples": count,
        "validation_seconds": time.perf_counter() - started,
    }


class BestEpoch:
    def __init__(self, monitor: str, patience: int | None) -> None:
        self._monitor, self._patience = monitor, patience
        self.number, self.scores = 0, dict[str, float]()

    def improved(self, number: int, scores: Mapping[str, float]) -> bool:
        if not self.scores or self._rank(scores) < self._rank(self.scores):
            self.number, self.scores = number, dict(scores)
        return self.number == number

    def _rank(self, scores: Mapping[str, float]) -> tuple[float, float]:
        """On a few examples accuracies often tie, and then the loss decides."""
        by_accuracy = self._monitor == "validation_accuracy"
        return -scores["validation_accuracy"] * by_accuracy, scores["validation_loss"]

    def is_long_past(self, number: int) -> bool:
        return self._patience is not None and number - self.number >= self._patience
