"""Gradient accumulation: a step whose batch goes through the devices in microbatches."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from meshrun.engines.interface import Array, Batch, Clock, Engine, Program, Shards, State
from meshrun.models.interface import Variable
from meshrun.sharding.plan import Spec
from meshrun.training.program import divisor

Trainable = Sequence[tuple[Variable, Spec]]


def zero_sums(engine: Engine, trainable: Trainable, scalars: int) -> list[Array]:
    """One for each variable, sharded as it is, and then so many scalars."""
    sums = [engine.place(np.zeros(v.shape, v.dtype), spec) for v, spec in trainable]
    return sums + [engine.place(np.zeros((), "float32"), []) for _ in range(scalars)]


class Accumulating:
    """One program serves every microbatch. The last applies the gradient of the whole batch.

    Its slots are those of `inner`; then, for each trainable variable, the microbatches' gradients
    times their weights, summed; then the sum of those weights, and the number of microbatches so
    far. Between steps the added slots are zero, so no checkpoint has them.
    """

    def __init__(self, inner: Program, microbatches: int) -> None:
        self._inner, self._microbatches = inner, microbatches
        self.loss = inner.loss

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        own = len(state.slots) - len(gradients) - 2
        slots, (*sums, weight, count) = state.slots[:own], state.slots[own:]
        sums = [total + each * figures[1] for total, each in zip(sums, gradients, strict=True)]
        weight, last = weight + figures[1], ops.equal(count, self._microbatches - 1)
        means = [total / divisor(weight) for total in sums]
        new, more = self._inner.update(state._replace(slots=slots), means, figures, clock, shards)
        if more.shape != figures.shape:  # the update's own figures count once
            added = more[figures.shape[0] :]
            figures = ops.concatenate([figures, ops.where(last, added, ops.zeros_like(added))])

        def chosen(if_last: Sequence[Array], otherwise: Sequence[Array]) -> list[Array]:
            return [ops.where(last, a, b) for a, b in zip(if_last, otherwise, strict=True)]

        kept = [*sums, weight, count + 1]
        return State(
            chosen(new.trainable, state.trainable),
            state.non_trainable,
            chosen([*new.slots, *map(ops.zeros_like, kept)], [*slots, *kept]),
        ), figures


class Stepper:
    """The compiled step. It returns the new state, and each microbatch's figures."""

    def __init__(
        self,
        engine: Engine,
        program: Program,
        inputs: tuple[State, Sequence[Batch], Clock],
        trainable: Trainable,
    ) -> None:
        state, microbatches, clock = inputs
        self._sums: list[Array] = []
        if len(microbatches) > 1:
            program = Accumulating(program, len(microbatches))
            self._sums = zero_sums(engine, trainable, scalars=2)
        extended = state._replace(slots=state.slots + self._sums)
        self._step = engine.compile_step(program, extended, microbatches[0], clock)

    def __call__(
        self, state: State, microbatches: Sequence[Batch], clock: Clock
    ) -> tuple[State, list[Array]]:
        own, figures = len(state.slots), []
        state = state._replace(slots=state.slots + self._sums)
        for batch in microbatches:
            state, of_batch = self._step(state, batch, clock)
            figures.append(of_batch)
        self._sums = state.slots[own:]
        return state._replace(slots=state.slots[:own]), figures
