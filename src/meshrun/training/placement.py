"""Put state on the devices as the plan says, and check that it got there."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Engine, State
from meshrun.errors import MeshrunError
from meshrun.models.derived import DerivedModel
from meshrun.sharding import tiles
from meshrun.sharding.plan import Plan, format_shape


class Placement:
    def __init__(self, engine: Engine, plan: Plan, model: DerivedModel, slots: int = 0) -> None:
        """`slots` is how many the optimizer keeps for each trainable variable."""
        self._engine, self._plan = engine, plan
        self._planned = {variable.path: variable for variable in plan.variables}
        slot_owners = [variable for variable in model.trainable for _ in range(slots)]
        self._variables = State(model.trainable, model.non_trainable, slot_owners)

    def place(self, value_of: Callable[[keras.Variable], NDArray[Any]]) -> State:
        """One variable at a time, so the host never holds the model. Slots start at zero."""

        def zeros(variable: keras.Variable) -> NDArray[Any]:
            return np.zeros(variable.shape, variable.dtype)

        state = State._make(
            [self._engine.place(make(v), self._planned[v.path].spec) for v in variables]
            for variables, make in zip(self._variables, (value_of, value_of, zeros), strict=True)
        )
        self.check(state)
        return state

    def check(self, state: State) -> None:
        for kind, variables, arrays in zip(State._fields, self._variables, state, strict=True):
            for variable, array in zip(variables, arrays, strict=True):
                planned = self._planned[variable.path].shard_shape
                self._shards(f"{variable.path} ({kind})", array, planned)

    def check_batch(self, fed: Batch, source: Batch) -> None:
        """Each device must hold its own examples, and their labels."""
        for name, array, value in zip(Batch._fields, fed, source, strict=True):
            parts = [
                value[part] for part in tiles.slices(self._plan, self._plan.batch_spec, value.shape)
            ]
            shards = self._shards(f"the batch's {name}", array, list(parts[0].shape))
            for device, shard, part in zip(self._engine.device_names, shards, parts, strict=True):
                if not np.array_equal(self._engine.fetch(shard), part):
                    raise MeshrunError(f"{device} holds other {name} than the plan gives it.")

    def _shards(self, name: str, array: Array, planned: list[int]) -> list[Array]:
        shards = self._engine.shards(array)
        if len(shards) != self._plan.devices:
            raise MeshrunError(
                f"{name} lies on {len(shards)} of the plan's {self._plan.devices} devices."
            )
        for found in (list(shard.shape) for shard in shards):
            if found != planned:
                raise MeshrunError(
                    f"{name} lies in shards of {format_shape(found)}, "
                    f"and the plan says {format_shape(planned)}."
                )
        return shards

    def weights(self, state: State) -> dict[str, NDArray[Any]]:
        variables = self._variables.trainable + self._variables.non_trainable
        arrays = state.trainable + state.non_trainable
        return {v.path: self._engine.fetch(a) for v, a in zip(variables, arrays, strict=True)}
