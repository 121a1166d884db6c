"""A run for `meshrun regress` and `tune`: ordinary steps, timed in bursts at the parent's request.

Requests and answers are lines of JSON on a Unix socket. It ends when the parent disconnects.
"""

import json
import socket
import time
from collections import deque

from meshrun.engines.interface import Array, Batch, Clock
from meshrun.threads import prefetched
from meshrun.training.recorder import STEPS_IN_FLIGHT
from meshrun.training.setup import Setup


class Timer(Setup):
    def serve(self, address: str) -> None:
        self._state, self._first_batches, self._first_clock = self._placed()
        self._done = 0
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            for line in connection.makefile():
                request = json.loads(line)
                seconds = self._burst(request["steps"]) if "steps" in request else self._compile()
                answer = {"seconds": seconds, "device_memory": self._engine.peak_memory()}
                connection.sendall(json.dumps(answer).encode() + b"\n")

    def _compile(self) -> float:
        """The time includes the first step, in which some engines do their compiling."""
        started = time.perf_counter()
        inputs = self._first_batches, self._first_clock
        self._step = self._compiled(self._state, *inputs)
        self._state, figures = self._step(self._state, *inputs)
        self._engine.fetch(figures[-1])
        return time.perf_counter() - started

    def _burst(self, count: int) -> float:
        steps = range(self._done, self._done + count)
        self._done += count
        running: deque[Array] = deque()
        started = None
        for microbatches, clock in prefetched(self._inputs_after, steps):
            started = started or time.perf_counter()  # a real run has its first batch prefetched
            self._state, figures = self._step(self._state, microbatches, clock)
            running.append(figures[-1])
            if len(running) > STEPS_IN_FLIGHT:
                self._engine.fetch(running.popleft())
        for pending in running:
            self._engine.fetch(pending)
        assert started
        return time.perf_counter() - started

    def _inputs_after(self, done: int) -> tuple[list[Batch], Clock]:
        """After the experiment's last step, it starts again from the first."""
        return self._inputs(done % self._last_step + 1)
