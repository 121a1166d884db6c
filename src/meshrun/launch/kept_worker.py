"""One worker process for several jobs, which then share its imports and its compiling."""

import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshrun.files import link_or_copy, write_json
from meshrun.formats.host_files import read_message
from meshrun.launch.local import WorkerSpec, started_worker

_EARLY = object()  # in place of the engine, which has not been started


class KeptWorker:
    """For runs of one process on this machine. Close it to end the process."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._suits: object = None
        self._log = self._next = Path()

    def start_early(self, spec: WorkerSpec, scratch: Path) -> None:
        """It imports its engine while the run is planned. `scratch` is on the run folder's disk."""
        request = {"job": None, "engine": spec.engine}
        self._start(request, spec, scratch / "reply.json", scratch / "worker.log", _EARLY)

    @contextmanager
    def started(
        self, request: Mapping[str, Any], spec: WorkerSpec, reply: Path, log: Path, engine: object
    ) -> Iterator[subprocess.Popen[bytes]]:
        """As `started_worker`. `engine` is whatever else its engine is started with."""
        if self._process and self._process.poll() is None and self._takes(spec, engine, log):
            awaited, self._suits = self._next, (spec, engine)
            write_json(awaited, self._with_next(request) | {"reply": str(reply)})
        else:
            self._start(request, spec, reply, log, engine)
        assert self._process
        try:
            yield self._process
        finally:
            answer = read_message(reply)
            if not ("result" in answer or answer.get("diverged")):
                self.close()

    def _takes(self, spec: WorkerSpec, engine: object, log: Path) -> bool:
        """A process has one output, so `log` becomes a link to it."""
        if self._suits == (spec, _EARLY):
            with suppress(OSError):  # it exists, or is on another disk
                log.hardlink_to(self._log)
                return True
        if (suits := self._suits == (spec, engine)) and not log.exists():
            link_or_copy(self._log, log)
        return suits

    def _start(
        self, request: Mapping[str, Any], spec: WorkerSpec, reply: Path, log: Path, engine: object
    ) -> None:
        self.close()
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="meshrun-"))
        self._suits, self._log = (spec, engine), log
        worker = started_worker(self._with_next(request), spec, reply, log)
        self._process = self._stack.enter_context(worker)

    def _with_next(self, request: Mapping[str, Any]) -> dict[str, Any]:
        self._next = Path(self._folder, f"{uuid.uuid4().hex}.json")
        return {**request, "next": str(self._next)}

    def dismiss(self) -> None:
        """Have the process ended, without waiting for that."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._suits = None

    def close(self) -> None:
        self._stack.close()
        self._process = None
