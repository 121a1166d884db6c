"""A step whose microbatches have several lengths, each with a compiled program of its own."""

from collections.abc import Callable, Sequence

from keras import ops

from meshrun.engines.interface import Array, Batch, Clock, Engine, Program, Shards, State, Step
from meshrun.training.accumulation import Trainable, zero_sums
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


class LengthStepper:
    """As `Stepper`. Only the last microbatch's figures have those that the update adds."""

    def __init__(
        self, engine: Engine, program: Program, field: str, microbatches: int, trainable: Trainable
    ) -> None:
        """The lengths are those of this `field`."""
        self._engine, self._field = engine, field
        self._sums = zero_sums(engine, trainable, scalars=1) if microbatches > 1 else []
        self._programs: dict[bool, Program] = {False: _Summing(program), True: _Applying(program)}
        self._whole = program
        self._steps: dict[tuple[bool, int], Step] = {}
        self.before_compiling: Callable[[], None] = lambda: None
        self.traced_length = 0  # of the latest program

    def compiled(self, state: State, batch: Batch, clock: Clock, last: bool) -> Step:
        key = last, int(self._engine.shards(batch[self._field])[0].shape[1])
        if key not in self._steps:
            self.before_compiling()
            program = self._programs[last] if self._sums else self._whole
            given = self._with_sums(state, last)
            self._steps[key] = self._engine.compile_step(program, given, batch, clock)
            self.traced_length = key[1]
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
