"""One worker process for the jobs of several runs, which then share its start and its compiling."""

import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from meshrun.files import link_or_copy, write_json
from meshrun.formats.host_files import read_message
from meshrun.launch.local import WorkerSpec, started_worker


class KeptWorker:
    """For runs of one process on this machine. Close it to end the process."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._suits: object = None
        self._log = self._next = Path()

    @contextmanager
    def started(
        self, request: Mapping[str, Any], spec: WorkerSpec, reply: Path, log: Path, engine: object
    ) -> Iterator[subprocess.Popen[bytes]]:
        """As `started_worker`. `engine` is whatever else its engine is started with."""
        if self._process and self._process.poll() is None and self._suits == (spec, engine):
            if not log.exists():  # a process has one output, so its runs share their log
                link_or_copy(self._log, log)
            awaited = self._next
            write_json(awaited, self._with_next(request) | {"reply": str(reply)})
        else:
            self.close()
            self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="meshrun-"))
            self._suits, self._log = (spec, engine), log
            worker = started_worker(self._with_next(request), spec, reply, log)
            self._process = self._stack.enter_context(worker)
        try:
            yield self._process
        finally:
            answer = read_message(reply)
            if not ("result" in answer or answer.get("diverged")):
                self.close()

    def _with_next(self, request: Mapping[str, Any]) -> dict[str, Any]:
        self._next = Path(self._folder, f"{uuid.uuid4().hex}.json")
        return {**request, "next": str(self._next)}

    def close(self) -> None:
        self._stack.close()
        self._process = None
