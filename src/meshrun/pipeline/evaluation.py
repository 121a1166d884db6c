"""`meshrun evaluate`: score a trained model on labelled data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.config.params import Params
from meshrun.config.workspace import Workspace
from meshrun.data.decoding import from_array
from meshrun.data.examples import SPLITS, Collection, Example, Skipped, split_named
from meshrun.data.sources import SOURCES
from meshrun.data.sources.own import Own
from meshrun.data.storage.file import GoneError
from meshrun.errors import InputError, unknown
from meshrun.pipeline.data import prepare, report_skipped
from meshrun.pipeline.job import Dataset, load_dataset
from meshrun.pipeline.trained import Trained, open_trained
from meshrun.progress import log
from meshrun.reports.scores import class_scores

_SOURCE_OF = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".npz": "npz"}


def evaluate(
    model: str | Path,
    dataset: str | Path,
    *,
    split: str | None = None,
    engine: str | None = None,
    python: str | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun evaluate --json` prints.

    `dataset` is a name in params.yaml, or a path. By default all of it is scored, unless it has a
    test split of its own or is what the model was trained on: then only that split.
    """
    if split and split != "all" and not split_named(split):
        raise InputError(f"--split: {unknown('split', split, [*SPLITS, 'all'])}")
    with open_trained(model, workspace) as trained:
        runner, found = trained.runner(engine, python), _dataset(str(dataset), trained.workspace)
        with _collection(found, trained) as collection:
            with found.blame():
                split, examples = _chosen(collection.examples, split, found, trained)
            log.info("Scoring %d images of %s: the split %s.", len(examples), found.name, split)
            skipped = [each._asdict() for each in collection.skipped]
            rows = runner.probabilities(map(collection.pixels, examples))
    classes = trained.classes
    number = {name: index for index, name in enumerate(classes)}
    labels, predicted = np.array([number[e.label] for e in examples]), rows.argmax(axis=1)
    mistakes = [
        {
            "path": examples[at].path,
            "actual": classes[labels[at]],
            "predicted": classes[predicted[at]],
            "confidence": float(rows[at].max()),
        }
        for at in np.flatnonzero(labels != predicted)
    ]
    return {
        "dataset": found.name,
        "split": split,
        **class_scores(labels, predicted, classes),
        "mistakes": sorted(mistakes, key=lambda each: each["confidence"], reverse=True),
        "skipped": skipped,
    }


def _dataset(name: str, workspace: Workspace) -> Dataset:
    named = Params.read(workspace).datasets if workspace.params.exists() else {}
    if name in named:
        return load_dataset(name, workspace)
    if not ("://" in name or Path(name).exists()):
        raise InputError(f"--dataset: no such path, and an {unknown('data set', name, named)}")
    kind = _SOURCE_OF.get(Path(name).suffix.lower(), "folder")
    fields = {"source": kind, "path": name if "://" in name else str(Path(name).absolute())}
    source = SOURCES[kind].model_validate(fields)
    return Dataset(workspace, source.recipe()["path"] if "://" in name else name, source, [])


@contextmanager
def _collection(dataset: Dataset, trained: Trained) -> Iterator[Collection]:
    """Photos are decoded as the model's were, whatever their data set says of that."""
    with ExitStack() as stack:
        collection = None
        if isinstance(dataset.source, Own):
            with dataset.blame(), suppress(GoneError):  # there may be prepared data even so
                collecting = dataset.source.collect(dataset.workspace, form=trained.form)
                collection = stack.enter_context(collecting)
                report_skipped([each._asdict() for each in collection.skipped], "--json")
        yield collection or _prepared(dataset, trained)


def _prepared(dataset: Dataset, trained: Trained) -> Collection:
    data = prepare(dataset)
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
    examples: list[Example], split: str | None, dataset: Dataset, trained: Trained
) -> tuple[str, list[Example]]:
    source, given = dataset.source, {example.split for example in examples}
    trained_path = trained.card.get("recipe", {}).get("path")
    here = getattr(source, "path", None)
    locate = dataset.workspace.locate
    seen = bool(trained_path and here) and locate(trained_path) == locate(str(here))
    split = split_named(split or "") or split or ("test" if seen or "test" in given else "all")
    if isinstance(source, Own) and split != "all" and (split == "train" or split not in given):
        shares = {key: trained.card["recipe"][key] for key in SPLITS[1:]} if seen else {}
        source.model_copy(update=shares).cut(examples)
    chosen = [example for example in examples if split in ("all", example.split)]
    if not chosen:
        raise InputError(f"its {split} split is empty. Choose another with --split.")
    known = set(trained.classes)
    for example in chosen:
        if example.label not in known:
            mistake = unknown("class", example.label, known)
            raise InputError(f"{example.path} has, for this model, an {mistake}")
    return split, chosen
