"""PyTorch: every device replays the traced step on its own examples. Gradients and BatchNorm's
statistics are averaged through torch.distributed. Under `fsdp`, a weight is gathered for its
use, and its gradient is reduced and scattered."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from numpy.typing import NDArray

from meshrun.engines import torch_adam, torch_blocks, torch_graphs, torch_rewrites
from meshrun.engines.interface import Array, Batch, Clock, Forward, Program, State, Step
from meshrun.engines.starting import Cluster, Options, cannot_start, check_found
from meshrun.engines.torch_collectives import Collectives, RankShards, gathered
from meshrun.engines.torch_ranks import Rank, Ranks
from meshrun.engines.variables import return_large_blocks
from meshrun.lazy import Value
from meshrun.models.interface import LOGITS_AT_ONCE, Block, Compiler, Tensor
from meshrun.sharding import tiles
from meshrun.sharding.plan import GATHERED_AT_ONCE, Layout, Spec


def start(layout: Layout, options: Options) -> "TorchEngine":
    if layout.accelerator == "cpu":
        torch.set_flush_denormal(True)  # as XLA and TensorFlow do; they are slow
        cores = min(options.cores, torch.get_num_threads())  # which leaves out hyperthreads
        torch.set_num_threads(max(1, cores // (layout.devices // layout.processes)))
    else:
        check_found("torch", layout, torch.cuda.device_count() * layout.processes)
        torch.backends.cudnn.benchmark = True
        # Emptying the cache syncs every GPU, which deadlocks if another rank waits for this one.
        torch._C._cudnn_set_conv_benchmark_empty_cache(False)
        torch.backends.cudnn.allow_tf32 = not options.exact_matmuls
        torch.backends.cuda.matmul.allow_tf32 = not options.exact_matmuls
    try:
        return TorchEngine(layout, options.cluster, options.pytorch_axes)
    except RuntimeError as error:
        if options.cluster:  # a network failure, which a restart may fix
            raise
        raise cannot_start("torch", layout, error) from None


@dataclass(frozen=True)
class ShardedArray:
    """An array over the mesh."""

    shards: Sequence[Tensor]  # one for each of this process's devices
    spec: Spec


class TorchEngine(Compiler):
    def __init__(
        self, layout: Layout, cluster: Cluster | None = None, pytorch_axes: bool = False
    ) -> None:
        self._pytorch_axes, self.replicas = pytorch_axes, layout.devices
        self._layout, self._ranks = layout, Ranks(layout, cluster)
        self._kind = self._ranks.all[0].device.type
        self._collectives = Collectives(layout.devices)
        self.logits_at_once = LOGITS_AT_ONCE[layout.accelerator]
        self.runs_ahead = layout.accelerator != "cpu"
        self.device_names = [f"{layout.accelerator}:{index}" for index in range(layout.devices)]
        self.held = self._ranks.held
        self.mean_over_replicas = self._collectives.mean if layout.devices > 1 else None

    def rewrites(self, layer: Any) -> dict[str, Callable[..., Array]]:
        return torch_rewrites.replacements(layer, self.mean_over_replicas, self._kind == "cpu")

    def kernels(self) -> dict[str, Callable[..., Array]]:
        on_cpu = self._kind == "cpu"
        normalise = partial(torch_rewrites.normalise, self.mean_over_replicas, on_cpu)
        return {"normalise": normalise} | ({"adam": torch_adam.ADAM} if on_cpu else {})

    def block(
        self, function: Block, weights: list[Tensor], inputs: list[Tensor], recompute: bool
    ) -> list[Tensor]:
        if not recompute:
            return function(weights, inputs)
        return torch_blocks.recomputed(function, weights, inputs, torch_graphs.barrier)

    def place(self, value: Value, spec: Spec) -> Array:
        def laid_out(shard: Tensor) -> Tensor:
            """A convolution's kernel keeps its axes, in the memory order that PyTorch reads."""
            if shard.ndim != 4:
                return shard
            if self._pytorch_axes:
                return shard.contiguous(memory_format=torch.channels_last)
            return shard.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)

        return ShardedArray(list(map(laid_out, self.feed(value, spec).shards)), spec)

    def feed(self, value: Value, spec: Spec) -> Array:
        alone = self._layout.devices == 1
        parts = [()] if alone else tiles.slices(self._layout, spec, value.shape)
        shards = [
            torch.from_numpy(np.array(value[parts[device]], order="C")).to(rank.device)
            for device, rank in zip(self.held, self._ranks.all, strict=True)
        ]
        return ShardedArray(shards, spec)

    def shards(self, array: Array) -> list[Array]:
        return list(array.shards)

    def _split_along(self, array: ShardedArray) -> int | None:
        return next((at for at, axes in enumerate(array.spec) if self._layout.ways(axes) > 1), None)

    def _gathered(self, shards: Sequence[Tensor], arrays: Sequence[ShardedArray]) -> list[Tensor]:
        return list(map(self._collectives.all_gather, shards, map(self._split_along, arrays)))

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step:
        arrays, collectives = list(chain(*state)), self._collectives
        specs, splits = [array.spec for array in arrays], list(map(self._split_along, arrays))
        ends = len(state.trainable), len(state.trainable) + len(state.non_trainable), len(arrays)

        def as_state(flat: Sequence[Any]) -> State:
            return State._make(list(flat[a:b]) for a, b in zip((0, *ends), ends, strict=False))

        def step(*flat: Tensor) -> list[Tensor]:
            now, (*fields, done, numbers, rank) = as_state(flat), flat[len(arrays) :]
            shards = [weight.detach().requires_grad_() for weight in now.trainable]
            before = self._gathered(now.non_trainable, state.non_trainable)
            loss, (figures, others) = program.loss(
                self._gathered(shards, state.trainable),
                before,
                dict(zip(batch, fields, strict=True)),
            )
            gradients = torch_blocks.gradients(loss, shards)
            with torch.no_grad():
                figures, *gradients = collectives.averaged(
                    [figures, *gradients], [None, *as_state(splits).trainable]
                )
                others = [
                    shard if new is old else collectives.own(new, along, rank)
                    for new, old, shard, along in zip(
                        others,
                        before,
                        now.non_trainable,
                        as_state(splits).non_trainable,
                        strict=True,
                    )
                ]
                new, figures = program.update(
                    now._replace(non_trainable=others),
                    gradients,
                    figures,
                    Clock(done, numbers),
                    RankShards(collectives, as_state(splits).trainable, rank),
                )
                return [*_as_inputs(list(chain(*new)), flat[: len(arrays)]), figures]

        ranks = self.feed(np.arange(self._layout.devices), [list(self._layout.mesh)])
        replay = self._compile(step, state, [*batch.values(), *clock, ranks], donates=True)

        def run(state: State, batch: Batch, clock: Clock) -> tuple[State, Array]:
            *new, figures = replay([*chain(*state), *batch.values(), *clock, ranks])
            return as_state(list(map(ShardedArray, new, specs))), ShardedArray(figures, [])

        return run

    def compile_forward(self, forward: Forward, state: State, batch: Batch) -> Forward:
        weights, count = [*state.trainable, *state.non_trainable], len(state.trainable)

        def outputs(*flat: Tensor) -> list[Tensor]:
            with torch.no_grad():
                full = self._gathered(flat, weights)
                fields = dict(zip(batch, flat[len(weights) :], strict=True))
                return [forward(full[:count], full[count:], fields)]

        replay = self._compile(outputs, state._replace(slots=[]), list(batch.values()))
        spec = self._layout.batch_spec
        return lambda ours, others, batch: ShardedArray(
            replay([*ours, *others, *batch.values()])[0], spec
        )

    def _compile(
        self,
        function: Callable[..., list[Tensor]],
        state: State,
        others: list[ShardedArray],
        donates: bool = False,
    ) -> Callable[[list[ShardedArray]], list[Sequence[Tensor]]]:
        """The compiled function returns each result's shards."""
        inputs = [array.shards[0] for array in chain(*state, others)]
        count, weights = len(inputs) - len(others), [*state.trainable, *state.non_trainable]
        split = sum(x.shards[0].nbytes for x in weights if self._split_along(x) is not None)
        on_use = split * self._layout.devices > GATHERED_AT_ONCE
        if on_use and self._kind == "cpu":
            return_large_blocks()
        with keras.device(str(self._ranks.all[0].device)):
            traced = torch_graphs.trace(
                function, inputs, count * donates, state=count, gathers_on_use=on_use
            )
        graphs = [
            torch_graphs.for_rank(traced, rank.device, rank.group).forward
            for rank in self._ranks.all
        ]

        def replay(arrays: list[ShardedArray]) -> list[Sequence[Tensor]]:
            def on(rank: Rank) -> Any:
                with torch.inference_mode():
                    return graphs[rank.place](*[array.shards[rank.place] for array in arrays])

            return list(zip(*self._ranks.each(on), strict=True))

        return replay

    def fetch(self, array: Array) -> NDArray[Any]:
        tensor = self._joined(array) if isinstance(array, ShardedArray) else array
        return np.array(tensor.cpu().numpy(), order="C")  # a copy: the next step writes over it

    def _joined(self, array: ShardedArray) -> Tensor:
        shards, along, count = array.shards, self._split_along(array), self._layout.devices
        if along is None:
            return shards[0]
        if self._layout.processes > 1:
            shards = self._ranks.each(lambda r: gathered(array.shards[r.place], count, r.group))[0]
        firsts = (devices[0] for devices in tiles.holders(self._layout, array.spec))
        return torch.cat([shards[device].cpu() for device in firsts], along)

    def peak_memory(self) -> int | None:
        if self._kind == "cpu":
            return None
        return max(int(torch.cuda.max_memory_allocated(rank.device)) for rank in self._ranks.all)

    @contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(record_shapes=True, experimental_config=everywhere) as profile:
            yield
        profile.export_chrome_trace(str(folder / "torch.trace.json"))


def _as_inputs(results: list[Tensor], inputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Give each result its input's strides and its own storage: the graph assumes both."""
    taken = {tensor.untyped_storage()._cdata for tensor in inputs}
    for result, like in zip(results, inputs, strict=True):
        memory = result.untyped_storage()._cdata
        alike = all(
            a == b or n == 1
            for a, b, n in zip(result.stride(), like.stride(), like.shape, strict=True)
        )
        if result is like or (alike and memory not in taken):
            taken.add(memory)
            yield result
        else:
            yield torch.empty_like(like).copy_(result)
