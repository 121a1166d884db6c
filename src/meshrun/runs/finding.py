"""The run folders of a workspace."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.progress import log


def remember_location(workspace: Workspace, folder: RunFolder, identity: str) -> None:
    """So that `--resume` also finds a run that `--out` put elsewhere."""
    if folder.path.parent != workspace.runs:
        (links := workspace.state("elsewhere")).mkdir(exist_ok=True)
        for link in links.iterdir():
            if not link.exists():
                link.unlink(missing_ok=True)
        with suppress(OSError):  # it exists, or this file system has no symbolic links
            (links / identity).symlink_to(folder.path)


def run_folders(workspace: Workspace) -> set[Path]:
    """Those in runs/, and those that `--out` put elsewhere; but no study's children."""
    elsewhere = (link.readlink() for link in workspace.home.glob(".meshrun/elsewhere/*"))
    return {path for path in (*workspace.runs.glob("*"), *elsewhere) if is_run(path)}


def is_run(path: Path) -> bool:
    return os.path.isfile(f"{path}/run.json")  # noqa: PTH113 - it never raises, and is faster


def with_records(paths: Iterable[Path]) -> list[tuple[RunFolder, Record]]:
    """The oldest first. A folder whose record cannot be read is left out."""
    found = []
    for folder in map(RunFolder, paths):
        try:
            found.append((folder, folder.read_record()))
        except (InputError, OSError) as error:
            log.warning("A run is left out: %s", error)
    return sorted(found, key=lambda pair: (pair[1].created, pair[0].path))


def all_runs(workspace: Workspace) -> list[tuple[RunFolder, Record]]:
    """Those under runs/, with the children of studies."""
    files = [*workspace.runs.glob("*/run.json"), *workspace.runs.glob("*/*/run.json")]
    return with_records(file.parent for file in files)
