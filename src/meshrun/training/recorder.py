"""Turns the steps' results into events. On an asynchronous engine, a thread waits for them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from meshrun.engines.interface import Array, Engine
from meshrun.errors import DivergedError
from meshrun.formats.event_log import EventLog
from meshrun.formats.events import StepEnded
from meshrun.training.meter import DeviceRates, Meter

T = TypeVar("T")
# How far the loop may run ahead of the devices. It bounds the batches held in memory.
STEPS_IN_FLIGHT = 8
_SLOW_SECONDS = 0.5  # slower steps gain nothing from a queue, which would delay a stop
# Events are written several at a time: after a step the CPU's caches are cold, and that is most
# of the cost of a write.
_MOST_HELD, _HELD_SECONDS = 8, 0.25


class _Ended(NamedTuple):
    step: int
    learning_rate: float
    figures: list[Array]  # on the host, if they had to be waited for
    fetching: tuple[float, float]
    at: float  # by `time.perf_counter`


def diverged(what: str, value: float, step: int) -> DivergedError:
    return DivergedError(
        f"{what} became {'NaN' if math.isnan(value) else 'infinite'} at step {step}. "
        "Lower optimizer.learning_rate."
    )


def ratios(figures: Sequence[float]) -> list[float]:
    """Each metric, from its sum and its weight."""
    return [
        total / (weight or 1) for total, weight in zip(figures[::2], figures[1::2], strict=True)
    ]


class Recorder:
    def __init__(
        self,
        engine: Engine,
        events: EventLog,
        metrics: Sequence[str],
        batch_size: int,
        log_every: int,
        last_step: int,
        steps_per_epoch: int,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._engine, self.events, self._on_step = engine, events, on_step
        self._log_every, self._last_step = log_every, last_step
        self._steps_per_epoch = steps_per_epoch
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._pending: deque[Future[None]] = deque()
        self._held: list[_Ended] = []
        self._written_at, self._failed = -math.inf, False
        self._fetching = (0.0, 0.0)
        self._metrics, self._batch_size = metrics, batch_size
        self.meter = Meter(batch_size)

    def begin(self, began: float, sums: Sequence[float] = ()) -> None:
        """For the steps up to a validation. At first `began` is before compiling.

        `sums` are those of a checkpoint that was made among them.
        """
        self._rates = DeviceRates(self._batch_size / len(self._engine.device_names), began)
        self._sums = list(sums[1:]) or [0.0] * len(self._metrics)
        self._steps = self._steps_before = int(sums[0]) if sums else 0
        self.meter.resume(time.perf_counter())

    def watching(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield `batches`, and record how long the loop waits for each."""
        asked = time.perf_counter()
        for batch in batches:
            self._fetching = (asked, time.perf_counter())
            yield batch
            asked = time.perf_counter()

    def add(self, step: int, learning_rate: float, figures: list[Array]) -> None:
        if not self._engine.runs_ahead:  # waking the thread would only hold up the next step
            return self._hold(step, learning_rate, figures, self._fetching)
        self._pending.append(
            self._thread.submit(self._await, step, learning_rate, figures, self._fetching)
        )
        self._wait_until(1 if self.meter.latest > _SLOW_SECONDS else STEPS_IN_FLIGHT)

    def drain(self) -> list[float]:
        """Wait for every step. Returns the steps since `begin`, and each metric's sum over them."""
        self._wait_until(0)
        self._write()
        return [self._steps, *self._sums]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block between two steps out of the measured training time."""
        self.drain()
        started = time.perf_counter()
        yield
        self.meter.skip(time.perf_counter() - started)

    def means(self) -> dict[str, float]:
        steps, *sums = self.drain()
        return {f"train_{name}": x / steps for name, x in zip(self._metrics, sums, strict=True)}

    def _wait_until(self, in_flight: int) -> None:
        while self._pending and (len(self._pending) > in_flight or self._pending[0].done()):
            self._pending.popleft().result()

    def _await(
        self, step: int, learning_rate: float, figures: list[Array], fetching: tuple[float, float]
    ) -> None:
        self._hold(step, learning_rate, list(map(self._engine.fetch, figures)), fetching)

    def _hold(
        self, step: int, learning_rate: float, figures: list[Array], fetching: tuple[float, float]
    ) -> None:
        self._on_step()
        self._held.append(_Ended(step, learning_rate, figures, fetching, time.perf_counter()))
        if len(self._held) == _MOST_HELD or self._held[-1].at - self._written_at > _HELD_SECONDS:
            self._write()

    def _write(self) -> None:
        held, self._held = self._held, []
        if self._failed or not held:
            return
        self._failed = True  # until these are written, so that a failure leaves no gap in the log
        self._written_at = held[-1].at
        events: list[StepEnded] = []
        clocks_apart = time.time() - time.perf_counter()
        for ended in held:
            events.append(event := self._measured(ended, round(ended.at + clocks_apart, 3)))
            figures = {"loss": event.loss or 0, **event.scores}
            for name in (name for name, value in figures.items() if not math.isfinite(value)):
                no_speed = dict[str, Any](throughput=None, rate=None, global_rate=None)
                events[-1] = replace(event, loss=None, scores={}, **no_speed)
                self.events.append(*events)
                raise diverged(f"the {name.replace('_', ' ')}", figures[name], ended.step)
        self.events.append(*events)
        self._failed = False

    def _measured(self, ended: _Ended, moment: float) -> StepEnded:
        engine, step = self._engine, ended.step
        on_host = ended.figures if engine.runs_ahead else map(engine.fetch, ended.figures)
        microbatches = [each.tolist() for each in on_host]
        values = ratios([sum(column) for column in zip_longest(*microbatches, fillvalue=0)])
        self.meter.step_ended(ended.at, ended.fetching)
        self._steps += 1
        self._sums = [total + value for total, value in zip(self._sums, values, strict=True)]
        speed: dict[str, Any] = {}
        if step == 1 or step % self._log_every == 0 or step == self._last_step:
            throughput, done = self.meter.lap(), self._steps - self._steps_before
            speed = self._rates.lap(throughput / self._batch_size, done, ended.at)
            speed["throughput"] = throughput
        return StepEnded(
            time=moment,
            step=step,
            loss=values[0],
            epoch=math.ceil(step / self._steps_per_epoch),
            learning_rate=ended.learning_rate,
            scores=dict(zip(self._metrics[1:], values[1:], strict=True)),
            **speed,
        )
