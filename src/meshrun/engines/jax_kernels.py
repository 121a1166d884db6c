"""Convolutions and attention for traced modules, in forms that XLA computes faster."""

import math
from typing import Any

import jax
import keras
from jax import Array

from meshrun.engines import folding, jax_depthwise
from meshrun.engines.jax_rewrites import pointwise_conv
from meshrun.models.torch.graph import products
from meshrun.models.torch.graph.windows import Window


def attend(*args: Any, **named: Any) -> Any:
    """Keras takes cuDNN's or the TPU's fused kernel where that suits the shapes and the type."""
    query, key, value, mask, _, causal = args[:6]
    # Keys and values may have fewer heads than the queries.
    is_usual = query.ndim == 4 and key.shape == value.shape and query.shape[2:] == key.shape[2:]
    if mask is not None or not is_usual or len(query) != len(key):
        return products.attention(*args, **named)
    scale = named.get("scale", next(iter(args[6:]), None))
    by_place = (x.swapaxes(1, 2) for x in (query, key, value))
    return keras.ops.dot_product_attention(*by_place, scale=scale, is_causal=causal).swapaxes(1, 2)


def convolve(x: Array, kernel: Array, window: Window) -> Array:
    letters = "DHW"[-len(window.strides) :]
    layout = f"N{letters}C", f"{letters}IO", f"N{letters}C"
    groups = x.shape[-1] // kernel.shape[-2]
    return jax.lax.conv_general_dilated(
        x, kernel, window.strides, window.padding, None, window.dilation, layout, groups
    )


def on_cpu(x: Array, kernel: Array, window: Window) -> Array:
    if len(window.strides) != 2:
        return convolve(x, kernel, window)
    size, (inputs, outputs) = kernel.shape[:2], kernel.shape[2:]
    strides = window.strides[0], window.strides[1]
    if inputs == x.shape[-1] and not any(map(any, window.padding)):
        if size == (1, 1):
            return pointwise_conv(strides, x, kernel)
        if size == strides and window.dilation == (1, 1):  # patches that do not overlap
            return pointwise_conv((1, 1), *folding.folded(strides, "valid", x, kernel)[:2])
    if (inputs, outputs) == (1, x.shape[-1]) and math.prod(size) <= jax_depthwise.MOST_TAPS:
        return jax_depthwise.convolve(x, kernel[:, :, 0], window)
    return convolve(x, kernel, window)
