"""The operations that differ in training: random draws, and BatchNorm over the global batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras import ops

from meshrun import randomness
from meshrun.models.interface import Compiler, Tensor
from meshrun.models.keras.draws import BITS, draws, draws_by_place
from meshrun.models.keras.moments import staged_mean
from meshrun.models.torch.graph import products
from meshrun.models.torch.graph.interpreter import Node, resolved
from meshrun.models.torch.graph.layouts import channels_first, channels_last, plain
from meshrun.models.torch.graph.reductions import affine

ATTENTION = "scaled_dot_product_attention.default"
_DROPOUT, _EXPONENTIAL = "native_dropout.default", "exponential.default"
_BERNOULLI = ("bernoulli.default", "bernoulli.p", "bernoulli.Tensor")
_UNIFORM = ("rand.default", "rand_like.default", "uniform.default")
_NORMAL = ("randn.default", "randn_like.default", "normal_functional.default")
_NORMAL_AROUND = ("normal.Tensor_float", "normal.Tensor_Tensor", "normal.float_Tensor")
_WHOLE = ("randint.default", "randint.low")
RANDOM = {
    *(ATTENTION, _DROPOUT, _EXPONENTIAL),
    *(*_BERNOULLI, *_UNIFORM, *_NORMAL, *_NORMAL_AROUND, *_WHOLE),
}


def is_random(node: Node) -> bool:
    return node.op in RANDOM and (node.op != ATTENTION or node.args[4] > 0)


def is_batch_norm(node: Node) -> bool:
    """In training, and of a tensor that has examples."""
    return node.op == "_native_batch_norm_legit_functional.default" and batch_axis(node) is not None


def batch_axis(node: Node) -> int | None:
    """The axis whose length is a multiple of the batch size. No tensor of a graph has two."""
    return next((at for at, n in enumerate(node.shape or []) if isinstance(n, dict)), None)


def example_shape(node: Node, shape: Sequence[int], batch: int) -> list[int]:
    """Of one example's part of a tensor that has its examples where the node's result has them."""
    axis = batch_axis(node)
    assert axis is not None
    return [*shape[:axis], node.blocks, shape[axis] // batch // node.blocks, *shape[axis + 1 :]]


class Draws:
    """One forward pass's random numbers, from each example's key."""

    def __init__(
        self, keys: Tensor, by_place: bool = False, made: Counter[str] | None = None
    ) -> None:
        """With `by_place`, a text gets the same numbers however far it is padded.

        `made` counts each module's draws so far.
        """
        self._keys, self._by_place = keys, by_place
        self._made = Counter[str]() if made is None else made

    def __call__(self, node: Node, args: list[Any], named: dict[str, Any]) -> Any:
        args = plain(args)
        if node.op == ATTENTION:
            dropout = partial(self._dropout, node, rate=args[4])
            return products.attention(*args, **named, dropout=dropout)
        if node.op == _DROPOUT:
            return [self._dropout(node, args[0], args[1])]
        uniform = partial(self._uniform, node, resolved(node.shape, {}, self._keys.shape[0]))
        if node.op in _BERNOULLI:
            return uniform() < args[-1]
        if node.op == _EXPONENTIAL:
            return -ops.log(_above_zero(uniform())) / args[1]
        if node.op in _WHOLE:
            low, high = (0, *args[:-1])[-2:]
            return low + ops.cast(uniform() * (high - low), "int32")
        first, second = args if node.op in _NORMAL_AROUND else args[1:] or (0, 1)
        if node.op in _UNIFORM:
            return first + (second - first) * uniform()
        radius = ops.sqrt(-2 * ops.log(_above_zero(uniform())))  # Box and Muller's method
        # As in PyTorch, no gradient reaches a mean or a deviation through a draw.
        return ops.stop_gradient(first + second * radius * ops.cos(2 * math.pi * uniform()))

    def _uniform(self, node: Node, shape: Sequence[int]) -> Tensor:
        """From 0 to below 1."""
        self._made[node.module] += 1  # a module that is called twice draws twice
        salt, axis = randomness.key(node.module, self._made[node.module]), batch_axis(node)
        assert axis is not None
        batch, before = self._keys.shape[0], math.prod(shape[:axis]) * node.blocks
        if self._by_place:
            drawn = draws_by_place(self._keys, example_shape(node, shape, batch), salt)
        else:
            drawn = draws(self._keys, math.prod(shape) // batch, salt)
        if before > 1:
            drawn = ops.swapaxes(ops.reshape(drawn, (batch, before, -1)), 0, 1)
        return ops.cast(ops.reshape(drawn, tuple(shape)), "float32") / (1 << BITS)

    def _dropout(self, node: Node, x: Tensor, rate: float) -> Tensor:
        x = plain(x)
        kept = x * (1 / (1 - rate) if rate < 1 else 0)
        return ops.where(self._uniform(node, tuple(x.shape)) >= rate, kept, ops.zeros_like(x))


def _above_zero(uniform: Tensor) -> Tensor:
    return ops.maximum(uniform, 0.5 / (1 << BITS))


def batch_norm(engine: Compiler, normalise: Callable[..., Any] | None, *args: Any) -> list[Tensor]:
    """As ATen's: the output, two results that only its gradient needs, and the new statistics."""
    x, (weight, bias, mean, variance, _, momentum, epsilon) = channels_last(args[0]), args[1:]
    weight, bias, mean, variance = plain([weight, bias, mean, variance])
    if normalise and weight is not None and bias is not None:
        y, batch_mean, batch_variance = normalise(x, weight, bias, epsilon)
    else:
        over = engine.mean_over_replicas or (lambda each: each)
        axes = list(range(len(x.shape) - 1))
        batch_mean = over(staged_mean(x, axes))
        # The deviations sum to 0, and so would the variance's gradient through the mean.
        batch_variance = over(staged_mean(ops.square(x - ops.stop_gradient(batch_mean)), axes))
        y = affine(x - batch_mean, affine(ops.rsqrt(batch_variance + epsilon), weight, None), bias)
    count = math.prod(x.shape[:-1]) * engine.replicas
    now = batch_mean, batch_variance * (count / max(1, count - 1))  # PyTorch keeps it unbiased
    new = (
        (1 - momentum) * old + momentum * ops.reshape(ops.stop_gradient(each), [-1])
        for old, each in zip((mean, variance), now, strict=True)
    )
    return [channels_first(y), None, None, *new]
