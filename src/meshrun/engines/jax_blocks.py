"""Blocks under XLA: gather their weights, recompute them, and keep them apart."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshrun.models.interface import Block
from meshrun.sharding.plan import GATHERED_AT_ONCE, axes_of

_PRODUCTS = jax.checkpoint_policies.dots_saveable  # with convolutions


def needs_gathering(weights: Sequence[Any], batch_axes: Sequence[str]) -> bool:
    """Whether many bytes are split, and only along axes that split the batch too, as under fsdp."""
    split = [x for x in weights if not x.is_fully_replicated]
    axes = set(chain.from_iterable(axes_of(entry) for x in split for entry in x.sharding.spec))
    return axes <= set(batch_axes) and sum(x.nbytes for x in split) > GATHERED_AT_ONCE


def checkpointed(function: Block, gather: Callable[[Array], Array], recompute: bool) -> Block:
    """The backward pass gathers the weights again. Without `recompute`, it has the products'
    results, and repeats only what is cheap."""

    def with_whole_weights(weights: list[Array], inputs: list[Array]) -> list[Array]:
        return function(list(map(gather, weights)), inputs)

    block: Block = jax.checkpoint(with_whole_weights, policy=None if recompute else _PRODUCTS)
    return block


def apart(block: Block, weights: list[Array], inputs: list[Array]) -> list[Array]:
    """On a CPU, XLA drops barriers before it schedules. It then gathers or recomputes all blocks
    at once, and reduces all gradients at the end. Nothing moves out of a conditional's branch."""
    shapes = jax.eval_shape(block, weights, inputs)

    def never(*_: Any) -> Any:
        return [jnp.zeros(each.shape, each.dtype) for each in shapes]

    return list(lax.cond(lax.optimization_barrier(jnp.bool_(True)), block, never, weights, inputs))


def summed(function: Block, weights: list[Array], parts: list[Array]) -> Array:
    def of_part(inputs: list[Array]) -> Array:
        total: Array = function(weights, inputs)[0]
        return total

    each: Array = lax.map(
        jax.checkpoint(of_part, prevent_cse=False), [x.swapaxes(0, 1) for x in parts]
    )
    return each.sum(axis=0)
