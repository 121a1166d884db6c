"""The one pass from a Keras model to the pure functions that engines compile.

It replaces methods on the layers of a private instance, so it reaches nested and subclassed
models too, and the variables keep their paths.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import layers, ops

from meshrun import randomness
from meshrun.errors import InputError
from meshrun.models.dropout import dropout

Tensor = Any
# From a layer to faster forms of its methods, by name.
Rewrites = Callable[[keras.Layer], dict[str, Callable[..., Tensor]]]
_DROPOUTS = (
    layers.Dropout,
    layers.SpatialDropout1D,
    layers.SpatialDropout2D,
    layers.SpatialDropout3D,
)


class DerivedModel:
    """Weights are passed as lists, in the order of `trainable` and `non_trainable`."""

    def __init__(self, model: keras.Model, rewrites: Rewrites | None = None) -> None:
        self._model = model
        self.trainable: list[keras.Variable] = model.trainable_weights
        self.non_trainable: list[keras.Variable] = model.non_trainable_weights
        self._keys: Tensor = None
        self._calls: Counter[str] = Counter()
        for layer in model._flatten_layers(include_self=False):
            methods: dict[str, Callable[..., Tensor]] = {}
            if type(layer) in _DROPOUTS:
                methods = {"call": partial(self._dropout, layer)}
            elif layer._seed_generators:
                raise InputError(
                    f"model: the random layer {layer.name} ({type(layer).__name__}) would draw "
                    "other numbers on other devices. Remove it, or use Dropout."
                )
            elif rewrites:
                methods = rewrites(layer)
            for name, method in methods.items():
                setattr(layer, name, method)

    def train(
        self,
        trainable: Sequence[Tensor],
        non_trainable: Sequence[Tensor],
        images: Tensor,
        keys: Tensor,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The logits, the model's own penalties, and its new non-trainable weights."""
        self._keys, self._calls = keys, Counter()
        with self._scope(trainable, non_trainable) as scope:
            logits = self._model(ops.cast(images, "float32"), training=True)
            penalty = sum(self._model.losses)
        self._keys = None
        return logits, penalty, [scope.get_current_value(v) for v in self.non_trainable]

    def predict(
        self, trainable: Sequence[Tensor], non_trainable: Sequence[Tensor], images: Tensor
    ) -> Tensor:
        with self._scope(trainable, non_trainable):
            return self._model(ops.cast(images, "float32"), training=False)

    def _scope(
        self, trainable: Sequence[Tensor], non_trainable: Sequence[Tensor]
    ) -> keras.StatelessScope:
        variables, values = self.trainable + self.non_trainable, [*trainable, *non_trainable]
        mapping = list(zip(variables, values, strict=True))
        return keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)

    def _dropout(self, layer: layers.Dropout, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or layer.rate == 0:
            return inputs
        if type(layer) is layers.Dropout:
            wanted = layer.noise_shape or [None] * len(inputs.shape)
        else:
            wanted = [None, *layer._get_noise_shape(inputs)[1:]]
        if len(wanted) != len(inputs.shape) or wanted[0] is not None:
            raise InputError(
                f"model: the noise_shape of {layer.name} must start with None and have one entry "
                "a dimension, so that each example has its own mask."
            )
        mask_shape = [n or full for n, full in zip(wanted[1:], inputs.shape[1:], strict=True)]
        self._calls[layer.path] += 1  # a layer that is used twice gets two masks
        salt = randomness.key(layer.path, self._calls[layer.path])
        return dropout(inputs, layer.rate, mask_shape, self._keys, salt)
