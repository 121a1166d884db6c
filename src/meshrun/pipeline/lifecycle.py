"""A run folder is claimed, tracked while it is filled, and always ends with a status."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from meshrun.errors import InputError, MeshrunError, Terminated
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.tracking.courier import Courier
from meshrun.tracking.delivery import Delivery
from meshrun.training.run_folder import RunFolder

_LOCK = ".lock"


def check_free(out: Path) -> None:
    if RunFolder(out).record.exists():
        raise InputError(f"--out {out} holds another run. Choose a new folder, or delete that one.")
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out}: {existing} is a file. Choose a new or empty folder.")
    if existing == out and any(path.name != _LOCK for path in out.iterdir()):
        raise InputError(f"--out {out} is not empty. Choose a new or empty folder.")


@contextmanager
def claim(folder: RunFolder) -> Iterator[None]:
    """Be the only process that works in `folder`. The system lets go for one that dies."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder.path / _LOCK, timeout=0))
        except Timeout:
            raise InputError(f"{folder.path} is in use by a run that is going on.") from None
        except OSError as error:
            raise InputError(f"cannot write to {folder.path}: {error.strerror}.") from None
        yield


@contextmanager
def exclusively(path: Path, other: str) -> Iterator[None]:
    """Hold the lock at `path`, after saying which `other` it waits for."""
    lock = FileLock(path)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for %s to end.", other)
        held = lock.acquire()
    with held:
        yield


@contextmanager
def tracked(
    folder: RunFolder, delivery: Delivery, on_tracked: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Deliver the folder's events during the block. It ends FINISHED, FAILED or KILLED."""
    folder.events.append("status", status="RUNNING", version=folder.read_record()["version"])
    courier = Courier(delivery, on_tracked)
    try:
        yield
    except Exception as error:
        end_run(folder, "FAILED", reason_for(error))
        raise
    except BaseException as error:
        end_run(folder, "KILLED", reason_for(error))
        raise
    else:
        end_run(folder, "FINISHED")
    finally:
        courier.close()


def reason_for(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return f"interrupted by {_interruption(error)}"
    known = isinstance(error, MeshrunError)
    return redact(str(error) if known else f"{type(error).__name__}: {error}")


def end_run(folder: RunFolder, status: str, reason: str | None = None) -> None:
    folder.events.mend()
    files = [folder.worker_log.name] if reason else []
    folder.events.append("status", status=status, reason=reason and redact(reason), files=files)


def _interruption(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Ctrl-C (SIGINT)"
    if isinstance(error, Terminated):
        return str(error)
    # Prefect turns SIGTERM, which is also how it cancels a run, into an exception of its own.
    name = type(error).__name__
    return "SIGTERM, or a cancellation in Prefect" if name == "TerminationSignal" else name
