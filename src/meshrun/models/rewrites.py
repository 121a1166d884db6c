"""Faster forms of the same maths, for XLA on a CPU.

Its gradients of strided convolutions and of pooling windows are several times slower than those
of the forms here. Each rewrite looks only at a layer's type and settings.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

Tensor = Any


def replacements(layer: keras.Layer) -> dict[str, Callable[..., Tensor]]:
    """The methods of `layer` that have a faster form, by name."""
    if getattr(layer, "data_format", None) != "channels_last":
        return {}
    if (
        type(layer) is layers.Conv2D
        and layer.groups == 1
        and layer.dilation_rate == (1, 1)
        and layer.strides != (1, 1)
        # Otherwise the kernel is padded with zeros, and the work grows.
        and all(k % s == 0 for k, s in zip(layer.kernel_size, layer.strides, strict=True))
    ):
        return {
            "convolution_op": partial(strided_conv, strides=layer.strides, padding=layer.padding)
        }
    if (
        type(layer) is layers.MaxPooling2D
        and layer.strides == layer.pool_size
        and layer.padding == "valid"
        and math.prod(layer.pool_size) <= 16
    ):
        return {"call": lambda inputs: max_pool(inputs, layer.pool_size)}
    return {}


def strided_conv(x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str) -> Tensor:
    """Fold each stride-sized block of pixels into channels, and convolve with stride 1."""
    pads, blocks = [], []
    for length, size, stride in zip(x.shape[1:3], kernel.shape[:2], strides, strict=True):
        outputs = -(-length // stride) if padding == "same" else (length - size) // stride + 1
        covered = (outputs - 1) * stride + size
        extra = max(0, covered - length)
        pads.append((extra // 2, extra - extra // 2))
        blocks.append(covered // stride)
    (rows, columns), (down, across) = blocks, strides
    x = ops.pad(x, [(0, 0), *pads, (0, 0)])[:, : rows * down, : columns * across]
    height, width, channels, filters = kernel.shape
    depth = down * across * channels
    x = ops.reshape(x, (-1, rows, down, columns, across * channels))
    x = ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4)), (-1, rows, columns, depth))
    taps = (height // down, width // across)
    kernel = ops.reshape(kernel, (taps[0], down, taps[1], across * channels, filters))
    kernel = ops.reshape(ops.transpose(kernel, (0, 2, 1, 3, 4)), (*taps, depth, filters))
    return ops.conv(x, kernel, padding="valid", data_format="channels_last")


def max_pool(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Pool windows that do not overlap. As in the plain layer, a tie goes to the first pixel."""
    down, across = window
    rows, columns, channels = x.shape[1] // down, x.shape[2] // across, x.shape[3]
    places = np.arange(down * across, dtype="int8").reshape(down, 1, across, 1)

    @ops.custom_gradient
    def pool(windows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        best = windows[:, :, 0, :, 0]
        winner = ops.zeros_like(best, "int8")
        for place in range(1, down * across):
            pixel = windows[:, :, place // across, :, place % across]
            winner = ops.where(pixel > best, np.int8(place), winner)
            best = ops.maximum(pixel, best)

        def gradient(upstream: Tensor) -> Tensor:
            won = winner[:, :, None, :, None] == places
            return ops.where(won, upstream[:, :, None, :, None], 0)

        return best, gradient

    x = x[:, : rows * down, : columns * across]
    return pool(ops.reshape(x, (-1, rows, down, columns, across, channels)))
