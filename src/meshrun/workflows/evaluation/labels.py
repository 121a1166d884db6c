"""A classifier's scores and mistakes, on photos or on texts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.objectives.classification import class_scores


def label_scores(
    probabilities: NDArray[np.float32],
    labels: NDArray[np.integer],
    classes: Sequence[str],
    example: Callable[[int], dict[str, str]],
) -> dict[str, Any]:
    """`example` gives the field by which a mistake names its row."""
    predicted = probabilities.argmax(axis=1)
    mistakes = [
        example(at)
        | {
            "actual": classes[labels[at]],
            "predicted": classes[predicted[at]],
            "confidence": float(probabilities[at].max()),
        }
        for at in np.flatnonzero(labels != predicted).tolist()
    ]
    mistakes.sort(key=lambda each: each["confidence"], reverse=True)
    return class_scores(labels, predicted, classes) | {"mistakes": mistakes}
