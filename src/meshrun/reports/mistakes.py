"""What a model gets wrong on the test split: the confusion matrix, and its worst mistakes."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from numpy.typing import NDArray

from meshrun.files import write_json
from meshrun.formats.document import FORMAT
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.zipped import read_npz
from meshrun.reports.canvas import canvas, drawable
from meshrun.reports.excerpts import shortened, write_excerpts

_MATRIX_REPORTS = ("confusion_matrix.json", "confusion_matrix.png")
_MOST_MISTAKES = 24
_MOST_CLASSES_DRAWN = 30
_COLUMNS = 8


def report_mistakes(folder: RunFolder, data: PreparedData) -> Sequence[str]:
    """Returns the names of the files."""
    file = read_npz(folder.predictions)
    label, predicted, confidence = file["label"], file["predicted"], file["confidence"]
    classes = data.classes
    # Only the cells that are not zero, because the whole matrix grows as the classes squared.
    counts = Counter(zip(label.tolist(), predicted.tolist(), strict=True))
    cells = [
        {"actual": classes[actual], "predicted": classes[guess], "count": count}
        for (actual, guess), count in sorted(counts.items())
    ]
    write_json(
        folder.path / "confusion_matrix.json",
        {"version": FORMAT, "classes": classes, "cells": cells},
    )
    _draw_confusion(counts, classes, folder.path / "confusion_matrix.png")

    wrong = np.flatnonzero(label != predicted)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")][:_MOST_MISTAKES]
    paths = data.origin.get("paths", {}).get("test")
    mistakes: list[dict[str, Any]] = [
        {
            "index": int(index),
            "path": paths[index] if paths else None,
            "actual": classes[label[index]],
            "predicted": classes[predicted[index]],
            "confidence": float(confidence[index]),
        }
        for index in worst
    ]
    examples = f"{len(label):,} test {'texts' if data.kind == 'text' else 'images'}"
    title = (
        f"The most confident of {len(wrong):,} mistakes on {examples}"
        if len(wrong)
        else f"No mistakes on {examples}"
    )
    if data.kind == "text":
        return [*_MATRIX_REPORTS, *_write_texts(mistakes, data, title, folder.path)]
    write_json(folder.path / "mistakes.json", {"version": FORMAT, "mistakes": mistakes})

    def name(index: int) -> str:
        return drawable(classes[index], index, 18)

    captions = [
        f"is {name(label[at])}\nsaid {name(predicted[at])}\n{confidence[at]:.0%} sure"
        for at in worst
    ]
    _draw_sheet(data.split("test").images[worst], captions, title, folder.path / "mistakes.png")
    return [*_MATRIX_REPORTS, "mistakes.json", "mistakes.png"]


def _write_texts(
    mistakes: list[dict[str, Any]], data: PreparedData, title: str, folder: Path
) -> Sequence[str]:
    texts = data.texts("test")
    for each in sorted(mistakes, key=lambda each: each["index"]):  # each piece is then read once
        each["text"] = shortened(texts[each["index"]])
    caption = "is {actual}, said {predicted}, {confidence:.0%} sure"
    blocks = ((caption.format_map(each), each["text"]) for each in mistakes)
    return write_excerpts(folder, "mistakes", {"mistakes": mistakes}, title, blocks)


def _draw_confusion(counts: Counter[tuple[int, int]], classes: list[str], path: Path) -> None:
    errors: Counter[int] = Counter()
    for (actual, guess), count in counts.items():
        if actual != guess:
            errors.update({actual: count, guess: count})
    drawn = sorted(sorted(range(len(classes)), key=lambda c: -errors[c])[:_MOST_CLASSES_DRAWN])
    matrix = np.array([[counts[actual, guess] for guess in drawn] for actual in drawn])
    names = [drawable(classes[index], index, 24) for index in drawn]
    side = max(4.5, 1.5 + 0.42 * len(drawn))
    with canvas(path, side, side) as figure:
        axes = figure.subplots()
        # A root scale, so that a few mistakes show beside a full diagonal.
        shade = PowerNorm(0.4, 0, max(1, matrix.max()))
        axes.imshow(matrix, cmap="Blues", norm=shade)
        for row, column in zip(*np.nonzero(matrix), strict=True):
            count = matrix[row, column]
            colour = "white" if shade(count) > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=8)
        angle, anchor = (45, "right") if max(map(len, names)) > 3 else (0, "center")
        axes.set_xticks(range(len(drawn)), names, rotation=angle, ha=anchor)
        axes.set_yticks(range(len(drawn)), names)
        part = f": the {len(drawn)} most confused classes" if len(drawn) < len(classes) else ""
        axes.set(xlabel="predicted", ylabel="actual", title=f"Test split{part}")


def _draw_sheet(images: NDArray[np.uint8], captions: list[str], title: str, path: Path) -> None:
    """On one axes, in inches. One for each image would take far longer to lay out."""
    rows = math.ceil(len(images) / _COLUMNS)
    with canvas(path, 1.4 * _COLUMNS, 0.5 + 1.8 * rows) as figure:
        figure.set_layout_engine(None)
        axes, height = figure.add_axes((0, 0, 1, 1)), 0.5 + 1.8 * rows
        axes.text(0.7 * _COLUMNS, 0.1, title, size=11, ha="center", va="top")
        for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
            middle, top = 0.7 + 1.4 * (place % _COLUMNS), 0.95 + 1.8 * (place // _COLUMNS)
            tall, wide = (1.25 * n / max(image.shape[:2]) for n in image.shape[:2])
            extent = middle - wide / 2, middle + wide / 2, top + tall, top
            axes.imshow(image, cmap="gray", vmin=0, vmax=255, extent=extent)
            axes.text(middle, top - 0.05, caption, size=8, ha="center", va="bottom")
        axes.set(xlim=(0, 1.4 * _COLUMNS), ylim=(height, 0))
        axes.set_axis_off()
