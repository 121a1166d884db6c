"""Run a function on every example exactly once, whatever the batch size and the devices."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Engine, Forward, State
from meshrun.lazy import Lazy, Part
from meshrun.models.interface import Model
from meshrun.objectives.interface import Arrays, Objective
from meshrun.sharding.plan import Layout
from meshrun.threads import prefetched
from meshrun.training.batches import rows_in
from meshrun.training.lengths import grouped, longest_first

_SORTED_BATCHES = 128


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...


def outputs_of(model: Model, inputs: Sequence[str]) -> Forward:
    """The model's forward pass in inference mode, on these fields of a batch."""

    def forward(trainable: list[Array], others: list[Array], batch: Batch) -> Array:
        given = [batch[name] for name in inputs]
        return model.apply((trainable, others), given, None, training=False).value

    return forward


def summaries_of(model: Model, objective: Objective) -> Forward:
    outputs = outputs_of(model, objective.inputs)
    return lambda ours, others, batch: objective.summary(outputs(ours, others, batch), batch)


class Scorer:
    def __init__(
        self,
        engine: Engine,
        layout: Layout,
        forward: Forward,
        state: State,
        fields: Mapping[str, Rows],
        lengths: Sequence[int] = (),
    ) -> None:
        """With `lengths`, the first field has padded rows, and each batch is cut to one of them."""
        self._engine, self._layout, self._fields = engine, layout, fields
        self._forward, self._compiled = forward, dict[int, Forward]()
        self.before_compiling: Callable[[], None] = lambda: None
        self._lengths = lengths if len(lengths) > 1 else ()
        for rows, length in self._groups(self._window(0)) if self._lengths else [(fields, 0)]:
            if length not in self._compiled:
                self._at(length, state, self._batch(rows, 0))

    def of(self, fields: Mapping[str, Rows]) -> "Scorer":
        """The same compiled function, for other examples of the same shape."""
        other = copy.copy(self)
        other._fields = fields
        return other

    def _at(self, length: int, state: State, batch: Batch) -> Forward:
        if length not in self._compiled:
            self.before_compiling()
            self._compiled[length] = self._engine.compile_forward(self._forward, state, batch)
        return self._compiled[length]

    def _window(self, start: int) -> Arrays:
        stop = start + _SORTED_BATCHES * self._layout.batch_at_once
        return {name: field[start:stop] for name, field in self._fields.items()}

    def _groups(self, window: Arrays) -> list[tuple[Mapping[str, Rows], int]]:
        field = next(iter(window))
        groups = grouped(window, field, self._lengths, self._layout.batch_at_once)
        return [(rows, rows[field].shape[1]) for rows in groups]

    def _batch(self, fields: Mapping[str, Rows], start: int) -> Batch:
        return {name: self._fed(field, start) for name, field in fields.items()}

    def _fed(self, field: Rows, start: int) -> Array:
        def read(part: Part) -> NDArray[Any]:
            rows = field[start + part[0].start : start + part[0].stop]
            missing = part[0].stop - part[0].start - len(rows)
            return np.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1))

        size, spec = self._layout.batch_at_once, self._layout.batch_spec
        if self._layout.processes == 1:
            return self._engine.feed(read((slice(0, size),)), spec)
        return self._engine.feed(Lazy((size, *field[:1].shape[1:]), read), spec)

    def outputs(self, state: State) -> Iterator[NDArray[Any]]:
        """In the examples' order, a batch at a time, without the rows that fill the last."""
        if self._lengths:
            return self._sorted_outputs(state)
        fields, count = self._fields, rows_in(self._fields)
        starts = range(0, count, self._layout.batch_at_once)
        batches = zip(starts, prefetched(partial(self._batch, fields), starts), strict=True)
        return (self._run(0, state, batch)[: count - start] for start, batch in batches)

    def _sorted_outputs(self, state: State) -> Iterator[NDArray[Any]]:
        """A window's outputs come at its end. Each batch before that yields no rows, so that the
        caller can tell that work goes on."""
        for start in range(0, rows_in(self._fields), _SORTED_BATCHES * self._layout.batch_at_once):
            window, parts = self._window(start), []
            for rows, length in self._groups(window):
                parts.append(self._run(length, state, self._batch(rows, 0))[: rows_in(rows)])
                yield parts[-1][:0]
            yield np.concatenate(parts)[np.argsort(longest_first(window, next(iter(window))))]

    def _run(self, length: int, state: State, batch: Batch) -> NDArray[Any]:
        forward = self._at(length, state, batch)
        return self._engine.fetch(forward(state.trainable, state.non_trainable, batch))


def run_model(
    engine: Engine, layout: Layout, model: Model, state: State, inputs: Mapping[str, Rows]
) -> Iterator[NDArray[Any]]:
    """Compile the model for these inputs, and give its outputs a batch at a time."""
    forward = outputs_of(model, list(inputs))
    return Scorer(engine, layout, forward, state, inputs, model.lengths).outputs(state)
