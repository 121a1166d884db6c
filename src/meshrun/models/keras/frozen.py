"""Freeze a part of a model, and cut the model where that part ends."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import keras

from meshrun.errors import InputError
from meshrun.models import code, freezing, own
from meshrun.models.keras.blocks import nodes_of
from meshrun.models.keras.resnet import HEAD


def freeze(built: keras.Model, model: Mapping[str, Any]) -> list[str]:
    """Apply `freeze` and `lora`. Returns the paths of the variables that get an adapter."""
    weights = _learnable(built)
    # A bias may have two axes, as attention's has, and still is no matrix to adapt.
    ranks = {v.path: 1 if v.name == "bias" else len(v.shape) for v in weights}
    layers = {v.path: v.path.rpartition("/")[0] for v in weights if v.trainable}
    is_pretrained = not code.is_own(model["name"]) and model.get("weights")
    has_new_head = is_pretrained or model["name"] == "gpt"
    new = [path for path in layers if has_new_head and layers[path] in HEAD]
    last = [path for path in layers if layers[path] == layers[next(reversed(layers))]]
    frozen, adapted = freezing.choose(own.ours(model), ranks, new, last) if ranks else (set(), [])
    for layer in built._flatten_layers():
        if chosen := [v for v in layer._trainable_variables if v.path in frozen]:
            for variable in chosen:
                variable.trainable = False
            if not (layer._layers or any(v.trainable for v in layer.weights)):
                layer.trainable = False  # so that a BatchNorm keeps its statistics
    for variable in (v for v in weights if v.path in adapted):
        if variable.constraint:
            raise InputError(
                f"model.lora.match: {variable.path} has a constraint, which an adapter would "
                "break. Remove one of them."
            )
        # Its adapter needs the gradient, even where the builder froze the layer or the model.
        variable.trainable = built._trainable = True
    if not built.trainable_weights:
        raise InputError("model: it has no trainable weights.")
    return adapted


def _learnable(model: keras.Model) -> list[keras.Variable]:
    """The weights that would train, had nothing been frozen."""
    made = {id(v) for layer in model._flatten_layers() for v in layer._trainable_variables}
    return [variable for variable in model.weights if id(variable) in made]


def trunk_and_head(
    model: keras.Model, drawing: Collection[keras.Layer] | None = None
) -> tuple[keras.Model, keras.Model] | None:
    """The trunk gives each image the same features at every step. Both share the model's layers.

    The cut is at the last tensor that depends only on frozen layers, and that no path skips.
    `drawing` has the layers that are random; by default, those that have a seed.
    """
    if drawing is None:
        drawing = {layer for layer in model._flatten_layers() if layer._seed_generators}
    nodes = nodes_of(model)
    readers = Counter(id(x) for node in nodes for x in node.input_tensors)
    live: dict[int, keras.KerasTensor] = {}
    cut, has_weights = None, False
    for node in nodes:
        layer = node.operation
        if isinstance(layer, keras.Layer) and not _is_fixed(layer, drawing):
            break
        has_weights |= bool(getattr(layer, "weights", None))
        readers.subtract(map(id, node.input_tensors))
        live |= {id(x): x for x in node.outputs}
        live = {key: x for key, x in live.items() if readers[key]}
        if len(live) == 1 and has_weights:
            (cut,) = live.values()
    if cut is None:
        return None
    trunk = keras.Model(model.inputs[0], cut, name="trunk")
    return trunk, keras.Model(cut, model.outputs[0], name="head")


def _is_fixed(layer: keras.Layer, drawing: Collection[keras.Layer]) -> bool:
    """A frozen BatchNorm uses its stored statistics. One with no scale or centre may not."""
    return not any(variable.trainable for variable in layer.weights) and not any(
        part in drawing or (part.trainable and part.weights and not part._layers)
        for part in layer._flatten_layers()
    )
