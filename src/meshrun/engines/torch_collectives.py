"""The collectives between ranks within a traced step."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshrun.engines.interface import Shards
from meshrun.models.interface import Tensor

_ops = torch.ops._c10d_functional
_MESSAGE = 1 << 21  # values of a whole tensor. Gloo makes several copies of what it sends


def _summed(x: Tensor) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), "sum", dist.group.WORLD.group_name))


class _Sum(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return _summed(x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return _summed(upstream)


def gathered(shard: Tensor, count: int, group: str) -> list[Tensor]:
    """Every rank's shard. This one is for use outside a step."""
    return list(
        _ops.wait_tensor(_ops.all_gather_into_tensor(shard[None].contiguous(), count, group))
    )


def _in_messages(whole: Tensor, shard: Tensor, along: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of both, which cover them. Those of `whole` have the ranks as their first axis."""
    by_rank = whole.unflatten(along, (-1, shard.shape[along])).movedim(along, 0)
    count = 1 if whole.is_cuda else math.ceil(whole.numel() / _MESSAGE)
    return zip(by_rank.chunk(count, 1), shard.chunk(count), strict=True)


def _resized(x: Tensor, along: int, length: int) -> Tensor:
    """An empty tensor with the order in memory of `x`."""
    shape = [length if axis == along else n for axis, n in enumerate(x.shape)]
    order = x.dim_order() if x.ndim == 4 else range(x.ndim)  # only kernels have another
    return torch.empty_permuted(shape, list(order), dtype=x.dtype, device=x.device)


def _whole_for(shard: Tensor, along: int, count: int, group: str) -> Tensor:
    return _resized(shard, along, shard.shape[along] * count)


def _shard_for(whole: Tensor, along: int, count: int, group: str) -> Tensor:
    return _resized(whole, along, whole.shape[along] // count)


def _gather(shard: Tensor, along: int, count: int, group: str) -> Tensor:
    whole = _whole_for(shard, along, count, group)
    for target, ours in _in_messages(whole, shard, along):
        target.copy_(
            _ops.wait_tensor(_ops.all_gather_into_tensor(ours[None].contiguous(), count, group))
        )
    return whole


def _scatter(whole: Tensor, along: int, count: int, group: str) -> Tensor:
    shard = _shard_for(whole, along, count, group)
    for ours, target in _in_messages(whole, shard, along):
        summed = _ops.reduce_scatter_tensor(ours.contiguous(), "sum", count, group)
        target.copy_(_ops.wait_tensor(summed)[0])
    return shard


# As operations of their own, each is one node of a graph, which torch_schedule.py can move.
_library = torch.library.Library("meshrun", "DEF")


def _defined(name: str, function: Callable[..., Tensor], shaped: Callable[..., Tensor]) -> Any:
    _library.define(f"{name}(Tensor x, int along, int count, str group_name) -> Tensor")
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, shaped, "Meta")
    return getattr(torch.ops.meshrun, name).default


GATHER, SCATTER = _defined("gather", _gather, _whole_for), _defined("scatter", _scatter, _shard_for)


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, shard: Tensor, along: int, count: int) -> Tensor:
        context.arguments = along, count, dist.group.WORLD.group_name
        return GATHER(shard, *context.arguments)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return SCATTER(upstream, *context.arguments), None, None


class Collectives:
    """`along` is the dimension on which an array is split over all ranks, or None."""

    def __init__(self, count: int) -> None:
        self._count = count

    def mean(self, x: Tensor) -> Tensor:
        return _Sum.apply(x) / self._count

    def all_gather(self, shard: Tensor, along: int | None) -> Tensor:
        """Its gradient is this rank's part of the sum of all ranks' gradients."""
        return shard if along is None else _Gather.apply(shard, along, self._count)

    def own(self, full: Tensor, along: int | None, rank: Tensor) -> Tensor:
        """This rank's shard of a replicated tensor. All replay one graph, so `rank` is an input."""
        if along is None:
            return full
        return full.unflatten(along, (self._count, -1)).index_select(along, rank).squeeze(along)

    def averaged(self, tensors: Sequence[Tensor], alongs: Sequence[int | None]) -> list[Tensor]:
        """Over the ranks. Replicated ones go in one message; a shard is summed already."""
        if self._count == 1:
            return list(tensors)
        replicated = [x for x, along in zip(tensors, alongs, strict=True) if along is None]
        total = _summed(torch.cat([x.flatten() for x in replicated]))
        sums = iter(total.split([x.numel() for x in replicated]))
        return [
            (next(sums).view(x.shape) if along is None else x) / self._count
            for x, along in zip(tensors, alongs, strict=True)
        ]


class RankShards(Shards):
    def __init__(
        self, collectives: Collectives, alongs: Sequence[int | None], rank: Tensor
    ) -> None:
        self._collectives, self._alongs, self._rank = collectives, alongs, rank

    def on_gathered(self, at: int, function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        full = function(self._collectives.all_gather(value, self._alongs[at]))
        return self._collectives.own(full, self._alongs[at], self._rank)

    def total(self, sums: list[Tensor]) -> Tensor:
        pairs = list(zip(sums, self._alongs, strict=True))
        terms = [x for x, along in pairs if along is None]
        if of_shards := [x for x, along in pairs if along is not None]:
            terms.append(_summed(torch.stack(of_shards).sum()))
        return torch.stack(terms).sum()
