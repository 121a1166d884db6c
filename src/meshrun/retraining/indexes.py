"""What examples.npz holds: a classifier's labelled examples, or a language model's text."""

from pathlib import Path

import numpy as np

from meshrun.data.images.example_index import ExampleIndex
from meshrun.data.images.examples import SPLITS
from meshrun.formats.prepared import PreparedData
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.formats.zipped import read_npz
from meshrun.retraining.text_index import TextIndex

Index = ExampleIndex | TextIndex


def index_of(data: PreparedData, objective: str) -> Index:
    if objective != CLASSIFICATION:
        return TextIndex.of(data)
    if data.kind == "images":
        return ExampleIndex.of(data)
    labels = [data.labels(split) for split in SPLITS]
    return ExampleIndex(
        data.classes,
        np.concatenate([data.texts(split).digests() for split in SPLITS]),
        np.concatenate(labels),
        np.repeat(np.arange(len(SPLITS), dtype=np.int8), list(map(len, labels))),
    )


def read_index(path: Path) -> Index:
    file = read_npz(path)
    return TextIndex.from_arrays(file, path.name) if "spacing" in file else ExampleIndex.read(path)


def repeats(now: Index, other: Index, before: Index, growth: float) -> bool:
    """Whether `now` keeps most of the change from `before` to `other`, and adds little to it."""
    kinds = {type(now), type(other), type(before)}
    return len(kinds) == 1 and now.repeats(other, before, growth)  # type: ignore[arg-type]
