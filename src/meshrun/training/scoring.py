"""Run a function on every example exactly once, whatever the batch size and the devices."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Engine, Forward, State
from meshrun.lazy import Lazy, Part
from meshrun.models.interface import Model
from meshrun.sharding.plan import Layout
from meshrun.threads import prefetched
from meshrun.training.batches import rows_in


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...


def outputs_of(model: Model, inputs: Sequence[str]) -> Forward:
    """The model's forward pass in inference mode, on these fields of a batch."""

    def forward(trainable: list[Array], others: list[Array], batch: Batch) -> Array:
        given = [batch[name] for name in inputs]
        return model.apply((trainable, others), given, None, training=False).value

    return forward


class Scorer:
    def __init__(
        self,
        engine: Engine,
        layout: Layout,
        forward: Forward,
        state: State,
        fields: Mapping[str, Rows],
    ) -> None:
        self._engine, self._layout, self._fields = engine, layout, fields
        self._forward = engine.compile_forward(forward, state, self._batch(fields, 0))

    def of(self, fields: Mapping[str, Rows]) -> "Scorer":
        """The same compiled function, for other examples of the same shape."""
        other = copy.copy(self)
        other._fields = fields
        return other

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
        """A batch at a time, without the padding."""
        fields = self._fields
        count, batches = rows_in(fields), partial(self._batch, fields)
        starts = range(0, count, self._layout.batch_at_once)
        for start, batch in zip(starts, prefetched(batches, starts), strict=True):
            outputs = self._forward(state.trainable, state.non_trainable, batch)
            yield self._engine.fetch(outputs)[: count - start]


def run_model(
    engine: Engine, layout: Layout, model: Model, state: State, inputs: Mapping[str, Rows]
) -> Iterator[NDArray[Any]]:
    """Compile the model for these inputs, and give its outputs a batch at a time."""
    return Scorer(engine, layout, outputs_of(model, list(inputs)), state, inputs).outputs(state)
