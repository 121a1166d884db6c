"""What a run's steps are made from: its first state, each step's inputs, and the compiled step."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from meshrun.engines.interface import Batch, Clock, Engine, Program, State
from meshrun.formats.checkpoints import Checkpoint
from meshrun.formats.record import Settings
from meshrun.lazy import Lazy, Value
from meshrun.models.interface import Variable
from meshrun.sharding.plan import Plan
from meshrun.training.accumulation import Stepper
from meshrun.training.averaging import Averaging, share_in_average
from meshrun.training.batches import Epoch, rows_in
from meshrun.training.components import Components
from meshrun.training.lengths import group_count, grouped
from meshrun.training.optimizers import Numbers, Optimizer
from meshrun.training.placement import Placement
from meshrun.training.program import StepProgram
from meshrun.training.schedule import rate_factor

_STEPS_SURVEYED = 200  # their lengths are compiled beforehand, and a rarer one when it comes


class Setup:
    def __init__(
        self, engine: Engine, plan: Plan, settings: Settings, components: Components
    ) -> None:
        self._engine, self._plan, self._settings = engine, plan, settings
        self._model, self._objective, self._train, self._validation, self._trunk = components[:5]
        kernels = engine.kernels() if settings.rewrites else {}
        self._optimizer = Optimizer(
            settings.optimizer, self._model.trainable, components.output_axis, kernels.get("adam")
        )
        self._text = components.text
        # Those to which padded batches are cut, if there is a choice.
        lengths = self._model.lengths if self._text and settings.rewrites else []
        self._lengths = lengths if len(lengths) > 1 else []
        examples = rows_in(self._train)
        self._steps_per_epoch = settings.steps_per_epoch(examples)
        self._total_steps = settings.total_steps(examples)
        self._last_step = settings.last_step(examples)
        self._placement = Placement(engine, plan, self._model, training=True)
        epoch = partial(Epoch, self._train, plan.batch_size, settings.seed, repeat=settings.repeat)
        self._epochs = lru_cache(1)(epoch)

    def _placed(self, saved: Checkpoint | None = None) -> tuple[State, list[Batch], Clock]:
        """The initial state and the first step's inputs, on the devices."""
        state = self._placement.place(self._initial_value, saved)
        microbatches, clock = self._inputs(1)
        self._placement.check_batch(microbatches[0], self._microbatches(1)[0])
        return state, microbatches, clock

    def _compiled(self, state: State, microbatches: list[Batch], clock: Clock) -> Stepper:
        engine, program = self._engine, self._program()
        specs = {variable.path: variable.spec for variable in self._plan.variables}
        trainable = [(variable, specs[variable.path]) for variable in self._model.trainable]
        padded = self._objective.inputs[0] if self._lengths else None
        stepper = Stepper(engine, program, len(microbatches), trainable, padded)
        if not padded:
            for last in (False, True)[-len(microbatches) :]:
                stepper.compiled(state, microbatches[0], clock, last)
            return stepper
        steps = range(1, min(self._last_step, _STEPS_SURVEYED) + 1)
        needed = {
            (number == len(microbatches), batch[padded].shape[1]): batch
            for step in steps
            for number, batch in enumerate(self._microbatches(step), 1)
        }
        for (last, _), batch in needed.items():
            stepper.compiled(state, self._fed(batch), clock, last)
        return stepper

    def _program(self) -> Program:
        mean, averaged = self._engine.mean_over_replicas, self._placement.averaged
        program = StepProgram(self._model, self._objective, self._optimizer, mean)
        return Averaging(program, averaged) if averaged else program

    def _initial_value(self, variable: Variable) -> Value:
        """With several processes it is lazy, so that each creates only its own shards."""
        value = partial(self._model.initial_value, variable)
        return Lazy(tuple(variable.shape), value) if self._plan.processes > 1 else value()

    def _epoch_of(self, step: int) -> int:
        return max(1, math.ceil(step / self._steps_per_epoch))

    def _learning_rate(self, step: int) -> float:
        settings = self._settings
        factor = rate_factor(settings.schedule, step - 1, self._steps_per_epoch, self._total_steps)
        return float(settings.optimizer["learning_rate"] * factor)

    def _microbatch(self, step: int, number: int, count: int) -> dict[str, Any]:
        lazy = self._plan.processes > 1 and not self._text  # rows of ids are small
        epoch = self._epochs(self._epoch_of(step))
        batch = epoch.batch(step, lazy=lazy, microbatch=number, microbatches=count)
        return self._text.completed(batch) if self._text else batch

    def _microbatches(self, step: int) -> Sequence[Mapping[str, Value]]:
        plan = self._plan
        if self._lengths:
            (field,), size = self._objective.inputs, plan.batch_size // group_count(plan)
            return grouped(self._microbatch(step, 0, 1), field, self._lengths, size)
        return [self._microbatch(step, n, plan.accumulate) for n in range(plan.accumulate)]

    def _fed(self, batch: Mapping[str, Value]) -> Batch:
        return {name: self._engine.feed(x, self._plan.batch_spec) for name, x in batch.items()}

    def _inputs(self, step: int) -> tuple[list[Batch], Clock]:
        feed, average = self._engine.feed, self._settings.average
        numbers = Numbers.packed(
            self._settings.optimizer,
            learning_rate=self._learning_rate(step),
            share_in_average=share_in_average(average, step) if average else 0,
        )
        return (
            list(map(self._fed, self._microbatches(step))),
            Clock(feed(np.array(step - 1, "int32"), []), feed(numbers, [])),
        )
