"""Call a model on shapes alone, to learn what it does before anything is compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops
from keras.src import backend

from meshrun.models.interface import Tensor
from meshrun.models.keras.random_layers import Draws, is_from_keras

_BATCH = 7  # a length that another axis is unlikely to have


def takes_ids(model: keras.Model) -> bool:
    return len(model.inputs[0].shape) == 2 and bool(model.inputs[0].dtype == "int32")


def call(
    model: keras.Model,
    image_shape: Sequence[int],
    training: bool,
    see: Callable[[Tensor], Any] = lambda output: None,
) -> Draws:
    """`see` is given the output, which has no values."""
    made = []

    def forward(images: Tensor, keys: Tensor) -> Tensor:
        zeros = [(v, ops.zeros(v.shape, v.dtype)) for v in model.weights]
        made.append(draws := Draws(keys if training else None))
        with keras.StatelessScope(zeros, initialize_variables=False), draws.in_use():
            see(output := model(images, training=training))
        return output

    kind = "int32" if takes_ids(model) else "float32"
    inputs = keras.KerasTensor((_BATCH, *image_shape), kind), keras.KerasTensor((_BATCH,), "int32")
    with keras.StatelessScope(initialize_variables=False):  # or Keras allocates the variables
        backend.compute_output_spec(forward, *inputs)
    return made[-1]


def drawing_layers(model: keras.Model, image_shape: Sequence[int]) -> set[keras.Layer]:
    """Those that draw random numbers in training, or hold a layer that does."""
    return call(model, image_shape, training=True).drawing if may_draw(model) else set()


def may_draw(model: keras.Model) -> bool:
    return any(
        layer._seed_generators or isinstance(layer, layers.Lambda) or not is_from_keras(layer)
        for layer in model._flatten_layers()
        if not type(layer).__module__.startswith("keras.src.models.")
    )
