"""A Keras model's footprint, by what each kind of layer needs for its gradient."""

import math
import re
from collections.abc import Iterator
from typing import Any

import keras

from meshrun.formats.text_task import TextTask
from meshrun.models.footprint import BlockSizes, Footprint
from meshrun.models.keras import blocks
from meshrun.models.keras.blocks import Node, values_of
from meshrun.models.keras.head import Head, head_of

_SAVES_NOTHING = re.compile(
    r"Add|Subtract|Multiply|TrueDivide|Divide|Reshape|Flatten|Split|Cast|Transpose|Permute|Roll|Sum"
    r"|Mean|ExpandDims|GetItem|Concatenate|Rescaling|.*(Padding|Cropping|Average|Embedding).*"
)
_SAVES_OUTPUT = ("ReLU", "Relu", "Activation", "Softmax", "Sigmoid", "Tanh")


def footprint(model: keras.Model, text: TextTask | None, side: int) -> Footprint:
    """`side` is any length that the model leaves open."""
    by_token = bool(text and text.is_language_model)
    head, learning = head_of(model) if by_token else None, set[int]()
    parts = (_sizes(nodes, side, head, learning) for nodes in _blocks(model, model, side, learning))
    weights = sum(math.prod(v.shape) for v in head.layer.weights) if head else 0
    return Footprint.of(parts, values_of(model.outputs[0], side) * by_token, weights)


def _blocks(graph: Any, model: keras.Model, side: int, learning: set[int]) -> Iterator[list[Node]]:
    for nodes in blocks.cut(graph, model, side):
        inner = getattr(first := nodes[0].operation, "_functional", first)
        if not (blocks.is_container(first, model) and isinstance(inner, keras.Function)):
            yield nodes
            continue
        if learning.intersection(map(id, nodes[0].input_tensors)):
            learning.update(map(id, inner.inputs))
        yield from _blocks(inner, model, side, learning)
        if learning.intersection(map(id, inner.outputs)):
            learning.update(map(id, nodes[0].outputs))


def _sizes(nodes: list[Node], side: int, head: Head | None, learning: set[int]) -> BlockSizes:
    """`learning` gains the tensors that have a gradient."""
    sizes = BlockSizes(operations=len(nodes))
    for node in nodes:
        layer, kind = node.operation, type(node.operation).__name__
        if head and head.is_called(layer, node.arguments.kwargs):
            continue
        weights = getattr(layer, "weights", [])
        sizes.weights |= {id(variable): math.prod(variable.shape) for variable in weights}
        inputs = [x for x in node.input_tensors if x.shape[:1] == (None,) and "float" in x.dtype]
        sizes.results = sum(values_of(x, side) for x in node.outputs)
        sizes.largest = max(sizes.largest, sizes.results)
        if not (learning.intersection(map(id, inputs)) or any(v.trainable for v in weights)):
            continue
        learning.update(map(id, node.outputs))
        saved = [] if _SAVES_NOTHING.fullmatch(kind) else inputs
        if kind in _SAVES_OUTPUT:
            saved = node.outputs
        elif kind == "Dropout":
            saved, sizes.saved[id(node)] = [], sizes.results / 4
        elif kind == "DotProductAttention":
            sizes.scores += math.prod(n or side for n in inputs[0].shape[1:3]) * side
        elif getattr(layer, "_layers", None):
            sizes.saved[id(node)] = _within(layer, side)
        elif getattr(layer, "activation", None) not in (None, keras.activations.linear):
            saved = [*inputs, *node.outputs]
        sizes.saved |= {id(x): values_of(x, side) for x in saved}
    return sizes


def _within(layer: keras.Layer, side: int) -> int:
    """A subclassed layer has no graph. Its own layers know the shapes that they were built for."""
    leaves = (each for each in layer._flatten_layers() if not each._layers)
    shapes = (shape for each in leaves for shape in (each._build_shapes_dict or {}).values())
    plain = (shape for shape in shapes if shape and all(isinstance(n, int | None) for n in shape))
    return sum(math.prod(n or side for n in shape[1:]) for shape in plain)
