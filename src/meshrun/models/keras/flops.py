"""The floating-point operations that training spends on one example.

As is usual, only products with kernels count, at two operations a multiplication. They are those
of the plain layers, however an engine rewrites them.
"""

import math
from typing import Any

import keras
from keras import layers

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)


class FlopCount:
    def __init__(self) -> None:
        self.total = 0
        self._after_trainable = False

    def add(self, layer: keras.Layer, inputs: Any, output: Any) -> None:
        """Layers come in the order of the forward pass."""
        if isinstance(layer, layers.ReversibleEmbedding) and inputs[1].get("reverse"):
            passes = 1 + layer.weights[-1].trainable + self._after_trainable
            self.total += 2 * passes * layer.output_dim * math.prod(tuple(output.shape)[1:])
        elif not isinstance(layer, layers.Embedding):
            for kernel in layer.weights:
                if len(kernel.shape) > 1 and kernel.name.endswith("kernel"):
                    tensors = inputs if isinstance(layer, _TRANSPOSED) else output
                    sized = keras.tree.flatten(tensors)[0]
                    # The output, the kernel's gradient, and the input's gradient.
                    passes = 1 + kernel.trainable + self._after_trainable
                    self.total += 2 * passes * math.prod(kernel.shape) * _uses(layer, kernel, sized)
        self._after_trainable |= any(variable.trainable for variable in layer.weights)


def _uses(layer: keras.Layer, kernel: keras.Variable, sized: Any) -> int:
    """How many times each value of the kernel is used for one example."""
    shape = [int(length or 1) for length in tuple(sized.shape)[1:]]
    if isinstance(layer, layers.EinsumDense):
        letters, kept = layer.equation.partition(",")[2].split("->")
        own = (n for letter, n in zip(letters, kernel.shape, strict=True) if letter in kept)
        return int(math.prod(shape) // math.prod(own))
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    return math.prod(shape[1:] if channels_first else shape[:-1])
