"""The collectives between ranks within a traced step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshrun.engines.interface import Shards
from meshrun.models.interface import Tensor

_ops = torch.ops._c10d_functional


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


class Collectives:
    """`along` is the dimension on which an array is split over all ranks, or None."""

    def __init__(self, kind: str, count: int) -> None:
        self._count = count
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, kind) if count > 1 else None

    def mean(self, x: Tensor) -> Tensor:
        return _Sum.apply(x) / self._count

    def all_gather(self, shard: Tensor, along: int | None) -> Tensor:
        """Its gradient is this rank's part of the sum of all ranks' gradients."""
        if along is None:
            return shard
        from torch.distributed.tensor import DTensor, Partial, Shard

        return DTensor.from_local(shard, self._mesh, [Shard(along)]).full_tensor(
            grad_placements=[Partial()]
        )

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
