"""Run a Keras model a block at a time.

A functional model is cut along its graph. In a subclassed one, each call of a layer is a block.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

import keras
from keras import tree
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope

from meshrun.errors import InputError
from meshrun.models import blocks
from meshrun.models.interface import Compiler, Tensor
from meshrun.models.keras.interception import replaced
from meshrun.models.keras.random_layers import Draws
from meshrun.models.keras.scopes import OnDemand
from meshrun.models.keras.softmax import Softmaxes

_MOST_OF_MATRICES = 0.6  # a layer with a larger share of the model's is cut further
# What Keras keeps for the layer that is being called: `training`, and the type to compute in.
_CONTEXT = ("current_call_ctx", "autocast_scope")
Node = Any


def _matrices(operation: Any) -> int:
    return sum(len(variable.shape) > 1 for variable in getattr(operation, "weights", ()))


def nodes_of(model: keras.Function) -> list[Node]:
    """In the order in which Keras runs them."""
    depths = sorted(model._nodes_by_depth, reverse=True)
    return [node for depth in depths for node in model._nodes_by_depth[depth]]


def values_of(x: keras.KerasTensor, free: int) -> int:
    """For one example. `free` stands for a length that the model leaves open."""
    return math.prod(length or free for length in x.shape[1:])


def is_container(operation: Any, model: keras.Model) -> bool:
    """A recurrent layer is none: its cell keeps a dropout mask from one call to the next."""
    has_layers = bool(getattr(operation, "_layers", None)) and not isinstance(
        operation, keras.layers.RNN
    )
    return has_layers and _matrices(operation) > _MOST_OF_MATRICES * _matrices(model)


def cut(graph: keras.Function, model: keras.Model, free: int) -> Iterator[list[Node]]:
    """The nodes of each block of `graph`, which is part of `model`. A container stands alone."""
    nodes = [node for node in nodes_of(graph) if not node.is_input]
    operations = [
        blocks.Operation(
            reads=list(map(id, node.input_tensors)),
            # What a layer of layers computes within is unknown, and enough for a block.
            writes={id(x): values_of(x, free) for x in node.outputs}
            | {id(node): 1 << 60 if _matrices(node.operation) > 1 else 0},
            has_weights=bool(getattr(node.operation, "weights", None)),
            has_matrix=bool(_matrices(node.operation)),
        )
        for node in nodes
    ]
    for places in blocks.cut(operations, list(map(id, graph.inputs))):
        block: list[Node] = []
        for node in (nodes[at] for at in places):
            if is_container(node.operation, model):
                yield from filter(None, [block, [node]])
                block = []
            else:
                block.append(node)
        if block:
            yield block


class Blocks:
    """One call of a model."""

    def __init__(
        self,
        engine: Compiler,
        model: keras.Model,
        draws: Draws,
        softmaxes: Softmaxes,
        entered: Callable[[bool], AbstractContextManager[None]],
        *,
        recompute: bool,
    ) -> None:
        """Each run of a block is within `entered`, which is told whether it is the first."""
        self._engine, self._model, self._recompute = engine, model, recompute
        self._draws, self._softmaxes, self._entered = draws, softmaxes, entered
        self._within = False

    def in_use(self) -> AbstractContextManager[None]:
        return replaced({(keras.Function, "_run_through_graph"): self._graph})

    def layer(self, layer: keras.Layer, call: Callable[..., Any], args: Any, named: Any) -> Any:
        if self._within or not _matrices(layer) or is_container(layer, self._model):
            return call(*args, **named)
        return self._block([layer], lambda given: call(*given[0], **given[1]), (args, named))

    def _graph(self, original: Any, graph: keras.Function, inputs: Any, **more: Any) -> Any:
        if self._within or more:
            return original(graph, inputs, **more)
        values = dict(zip(map(id, graph.inputs), tree.flatten(inputs), strict=True))
        parts = list(cut(graph, self._model, max(next(iter(values.values())).shape[1:], default=1)))
        for at, nodes in enumerate(parts):
            later = [x for part in parts[at + 1 :] for node in part for x in node.input_tensors]
            values |= self._nodes(nodes, values, set(map(id, [*later, *graph.outputs])))
        return tree.pack_sequence_as(graph._outputs_struct, [values[id(x)] for x in graph.outputs])

    def _nodes(self, nodes: list[Node], known: dict[int, Any], needed: set[int]) -> dict[int, Any]:
        """Lists go in and out, whose order, unlike that of ids, is the same in every process."""
        read = dict.fromkeys(id(x) for node in nodes for x in node.input_tensors if id(x) in known)
        written = [id(x) for node in nodes for x in node.outputs if id(x) in needed]

        def run(inputs: list[Any]) -> list[Any]:
            values = dict(zip(read, inputs, strict=True))
            for node in nodes:
                args, named = node.arguments.fill_in(values)
                results = tree.flatten(node.operation(*args, **named))
                values.update(zip(map(id, node.outputs), results, strict=False))
            return [values[key] for key in written]

        inputs, layers = [known[key] for key in read], [node.operation for node in nodes]
        is_plain = is_container(layers[0], self._model)
        results = run(inputs) if is_plain else self._block(layers, run, inputs)
        return dict(zip(written, results, strict=True))

    def _block(self, layers: Sequence[Any], function: Callable[[Any], Any], inputs: Any) -> Any:
        """All that the layers change or add on the way is among the block's results."""
        outer, before, runs = get_stateless_scope(), self._draws.copy(), count()
        owned = {id(v): v for layer in layers for v in getattr(layer, "weights", ())}
        variables = list(owned.values())
        context = {name: copy.copy(global_state.get_global_attribute(name)) for name in _CONTEXT}

        def other(variable: keras.Variable) -> Tensor:
            if self._recompute and variable.trainable:
                raise _not_its_own(f"uses {variable.path},")
            return outer.get_current_value(variable)

        def run(weights: list[Tensor], given: Any) -> Any:
            (keys, masked), is_first = given, next(runs) == 0
            scope = OnDemand(other, list(zip(variables, weights, strict=True)))
            started, draws, softmaxes = dict(scope.state_mapping), before.copy(keys), Softmaxes()
            with self._inside(context), scope, draws.in_use(), softmaxes.watched():  # noqa: SIM117
                with self._entered(is_first):
                    results = _with_masks(function(_masked(*masked)))
            if scope.state_mapping.keys() - owned.keys():
                raise _not_its_own("assigns a variable")
            if is_first:
                self._draws.follow(draws)
            now = (scope.state_mapping[key] for key in owned)
            changed = [None if x is started[key] else x for key, x in zip(owned, now, strict=True)]
            return results, changed, scope.losses, softmaxes.seen

        weights = list(map(outer.get_current_value, variables))
        given = self._draws.keys, _with_masks(inputs)
        results, changed, losses, seen = blocks.run(
            self._engine, run, weights, given, self._recompute
        )
        outer.state_mapping |= {k: x for k, x in zip(owned, changed, strict=True) if x is not None}
        outer.losses += losses
        self._softmaxes.seen += seen
        return _masked(*results)

    @contextmanager
    def _inside(self, context: dict[str, Any]) -> Iterator[None]:
        """A block is recomputed when the model's own call has long returned."""
        outer = {name: global_state.get_global_attribute(name) for name in context}
        for name, value in context.items():
            global_state.set_global_attribute(name, copy.copy(value))
        self._within = True
        try:
            yield
        finally:
            self._within = False
            for name, value in outer.items():
                global_state.set_global_attribute(name, value)


def _not_its_own(action: str) -> InputError:
    return InputError(
        f"model: a layer {action} which is not among its weights, so it cannot run as a block, "
        "for remat or fsdp. Make the variable an attribute of that layer."
    )


def _with_masks(nested: Any) -> tuple[Any, list[Any]]:
    """Keras keeps a mask as an attribute of a tensor, which a block would lose."""
    return nested, [
        get_keras_mask(x) if keras.ops.is_tensor(x) else None for x in tree.flatten(nested)
    ]


def _masked(nested: Any, masks: list[Any]) -> Any:
    for x, mask in zip(tree.flatten(nested), masks, strict=True):
        if mask is not None:
            set_keras_mask(x, mask)
    return nested
