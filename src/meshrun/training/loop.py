"""The training loop.

A checkpoint holds the state from before any validation that follows its step. So a resumed run
repeats that validation, and one that `stop_at_step` cut short continues as if it had not stopped.
"""

import hashlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Batch, Clock, State
from meshrun.errors import DivergedError
from meshrun.formats.checkpoints import Checkpoint, Position, spooled
from meshrun.formats.event_log import EventLog
from meshrun.formats.events import GRADIENT_NORM, Compiled, EpochEnded, Pruned, Trained
from meshrun.formats.run_folder import RunFolder
from meshrun.threads import prefetched
from meshrun.training.batches import rows_in
from meshrun.training.compilations import Compilation
from meshrun.training.heartbeat import Heartbeat, Stopped
from meshrun.training.host_sync import HostSync
from meshrun.training.placement import final_weights
from meshrun.training.profiler import Profiler
from meshrun.training.recorder import Recorder, diverged
from meshrun.training.saver import Saver
from meshrun.training.scoring import Scorer
from meshrun.training.setup import Setup
from meshrun.training.validation import BestValidation, validate, validation_rows

_MOST_AT_ONCE, _BYTES_AT_ONCE = 16, 4 << 20  # small batches are read several at a time


class Trainer(Setup):
    compilation: Compilation | None = None  # set it to that of an earlier run, to use that again

    def train(
        self,
        folder: RunFolder,
        heartbeat: Heartbeat,
        saved: Checkpoint | None = None,
        needed: Mapping[int, float] = {},
    ) -> None:
        """Host 0 alone writes the events and the model.

        `needed` has, by step, the score without which the run is pruned at that step's validation.
        """
        self._folder, self._heartbeat = folder, heartbeat
        self._events = EventLog(Path(os.devnull)) if heartbeat.host else folder.events
        position = saved.position if saved else Position()
        began, sums = self._begin(saved, position), position.sums
        best, keeps_best = self._best, self._settings.keep == "best"
        period = self._settings.validate_every or self._steps_per_epoch
        last = math.ceil(self._last_step / period)
        for number in range(max(1, math.ceil(position.step / period)), last + 1):
            self._recorder.begin(began, sums)
            step = min(number * period, self._last_step)
            try:
                self._take_steps(range(position.step + 1, step + 1))
                scores = self._validate(position := self._position(step))
            except DivergedError:
                if self._plan.processes == 1:  # whose worker may live on, for a sweep's next trial
                    self._saver.close()
                raise
            improved = best.improved(number, scores)
            if number == last or best.should_stop(number):
                break
            if step in needed and best.is_worse_than(needed[step]):
                self._saver.wait()
                return self._events.append(Pruned(step=step))
            if improved and keeps_best:
                self._kept = spooled(self._placement.kept(self._state), folder.path)
            began, sums = time.perf_counter(), ()

        kept = (best.number, best.scores) if keeps_best else (number, scores)
        stopped_early = step % period == 0 and best.should_stop(number)
        self._finish(position, min(kept[0] * period, step), kept[1], stopped_early)

    def _finish(
        self, position: Position, kept_step: int, scores: Mapping[str, float], stopped_early: bool
    ) -> None:
        self._placement.check(self._state)
        started = time.perf_counter()
        self._save(position)
        self._saver.wait()
        if self._heartbeat.host:
            return
        if self._profiler:
            self._profiler.report(self._saving_seconds, time.perf_counter() - started)
        models = filter(None, [self._model, self._trunk])
        weights = final_weights(self._saver.last(), models, earlier=kept_step < position.step)
        for variable in self._model.trainable:  # a ReLU may turn NaN into 0, and so hide it
            if not np.isfinite(weights[variable.path]).all():
                raise diverged(variable.path, math.nan, kept_step)
        digest, warnings = weights_sha256(weights), self._unsettled(weights, kept_step)
        self._save_model(weights)  # a probe then removes the checkpoint that they are read from
        speed, flops = position.speed, self._traced.flops
        assert speed
        tokens = self._text.mean_length if self._text else None
        if tokens and self._step.traced_length:
            flops = round(flops * tokens / self._step.traced_length)
        self._events.append(
            Trained(
                steps=position.step,
                epochs=position.epoch,
                stopped_early=stopped_early,
                kept_epoch=self._epoch_of(kept_step),
                kept_step=kept_step,
                scores=scores,
                **vars(speed),
                tokens_per_second=tokens and tokens * speed.examples_per_second,
                flops_per_example=flops,
                flops_per_second=flops * speed.examples_per_second,
                weights_sha256=digest,
                peak_device_memory_bytes=self._engine.peak_memory(),
                warnings=warnings,
            )
        )

    def _begin(self, saved: Checkpoint | None, position: Position) -> float:
        """Place the state and compile. Returns the time at which compiling began."""
        engine, plan, settings = self._engine, self._plan, self._settings
        folder, heartbeat = self._folder, self._heartbeat
        self._state, microbatches, clock = self._placed(saved)
        started, reused = time.perf_counter(), bool(self.compilation)
        self.compilation = self.compilation or self._compile(microbatches, clock)
        self._step, scorer, self._traced = self.compilation
        self._scorer = scorer.of(self._validation)
        self._scorer.before_compiling = heartbeat.expect_pause
        self._step.before_compiling = self._pause
        self._events.append(
            Compiled(
                compile_seconds=time.perf_counter() - started,
                devices=plan.devices,
                processes=plan.processes,
                last_step=self._last_step,
                device_names=engine.device_names,
                reused=reused or None,
                tags={"hosts": "; ".join(heartbeat.names)[:5000]} if plan.processes > 1 else {},
            )
        )
        self._before_training(self._state)
        clips = bool(settings.optimizer.get("clip_norm"))
        metrics = [*self._objective.metrics, *[GRADIENT_NORM] * clips]
        sizes = plan.batch_size, settings.log_every, self._last_step, self._steps_per_epoch
        self._recorder = Recorder(engine, self._events, metrics, *sizes, heartbeat.tick)
        self._host_sync = HostSync(engine, plan, heartbeat, self._recorder)
        self._saver = Saver(folder, heartbeat, plan.processes, position.step)
        self._best = BestValidation(settings.monitor, settings.early_stopping, *position.best)
        self._kept = spooled(self._placement.kept(saved), folder.path) if saved else []
        self._earlier_speed = position.speed
        self._profiler, self._saving_seconds = None, 0.0
        steps = range(position.step + 1, self._last_step + 1)
        if settings.profile and steps and not heartbeat.host:
            self._profiler = Profiler(engine, folder.path, self._recorder, heartbeat, steps)
        return started

    def _compile(self, microbatches: list[Batch], clock: Clock) -> Compilation:
        step = self._compiled(self._state, microbatches, clock)
        rows = validation_rows(self._model, self._objective)
        weights = self._placement.validated(self._state)
        scorer = Scorer(self._engine, self._plan, rows, weights, self._validation, self._lengths)
        return Compilation(step, scorer, self._model)

    def _pause(self) -> None:
        self._recorder.drain()  # each step that ends would end the pause
        self._heartbeat.expect_pause()

    def _take_steps(self, steps: range) -> None:
        every = self._settings.checkpoint_every
        batch_bytes = self._plan.batch_size * sum(x[:1].nbytes for x in self._train.values())
        refill = max(1, min(_MOST_AT_ONCE, _BYTES_AT_ONCE // batch_bytes))
        loaded = prefetched(self._inputs, steps, 3 + refill, refill=refill)
        for step, (microbatches, clock) in zip(steps, self._recorder.watching(loaded), strict=True):
            if self._profiler:
                self._profiler.before(step)
            self._state, figures = self._step(self._state, microbatches, clock)
            self._recorder.add(step, self._learning_rate(step), figures)
            if step == 1:
                self._after_first_step(self._state, self._scorer)
            self._saver.raise_failure()
            if self._host_sync.should_stop():
                self._stop(self._position(step))
            self._host_sync.time_hosts(step)
            if every and step % every == 0:
                position, started = self._position(step), time.perf_counter()
                self._save(position)
                self._saving_seconds += time.perf_counter() - started

    def _validate(self, position: Position) -> dict[str, float]:
        """The scores of the steps since the last validation, and those of this one."""

        def rows() -> Iterator[NDArray[Any]]:
            self._heartbeat.expect_pause()
            for batch in self._scorer.outputs(self._placement.validated(self._state)):
                self._heartbeat.tick()
                if self._host_sync.should_stop():
                    self._stop(position)
                yield batch
            self._heartbeat.expect_pause()

        scores, started = self._recorder.means(), time.perf_counter()
        validated, outputs = validate(rows(), self._objective.metrics, position.step)
        scores |= validated
        self._events.append(
            EpochEnded(
                epoch=position.epoch,
                step=position.step,
                scores=scores,
                validation_examples=rows_in(self._validation),
                validation_seconds=time.perf_counter() - started,
                first_outputs=outputs,
                by_step=bool(self._settings.validate_every) or None,
            )
        )
        return scores

    def _position(self, step: int) -> Position:
        sums, epoch = self._recorder.drain(), self._epoch_of(step)
        return Position(
            step=step,
            epoch=epoch,
            examples_of_epoch=(step - (epoch - 1) * self._steps_per_epoch) * self._plan.batch_size,
            sums=sums,
            best=(self._best.number, self._best.scores),
            speed=self._recorder.meter.speed(self._earlier_speed),
        )

    def _save(self, position: Position) -> None:
        if self._saver.is_unsaved(position.step):
            self._heartbeat.expect_pause()
            self._saver.save(position, chain(self._placement.pieces(self._state), self._kept))

    def _stop(self, position: Position) -> None:
        self._save(position)
        self._saver.wait()
        raise Stopped(position.step)

    def _unsettled(self, weights: Mapping[str, NDArray[Any]], steps: int) -> list[str] | None:
        """A warning, if the kept model has had too few steps for its running statistics."""
        if not (layers := self._traced.unsettled(weights, steps * self._plan.accumulate)):
            return None
        others = f" and {len(layers) - 1} more" * (len(layers) > 1)
        return [
            f"After {steps:,} step{'s' * (steps > 1)}, the running statistics of the layer "
            f"{layers[0]}{others} are still far from the data's. Validation and the saved model "
            "use them, and may do much worse than training. Train for more steps, or lower the "
            "layer's momentum in Keras, or raise it in PyTorch."
        ]

    # `Probe` overrides the next three, to record a run's intermediate values.

    def _before_training(self, state: State) -> None:
        pass

    def _after_first_step(self, state: State, scorer: Scorer) -> None:
        pass

    def _save_model(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._model.save(weights, self._folder.model)


def weights_sha256(weights: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for path in sorted(weights):
        value = np.asarray(weights[path], order="C")
        digest.update(f"{path} {value.dtype} {value.shape}\n".encode())
        digest.update(value.data)
    return digest.hexdigest()
