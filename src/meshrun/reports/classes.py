"""Reports by class: samples, counts, and precision and recall."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageOps

from meshrun.files import write_json
from meshrun.formats.document import FORMAT
from meshrun.formats.prepared import PreparedData
from meshrun.reports.canvas import canvas, drawable
from meshrun.reports.excerpts import shortened, write_excerpts

_COUNT_REPORTS = ("class_counts.json", "class_counts.png")
SCORE_REPORTS = ("class_scores.json", "class_scores.png")
_SAMPLES, _SIDE, _GAP = 8, 112, 4
_MOST_SAMPLED, _MOST_BARS, _TEXTS = 12, 30, 3


def report_data(data: PreparedData, folder: Path) -> Sequence[str]:
    """Returns the names of the files."""
    counts, classes = data.class_counts(), data.classes
    write_json(folder / "class_counts.json", {"version": FORMAT, "counts": counts})
    by_size = sorted(range(len(classes)), key=lambda at: counts["train"][classes[at]])
    drawn = {at: classes[at] for at in _spread(by_size, _MOST_BARS)}
    bars = {split: [each[name] for name in drawn.values()] for split, each in counts.items()}
    title = f"Examples of {_part(len(drawn), len(classes))}"
    _draw_bars(bars, drawn, title, folder / "class_counts.png", shares=False)
    if data.kind == "text":
        return [*_write_samples(data, _spread(by_size, _MOST_SAMPLED), folder), *_COUNT_REPORTS]
    _draw_samples(data, _spread(by_size, _MOST_SAMPLED), folder / "samples.png")
    return ["samples.png", *_COUNT_REPORTS]


def report_scores(scores: Mapping[str, Any], folder: Path) -> None:
    write_json(folder / "class_scores.json", {"version": FORMAT, **scores})
    classes, each = list(scores["classes"]), list(scores["classes"].values())
    scored = [at for at, figures in enumerate(each) if figures["f1"] is not None]
    weakest = sorted(scored, key=lambda at: each[at]["f1"])[:_MOST_BARS]
    drawn = {at: classes[at] for at in sorted(weakest)}
    bars = {key: [each[at][key] for at in drawn] for key in ("precision", "recall")}
    part = f"; the {len(drawn)} weakest classes" * (len(drawn) < len(scored))
    title = f"Test split: macro-F1 {scores['macro_f1']:.1%}{part}"
    _draw_bars(bars, drawn, title, folder / "class_scores.png", shares=True)


def _spread(ordered: list[int], most: int) -> list[int]:
    """Up to `most` of them, evenly spaced from the first to the last."""
    return sorted({ordered[round(at)] for at in np.linspace(0, len(ordered) - 1, most)})


def _part(drawn: int, classes: int) -> str:
    return "each class" if drawn == classes else f"{drawn} of {classes:,} classes"


def _draw_bars(
    bars: Mapping[str, list[Any]], drawn: Mapping[int, str], title: str, path: Path, shares: bool
) -> None:
    thickness = 0.8 / len(bars)
    with canvas(path, 7, 1.3 + 0.16 * len(bars) * len(drawn)) as figure:
        axes = figure.subplots()
        for number, (name, values) in enumerate(bars.items()):
            places = np.arange(len(drawn)) - 0.4 + (number + 0.5) * thickness
            group = axes.barh(places, [value or 0 for value in values], thickness, label=name)
            texts = ["none" if v is None else f"{v:.0%}" if shares else f"{v:,}" for v in values]
            axes.bar_label(group, texts, padding=2, size=7)
        axes.set_yticks(range(len(drawn)), [drawable(name, at, 28) for at, name in drawn.items()])
        axes.set(title=title, ylim=(len(drawn) - 0.5, -0.5))
        axes.margins(x=0.08)
        if shares:
            axes.set_xlim(0, 1.08)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(bars), frameon=False)


def _write_samples(data: PreparedData, drawn: list[int], folder: Path) -> Sequence[str]:
    texts, labels, classes = data.texts("train"), data.labels("train"), data.classes
    chosen = [int(at) for label in drawn for at in np.flatnonzero(labels == label)[:_TEXTS]]
    read = {at: shortened(texts[at]) for at in sorted(chosen)}  # each piece is then read once
    samples = [{"index": at, "class": classes[labels[at]], "text": read[at]} for at in chosen]
    title = f"Training texts of {_part(len(drawn), len(classes))}"
    blocks = ((classes[labels[at]], read[at]) for at in chosen)
    return write_excerpts(folder, "samples", {"samples": samples}, title, blocks)


def _draw_samples(data: PreparedData, drawn: list[int], path: Path) -> None:
    """The samples are tiled into one image, which draws far faster than an axes for each."""
    images, labels = data.split("train")
    pitch = _SIDE + _GAP
    sheet = Image.new("RGB", (_SAMPLES * pitch - _GAP, len(drawn) * pitch - _GAP), "white")
    for row, label in enumerate(drawn):
        for column, index in enumerate(np.flatnonzero(labels == label)[:_SAMPLES]):
            pixels = images[index]
            tile = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            method = Image.Resampling.NEAREST if tile.width < _SIDE else Image.Resampling.BILINEAR
            sheet.paste(
                ImageOps.contain(tile, (_SIDE, _SIDE), method), (column * pitch, row * pitch)
            )
    with canvas(path, 1.6 + _SAMPLES, 0.5 + len(drawn)) as figure:
        axes = figure.subplots()
        axes.imshow(sheet, interpolation="nearest")
        names = [drawable(data.classes[at], at, 24) for at in drawn]
        axes.set_yticks(np.arange(len(drawn)) * pitch + _SIDE / 2, names)
        part = _part(len(drawn), len(data.classes))
        axes.set(xticks=[], title=f"Training examples of {part}, as prepared")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
