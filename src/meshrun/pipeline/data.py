"""Download and prepare a data set, once, whichever door asks.

dvc.yaml cannot look up an experiment's data set, so its stages own data/experiments/<experiment>.
A data set that no stage covers lives in data/datasets/<name>, with a .dvc file beside it.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from meshrun.config.workspace import Workspace
from meshrun.data.preparation import write_prepared
from meshrun.data.prepared import MANIFEST, PreparedData
from meshrun.errors import InputError
from meshrun.files import atomic, link_or_copy, remove
from meshrun.pipeline import dvc
from meshrun.pipeline.job import Dataset
from meshrun.progress import log


def download(dataset: Dataset) -> None:
    """Fetch the source's files, unless they or data prepared from them are here."""
    if _prepared_copy(dataset) is None:
        dataset.source.download(dataset.workspace.state("downloads"))


def prepare(dataset: Dataset, *, force: bool = False) -> PreparedData:
    """The prepared data, checked against its checksums and recorded in DVC."""
    new = not _folders(dataset)[0].exists()
    data = prepare_untracked(dataset, force=force)
    stage = f"prepare@{dataset.stages[0]}" if dataset.stages else None
    dvc.record(dataset.workspace, data, stage, new=new)
    return data


def prepare_untracked(dataset: Dataset, *, force: bool = False) -> PreparedData:
    """`prepare` for a DVC stage, whose output DVC records by itself."""
    folder, *others = _folders(dataset)
    with _lock(dataset.workspace):
        for leftover in folder.parent.glob(".draft-*"):  # of a process that was killed
            remove(leftover)
        if force:
            fresh = _write(dataset, folder)
            for other in filter(Path.exists, others):
                _clone(fresh, other)
            return fresh
        try:
            # DVC leaves an empty folder, or none, where it has removed an output.
            data = PreparedData.open(folder) if any(folder.glob("*")) else None
            if data is None or not _is_current(data, dataset):
                data = _prepared_copy(dataset)
            if data is not None:
                data.verify()
        except InputError as error:
            raise InputError(
                f"{error} Prepare it again with `meshrun prepare {dataset.name} --force`."
            ) from None
        if data is None:
            return _write(dataset, folder)
        log.info("Data: %s is already prepared: %s", dataset.name, data)
        return data if data.folder == folder else _clone(data, folder)


@contextmanager
def pinned(workspace: Workspace, data: PreparedData) -> Iterator[PreparedData]:
    """Hard links to `data`, so that a run keeps it even if it is prepared anew meanwhile."""
    with tempfile.TemporaryDirectory(prefix="pinned-", dir=workspace.state("")) as scratch:
        with _lock(workspace):
            kept = _clone(data, Path(scratch, "data"))
        if kept.fingerprint != data.fingerprint:
            raise InputError(f"{data.folder} changed as the run was starting. Start it again.")
        yield kept


def _lock(workspace: Workspace) -> FileLock:
    return FileLock(workspace.state("data.lock"))


def _folders(dataset: Dataset) -> list[Path]:
    data = dataset.workspace.root / "data"
    staged = [data / "experiments" / experiment for experiment in dataset.stages]
    return staged or [data / "datasets" / dataset.name]


def _is_current(data: PreparedData, dataset: Dataset) -> bool:
    return bool(data.manifest.get("recipe") == dataset.source.model_dump())


def _prepared_copy(dataset: Dataset) -> PreparedData | None:
    """Prepared data with this data set's recipe, under any name."""
    workspace, pattern = dataset.workspace, f"data/*/[!.]*/{MANIFEST}"
    for manifest in sorted({*workspace.root.glob(pattern), *workspace.home.glob(pattern)}):
        with suppress(InputError):  # a damaged one is reported when it is itself asked for
            if _is_current(data := PreparedData.open(manifest.parent), dataset):
                return data
    return None


def _write(dataset: Dataset, folder: Path) -> PreparedData:
    data = write_prepared(dataset.source, dataset.workspace.state("downloads"), folder)
    log.info("Data: prepared %s: %s", dataset.name, data)
    return data


def _clone(data: PreparedData, folder: Path) -> PreparedData:
    with atomic(folder) as draft:
        shutil.copytree(data.folder, draft, copy_function=link_or_copy)
    return PreparedData.open(folder)
