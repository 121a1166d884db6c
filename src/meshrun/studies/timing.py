"""A round of `meshrun regress`: a new process for each side, and the same steps timed in both."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from meshrun.files import remove
from meshrun.launch.channel import Channel
from meshrun.launch.memory import MemoryPeak
from meshrun.runs.run import Run

# By whether the sides take turns. A shared CPU's speed changes within a second, so its bursts are
# short. On an accelerator the sides run one after the other, and each pause would empty its queue.
_BURST_SECONDS = {True: 0.08, False: 0.75}
_SECONDS_A_SIDE = 2.5
_LEAST_BURSTS = 4
_COLD_ROUNDS = 3  # later ones on a CPU reuse what was compiled, and measure only the steps


@dataclass
class Timing:
    """What has been measured of one worker. Unless it compiles `cold`, only its speed counts."""

    batch_size: int
    tokens_a_row: float | None  # None for images
    cold: bool = True
    compile_seconds: float = 0.0
    seconds: float = 0.0
    steps: int = 0
    memory: MemoryPeak = field(default_factory=MemoryPeak)
    device_memory: int | None = None
    running: bool = False

    def watch(self, process_id: int) -> None:
        if self.cold and not self.running:  # sampling would slow the timed steps
            self.memory.sample(process_id)

    def figures(self) -> dict[str, float]:
        costs = {
            "compile_seconds": self.compile_seconds,
            "peak_memory_bytes": self.memory.bytes,
            "peak_device_memory_bytes": self.device_memory,
        }
        speed = {"images_per_second": self.steps * self.batch_size / self.seconds}
        if self.tokens_a_row:
            speed["tokens_per_second"] = speed["images_per_second"] * self.tokens_a_row
        return speed | {name: value for name, value in costs.items() if value and self.cold}


class PairedTimer:
    def __init__(self, runs: Mapping[str, Run], scratch: Path) -> None:
        self._runs, self._scratch = runs, scratch
        self._plans = {name: run.folder.read_plan() for name, run in runs.items()}
        # An accelerator has room for one process. On a CPU both wait, and take turns.
        self.interleaved = all(plan.accelerator == "cpu" for plan in self._plans.values())
        # The first warm-up sets these: steps of a warm-up, steps of a burst, and bursts of a round.
        self._warm_up_steps = self._burst = self._bursts = 0

    def round(self, number: int) -> dict[str, dict[str, float]]:
        """Each side's figures. The side that goes first changes with `number`."""
        order = list(self._runs)[:: 1 if number % 2 else -1]
        # A GPU's compiler tunes by timing, so each compilation may give other kernels.
        cold = number <= _COLD_ROUNDS or not self.interleaved
        timings = {
            name: Timing(self._plans[name].batch_size, run.tokens_a_row, cold)
            for name, run in self._runs.items()
        }
        for together in [order] if self.interleaved else [[name] for name in order]:
            with ExitStack() as stack:
                sides = [
                    (stack.enter_context(self._worker(name, timings[name])), timings[name])
                    for name in together
                ]
                self._time(sides)
        return {name: timing.figures() for name, timing in timings.items()}

    def _worker(self, name: str, timing: Timing) -> AbstractContextManager[Channel]:
        cache = self._scratch / name
        if timing.cold:
            remove(cache)
        return self._runs[name].time(timing.watch, cache)

    def _time(self, sides: Sequence[tuple[Channel, Timing]]) -> None:
        for worker, _ in sides:
            worker.wait_for_worker()
        for worker, timing in sides:
            timing.compile_seconds = worker.ask({})["seconds"]
            self._warm_up(worker)
        for _, timing in sides:
            timing.running = True
        for turn in range(self._bursts):
            for worker, timing in sides[:: -1 if turn % 2 else 1]:  # A B B A cancels a drift
                answer = worker.ask({"steps": self._burst})
                timing.seconds += answer["seconds"]
                timing.steps += self._burst
                timing.device_memory = answer["device_memory"]

    def _warm_up(self, worker: Channel) -> None:
        """Both sides take the same steps here too, so that they go on from the same place."""
        worker.ask({"steps": 2})
        if self._burst:
            worker.ask({"steps": self._warm_up_steps})
            return
        steps, wanted = 2, _BURST_SECONDS[self.interleaved]
        while True:
            seconds = worker.ask({"steps": steps})["seconds"]
            self._warm_up_steps += steps
            if seconds >= 0.2:
                break
            steps *= 2
        self._burst = max(2, round(steps * wanted / seconds))
        pairs = _SECONDS_A_SIDE / (2 * self._burst * seconds / steps)
        self._bursts = max(_LEAST_BURSTS, 2 * math.ceil(pairs))
