"""Accuracy, macro-F1, and each class's precision and recall."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def class_scores(
    labels: NDArray[np.integer], predicted: NDArray[np.integer], classes: Sequence[str]
) -> dict[str, Any]:
    """A figure is None where it would divide by zero. Macro-F1 leaves such classes out."""
    actual, said, right = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels, predicted, labels[labels == predicted])
    )
    each = {
        name: {
            "examples": actual[at],
            "precision": _share(right[at], said[at]),
            "recall": _share(right[at], actual[at]),
            "f1": _share(2 * right[at], actual[at] + said[at]),
        }
        for at, name in enumerate(classes)
    }
    return {
        "examples": len(labels),
        "accuracy": sum(right) / len(labels),
        "macro_f1": float(np.mean([c["f1"] for c in each.values() if c["f1"] is not None])),
        "classes": each,
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def table(scores: Mapping[str, Any], most: int = 30) -> str:
    """Of many classes, those with the lowest F1."""
    names = [name for name, each in scores["classes"].items() if each["f1"] is not None]
    shown = sorted(sorted(names, key=lambda name: scores["classes"][name]["f1"])[:most])
    lines = ["precision  recall      F1  examples  class"]
    for name in shown:
        each = scores["classes"][name]
        figures = (each[key] for key in ("precision", "recall", "f1"))
        cells = ["-" if figure is None else f"{figure:.1%}" for figure in figures]
        lines.append("{:>9}  {:>6}  {:>6}  {:>8,}  {}".format(*cells, each["examples"], name))
    more = len(names) - len(shown)
    return "\n".join(lines + [f"and {more:,} classes with a higher F1"] * bool(more))
