"""A traced PyTorch module as a `Model`. It needs PyTorch only where that is the engine."""

import math
from collections import Counter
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
from meshrun.lazy import LazyArrays, Part
from meshrun.models import running_statistics
from meshrun.models.freezing import TRANSPOSED
from meshrun.models.interface import Compiler, Output, PlainVariable, Tensor, Variable, Weights
from meshrun.models.keras.augmentation import augment
from meshrun.models.logits import Logits
from meshrun.models.lora import Transposed
from meshrun.models.torch import blocks, training_operations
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
    remat: bool = False
    defers_logits: bool = False  # `apply` gives `Logits`, where it can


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
        if "attend" in kernels:  # only without dropout, whose masks are each example's own
            self._faster[ATTENTION] = TABLE[ATTENTION]._replace(function=kernels["attend"])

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
        graph, given = self._graph(inputs, training), self._by_path(weights)
        head = self._computing.defers_logits and blocks.head_of(graph.nodes, graph.output)
        results = [head[1] if head else graph.output, *graph.updates.values()]
        nodes = interpreter.needed(graph.nodes, results, graph.input) if head else graph.nodes
        x, recompute = self._input(inputs, keys, training), self._computing.remat and training
        if recompute or self._computing.engine.gathers_by_block:
            values = self._by_block(nodes, {graph.input: x}, results, given, keys, recompute)
        else:
            values = self._run(nodes, {graph.input: x}, given, self._draws(keys))
        output = plain(values[results[0]])
        output = self._logits(*head, output, given) if head else output
        if not training:
            return Output(ops.softmax(output) if self._probabilities else output, weights[1])
        new = [
            ops.stop_gradient(ops.cast(plain(values[graph.updates[v.path]]), v.dtype))
            if v.path in graph.updates
            else old
            for v, old in zip(self.non_trainable, weights[1], strict=True)
        ]
        transposed = {v.path for v in self.variables if isinstance(v, Transposed)}
        self.flops = _flops(graph, x.shape[1:], {v.path for v in self.trainable}, transposed)
        return Output(output, new)

    def _by_path(self, weights: Weights) -> dict[str, Tensor]:
        paths = (variable.path for variable in (*self.trainable, *self.non_trainable))
        return dict(zip(paths, [*weights[0], *weights[1]], strict=True))

    def _input(self, inputs: Sequence[Tensor], keys: Tensor, training: bool) -> Tensor:
        x = ops.cast(inputs[0], "int32" if self.lengths else "float32")
        if training and self._augmentation:
            change = partial(augment, salt=randomness.key("augment"), **self._augmentation)
            x = self._computing.engine.fused(change)(x, keys)
        return x

    def _draws(self, keys: Tensor, made: Counter[str] | None = None) -> Draws:
        return Draws(keys, by_place=bool(self.lengths), made=made)

    def _run(
        self,
        nodes: list[Node],
        known: Mapping[str, Any],
        given: Mapping[str, Tensor],
        draws: Draws,
        batch: int | None = None,
    ) -> dict[str, Any]:
        def state(path: str) -> Any:
            return given[path] if path in given else self._file.tensors[path]

        return interpreter.run(nodes, known, state, partial(self._call, draws), batch)

    def _by_block(
        self,
        nodes: list[Node],
        known: dict[str, Tensor],
        results: list[str],
        given: Mapping[str, Tensor],
        keys: Tensor,
        recompute: bool,
    ) -> dict[str, Any]:
        ((name, x),), made = known.items(), {0: Counter[str]()}
        parts = blocks.cut(nodes, name, given)

        def interpret(at: int, inputs: Any, weights: Any, keys: Tensor) -> dict[str, Any]:
            made[at + 1] = made[at].copy()  # a block draws the same whenever it runs
            return self._run(
                parts[at], inputs, weights, self._draws(keys, made[at + 1]), x.shape[0]
            )

        values = blocks.run(
            self._computing.engine, parts, known, results, given, keys, interpret, recompute
        )
        unchanged = [node for node in nodes if node.op == "state" and node.name in results]
        return values | self._run(unchanged, known, given, self._draws(keys))

    def _logits(
        self, head: list[Node], name: str, features: Tensor, given: Mapping[str, Tensor]
    ) -> Logits:
        paths = [node.args[0] for node in head if node.op == "state" and node.args[0] in given]

        def of(weights: list[Tensor], x: Tensor) -> Tensor:
            nodes, ours = (
                blocks.for_places(head, x.shape[1]),
                dict(zip(paths, weights, strict=True)),
            )
            return plain(self._run(nodes, {name: x}, ours, self._draws(None))[head[-1].name])

        weights, vocabulary = [given[path] for path in paths], (head[-1].shape or [])[-1]
        return Logits(self._computing.engine, of, weights, features, vocabulary)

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
        known = {graph.input: self._input(inputs, keys, training)}
        values = self._run(graph.nodes, known, self._by_path(weights), self._draws(keys))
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
        names = [*(name for name in self._file.paths if name not in weights), *weights]
        tensors = LazyArrays(names, lambda x: (weights if x in weights else self._file.tensors)[x])
        with atomic(path.with_suffix(".npz")) as draft:
            stored.write(draft, self._file.description, tensors)


def _flops(
    graph: Graph, input_shape: Sequence[int], trainable: set[str], transposed: set[str]
) -> int:
    """Of one example, counted as for a Keras model: the products with weights."""
    total, learning = 0, set[str]()
    shapes = {n.name: interpreter.resolved(n.shape, {}, 1) for n in graph.nodes}
    shapes[graph.input] = [1, *input_shape]
    turned = {n.name for n in graph.nodes if n.op == "state" and n.args[0] in transposed}
    for node in graph.nodes:
        sources = list(interpreter.sources(node))
        if learning.intersection(sources) or (node.op == "state" and node.args[0] in trainable):
            learning.add(node.name)
        if node.op in (_CONVOLUTION, "linear.default"):
            x, weight = sources[:2]
            is_transposed = node.op == _CONVOLUTION and node.args[6]
            each = math.prod(shapes[weight][1:])
            passes = 1 + (weight in learning) + (x in learning)
            total += 2 * passes * each * math.prod(shapes[x if is_transposed else node.name])
        elif node.op in ("mm.default", "addmm.default") and sources[-1] in turned:
            x, weight = sources[-2:]
            passes = 1 + (weight in learning) + (x in learning)
            total += 2 * passes * shapes[x][0] * math.prod(shapes[weight])
    return int(total)
