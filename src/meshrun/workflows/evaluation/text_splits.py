"""The part of a data set of text or ids that is scored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.data.dataset import Dataset, load_dataset
from meshrun.data.images.examples import SPLITS
from meshrun.data.images.labels import one_spelling
from meshrun.data.preparation import write_prepared
from meshrun.data.sources.stored import Stored
from meshrun.data.sources.text import OwnText
from meshrun.data.sources.tokens import TokenIds
from meshrun.data.storage.file import GoneError
from meshrun.data.text.columns import Columns
from meshrun.data.text.reading import Reader
from meshrun.data.text.spool import Entries, Spool
from meshrun.errors import InputError
from meshrun.formats.prepared import PreparedData
from meshrun.formats.text_writing import write_text
from meshrun.progress import log
from meshrun.runs.saved_model import SavedModel
from meshrun.versioning.datasets import prepare, report_skipped
from meshrun.workflows.evaluation.datasets import names_in, trained_on
from meshrun.workflows.text_files import refuse_photos


class Chosen(NamedTuple):
    split: str
    data: PreparedData  # it lists only the splits that are scored
    labels: NDArray[np.integer]  # indices into its classes
    skipped: list[dict[str, str]]


def chosen_text(dataset: Dataset, split: str | None, trained: SavedModel) -> Chosen:
    source, is_named = dataset.source, dataset.name in names_in(dataset.workspace)
    is_new = isinstance(source, OwnText | TokenIds) and not trained_on(source, trained)
    if isinstance(source, OwnText) and is_new and split != "train":
        with dataset.blame():
            try:
                if chosen := _as_given(source, split, trained):
                    return chosen
            except GoneError:  # a data set of params.yaml may still have a prepared copy
                if not is_named:
                    raise
    paths = source.recipe().get("path")
    has_test = isinstance(paths, Mapping) and "test" in paths
    split = split or ("all" if is_new and not has_test else "test")
    data = _prepared(dataset, is_named, trained.scratch / "data")
    counts = {name: data.manifest["splits"][name] for name in SPLITS if split in ("all", name)}
    labels = (
        np.concatenate([data.labels(name) for name in counts]) if data.classes else np.zeros(0, int)
    )
    only = replace(data, manifest=data.manifest | {"splits": counts})
    return Chosen(split, only, labels, data.origin.get("skipped", []))


def _prepared(dataset: Dataset, is_named: bool, folder: Path) -> PreparedData:
    """What params.yaml does not describe goes into `folder`, and leaves the workspace as it is."""
    source, photos = (
        dataset.source,
        f"--dataset: {dataset.name} has photos, and this model takes text.",
    )
    if not (source.is_text or isinstance(source, Stored)):
        raise InputError(photos)
    if is_named and source == load_dataset(dataset.name, dataset.workspace).source:
        if (data := prepare(dataset)).kind == "images":
            raise InputError(photos)
        return data
    with dataset.blame():
        return write_prepared(source, dataset.workspace, folder)


def _as_given(source: OwnText, split: str | None, trained: SavedModel) -> Chosen | None:
    """Without cutting splits, for which there may be too few texts. None if `split` needs that."""
    listing, folder = source.listing(trained.workspace), trained.scratch / "given"
    refuse_photos(listing)
    folder.mkdir()
    columns = Columns(source.text_column, source.label_column, source.split_column)
    spool = Spool(folder, Reader(listing, columns).batches())
    given = {SPLITS[at] for entries in spool.entries() for at in np.unique(entries["split"])}
    name = split or ("test" if "test" in given else "all")
    if name not in ("all", *given):
        return None

    def is_chosen(entries: Entries) -> NDArray[np.bool_]:
        return np.isin(entries["split"], [at for at, x in enumerate(SPLITS) if name in ("all", x)])

    labels = np.concatenate([entries["label"][is_chosen(entries)] for entries in spool.entries()])
    size = sum(int(entries["size"][is_chosen(entries)].sum()) for entries in spool.entries())
    written, spelling = (
        write_text(spool.selected(is_chosen), size, folder, name, None),
        one_spelling(spool.labels),
    )
    manifest = {
        "kind": "text",
        "classes": [spelling.get(label, label) for label in spool.labels],
        "splits": {name: len(labels)},
        "is_one_text": spool.is_plain and not spool.labels and len(spool) == len(given),
        "pieces": {f"{name}-text": written.pieces},
        "fingerprint": written.sha256,
    }
    report_skipped(skipped := [each._asdict() for each in listing.skipped], "--json")
    for warning in listing.warnings:
        log.warning("%s", warning)
    return Chosen(name, PreparedData(folder, manifest), labels, skipped)
