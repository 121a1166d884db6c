"""Put state on the devices as the plan says, check that it got there, and copy it back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Engine, State
from meshrun.errors import MeshrunError
from meshrun.formats.checkpoints import Checkpoint, Piece
from meshrun.lazy import Lazy, LazyArrays, Part, Value, bounded, shape_of
from meshrun.models.interface import Model, Variable
from meshrun.sharding import tiles
from meshrun.sharding.plan import Plan, format_shape
from meshrun.training.averaging import averaged_variables, with_averages


def _zeros(variable: Variable) -> Lazy:
    return Lazy(tuple(variable.shape), lambda part: np.zeros(shape_of(part), variable.dtype))


def final_weights(
    last: Checkpoint, models: Iterable[Model], *, earlier: bool
) -> Mapping[str, NDArray[Any]]:
    """By path: the last ones or their average, or those that were kept `earlier`.

    The last checkpoint has every host's shards, and lacks only a frozen trunk.
    """
    owners = {v.path: (m, v) for m in models for v in (*m.trainable, *m.non_trainable)}

    def value(path: str) -> NDArray[Any]:
        model, variable = owners[path]
        kinds = ["kept"] if earlier else ["average", "weights"]
        found = [name for kind in kinds if (name := f"{kind}/{variable.path}") in last]
        return np.asarray(last[found[0]]) if found else model.initial_value(variable)

    return LazyArrays(owners, value)


class Placement:
    def __init__(self, engine: Engine, plan: Plan, model: Model, *, training: bool = False) -> None:
        """In `training`, a state also has the optimizer's slots, and any average."""
        slots = plan.optimizer_slots * training
        averaged = averaged_variables(model) if training and plan.averaged else {}
        self.averaged = list(averaged)
        self._engine, self._plan = engine, plan
        self._planned = {variable.path: variable for variable in plan.variables}
        self._weights = [*model.trainable, *model.non_trainable]
        # For each array of a State, in order: its field, its variable, and its checkpoint name.
        self._entries = [
            *(("trainable", v, f"weights/{v.path}") for v in model.trainable),
            *(("non_trainable", v, f"weights/{v.path}") for v in model.non_trainable),
            *(("slots", v, f"slots/{v.path}/{n}") for v in model.trainable for n in range(slots)),
            *(("slots", v, f"average/{v.path}") for v in averaged.values()),
        ]

    def place(
        self, value_of: Callable[[Variable], Value], saved: Checkpoint | None = None
    ) -> State:
        """One variable at a time, so the host never holds the model. New slots are zero."""
        state = State([], [], [])
        for kind, variable, name in self._entries:
            # A run on cached features saves none of the frozen layers.
            if saved and (name in saved or self._planned[variable.path].trainable):
                value: Value = saved[name]
            else:
                value = _zeros(variable) if kind == "slots" and not saved else value_of(variable)
            spec = self._planned[variable.path].spec
            getattr(state, kind).append(self._engine.place(value, spec))
        self.check(state)
        return state

    def check(self, state: State) -> None:
        for (kind, variable, _), array in zip(self._entries, chain(*state), strict=True):
            planned = self._planned[variable.path].shard_shape
            self._shards(f"{variable.path} ({kind})", array, planned)

    def check_batch(self, fed: Batch, source: Mapping[str, Any]) -> None:
        """Each device must hold its own examples, in every field."""
        for name, array in fed.items():
            value = source[name]
            cuts = tiles.slices(self._plan, self._plan.batch_spec, value.shape)
            parts = [value[cuts[device]] for device in self._engine.held]
            shards = self._shards(f"the batch's {name}", array, list(parts[0].shape))
            for device, shard, part in zip(self._engine.held, shards, parts, strict=True):
                if not np.array_equal(self._engine.fetch(shard), part):
                    where = self._engine.device_names[device]
                    raise MeshrunError(f"{where} holds other {name} than the plan gives it.")

    def _shards(self, name: str, array: Array, planned: list[int]) -> list[Array]:
        shards, wanted = self._engine.shards(array), self._plan.devices // self._plan.processes
        if len(shards) != wanted:
            raise MeshrunError(f"{name} lies on {len(shards)} of the plan's {wanted} devices.")
        for found in (list(shard.shape) for shard in shards):
            if found != planned:
                raise MeshrunError(
                    f"{name} lies in shards of {format_shape(found)}, "
                    f"and the plan says {format_shape(planned)}."
                )
        return shards

    def pieces(self, state: State) -> Iterator[Piece]:
        """What this process is to save, fetched one at a time. The next step may overwrite them."""
        for (_, variable, name), array in zip(self._entries, chain(*state), strict=True):
            yield from self._pieces_of(variable, name, array)

    def validated(self, state: State) -> State:
        """The weights that are validated and saved."""
        return with_averages(state, self.averaged)

    def kept(self, source: State | Checkpoint) -> Iterator[Piece]:
        """This process's part of the best weights: from a state, or as a checkpoint has them."""
        named = {f"kept/{variable.path}": variable for variable in self._weights}
        if isinstance(source, Checkpoint):
            return (
                Piece(name, tuple(variable.shape), part, source[name][part])
                for name, variable in named.items()
                if name in source
                for part in self._ours(variable).values()
            )
        arrays = chain(*self.validated(source))
        return (
            piece
            for (name, variable), array in zip(named.items(), arrays, strict=True)
            for piece in self._pieces_of(variable, name, array)
        )

    def _pieces_of(self, variable: Variable, name: str, array: Array) -> Iterator[Piece]:
        shards = [array] if self._plan.processes == 1 else self._engine.shards(array)
        for at, part in self._ours(variable).items():
            yield Piece(name, tuple(variable.shape), part, self._engine.fetch(shards[at]))

    def _ours(self, variable: Variable) -> dict[int, Part]:
        """The shards that this process saves (it has their first replica), by local device."""
        if self._plan.processes == 1:
            return {0: bounded((), variable.shape)}
        spec = self._planned[variable.path].spec
        firsts = {devices[0] for devices in tiles.holders(self._plan, spec)}
        parts = tiles.slices(self._plan, spec, variable.shape)
        return {
            at: bounded(parts[device], variable.shape)
            for at, device in enumerate(self._engine.held)
            if device in firsts
        }
