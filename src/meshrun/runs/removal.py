"""Remove a run so that a kill at any point leaves it either whole, or no run at all.

A note in .meshrun/removing/ first lists what is to go. Then run.json goes, which is what makes a
folder a run. The note goes last, so a later removal can finish what a killed one began.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.files import flush_to_disk, remove
from meshrun.formats.document import FORMAT, Document
from meshrun.formats.run_folder import RunFolder
from meshrun.locks import exclusively
from meshrun.runs.contents import own_files
from meshrun.runs.finding import is_run, run_folders
from meshrun.runs.locking import claim
from meshrun.runs.sizes import freed_by
from meshrun.runs.summaries import RunSummary, is_running
from meshrun.tracking.model_copies import mark_removed, model_copies
from meshrun.tracking.registry import registered_runs
from meshrun.tracking.store import Store


class _Note(Document):
    version: int = FORMAT
    run_dir: str | None  # from the workspace, if it is inside, since a workspace may be moved
    files: list[str]  # from `run_dir`
    mlflow_run_id: str | None  # if its model's copy is to go too


def removing(workspace: Workspace) -> AbstractContextManager[None]:
    """One process at a time may remove anything. Hold this around the functions below."""
    return exclusively(workspace.state("removal.lock"), "another removal of runs")


def remove_run(store: Store, run: RunSummary | None, model_of: str | None = None) -> int:
    """Remove the run's files, and the store's copy of the model of the run with the id `model_of`.

    The caller must hold the folder's lock. Returns the bytes that were freed.
    """
    home, run_dir, files = store.workspace.home, None, []
    if run:
        run_dir = str(run.path.relative_to(home) if run.path.is_relative_to(home) else run.path)
        files = [str(path.relative_to(run.path)) for path in own_files(run)]
    note = _Note(run_dir=run_dir, files=files, mlflow_run_id=model_of)
    path = store.workspace.state("removing") / f"{uuid.uuid4().hex}.json"
    write_cached_json(path, note.to_json())
    flush_to_disk(path)
    freed = 0
    if run:
        freed = _remove([run.folder.record])
        flush_to_disk(run.path)
    freed += _remove_files(home, note) + _remove_model(store, model_of)
    path.unlink()
    return freed


def discard(path: Path) -> int:
    """Remove a folder that must be whole or absent. A kill leaves it as `.old-NAME`."""
    freed = _remove([aside := _aside(path)])
    with suppress(FileNotFoundError):
        path.rename(aside)
    return freed + _remove([aside])


def leftovers(store: Store) -> list[Path]:
    """What killed removals have left, which `finish_interrupted` removes."""
    home = store.workspace.home
    found = _set_aside(store.workspace)
    for _, note in _notes(home):
        if note and not _is_void(home, note):
            found += [home / str(note.run_dir) / name for name in note.files]
            for copy in model_copies(store, note.mlflow_run_id).values():
                found += [copy, _aside(copy)]
    return [path for path in found if path.exists()]


def is_half_removed(reference: str | Path, workspace: Workspace) -> bool:
    """Whether it is the folder of a run that a killed removal had begun with."""
    home = workspace.home
    begun = (note for _, note in _notes(home) if note and not _is_void(home, note))
    folders = {(home / note.run_dir).resolve() for note in begun if note.run_dir}
    starts = (Path.cwd(), home, workspace.runs) if folders else ()
    return any((start / reference).resolve() in folders for start in starts)


def finish_interrupted(store: Store) -> int:
    """Returns the bytes that were freed."""
    home = store.workspace.home
    freed = _remove(_set_aside(store.workspace))
    for path, note in _notes(home):
        if note and not _is_void(home, note):
            folder = home / note.run_dir if note.run_dir else None
            try:
                with claim(RunFolder(folder)) if folder and folder.is_dir() else nullcontext():
                    freed += _remove_files(home, note)
            except InputError:  # a new run is beginning in that folder
                continue
            if (run_id := note.mlflow_run_id) and store.is_server:  # it is another store's
                continue
            if run_id and run_id not in registered_runs(store):  # as it may be by now
                freed += _remove_model(store, run_id)
        path.unlink()
    return freed


def _set_aside(workspace: Workspace) -> list[Path]:
    """The caches and checkpoints that `discard` had renamed."""
    patterns = ("checkpoints/.old-*", "*/checkpoints/.old-*")
    found = (path for run in run_folders(workspace) for each in patterns for path in run.glob(each))
    idle = (path for path in found if not is_running(path.parents[1]))
    return [*workspace.home.glob(".meshrun/.old-*"), *idle]


def _notes(home: Path) -> Iterator[tuple[Path, _Note | None]]:
    """None stands for a note that is damaged, or was not written to its end."""
    for path in sorted(home.glob(".meshrun/removing/*")):
        document = read_cached_json(path, FORMAT)
        yield path, _Note.from_json(document) if document else None


def _is_void(home: Path, note: _Note) -> bool:
    """Nothing had been removed yet, or the folder has a new run by now."""
    return bool(note.run_dir and is_run(home / note.run_dir))


def _remove_files(home: Path, note: _Note) -> int:
    if not note.run_dir:
        return 0
    folder = home / note.run_dir
    names = [*map(Path, note.files), Path(".tidying"), Path(".lock")]
    freed = _remove(folder / name for name in names)
    for parent in sorted({*(p for name in names for p in name.parents), Path("checkpoints")})[::-1]:
        with suppress(OSError):  # the user's files keep it
            (folder / parent).rmdir()
    return freed


def _remove_model(store: Store, run_id: str | None) -> int:
    freed = 0
    for model_id, copy in model_copies(store, run_id).items():
        mark_removed(store, str(run_id), model_id)
        freed += discard(copy)
        with suppress(OSError):
            copy.parent.rmdir()
    return freed


def _aside(path: Path) -> Path:
    return path.with_name(f".old-{path.name}")


def _remove(paths: Iterable[Path]) -> int:
    freed = 0
    for path in list(paths):
        freed += freed_by([path])
        remove(path)
    return freed
