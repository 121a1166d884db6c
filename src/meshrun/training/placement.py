"""Put state on the devices as the plan says, and check that it got there."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Engine, State
from meshrun.errors import MeshrunError
from meshrun.models.derived import DerivedModel
from meshrun.sharding.plan import Plan, format_shape


class Placement:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        model: DerivedModel,
        slot_owners: Sequence[keras.Variable] = (),
    ) -> None:
        self._engine = engine
        self._planned = {variable.path: variable for variable in plan.variables}
        self._variables = State(model.trainable, model.non_trainable, list(slot_owners))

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
                if (found := self._engine.shard_shape(array)) != planned:
                    raise MeshrunError(
                        f"{variable.path} ({kind}) lies in shards of {format_shape(found)}, "
                        f"and the plan says {format_shape(planned)}."
                    )

    def weights(self, state: State) -> dict[str, NDArray[Any]]:
        variables = self._variables.trainable + self._variables.non_trainable
        arrays = state.trainable + state.non_trainable
        return {v.path: self._engine.fetch(a) for v, a in zip(variables, arrays, strict=True)}
