"""Faster forms of the same maths, for XLA on a CPU. Each looks only at a layer's settings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from keras import layers

from meshrun.engines import folding, jax_depthwise
from meshrun.engines.folding import Pair
from meshrun.models.torch.graph.windows import Window


def replacements(layer: keras.Layer) -> dict[str, Callable[..., Any]]:
    """The methods of `layer` that have a faster form, by name."""
    if folding.is_plain_conv(layer) and (conv := _faster_conv(layer)):
        return {"convolution_op": lambda x, kernel: conv(x, keras.ops.convert_to_tensor(kernel))}
    if (
        type(layer) is layers.MaxPooling2D
        and layer.data_format == "channels_last"
        and layer.strides == layer.pool_size
        and layer.padding == "valid"
        and math.prod(layer.pool_size) <= 16
    ):
        return {"call": partial(max_pool, layer.pool_size)}
    if (
        type(layer) is layers.DepthwiseConv2D
        and (layer.data_format, layer.depth_multiplier) == ("channels_last", 1)
        and math.prod(layer.kernel_size) <= jax_depthwise.MOST_TAPS
    ):
        return {"call": partial(_depthwise, layer)}
    if type(layer) is layers.Dense and layer.activation is keras.activations.linear:
        return {"call": partial(_dense_by_rows, layer)}
    return {}


def _dense_by_rows(layer: layers.Dense, inputs: Array, training: bool | None = None) -> Any:
    """With more than two axes, XLA copies the input transposed for the kernel's gradient."""
    rows = type(layer).call(layer, inputs.reshape(-1, inputs.shape[-1]), training)
    return rows.reshape(*inputs.shape[:-1], -1)


def _depthwise(layer: layers.DepthwiseConv2D, inputs: Array) -> Any:
    spans = [(n - 1) * d + 1 for n, d in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
    padding = jax.lax.padtype_to_pads(inputs.shape[1:3], spans, layer.strides, layer.padding)
    window = Window(layer.strides, tuple(padding), layer.dilation_rate)
    y = jax_depthwise.convolve(inputs, keras.ops.convert_to_tensor(layer.kernel)[..., 0], window)
    return layer.activation(keras.ops.add(y, layer.bias) if layer.use_bias else y)


def _faster_conv(layer: layers.Conv2D) -> Callable[[Array, Array], Array] | None:
    if layer.kernel_size == (1, 1):
        return partial(pointwise_conv, layer.strides)
    if layer.strides == (1, 1):
        thin = layer.kernel.shape[2] == 1 and math.prod(layer.kernel_size) <= 25
        return partial(grey_conv, layer.padding) if thin else None
    return partial(strided_conv, layer.strides, layer.padding) if folding.can_fold(layer) else None


def pointwise_conv(strides: Pair, x: Array, kernel: Array) -> Array:
    """XLA's matrix product is faster than its convolution, above all in the gradients."""
    x = x[:, :: strides[0], :: strides[1]]
    return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:-1], -1)


def grey_conv(padding: str, x: Array, kernel: Array) -> Array:
    """One input channel leaves XLA's vector lanes empty, so make each window the channels.

    With more channels, copying the windows costs more than it saves.
    """
    height, width, _, filters = kernel.shape
    if padding == "same":
        x = jnp.pad(
            x, [(0, 0), *(((size - 1) // 2, size // 2) for size in (height, width)), (0, 0)]
        )
    rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
    shifted = [x[:, i : i + rows, j : j + columns] for i in range(height) for j in range(width)]
    return jnp.concatenate(shifted, axis=-1) @ kernel.reshape(-1, filters)


def _conv(strides: Pair, padding: str | list[Pair], x: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def _folded_conv(strides: Pair, padding: str, x: Array, kernel: Array) -> Array:
    x, kernel, margins = folding.folded(strides, padding, x, kernel)
    return _conv((1, 1), [(margin, margin) for margin in margins], x, kernel)


def strided_conv(strides: Pair, padding: str, x: Array, kernel: Array) -> Array:
    """The folded form for the output and the input's gradient, where a stride makes XLA multiply
    by zeros; the plain form for the kernel's gradient, which is faster that way."""
    folded, plain = (partial(form, strides, padding) for form in (_folded_conv, _conv))

    def backward(inputs: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
        return jax.vjp(folded, *inputs)[1](upstream)[0], jax.vjp(plain, *inputs)[1](upstream)[1]

    conv = jax.custom_vjp(lambda x, kernel: folded(x, kernel))
    conv.defvjp(lambda *inputs: (folded(*inputs), inputs), backward)
    return conv(x, kernel)


def max_pool(window: Pair, x: Array) -> Array:
    """Windows that do not overlap, without XLA's slow select-and-scatter in the gradient.

    As in the plain layer, the gradient of a tie goes to its first pixel.
    """
    down, across = window
    rows, columns = x.shape[1] // down, x.shape[2] // across
    places = np.arange(down * across, dtype="int8").reshape(down, 1, across, 1)

    def forward(windows: Array) -> tuple[Array, Array]:
        best = windows[:, :, 0, :, 0]
        winner = jnp.zeros_like(best, "int8")
        for place in range(1, down * across):
            pixel = windows[:, :, place // across, :, place % across]
            winner = jnp.where(pixel > best, place, winner)
            best = jnp.maximum(pixel, best)
        return best, winner

    def backward(winner: Array, upstream: Array) -> tuple[Array]:
        return (jnp.where(winner[:, :, None, :, None] == places, upstream[:, :, None, :, None], 0),)

    pool = jax.custom_vjp(lambda windows: forward(windows)[0])
    pool.defvjp(forward, backward)
    x = x[:, : rows * down, : columns * across]
    return pool(x.reshape(len(x), rows, down, columns, across, -1))
