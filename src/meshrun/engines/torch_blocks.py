"""Recompute a block in the backward pass, for PyTorch and PyTorch/XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshrun.models.interface import Block, Tensor

# Gives tensors of equal values, which a compiler does not take for the same ones.
Barrier = Callable[[list[Tensor]], list[Tensor]]


def gradients(loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """On this thread, whose settings of Keras a recomputed block needs."""
    with torch.autograd.set_multithreading_enabled(False):
        return list(torch.autograd.grad(loss, weights, materialize_grads=True))


def recomputed(
    function: Block, weights: list[Tensor], inputs: list[Tensor], barrier: Barrier
) -> list[Tensor]:
    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        return function(list(tensors[: len(weights)]), list(tensors[len(weights) :]))

    return list(_Recomputed.apply(flat, barrier, *weights, *inputs))


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, function: Any, barrier: Barrier, *inputs: Tensor) -> Any:
        context.function, context.barrier, context.inputs = function, barrier, inputs
        context.set_materialize_grads(False)
        return tuple(function(inputs))

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> Any:
        needed, count = context.needs_input_grad[2:], len(context.inputs)
        given = {at: x for at, x in enumerate(upstream) if x is not None}
        passed = context.barrier([*(x.detach() for x in context.inputs), *given.values()])
        inputs = [x.detach().requires_grad_(n) for x, n in zip(passed, needed, strict=False)]
        with torch.enable_grad():
            results = context.function(inputs)
        pairs = zip((results[at] for at in given), passed[count:], strict=True)
        outputs = [pair for pair in pairs if pair[0].requires_grad]
        if not outputs:
            return (None,) * (2 + count)
        ys, dys = zip(*outputs, strict=True)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(ys, wanted, dys, allow_unused=True))
        return None, None, *(next(found) if each else None for each in needed)
