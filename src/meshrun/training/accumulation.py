"""The compiled step. Its batch may go through the devices in microbatches, of several lengths."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from meshrun.engines.interface import Array, Batch, Clock, Engine, Program, Shards, State, Step
from meshrun.models.interface import Variable
from meshrun.sharding.plan import Spec
from meshrun.training.program import divisor


def _added(sums: Sequence[Array], gradients: Sequence[Array], figures: Array) -> list[Array]:
    """`sums` has each variable's gradients times their weights, and then those weights."""
    *totals, weight = sums
    totals = [total + each * figures[1] for total, each in zip(totals, gradients, strict=True)]
    return [*totals, weight + figures[1]]


class _Summing:
    """For all microbatches but the last. Its slots are the sums alone, and it updates nothing."""

    def __init__(self, inner: Program) -> None:
        self.loss = inner.loss

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        return state._replace(slots=_added(state.slots, gradients, figures)), figures


class _Applying:
    """For the last microbatch. Its slots are those of `inner`, and the sums, which it clears."""

    def __init__(self, inner: Program) -> None:
        self._inner, self.loss = inner, inner.loss

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        own = len(state.slots) - len(gradients) - 1
        *totals, weight = sums = _added(state.slots[own:], gradients, figures)
        means = [total / divisor(weight) for total in totals]
        inner = state._replace(slots=state.slots[:own])
        new, figures = self._inner.update(inner, means, figures, clock, shards)
        return new._replace(slots=[*new.slots, *map(ops.zeros_like, sums)]), figures


class Stepper:
    """A call returns the new state, and each microbatch's figures.

    Only the last one's have those that the update adds. Between steps the sums are zero, so no
    checkpoint has them.
    """

    def __init__(
        self,
        engine: Engine,
        program: Program,
        microbatches: int,
        trainable: Sequence[tuple[Variable, Spec]],
        padded: str | None = None,
    ) -> None:
        """Each length of the field `padded` has its own compiled programs."""
        self._engine, self._padded, self._sums = engine, padded, list[Array]()
        self._programs: dict[bool, Program] = {True: program}  # by whether it is the last's
        if microbatches > 1:
            self._programs = {False: _Summing(program), True: _Applying(program)}
            self._sums = [engine.place(np.zeros(v.shape, v.dtype), spec) for v, spec in trainable]
            self._sums.append(engine.place(np.zeros((), "float32"), []))
        self._steps: dict[tuple[bool, int], Step] = {}
        self.before_compiling: Callable[[], None] = lambda: None
        self.traced_length = 0  # of the latest program, if there are several lengths

    def compiled(self, state: State, batch: Batch, clock: Clock, last: bool) -> Step:
        length = int(self._engine.shards(batch[self._padded])[0].shape[1]) if self._padded else 0
        if (key := (last, length)) not in self._steps:
            self.before_compiling()
            given = self._with_sums(state, last)
            self._steps[key] = self._engine.compile_step(self._programs[last], given, batch, clock)
            self.traced_length = length
        return self._steps[key]

    def _with_sums(self, state: State, last: bool) -> State:
        return state._replace(slots=state.slots * last + self._sums)

    def __call__(
        self, state: State, microbatches: Sequence[Batch], clock: Clock
    ) -> tuple[State, list[Array]]:
        figures = []
        for number, batch in enumerate(microbatches, 1):
            last = number == len(microbatches)
            step = self.compiled(state, batch, clock, last)
            new, of_batch = step(self._with_sums(state, last), batch, clock)
            own = len(new.slots) - len(self._sums)
            self._sums = new.slots[own:]
            state = new._replace(slots=new.slots[:own] if last else state.slots)
            figures.append(of_batch)
        return state, figures
