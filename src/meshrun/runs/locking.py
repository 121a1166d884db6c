"""One process at a time works in a run folder, and leaves a status in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from meshrun.errors import InputError
from meshrun.formats.events import Evaluated, Probed, Status
from meshrun.formats.run_folder import RunFolder
from meshrun.launch import relay
from meshrun.privacy import scrub
from meshrun.progress import log
from meshrun.runs.recovery import wait_for_writer
from meshrun.runs.summaries import DIED

_LOCK = ".lock"
CLEANUP_LOCK = ".tidying"  # a clean-up holds it with _LOCK, and is short enough to wait for
UNREPORTED = ".died"  # marks a killed run, until retraining has reported it to its webhook
_STARTING = ".beginning"  # there until run.json has been written
# What a command may leave if it is killed before that.
_FIRST_FILES = ("plan.json", "plan.png", "code", "checkpoints", "events.jsonl")


def check_free(out: Path) -> None:
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out}: {existing} is a file. Choose a new or empty folder.")
    if existing != out:
        return
    if RunFolder(out).record.exists():
        raise InputError(
            f"--out {out} holds another run. Add --resume to go on with it, choose a new "
            "folder, or delete that one."
        )
    ours = (_LOCK, CLEANUP_LOCK, _STARTING, *(_FIRST_FILES if (out / _STARTING).exists() else ()))
    if any(p.name not in ours and not p.name.startswith(".draft-") for p in out.iterdir()):
        raise InputError(f"--out {out} is not empty. Choose a new or empty folder.")


@contextmanager
def beginning(folder: RunFolder) -> Iterator[None]:
    """For the block that writes a run's first files, of which run.json is the last."""
    (marker := folder.path / _STARTING).touch()
    yield
    marker.unlink()


@contextmanager
def claim(folder: RunFolder, *, wait_for_cleanup: bool = True) -> Iterator[None]:
    """Lock `folder` for this process. The lock is released if the process dies."""
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(FileLock(folder.path / _LOCK, timeout=0))
            except Timeout:
                if not wait_for_cleanup:
                    raise
                with FileLock(folder.path / CLEANUP_LOCK):
                    stack.enter_context(FileLock(folder.path / _LOCK, timeout=0))
        except Timeout:
            raise InputError(f"{folder.path} is in use by a run that is going on.") from None
        except OSError as error:
            raise InputError(f"cannot write to {folder.path}: {error.strerror}.") from None
        yield


def end_run(folder: RunFolder, status: str, reason: str | None = None) -> None:
    relay.collect(folder)
    files = sorted(path.name for path in folder.path.glob("worker*.log")) if reason else []
    folder.events.append(Status(status=status, reason=reason and scrub(reason), files=files))


def close_if_dead(folder: RunFolder) -> bool:
    """End a run that has no final status as KILLED. The caller must hold the folder's lock."""
    if (status := folder.events.last(Status)) and status.status != "RUNNING":
        return False
    wait_for_writer(folder)
    if folder.result.exists() and not any(folder.events.of_kind(Evaluated, Probed)):
        reason = f"{folder.events.path} has lost its end. --resume writes that again"
        log.warning("%s.", reason)
        end_run(folder, "KILLED", reason)
        return True
    (folder.path / UNREPORTED).touch()
    end_run(folder, "KILLED", DIED)
    return True
