"""LoRA around any kind of model: some of its weights stay, and a low-rank change to each trains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from meshrun import randomness
from meshrun.lazy import LazyArrays, Part
from meshrun.models.freezing import adapter_paths
from meshrun.models.interface import Model, Output, PlainVariable, Tensor, Variable, Weights


class Transposed(PlainVariable):
    """A weight whose outputs are its last axis, in a model whose others have them first."""


class WithAdapters:
    def __init__(
        self,
        model: Model,
        planned: Mapping[str, Sequence[int]],
        lora: Mapping[str, Any],
        seed: int,
        output_axis: int,
    ) -> None:
        """`planned` has the shape of each path of the plan, and so tells where the adapters are."""
        self._model, self._seed, self._output_axis = model, seed, output_axis
        self._scale = lora.get("alpha", lora["rank"]) / lora["rank"]
        self._adapted = {v.path: v for v in model.trainable if adapter_paths(v.path)[0] in planned}
        self._adapters = {
            path: PlainVariable(path, tuple(planned[path]))
            for adapted in self._adapted
            for path in adapter_paths(adapted)
        }
        rest = (v for v in model.trainable if adapter_paths(v.path)[0] not in planned)
        self.trainable: Sequence[Variable] = [*rest, *self._adapters.values()]
        self.non_trainable: Sequence[Variable] = [*model.non_trainable, *self._adapted.values()]
        self.flops, self.lengths = 0, model.lengths

    def initial_value(self, variable: Variable, part: Part = ()) -> NDArray[Any]:
        """As in peft, A is uniform within 1 / sqrt(inputs), and B is 0."""
        if variable.path not in self._adapters:
            return self._model.initial_value(variable, part)
        key, shape = randomness.key(self._seed, "initial", variable.path), variable.shape
        uniform = randomness.uniform(key, np.arange(shape[0] * shape[1])).reshape(shape)
        bound = shape[1] ** -0.5 if variable.path.endswith("A") else 0
        return np.asarray((2 * uniform[part] * bound - bound), "float32")

    def _merged(self, given: Mapping[str, Tensor], path: str, numbers: Any) -> Tensor:
        """`numbers` is NumPy, or Keras's operations."""
        if (variable := self._adapted.get(path)) is None:
            return given[path]
        a, b = (given[each] for each in adapter_paths(path))
        change = numbers.matmul(b, a) * self._scale
        if self._output_axis or isinstance(variable, Transposed):
            change = numbers.transpose(change)
        return given[path] + numbers.reshape(change, variable.shape)

    def _inner(self, weights: Weights) -> Weights:
        paths = (variable.path for variable in (*self.trainable, *self.non_trainable))
        given = dict(zip(paths, [*weights[0], *weights[1]], strict=True))
        ours, others = (
            [self._merged(given, variable.path, ops) for variable in kind]
            for kind in (self._model.trainable, self._model.non_trainable)
        )
        return ours, others

    def apply(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> Output:
        output = self._model.apply(self._inner(weights), inputs, keys, training)
        self.flops, unchanged = self._model.flops, weights[1][len(output.non_trainable) :]
        return output._replace(non_trainable=[*output.non_trainable, *unchanged])

    def layer_outputs(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> list[tuple[str, Tensor]]:
        return self._model.layer_outputs(self._inner(weights), inputs, keys, training)

    def unsettled(self, weights: Mapping[str, NDArray[Any]], calls: int) -> list[str]:
        return self._model.unsettled(weights, calls)

    def save(self, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
        self._model.save(LazyArrays(weights, lambda name: self._merged(weights, name, np)), path)
