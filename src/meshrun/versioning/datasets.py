"""Download and prepare a data set, once, whether the CLI, Prefect or DVC asks.

dvc.yaml cannot look up an experiment's data set, so its stages own data/experiments/<experiment>.
A data set that no stage covers lives in data/datasets/<name>, with a .dvc file beside it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from meshrun.config.workspace import Workspace
from meshrun.data.dataset import Dataset
from meshrun.data.preparation import write_prepared
from meshrun.data.sources.source import Profile
from meshrun.data.sources.stored import Stored
from meshrun.data.storage.file import GoneError
from meshrun.errors import InputError
from meshrun.files import atomic, link_or_copy, remove
from meshrun.formats.prepared import MANIFEST, ORIGIN, PreparedData
from meshrun.progress import log
from meshrun.versioning import dvc, ignoring, watching


class DamagedError(InputError):
    """Prepared data is not as it was written."""


def download(dataset: Dataset) -> None:
    """Fetch the source's files, unless they or data prepared from them are here."""
    if _copies(dataset):
        return
    if isinstance(dataset.source, Stored):
        _check_documents(dataset, _unlisted_folder(dataset))
    with dataset.blame():
        if isinstance(dataset.source, Stored):
            dvc.fetch(dataset.workspace, dataset.source.hash, _unlisted_folder(dataset))
        dataset.source.download(dataset.workspace)


def prepare(dataset: Dataset, *, force: bool = False, strict: bool = False) -> PreparedData:
    """The prepared data, checked against its checksums and recorded in DVC.

    `strict` refuses to fall back on what was prepared from files that are gone.
    """
    if isinstance(dataset.source, Stored):
        for folder in {*_folders(dataset), _unlisted_folder(dataset)} if force else []:
            try:
                PreparedData.open(folder).verify()
            except InputError:
                remove(folder)
        download(dataset)
        force = False
    try:
        data = prepare_untracked(dataset, force=force, strict=strict)
    except DamagedError:
        dvc.clear_for_pull(dataset.workspace, _folders(dataset)[0], _stage(dataset))
        raise
    if dataset.stages:
        watching.note_data(dataset.workspace, dataset.stages[0], _signature_of(data, dataset))
    dvc.record(dataset.workspace, data, _stage(dataset))
    _check_own_pointers(dataset)
    return data


def _check_own_pointers(dataset: Dataset) -> None:
    workspace, keys = dataset.workspace, dataset.source.recipe()
    if dvc.is_set_up(workspace.root):
        paths = keys["path"].values() if isinstance(keys.get("path"), dict) else [keys.get("path")]
        for path in filter(None, (*paths, keys.get("images"))):
            ignoring.warn_if_hidden(workspace.root, Path(os.path.normpath(workspace.root / path)))


def push(dataset: Dataset, data: PreparedData) -> bool:
    """Send `data` to DVC's default remote. False if there is none."""
    return dvc.push(dataset.workspace, data, _stage(dataset))


def _stage(dataset: Dataset) -> str | None:
    return f"prepare@{dataset.stages[0]}" if dataset.stages else None


def prepare_untracked(
    dataset: Dataset, *, force: bool = False, strict: bool = False
) -> PreparedData:
    """`prepare` for a DVC stage, whose output DVC records by itself."""
    folder, *others = _folders(dataset)
    with _lock(dataset.workspace):
        for leftover in folder.parent.glob(".draft-*"):  # of a process that was killed
            remove(leftover)
        if force:
            fresh = _write(dataset, folder, fresh=True)
            for other in filter(Path.exists, others):
                _clone(fresh, other)
            return fresh
        _check_documents(dataset, folder)
        copies = _copies(dataset)
        wanted = signature(dataset, strict=strict) if copies else None
        with _or_prepare_again(dataset):
            data = next((copy for copy in copies if _signature_of(copy, dataset) == wanted), None)
            if data:
                data.verify()
        if data is None:
            return _write(dataset, folder)
        _log_prepared(f"{dataset.name} is already prepared", data)
        return data if data.folder == folder else _clone(data, folder)


def signature(dataset: Dataset, *, strict: bool = False) -> str | None:
    """A hash of the source's files; if they are gone, as in a clone, the one last stored."""
    with dataset.blame():
        try:
            return dataset.source.signature(dataset.workspace)
        except GoneError as error:
            # A copy under another data set's name may come from an earlier state of the files.
            own = [*_folders(dataset), _unlisted_folder(dataset)]
            copies = [
                copy
                for copy in _copies(dataset)
                if copy.folder in own
                and (made_from := _signature_of(copy, dataset))
                and made_from.startswith(error.still_here)
            ]
            if strict or not copies:
                raise
            log.warning(
                "%s Using what was prepared from it before, in %s.", error, copies[0].folder
            )
            return _signature_of(copies[0], dataset)


def quick_profile(dataset: Dataset) -> Profile:
    """From prepared data, or else from a scan that decodes and downloads nothing.

    Text is prepared, since its vocabulary and its rows are known only then.
    """
    if dataset.profile:
        return dataset.profile
    if dataset.source.is_text:
        return Profile.of(prepare(dataset))
    copies = _copies(dataset)
    if copies and _signature_of(copies[0], dataset) == signature(dataset):
        return Profile.of(copies[0])
    with dataset.blame():
        return dataset.source.profile(dataset.workspace)


@contextmanager
def pinned(workspace: Workspace, data: PreparedData) -> Iterator[PreparedData]:
    """Hard links to `data`, so that a run keeps it even if it is prepared anew meanwhile."""
    with workspace.scratch() as scratch:
        with _lock(workspace):
            kept = _clone(data, scratch / "data")
        if kept.fingerprint != data.fingerprint:
            raise InputError(f"{data.folder} changed as the run was starting. Start it again.")
        yield kept


def _lock(workspace: Workspace) -> FileLock:
    return FileLock(workspace.state("data.lock"))


def _folders(dataset: Dataset) -> list[Path]:
    staged = [dataset.workspace.root / "data" / "experiments" / name for name in dataset.stages]
    return staged or [_unlisted_folder(dataset)]


def _unlisted_folder(dataset: Dataset) -> Path:
    """A revision has its own folder, so that the .dvc file which git tracks is not rewritten."""
    name = dataset.name + ".revision" * bool(dataset.workspace.revision)
    return dataset.workspace.dvc_root / "data" / "datasets" / name


def _signature_of(data: PreparedData, dataset: Dataset) -> str | None:
    return data.origin.get("signature") if dataset.source.may_change else None


def _copies(dataset: Dataset) -> list[PreparedData]:
    """Prepared data with this data set's recipe, under any name; its own first."""
    workspace, pattern, found = dataset.workspace, f"data/*/[!.]*/{MANIFEST}", []
    for manifest in sorted({*workspace.root.glob(pattern), *workspace.home.glob(pattern)}):
        with suppress(InputError):  # a damaged one is reported when it is itself asked for
            if dataset.source.has_made(data := PreparedData.open(manifest.parent)):
                _ = data.origin
                found.append(data)
    return sorted(found, key=lambda data: data.folder != _folders(dataset)[0])


def _check_documents(dataset: Dataset, folder: Path) -> None:
    with _or_prepare_again(dataset):
        if any(folder.glob("*")):  # DVC leaves it empty, or absent, when it removes an output
            _ = PreparedData.open(folder).origin


@contextmanager
def _or_prepare_again(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        remedy = f"Prepare it again with `meshrun prepare {dataset.name} --force`."
        if dataset.source.may_change:
            remedy += " If its source is not here, delete its folder and run `dvc pull`."
        raise DamagedError(f"{error} {remedy}") from None


def _write(dataset: Dataset, folder: Path, *, fresh: bool = False) -> PreparedData:
    with dataset.blame():
        data = write_prepared(dataset.source, dataset.workspace, folder, fresh=fresh)
    _log_prepared(f"prepared {dataset.name}", data)
    return data


def report_skipped(skipped: list[dict[str, str]], full_list: str) -> None:
    if skipped:
        listing = "".join("\n  {path}: {reason}".format_map(each) for each in skipped[:5])
        more = f"\n  and more, which {full_list} lists" * (len(skipped) > 5)
        log.warning("%d skipped:%s%s", len(skipped), listing, more)


def _log_prepared(what: str, data: PreparedData) -> None:
    log.info("Data: %s: %s", what, data)
    report_skipped(data.origin.get("skipped", []), str(data.folder / ORIGIN))
    for warning in data.origin.get("warnings", []):
        log.warning("%s", warning)


def _clone(data: PreparedData, folder: Path) -> PreparedData:
    with atomic(folder) as draft:
        shutil.copytree(data.folder, draft, copy_function=link_or_copy)
    return PreparedData.open(folder)
