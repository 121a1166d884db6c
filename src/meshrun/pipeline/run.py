"""A run's life: its folder is claimed, workers fill it, and it always ends with a status."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshrun.config.workspace import Workspace
from meshrun.data.prepared import PreparedData
from meshrun.errors import InputError, MeshrunError, Terminated
from meshrun.files import write_json
from meshrun.hardware.machine import Hardware
from meshrun.launch.local import run_worker
from meshrun.pipeline.data import pinned
from meshrun.pipeline.job import Job
from meshrun.pipeline.narration import Narrator
from meshrun.pipeline.provenance import describe_run
from meshrun.pipeline.result import write_result
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.sharding.plan import Plan
from meshrun.tracking.courier import Courier
from meshrun.tracking.delivery import Delivery
from meshrun.tracking.store import Store
from meshrun.training.run_folder import RunFolder

_LOCK = ".lock"


class Run:
    """What `start_run` yields. `result` is complete once its block has ended."""

    def __init__(self, workspace: Workspace, folder: RunFolder, data: PreparedData) -> None:
        self.folder = folder
        self.result: dict[str, Any] = {}
        self._workspace, self._data = workspace, data

    def train(self) -> None:
        if self.folder.events.last("compiled"):
            raise MeshrunError(f"{self.folder.path} has been trained in already. Start a new run.")
        log.info("Training in %s", self.folder.path)
        self._work("train", Narrator(self.folder.events).catch_up)

    def evaluate(self) -> float:
        """Score the saved model on the test split, and return its accuracy."""
        from meshrun.reports.mistakes import REPORTS, report_mistakes

        scores = self._work("evaluate")
        report_mistakes(self.folder, self._data)
        self.folder.events.append("evaluated", **scores, files=REPORTS)
        log.info("Test accuracy: %.2f%%", 100 * scores["test_accuracy"])
        return float(scores["test_accuracy"])

    def _work(self, job: str, watch: Callable[[], None] = lambda: None) -> Any:
        config = self.folder.read_record()["experiment"]
        paths = {
            "run": self.folder.path,
            "data": self._data.folder,
            "cache": self._workspace.state("compiled"),
        }
        return run_worker(
            job,
            {name: str(path) for name, path in paths.items()},
            engine=config["engine"],
            accelerator=config["accelerator"],
            log=self.folder.worker_log,
            watch=watch,
        )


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
def start_run(
    job: Job,
    data: PreparedData,
    hardware: Hardware,
    plan: Plan,
    *,
    out: Path | None = None,
    tags: Mapping[str, str] = {},
    on_tracked: Callable[[str], None] | None = None,
) -> Iterator[Run]:
    """A new run, tracked in MLflow. It ends FINISHED, FAILED or KILLED, as the block does.

    `on_tracked` is called, from another thread, with the run's address once MLflow has it.
    """
    from meshrun.reports.plan_picture import draw_plan

    store = Store(job.workspace)  # refuses a bad address while nothing is written yet
    record = describe_run(job, data, hardware, plan, tags)
    folder = RunFolder(Path(out).absolute() if out else job.workspace.runs / record["name"])
    check_free(folder.path)
    with claim(folder):
        check_free(folder.path)  # again, now that nobody else can take it
        write_json(folder.plan, plan.to_json())
        draw_plan(plan, folder.path / "plan.png")
        folder.events.path.touch()
        write_json(folder.record, record)
        with _tracked(job.workspace, store, folder, data, on_tracked) as run:
            yield run


@contextmanager
def reopen_run(workspace: Workspace, folder: RunFolder, data: PreparedData) -> Iterator[Run]:
    """Go on with a run that another process began, as DVC's stages do."""
    if folder.read_record()["data"]["fingerprint"] != data.fingerprint:
        raise InputError(
            f"{folder.path} was trained on other data than {data.folder} now holds. "
            "Run `dvc repro` to train it again."
        )
    with claim(folder), _tracked(workspace, Store(workspace), folder, data) as run:
        yield run


@contextmanager
def _tracked(
    workspace: Workspace,
    store: Store,
    folder: RunFolder,
    data: PreparedData,
    on_tracked: Callable[[str], None] | None = None,
) -> Iterator[Run]:
    delivery = Delivery(store, folder)
    folder.events.append("status", status="RUNNING", version=folder.read_record()["version"])
    courier = Courier(delivery, on_tracked)
    try:
        with pinned(workspace, data) as kept:
            run = Run(workspace, folder, kept)
            yield run
    except Exception as error:
        known = isinstance(error, MeshrunError)
        end_run(folder, "FAILED", str(error) if known else f"{type(error).__name__}: {error}")
        raise
    except BaseException as error:
        end_run(folder, "KILLED", f"interrupted by {_interruption(error)}")
        raise
    else:
        end_run(folder, "FINISHED")
    finally:
        try:
            courier.close()
        finally:
            result = write_result(folder, delivery)
    run.result = result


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
