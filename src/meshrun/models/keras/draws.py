"""Random numbers and dropout on the device, from each example's key wherever it is placed."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from meshrun import randomness
from meshrun.models.interface import Tensor

BITS = 24  # all that a float32 holds


def _int32(value: int) -> int:
    return int(np.uint32(value & 0xFFFFFFFF).view(np.int32))


def _shifted(x: Tensor, shift: int) -> Tensor:
    """Shifted by a plain number, a tensor of PyTorch/XLA has 64 bits, and may claim to have 32."""
    on_xla = keras.backend.backend() == "torch" and x.device.type == "xla"
    return ops.right_shift(x, ops.full_like(x, shift) if on_xla else shift)


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in int32: the one integer type that wraps alike on every engine."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        # The mask turns a shift that copies the sign into one that does not.
        x = (x ^ (_shifted(x, shift) & ((1 << (32 - shift)) - 1))) * _int32(factor)
    return x


def draws(keys: Tensor, count: int, salt: int) -> Tensor:
    """`count` whole numbers below 2**BITS for each key. `salt` tells purposes apart."""
    positions = ops.arange(count, dtype="int32") * _int32(0x9E3779B9)
    bits = _scramble(_scramble(keys ^ _int32(salt))[:, None] + positions[None, :])
    return bits & ((1 << BITS) - 1)


def draws_by_place(keys: Tensor, shape: Sequence[int], salt: int) -> Tensor:
    """As `draws`, in this shape for each key. A number depends only on its index along each axis,
    so a text has the same ones however far it is padded."""
    places = ops.reshape(_scramble(keys ^ _int32(salt)), [-1, *[1] * len(shape)])
    for axis, length in enumerate(shape):
        spread = np.arange(length, dtype=np.uint64) * np.uint64(randomness.key("axis", axis) | 1)
        along = spread.astype(np.int32).reshape(-1, *[1] * (len(shape) - axis - 1))
        places = places + ops.convert_to_tensor(along)
    return _scramble(places) & ((1 << BITS) - 1)


def uniform(keys: Tensor, count: int, salt: int) -> Tensor:
    """From 0 to below 1."""
    return ops.cast(draws(keys, count, salt), "float32") / (1 << BITS)


def normal(keys: Tensor, count: int, salt: int) -> Tensor:
    """Box and Muller's method. The engines' inverse error functions differ in the tails."""
    radius = ops.sqrt(-2 * ops.log(1 - uniform(keys, count, salt)))
    return radius * ops.cos(2 * math.pi * uniform(keys, count, salt + 1))


def dropout(
    x: Tensor, keys: Tensor, rate: float, mask_shape: list[int], salt: int, by_place: bool = False
) -> Tensor:
    """`keys` has one int32 an example, `salt` tells calls apart, `mask_shape` is one example's."""
    if by_place:
        drawn = draws_by_place(keys, mask_shape, salt)
    else:
        drawn = draws(keys, math.prod(mask_shape), salt)
    keep = drawn >= round(rate * (1 << BITS))
    return ops.where(ops.reshape(keep, [-1, *mask_shape]), x / (1 - rate), ops.zeros_like(x))
