"""Initial values that depend on the seed and the variable's path, and on no engine."""

import math
from typing import Any

import keras
import numpy as np
from keras import initializers
from keras.src.initializers.random_initializers import compute_fans
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from meshrun import randomness
from meshrun.errors import InputError
from meshrun.lazy import Part, bounded, shape_of

_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal cut at two deviations
_AT_ONCE = 1 << 16  # values. Drawing one takes ten times its memory


def initial_value(variable: keras.Variable, seed: int, part: Part = ()) -> NDArray[Any]:
    """Draw from the distribution of an unallocated variable's own initializer."""
    initializer, shape = variable._initializer, tuple(variable.shape)
    part = bounded(part, shape)
    if isinstance(initializer, initializers.Zeros | initializers.Ones):
        return np.full(shape_of(part), isinstance(initializer, initializers.Ones), variable.dtype)
    if isinstance(initializer, initializers.Constant):
        return np.array(np.broadcast_to(initializer.value, shape)[part], variable.dtype)
    if isinstance(initializer, initializers.Orthogonal) and shape_of(part) != shape:
        return initial_value(variable, seed)[part]
    size = math.prod(shape_of(part))
    if (
        size > _AT_ONCE
        and shape_of(part)[0] > 1
        and not isinstance(initializer, initializers.Orthogonal)
    ):
        result, (first, *others) = np.empty(shape_of(part), variable.dtype), part
        rows = max(1, _AT_ONCE * len(result) // size)
        for at in range(0, len(result), rows):
            cut = slice(first.start + at, min(first.start + at + rows, first.stop))
            result[at : at + rows] = initial_value(variable, seed, (cut, *others))
        return result
    positions = np.zeros((), np.int64)
    for cut, length in zip(part, shape, strict=True):
        positions = positions[..., None] * length + np.arange(cut.start, cut.stop)
    key = randomness.key(seed, "initial", variable.path)
    uniform = randomness.uniform(key, positions.ravel()).reshape(positions.shape)
    return np.asarray(_transform(uniform, initializer, shape, variable.path), variable.dtype)


def _transform(
    uniform: NDArray[np.float64], initializer: Any, shape: tuple[int, ...], path: str
) -> Any:
    if isinstance(initializer, initializers.VarianceScaling):
        fan_in, fan_out = compute_fans(shape, initializer.input_axes, initializer.output_axes)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        stddev = math.sqrt(initializer.scale / max(1, fans[initializer.mode]))
        if initializer.distribution == "uniform":
            return (2 * uniform - 1) * math.sqrt(3) * stddev
        if initializer.distribution == "truncated_normal":
            return _truncated_normal(uniform) * stddev / _TRUNCATED_STDDEV
        return ndtri(uniform) * stddev
    if isinstance(initializer, initializers.RandomUniform):
        return initializer.minval + uniform * (initializer.maxval - initializer.minval)
    if isinstance(initializer, initializers.RandomNormal):
        return initializer.mean + ndtri(uniform) * initializer.stddev
    if isinstance(initializer, initializers.TruncatedNormal):
        return initializer.mean + _truncated_normal(uniform) * initializer.stddev
    if isinstance(initializer, initializers.Orthogonal):
        normal = ndtri(uniform).reshape(-1, uniform.shape[-1])
        wide = len(normal) < normal.shape[1]
        q, r = np.linalg.qr(normal.T if wide else normal)
        q *= np.sign(np.diag(r))
        return initializer.gain * (q.T if wide else q).reshape(uniform.shape)
    raise InputError(
        f"model: the initializer of {path}, {type(initializer).__name__}, cannot be made the "
        "same on every engine. Use a constant, uniform, normal, orthogonal, Glorot or He one."
    )


def _truncated_normal(uniform: NDArray[np.float64]) -> Any:
    return ndtri(ndtr(-2) + uniform * (ndtr(2) - ndtr(-2)))
