"""One candidate's worker, which takes the ordinary steps in bursts."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from meshrun.errors import MeshrunError
from meshrun.progress import size
from meshrun.runs.run import Run
from meshrun.studies.timing import Timing

_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|resource.?exhausted|bad_alloc|MemoryError|allocate memory|\bOOM\b|SIGKILL",
    re.IGNORECASE,
)
_LEAST_FREE_BYTES = 256 << 20  # with less, the OOM killer might end any process


class OutOfTime(MeshrunError):
    pass


class TooLarge(MeshrunError):
    pass


def status_of(error: MeshrunError) -> str:
    if isinstance(error, OutOfTime):
        return "out of time"
    too_large = isinstance(error, TooLarge) or _OUT_OF_MEMORY.search(str(error))
    return "too large" if too_large else "failed"


class Trial:
    def __init__(self, run: Run, deadline: float, memory: int | None) -> None:
        """`memory` is the most that a device may hold. A start-up is aborted at `deadline`."""
        self.run, self._plan = run, run.folder.read_plan()
        self._deadline, self._limit = deadline, memory
        self.timing = Timing(self._plan.batch_size, run.tokens_a_row)

    @contextmanager
    def started(self, cache: Path) -> Iterator[None]:
        """In the block, the worker has compiled and warmed up."""
        timing = self.timing
        # Frozen layers run in each step: caching their features would take a pass over the data.
        with self.run.time(self._watch, cache, features=None) as self._worker:
            timing.compile_seconds = self._worker.ask({})["seconds"]
            answer = self._worker.ask({"steps": 1})
            if answer["seconds"] < 0.2:
                steps = min(1000, round(0.4 / answer["seconds"]))
                answer = self._worker.ask({"steps": steps})
                answer["seconds"] /= steps
            self._step_seconds, timing.device_memory = answer["seconds"], answer["device_memory"]
            timing.running = True
            self._check_memory()
            yield

    def burst(self, seconds: float) -> float:
        """Take steps for about `seconds`, and return the examples a second."""
        steps = max(1, round(seconds / self._step_seconds))
        taken = float(self._worker.ask({"steps": steps})["seconds"])
        self.timing.steps += steps
        self.timing.seconds += taken
        return steps * self._plan.batch_size / taken

    def _watch(self, process_id: int) -> None:
        if self.timing.running:  # sampling would slow the timed steps
            return
        if time.monotonic() > self._deadline:
            raise OutOfTime("the time limit was reached before its steps began.")
        self.timing.memory.sample(process_id)
        self._check_memory()
        if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
            raise TooLarge("this machine's memory ran out.")

    def _check_memory(self) -> None:
        plan, timing = self._plan, self.timing
        on_cpu = plan.accelerator == "cpu"
        held = timing.memory.bytes // plan.devices if on_cpu else timing.device_memory
        if self._limit and held and held > self._limit:
            raise TooLarge(f"a device held {size(held)}, and has {size(self._limit)}.")
