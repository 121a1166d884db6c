"""Find the layer that gives a Keras language model's logits."""

from typing import Any, NamedTuple

import keras
from keras import layers

from meshrun.models.keras.blocks import nodes_of


class Head(NamedTuple):
    layer: keras.Layer
    named: dict[str, Any]  # its call's arguments, besides the input

    def is_called(self, layer: keras.Layer, named: dict[str, Any]) -> bool:
        """A tied embedding is called at the model's start too."""
        return layer is self.layer and bool(named.get("reverse")) == bool(self.named)


def head_of(model: Any) -> Head | None:
    """The last layer, if it is known to treat each place alone, and is called once."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if not isinstance(graph, keras.Function):
        return None
    last = graph.outputs[0]._keras_history.operation
    nodes = [node for node in nodes_of(graph) if node.operation is last]
    if isinstance(last, keras.Model):
        return head_of(last) if len(nodes) == 1 and len(nodes[0].outputs) == 1 else None
    head = Head(last, {"reverse": True} if type(last) is layers.ReversibleEmbedding else {})
    calls = [node for node in nodes if head.is_called(last, node.arguments.kwargs)]
    is_known = type(last) in (layers.Dense, layers.ReversibleEmbedding)
    if is_known and len(calls) == 1 and not last.activity_regularizer:
        return head if calls[0].outputs[0] is graph.outputs[0] else None
    return None
