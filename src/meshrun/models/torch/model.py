"""A traced PyTorch module as a `Model`. It needs PyTorch only where that is the engine."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from meshrun import randomness
from meshrun.files import atomic
from meshrun.lazy import Part
from meshrun.models import running_statistics
from meshrun.models.freezing import TRANSPOSED
from meshrun.models.interface import Compiler, Output, PlainVariable, Tensor, Variable, Weights
from meshrun.models.keras.augmentation import augment
from meshrun.models.lora import Transposed
from meshrun.models.torch import training_operations
from meshrun.models.torch.graph import interpreter, stored
from meshrun.models.torch.graph.interpreter import INPUT, Node
from meshrun.models.torch.graph.layouts import is_tensor, plain
from meshrun.models.torch.graph.table import TABLE
from meshrun.models.torch.training_operations import ATTENTION, Draws, is_batch_norm, is_random

_CONVOLUTION = "convolution.default"
_PRODUCTS = {_CONVOLUTION, ATTENTION, *(f"{x}.default" for x in ("linear", "mm", "bmm", "addmm"))}


class Graph(NamedTuple):
    nodes: list[Node]
    output: str
    updates: Mapping[str, str]  # for each buffer that changes, the node of its new value
    input: str = INPUT

    @classmethod
    def from_json(cls, graph: Mapping[str, Any]) -> "Graph":
        return cls([Node(**node) for node in graph["nodes"]], graph["output"], graph["updates"])

    def paths(self) -> set[str]:
        return {node.args[0] for node in self.nodes if node.op == "state"}


class Computing(NamedTuple):
    engine: Compiler
    rewrites: bool = False
    precision: str = "float32"
    on_cpu: bool = True


class GraphModel:
    def __init__(
        self,
        file: stored.ModuleFile,
        training: Graph,
        inference: Graph,
        variables: Sequence[Mapping[str, Any]],
        computing: Computing,
        augmentation: Mapping[str, Any] | None = None,
        *,
        probabilities: bool = False,
    ) -> None:
        """With `probabilities`, it ends in a softmax, as a saved model does."""
        self._file, self._graphs = file, {True: training, False: inference}
        self._by_length = file.graphs_by_length()
        self.lengths: Sequence[int] = list(self._by_length)
        self._computing, self._augmentation = computing, augmentation
        self._probabilities, self.flops = probabilities, 0
        self.variables = [
            (Transposed if each.get(TRANSPOSED) else PlainVariable)(
                each["path"], tuple(each["shape"])
            )
            for each in variables
        ]
        pairs = list(zip(self.variables, variables, strict=True))
        self.trainable: Sequence[Variable] = [v for v, each in pairs if each["trainable"]]
        self.non_trainable: Sequence[Variable] = [v for v, each in pairs if not each["trainable"]]
        kernels = computing.engine.kernels() if computing.rewrites else {}
        self._normalise, self._faster = kernels.get("normalise"), {}
        for name, key in [(_CONVOLUTION, "convolve"), ("max_pool2d.default", "largest")]:
            if key in kernels:
                function = partial(TABLE[name].function, **{key: kernels[key]})
                self._faster[name] = TABLE[name]._replace(function=function)

    def initial_value(self, variable: Variable, part: Part = ()) -> NDArray[Any]:
        return np.asarray(self._file.tensors[variable.path][part])

    def _graph(self, inputs: Sequence[Tensor], training: bool) -> Graph:
        if not self.lengths:
            return self._graphs[training]
        if (length := inputs[0].shape[1]) not in self.lengths:
            raise ValueError(f"the model takes rows of {self.lengths} tokens, and got {length}")
        return Graph.from_json(self._by_length[length]["training" if training else "inference"])

    def apply(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> Output:
        graph = self._graph(inputs, training)
        values = self._values(graph, weights, inputs, keys, training)
        output = plain(values[graph.output])
        if not training:
            return Output(ops.softmax(output) if self._probabilities else output, weights[1])
        new = [
            ops.stop_gradient(ops.cast(plain(values[graph.updates[v.path]]), v.dtype))
            if v.path in graph.updates
            else old
            for v, old in zip(self.non_trainable, weights[1], strict=True)
        ]
        transposed = {v.path for v in self.variables if isinstance(v, Transposed)}
        self.flops = _flops(graph, values, {v.path for v in self.trainable}, transposed)
        return Output(output, new)

    def _values(
        self, graph: Graph, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> dict[str, Any]:
        paths = (variable.path for variable in (*self.trainable, *self.non_trainable))
        given = dict(zip(paths, [*weights[0], *weights[1]], strict=True))
        x = ops.cast(inputs[0], "int32" if self.lengths else "float32")
        if training and self._augmentation:
            change = partial(augment, salt=randomness.key("augment"), **self._augmentation)
            x = self._computing.engine.fused(change)(x, keys)

        def state(path: str) -> Any:
            return given[path] if path in given else self._file.tensors[path]

        return interpreter.run(
            graph.nodes,
            {graph.input: x},
            state,
            partial(self._call, Draws(keys, by_place=bool(self.lengths))),
        )

    def _call(self, draws: Draws, node: Node, args: list[Any], named: dict[str, Any]) -> Any:
        if self._computing.precision != "float32" and self._is_product(node, args):
            args = [
                self._shortened(node, x) if is_tensor(x) and at < 3 else x
                for at, x in enumerate(args)
            ]
        if is_random(node):
            return draws(node, args, named)
        if is_batch_norm(node):
            return training_operations.batch_norm(self._computing.engine, self._normalise, *args)
        if node.op in self._faster:
            return self._faster[node.op](node.dtype, args, named)
        return interpreter.execute(node, args, named)

    def _is_product(self, node: Node, args: list[Any]) -> bool:
        """A rotary embedding's angles are an outer product, and bfloat16 counts only to 256."""
        is_outer = node.op in ("mm.default", "bmm.default") and args[0].shape[-1] == 1
        return node.op in _PRODUCTS and not (self.lengths and is_outer)

    def _shortened(self, node: Node, x: Tensor) -> Tensor:
        """Products take their operands in the shorter type, and all else stays in float32."""
        x = interpreter.typed(x, self._computing.precision)
        # TensorFlow's bfloat16 convolutions are 40 times as slow on a CPU.
        is_slow = self._computing.on_cpu and keras.backend.backend() == "tensorflow"
        return interpreter.typed(x, "float32") if is_slow and node.op == _CONVOLUTION else x

    def layer_outputs(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> list[tuple[str, Tensor]]:
        graph = self._graph(inputs, training)
        values = self._values(graph, weights, inputs, keys, training)
        nodes = [
            node
            for node in graph.nodes
            if node.dtype == "float32" and training_operations.batch_axis(node) == 0
        ]
        return [
            (node.module or "forward", plain(values[node.name]))
            for node, after in zip(nodes, [*nodes[1:], None], strict=True)
            if not after or after.module != node.module
        ]

    def unsettled(self, weights: Mapping[str, NDArray[Any]], calls: int) -> list[str]:
        nodes = {node.name: node for node in self._graphs[True].nodes}
        norms, found = list(filter(is_batch_norm, nodes.values())), []
        for node in norms:
            sources = [nodes[each["node"]] for each in node.args[3:5]]
            if all(source.op == "state" for source in sources):  # its first call of a step
                uses = sum(other.module == node.module for other in norms)
                left, paths = (1 - node.args[6]) ** (calls * uses), [s.args[0] for s in sources]
                start, now = (
                    [each[path] for path in paths] for each in (self._file.tensors, weights)
                )
                if left < 1 and running_statistics.is_unsettled(start, now, left, node.args[7]):
                    found.append(node.module)
        return found

    def save(self, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
        """`weights` may have more than its variables, such as adapters. They are kept too."""
        tensors = {
            name: self._file.tensors[name] for name in self._file.paths if name not in weights
        }
        with atomic(path.with_suffix(".npz")) as draft:
            stored.write(draft, self._file.description, tensors | dict(weights))


def _flops(
    graph: Graph, values: Mapping[str, Any], trainable: set[str], transposed: set[str]
) -> int:
    """Of one example, counted as for a Keras model: the products with weights."""
    total, learning = 0, set[str]()
    turned = {n.name for n in graph.nodes if n.op == "state" and n.args[0] in transposed}
    for node in graph.nodes:
        sources = list(interpreter.sources(node))
        if learning.intersection(sources) or (node.op == "state" and node.args[0] in trainable):
            learning.add(node.name)
        if node.op in (_CONVOLUTION, "linear.default"):
            x, weight = sources[:2]
            is_transposed = node.op == _CONVOLUTION and node.args[6]
            each = math.prod(values[weight].shape[1:])
            passes = 1 + (weight in learning) + (x in learning)
            total += 2 * passes * each * math.prod(values[x if is_transposed else node.name].shape)
        elif node.op in ("mm.default", "addmm.default") and sources[-1] in turned:
            x, weight = sources[-2:]
            passes = 1 + (weight in learning) + (x in learning)
            total += 2 * passes * values[x].shape[0] * math.prod(values[weight].shape)
    return int(total // values[graph.input].shape[0])
