"""Each run's state and main figures, read quickly and without changing anything.

`meshrun runs` reads a thousand folders with this, so it imports little and reads only a log's end.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.files import is_locked
from meshrun.formats.events import (
    EpochEnded,
    Evaluated,
    Event,
    Measured,
    Pruned,
    Status,
    StepEnded,
    Trained,
)
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.runs.finding import is_run, run_folders

DIED = "its process ended abruptly, as on SIGKILL"
_FIRST_BYTES, _MOST_BYTES = 2**13, 2**19  # of a log's end, in which its last validation is sought
_SCORES = ("train_", "validation_", "test_")
_NO_SCORES = {"validation_examples", "validation_seconds", "test_examples", "test_seconds"}
_NO_SCORES |= {"test_tokens"}
_FIGURES = {"steps", "kept_epoch", "kept_step", "images_per_second", "tokens_per_second"}


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    record: Record | None  # None if it is damaged
    status: str  # one of MLflow's, or DAMAGED
    reason: str | None
    metrics: dict[str, float]  # of the kept model; until there is one, of the last validation
    trained: bool = False
    pruned: bool = False  # a sweep has ended it early, without a model
    closed: bool = True  # its log has a final status

    @property
    def path(self) -> Path:
        return self.folder.path

    @cached_property
    def receipt(self) -> dict[str, Any]:
        return _receipt(self.folder.receipt)

    @property
    def run_id(self) -> str | None:
        return self.receipt.get("run_id")

    @property
    def experiment(self) -> str | None:
        return self.record.experiment_name if self.record else None

    @property
    def created(self) -> float:
        return self.record.created if self.record else 0

    @property
    def is_study(self) -> bool:
        return bool(self.record and not self.record.data and not self.record.parent)

    @property
    def kind_of_study(self) -> str | None:
        return self.record.tags.get("kind") if self.record and self.is_study else None

    @cached_property
    def study(self) -> Path | None:
        """The folder of the study that it is a child of."""
        may_be = not self.record or self.record.parent
        return self.path.parent if may_be and is_run(self.path.parent) else None

    @property
    def has_model(self) -> bool:
        return self.status == "FINISHED" and self.trained and self.folder.model.is_file()


def summaries(workspace: Workspace, folders: set[Path] | None = None) -> list[RunSummary]:
    """Every run, with the children of studies, the oldest first.

    `folders` are its `run_folders`, if the caller has them.
    """
    found = {path: summarise(path) for path in _distinct(workspace, folders)}
    for parent in [run for run in found.values() if run.is_study or not run.record]:
        found |= {path: summarise(path) for path in _children(parent.path)}
    return sorted(found.values(), key=lambda run: (run.created, str(run.path)))


def run_ids(workspace: Workspace) -> dict[str, Path]:
    """The folder of each MLflow id."""
    tops = _distinct(workspace)
    paths = [*(child for top in tops for child in _children(top)), *reversed(tops)]
    receipts = {path: _receipt(path / "mlflow.json") for path in paths}
    return {receipt["run_id"]: path for path, receipt in receipts.items() if receipt}


def _distinct(workspace: Workspace, folders: set[Path] | None = None) -> list[Path]:
    """A folder that a symbolic link also leads to is listed once, under its own name."""
    found: dict[tuple[int, int], Path] = {}
    runs = str(workspace.runs)

    def rank(path: Path) -> tuple[bool, bool, str]:
        return path.is_symlink(), not str(path).startswith(runs), str(path)

    for path in sorted(folders or run_folders(workspace), key=rank):
        with suppress(OSError):  # it has just been removed
            facts = path.stat()
            found.setdefault((facts.st_dev, facts.st_ino), path)
    return list(found.values())


def _children(path: Path) -> list[Path]:
    with suppress(OSError), os.scandir(path) as entries:
        folders = [path / entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        return list(filter(is_run, folders))
    return []


def summarise(path: Path) -> RunSummary:
    folder = RunFolder(path)
    try:
        record = _checked(folder)
    except (InputError, OSError) as error:
        return RunSummary(folder, None, "DAMAGED", str(error), {})
    end = _end_of(folder.events.path)
    status = _last(end, Status)
    if not (closed := _is_final(status)):
        if is_running(path):
            status = {"status": "RUNNING"}
        else:  # it may have ended since the log was read
            status = _last(end := _end_of(folder.events.path), Status)
            if not (closed := _is_final(status)):
                status = {"status": "KILLED", "reason": DIED}
    trained = _last(end, Trained)
    figures = trained | _last(end, Evaluated) if trained else _last(end, EpochEnded)
    figures |= _last(end, Measured) if trained and record.text else {}
    metrics = {
        name: value
        for name, value in figures.items()
        if (name in _FIGURES or (name.startswith(_SCORES) and name not in _NO_SCORES))
        and isinstance(value, int | float)
    }
    if not trained and isinstance(step := _last(end, StepEnded).get("step"), int):
        metrics["steps"] = step
    facts = bool(trained), not trained and bool(_last(end, Pruned)), closed
    return RunSummary(folder, record, status["status"], status.get("reason"), metrics, *facts)


def is_running(path: Path) -> bool:
    """Whether its command holds its lock, or a worker that has outlived the command writes."""
    return is_locked(path / ".lock") or is_locked(path / ".writing")


def _is_final(status: dict[str, Any]) -> bool:
    return status.get("status") in ("FINISHED", "FAILED", "KILLED")


def _checked(folder: RunFolder) -> Record:
    """A key that damage has changed reads as None."""
    with suppress(ValueError, AttributeError):
        record = folder.read_record()
        texts = (record.id, record.name, record.experiment_name)
        if (
            all(isinstance(each, str) for each in texts)
            and all(isinstance(each, dict) for each in (record.experiment, record.tags))
            and isinstance(record.created, int | float)
        ):
            return record
    raise InputError(f"{folder.record} is damaged: a key is missing or has the wrong type.")


def _receipt(file: Path) -> dict[str, Any]:
    """Unlike `read_receipt`, it leaves a damaged one where it is."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        receipt = json.loads(file.read_bytes())
        if isinstance(receipt["run_id"], str):
            return dict(receipt)
    return {}


def _start_of(kind: type[Event]) -> bytes:
    return f'\n{{"event": "{kind.kind}"'.encode()


def _end_of(log: Path) -> bytes:
    """The log from its last validation on; or if that is far back, from some late step on."""
    with suppress(OSError), log.open("rb", buffering=0) as stream:
        size, wanted = stream.seek(0, os.SEEK_END), _FIRST_BYTES
        while wanted < size:
            end = os.pread(stream.fileno(), wanted, size - wanted)
            if _start_of(EpochEnded) in end or (
                wanted >= _MOST_BYTES and _start_of(StepEnded) in end
            ):
                return end
            wanted *= 8
        return b"\n" + os.pread(stream.fileno(), size, 0)
    return b""


def _last(end: bytes, kind: type[Event]) -> dict[str, Any]:
    """Empty if there is none. A line that is damaged, or still being written, is passed over."""
    start, at = _start_of(kind), len(end)
    while (at := end.rfind(start, 0, at)) >= 0:
        with suppress(ValueError):
            return dict(json.loads(end[at : end.index(b"\n", at + 1)]))
    return {}
