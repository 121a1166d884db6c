"""Adam's update of a variable as one operation of a graph, by PyTorch's fused kernel for a CPU.

That kernel takes Python's numbers. To read them from a GPU, a step would have to wait for it.
"""

import math
from collections.abc import Sequence

import torch

from meshrun.models.interface import Tensor

_Updated = tuple[Tensor, Tensor, Tensor]
_NO_CORRECTION = [torch.tensor(math.inf)]  # as the step's number: the rate is corrected already


def update(
    weight: Tensor,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    numbers: Tensor,
    *,
    overwrite: Sequence[bool] = (False, False, False),
) -> _Updated:
    """The first three, anew. It is an `AdamKernel` of training/optimizers.py."""
    rate, decay, beta_1_rest, beta_2_rest, epsilon = numbers.tolist()
    weight = weight if overwrite[0] else weight.clone()

    def as_weight(x: Tensor, may_stay: bool) -> Tensor:
        """The kernel goes through memory, whatever the strides."""
        stays = may_stay and x.stride() == weight.stride()
        return x if stays else torch.empty_like(weight).copy_(x)

    mean, square = as_weight(mean, overwrite[1]), as_weight(square, overwrite[2])
    torch._fused_adamw_(
        [weight],
        [as_weight(gradient, True)],
        [mean],
        [square],
        [],
        _NO_CORRECTION,
        lr=rate,
        beta1=1 - beta_1_rest,
        beta2=1 - beta_2_rest,
        weight_decay=decay / rate if rate else 0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )
    return weight, mean, square


def _shaped(weight: Tensor, *_: Tensor) -> _Updated:
    return torch.empty_like(weight), torch.empty_like(weight), torch.empty_like(weight)


_library = torch.library.Library("meshrun", "FRAGMENT")
_library.define(
    "adam(Tensor weight, Tensor mean, Tensor square, Tensor gradient, Tensor numbers)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("adam", update, "CompositeExplicitAutograd")
_library.impl("adam", _shaped, "Meta")
ADAM = torch.ops.meshrun.adam.default
