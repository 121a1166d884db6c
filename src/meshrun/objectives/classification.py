"""One class an example: cross-entropy, accuracy, and the scores of each class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.models.interface import Tensor
from meshrun.objectives.interface import Arrays, Objective, Sum
from meshrun.statistics.accuracy import Paired

_LEAST_LOG = -70  # a smaller probability loses digits in float32, or becomes 0


class Classification(Objective):
    metrics: Sequence[str] = ("loss", "accuracy")

    def __init__(
        self,
        classes: Sequence[str],
        smoothing: float = 0,
        weights: NDArray[Any] | None = None,
        field: str = "images",
    ) -> None:
        """`weights` has one for each class. The model is given this `field` of a batch."""
        self.inputs: Sequence[str] = (field,)
        self._classes, self._smoothing, self._weights = classes, smoothing, weights

    def sums(self, output: Tensor, batch: Mapping[str, Tensor], training: bool) -> Sequence[Sum]:
        from keras import ops

        labels, count = batch["labels"], output.shape[-1]
        # Not `one_hot`, which in PyTorch reads the labels' values and so cannot be traced.
        truth = ops.cast(ops.equal(labels[:, None], ops.arange(count, dtype="int32")), "float32")
        target = truth * (1 - self._smoothing) + self._smoothing / count
        losses = -ops.sum(target * ops.log_softmax(output), axis=-1)
        right = Sum(ops.cast(ops.equal(ops.argmax(output, axis=-1), labels), "float32"))
        if self._weights is None:
            return Sum(losses), right
        weights = ops.sum(truth * ops.convert_to_tensor(self._weights), axis=-1)
        # Training divides by the number of examples, as Keras does, so that a batch of a rare
        # class moves the model further.
        return Sum(losses * weights, None if training else weights), right

    def summary(self, output: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return output

    def predictions(self, output: NDArray[Any], batch: Arrays) -> Arrays:
        predicted, confidence = output.argmax(axis=1), output.max(axis=1)
        labels, logs = batch["labels"], np.log(output.clip(np.finfo("float32").tiny))
        own = logs[np.arange(len(labels)), labels]
        loss = -own * (1 - self._smoothing) - logs.mean(axis=1) * self._smoothing
        return {"label": labels, "predicted": predicted, "confidence": confidence, "loss": loss}

    def distance(self, trained: NDArray[Any], saved: NDArray[Any]) -> float:
        """The trained model gives logits, and the saved one their softmax.

        Logarithms of probabilities are logits less a constant, which each row's largest reveals.
        """
        with np.errstate(divide="ignore"):
            logs = np.log(saved)
        top = np.arange(len(saved)), saved.argmax(axis=1)
        expected = trained + (logs[top] - trained[top])[:, None]
        apart = np.abs(expected.clip(_LEAST_LOG) - logs.clip(_LEAST_LOG))
        return float(apart.max() / max(1, np.abs(trained).max()))

    def test_scores(self, predictions: Arrays) -> dict[str, Any]:
        """The loss is as on the validation split: smoothed, and weighted by class."""
        labels, losses = predictions["label"], predictions["loss"].astype(np.float64)
        scores = class_scores(labels, predictions["predicted"], self._classes)
        weights = None if self._weights is None else self._weights[labels]
        scores["loss"] = float(np.average(losses, weights=weights))
        return {f"test_{name}": value for name, value in scores.items()}


def order_warnings(classes: Sequence[str]) -> list[str]:
    """Classes are ordered as text. With numbers for names, a user may take an index for a name."""
    if not all(name.isdecimal() for name in classes) or sorted(classes, key=int) == list(classes):
        return []
    shown = ", ".join(classes[:12]) + ", ..." * (len(classes) > 12)
    return [
        f"The classes are ordered as text: {shown}. So an index among the model's outputs is not "
        "a class's number: look it up in `classes`. meshrun's own commands answer with names."
    ]


def balanced_weights(labels: NDArray[np.int32], classes: int) -> NDArray[np.float32]:
    """Every class gets the same total weight, and the mean weight of an example is 1."""
    counts = np.bincount(labels, minlength=classes)
    weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return np.asarray(weights, np.float32)


def paired_score(truth: NDArray[Any], challenger: NDArray[Any], champion: NDArray[Any]) -> Paired:
    """What retraining's gate tests: the examples that only one of two models gets right."""
    ours, theirs = challenger == truth, champion == truth
    return Paired(int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), len(truth))


def class_scores(
    labels: NDArray[np.integer], predicted: NDArray[np.integer], classes: Sequence[str]
) -> dict[str, Any]:
    """A figure is None where it would divide by zero. Macro-F1 leaves such classes out."""
    actual, guessed, right = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels, predicted, labels[labels == predicted])
    )
    each = {
        name: {
            "examples": actual[at],
            "precision": _share(right[at], guessed[at]),
            "recall": _share(right[at], actual[at]),
            "f1": _share(2 * right[at], actual[at] + guessed[at]),
        }
        for at, name in enumerate(classes)
    }
    return {
        "examples": len(labels),
        "accuracy": sum(right) / len(labels),
        "macro_f1": float(np.mean([c["f1"] for c in each.values() if c["f1"] is not None])),
        "classes": each,
    }


def _share(part: int, total: int) -> float | None:
    return part / total if total else None
