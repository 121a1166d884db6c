"""Score a classifier of photos."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.data.dataset import Dataset, load_dataset
from meshrun.data.images.decoding import from_array
from meshrun.data.images.examples import SPLITS, Collection, Example, Skipped, split_named
from meshrun.data.sources.own import Own
from meshrun.data.storage.file import GoneError
from meshrun.errors import InputError, unknown
from meshrun.progress import log
from meshrun.runs.runner import Runner
from meshrun.runs.saved_model import SavedModel
from meshrun.versioning.datasets import prepare, report_skipped
from meshrun.workflows.evaluation.datasets import names_in, trained_on
from meshrun.workflows.evaluation.labels import label_scores


def photo_scores(
    trained: SavedModel, runner: Runner, dataset: Dataset, split: str | None
) -> dict[str, Any]:
    with _collection(dataset, trained) as collection:
        with dataset.blame():
            split, examples = _chosen(collection.examples, split, dataset, trained)
        log.info("Scoring %s (split: %s): %d images.", dataset.name, split, len(examples))
        skipped = [each._asdict() for each in collection.skipped]
        rows = runner.probabilities(map(collection.pixels, examples))
    number = {name: index for index, name in enumerate(trained.classes)}
    labels = np.array([number[example.label] for example in examples])
    scores = label_scores(rows, labels, trained.classes, lambda at: {"path": examples[at].path})
    return {"split": split, **scores, "skipped": skipped}


@contextmanager
def _collection(dataset: Dataset, trained: SavedModel) -> Iterator[Collection]:
    """Photos are decoded as the model's training photos were, whatever their data set says."""
    with ExitStack() as stack:
        collection = None
        if isinstance(dataset.source, Own):
            with dataset.blame():
                try:
                    collecting = dataset.source.collect(dataset.workspace, form=trained.form)
                    collection = stack.enter_context(collecting)
                except GoneError:  # a data set of params.yaml may still have a prepared copy
                    if dataset.name not in names_in(dataset.workspace):
                        raise
                else:
                    report_skipped([each._asdict() for each in collection.skipped], "--json")
                    for warning in collection.warnings:
                        log.warning("%s", warning)
        yield collection or _prepared(load_dataset(dataset.name, dataset.workspace), trained)


def _prepared(dataset: Dataset, trained: SavedModel) -> Collection:
    if dataset.source.is_text or (data := prepare(dataset)).kind != "images":
        raise InputError(f"--dataset: {dataset.name} has text, and this model takes photos.")
    splits, paths = {name: data.split(name) for name in SPLITS}, data.origin.get("paths")
    examples = [
        Example(
            paths[name][row] if paths else f"{name}[{row}]", data.classes[label], name, key=str(row)
        )
        for name, split in splits.items()
        for row, label in enumerate(split.labels.tolist())
    ]

    def pixels(example: Example) -> NDArray[np.uint8]:
        return from_array(splits[example.split or ""].images[int(example.key)], *trained.form)

    skipped = [Skipped(**each) for each in data.origin.get("skipped", [])]
    return Collection(trained.form.shape, examples, pixels, "", skipped)


def _chosen(
    examples: list[Example], split: str | None, dataset: Dataset, trained: SavedModel
) -> tuple[str, list[Example]]:
    source, given = dataset.source, {example.split for example in examples}
    has_test = "test" in given or trained_on(source, trained)
    split = split_named(split or "") or split or ("test" if has_test else "all")
    if isinstance(source, Own) and split != "all" and (split == "train" or split not in given):
        source.cut(examples)
    chosen = [example for example in examples if split in ("all", example.split)]
    if not chosen:
        raise InputError(f"its {split} split is empty. Choose another with --split.")
    known = set(trained.classes)
    for example in chosen:
        if example.label not in known:
            mistake = unknown("class", example.label, known)
            raise InputError(f"{example.path} has, for this model, an {mistake}")
    return split, chosen
