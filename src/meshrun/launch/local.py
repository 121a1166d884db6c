"""Run a job in a worker process on this machine."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from meshrun.engines.variables import variables
from meshrun.errors import DiskFullError, DivergedError, InputError, MeshrunError, TransientError
from meshrun.files import write_json
from meshrun.hardware.devices import cpu_cores
from meshrun.process import child_process, tail


class WorkerSpec(NamedTuple):
    engine: str
    accelerator: str = "cpu"
    python: str = sys.executable
    code: Path | None = None  # the folder that a user's own model is imported from
    cwd: Path | None = None
    cores: int | None = None  # its share of the machine's; by default all
    env: Mapping[str, str] = {}
    grace_seconds: float = 10
    remat: bool = False


def run_worker(
    job: str,
    arguments: Mapping[str, Any],
    spec: WorkerSpec,
    log: Path | None = None,
    watch: Callable[[int], None] = lambda process_id: None,
) -> Any:
    """Return the job's result, or raise its error.

    `watch` is called several times a second, with the id of the process that the worker is under.
    """
    with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
        reply, output = Path(scratch, "reply.json"), log or Path(scratch, "worker.log")
        with started_worker({"job": job, "arguments": arguments}, spec, reply, output) as worker:
            while worker.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(0.2)
                watch(worker.pid)
        if not reply.exists():
            raise TransientError(f"{cause_of(worker.returncode)}\n{tail(output)}".strip())
        answer = json.loads(reply.read_bytes())
    if "error" in answer:
        raise error_in(answer, log)
    return answer["result"]


@contextmanager
def started_worker(
    request: Mapping[str, Any], spec: WorkerSpec, reply: Path, log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryDirectory(prefix="meshrun-") as name:
        scratch, file = Path(name), Path(name, "request.json")
        write_json(file, {**request, "code": spec.code and str(spec.code)})
        # -P keeps the workspace's files from shadowing the worker's imports.
        command = [spec.python, "-P", "-m", "meshrun.training.worker", str(file), str(reply)]
        env = variables(spec.engine, spec.accelerator, spec.cores or cpu_cores(), spec.remat)
        env |= spec.env
        env["KERAS_HOME"] = name  # the user's keras.json could change the float type
        if spec.python != sys.executable:
            env["PYTHONPATH"] = _path_with_meshrun(scratch / "source")
        with child_process(
            command, log, env=env, cwd=spec.cwd, grace_seconds=spec.grace_seconds
        ) as worker:
            yield worker


def error_in(answer: Mapping[str, Any], log: Path | None) -> MeshrunError:
    if answer.get("disk_full"):
        return DiskFullError(answer["error"])
    if answer.get("unexpected") and log:
        return MeshrunError(f"the worker failed: {answer['error']}\nIts full output is in {log}.")
    if answer.get("transient"):
        return TransientError(answer["error"])
    if answer.get("diverged"):
        return DivergedError(answer["error"])
    bad_input = answer.get("exit_status") == InputError.exit_status
    return (InputError if bad_input else MeshrunError)(answer["error"])


def _path_with_meshrun(folder: Path) -> str:
    """A PYTHONPATH with this meshrun on it, and none of the packages installed next to it."""
    folder.mkdir()
    (folder / "meshrun").symlink_to(Path(__file__).resolve().parents[1])
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def cause_of(status: int) -> str:
    if status - 128 == signal.SIGKILL:
        return (
            "the worker was ended by SIGKILL. That is how the system reclaims memory: "
            "if nobody sent it, lower batch_size."
        )
    if status - 128 in signal.valid_signals():
        return f"the worker was ended by a signal: {signal.strsignal(status - 128)}."
    return f"the worker ended with status {status} before it had finished."
