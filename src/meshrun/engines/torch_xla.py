"""PyTorch/XLA: one SPMD program over the whole mesh, through PJRT. XLA inserts the collectives
that the shardings need, so BatchNorm and the gradients see the global batch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_flatten, tree_unflatten

from meshrun.engines import torch_blocks
from meshrun.engines.interface import Array, Batch, Clock, Forward, Program, Shards, State, Step
from meshrun.engines.libpython import importing_with_libpython
from meshrun.engines.starting import Options, cannot_start, check_found
from meshrun.engines.torch_xla_grouped import SplitByExample
from meshrun.engines.variables import return_freed_memory
from meshrun.errors import InputError
from meshrun.lazy import Lazy, Value
from meshrun.models.interface import LOGITS_AT_ONCE, Block, Compiler
from meshrun.sharding import tiles
from meshrun.sharding.plan import Layout, Spec, axes_of

with importing_with_libpython("torch_xla"):
    import torch_xla
    from torch_xla import _XLAC, runtime
    from torch_xla.debug import metrics
    from torch_xla.distributed import spmd


def start(layout: Layout, options: Options) -> "TorchXlaEngine":
    runtime.set_device_type(layout.accelerator.upper())
    if layout.accelerator == "cpu":
        os.environ["CPU_NUM_DEVICES"] = str(layout.devices)
    else:  # a graph's key in the cache leaves out its precision
        runtime.initialize_cache(
            str(options.cache / ("exact" if options.exact_matmuls else "fast"))
        )
    runtime.use_spmd()
    if options.exact_matmuls:
        _XLAC._xla_set_mat_mul_precision("highest")
    try:
        found = runtime.global_runtime_device_count()
    except (RuntimeError, OSError) as error:
        raise cannot_start("torch_xla", layout, error) from None
    check_found("torch_xla", layout, found)
    if found > layout.devices:
        raise InputError(
            f"devices: torch_xla takes all {found} that it finds. Set devices={found}."
        )
    return TorchXlaEngine(layout)


@contextmanager
def _all_in_xla() -> Iterator[None]:
    """torch_xla computes on the CPU what it cannot compile, and a graph would keep that result."""
    metrics.clear_counters()
    yield
    # Keras reads constants, such as shapes, into Python.
    if on_cpu := set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"}:
        raise InputError(
            f"model: the engine torch_xla cannot compile {', '.join(sorted(on_cpu))} as the model "
            "uses it. Set engine=torch or engine=jax."
        )


def _barrier(tensors: list[Any]) -> list[Any]:
    """On a CPU, XLA drops a barrier before it schedules. So each also depends on the last, which
    is a gradient: XLA cannot know that 0 times that is 0."""
    zero = tensors[-1][(0,) * tensors[-1].ndim] * 0
    copies = [x.clone() if x.dtype == torch.bool else x + zero.to(x.dtype) for x in tensors]
    _XLAC._xla_optimization_barrier_(copies)
    return copies


class TorchXlaEngine(Compiler):
    runs_ahead = True

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._device = torch_xla.device()
        self.logits_at_once = LOGITS_AT_ONCE[layout.accelerator] * layout.ways(layout.batch_axes)
        self.device_names = [f"xla:{index}" for index in range(layout.devices)]
        # On a pod, the TPU runtime has found the other hosts by itself.
        self.held = sorted(int(n.partition(":")[2]) for n in _XLAC._xla_get_runtime_devices())
        if len(self.held) * layout.processes != layout.devices:
            raise InputError(
                f"processes: torch_xla runs one on each host, and this host has {len(self.held)} "
                f"of {layout.devices} devices. Set processes={layout.devices // len(self.held)}."
            )
        # An axis of size 1 would be taken for a dimension of the array.
        axes = {axis: size for axis, size in layout.mesh.items() if size > 1} or {"one": 1}
        self._mesh = spmd.Mesh(np.arange(layout.devices), tuple(axes.values()), tuple(axes))

    def block(
        self, function: Block, weights: list[Array], inputs: list[Array], recompute: bool
    ) -> list[Array]:
        if not recompute:
            return function(weights, inputs)
        return torch_blocks.recomputed(function, weights, inputs, _barrier)

    def _partition(self, spec: Spec, rank: int) -> tuple[Any, ...] | None:
        """None for an array that is replicated on every device."""
        entries = [[a for a in axes_of(entry) if self._layout.mesh[a] > 1] for entry in spec]
        entries += [[]] * (rank - len(entries))
        return tuple(tuple(axes) or None for axes in entries) if any(entries) else None

    def _tensor(self, value: Value, spec: Spec) -> Any:
        """PJRT needs the global shape. What other hosts hold is left as untouched zeros."""
        if not (isinstance(value, Lazy) and self._partition(spec, len(value.shape))):
            return torch.tensor(np.asarray(value))
        parts = tiles.slices(self._layout, spec, value.shape)
        ours = [(parts[device], value[parts[device]]) for device in self.held]
        full = np.zeros(value.shape, ours[0][1].dtype)
        for part, contents in ours:
            full[part] = contents
        return torch.from_numpy(full)

    def place(self, value: Value, spec: Spec) -> Array:
        tensor, shardings = self._tensor(value, spec), None
        if partition := self._partition(spec, len(value.shape)):
            # `spmd.ShardingSpec` fails where every dimension is split and an axis is left over.
            tiling = self._mesh._get_op_sharding_args(partition)
            shardings = [_XLAC.XlaShardingSpec(tensor, *tiling, False)]
        return _XLAC._xla_tensors_from_aten([tensor], [str(self._device)], shardings)[0]

    feed = place

    def shards(self, array: Array) -> list[Array]:
        held = _XLAC._get_local_shards([array])[0]
        return [shard for shard, _ in sorted(held, key=lambda h: int(h[1].partition(":")[2]))]

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step:
        def step(state: State, batch: Batch, clock: Clock) -> tuple[State, Array]:
            trainable = [weight.detach().requires_grad_() for weight in state.trainable]
            loss, (figures, non_trainable) = program.loss(trainable, state.non_trainable, batch)
            gradients = torch_blocks.gradients(loss, trainable)
            with torch.no_grad():
                state = state._replace(non_trainable=non_trainable)
                return program.update(state, gradients, figures, clock, Shards())

        shardings = [*map(_XLAC._get_xla_op_sharding, tree_flatten(state)[0]), None]
        return self._compile(step, (state, batch, clock), shardings)

    def compile_forward(self, forward: Forward, state: State, batch: Batch) -> Forward:
        arguments = (state.trainable, state.non_trainable, batch)
        return self._compile(torch.no_grad()(forward), arguments, [None])

    def _compile(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], shardings: list[Any]
    ) -> Callable[..., Any]:
        """Trace `function` once, and replay its graph, as torch_xla's bridge to Dynamo does.

        Lazy tensors would trace Keras again at every step, and compile again whenever XLA had
        picked another layout for a result.
        """
        torch_xla.sync(wait=True)
        replicated = self._mesh.get_op_sharding(())
        with keras.device("xla"), SplitByExample(self._mesh), _all_in_xla():
            outputs, structure = tree_flatten(function(*arguments))
        # Each result needs a node of its own, even one that is an argument passed through.
        outputs = [output.detach() * 1 for output in outputs]
        for output, sharding in zip(outputs, shardings, strict=True):
            _XLAC._xla_mark_sharding(output, sharding or replicated)

        # Each input of the graph is the argument at some position, or else a constant. They are
        # matched by buffer, since `detach` gives a buffer the id of another tensor.
        buffers = _XLAC._get_tensors_handle(tree_flatten(arguments)[0])
        position = {buffer: index for index, buffer in enumerate(buffers)}
        _, values = _XLAC._get_tensors_xla_device_data_node(outputs)
        sources = list(map(position.get, _XLAC._get_tensors_handle(values), values))
        graph = _XLAC._get_graph_hash(outputs)
        _XLAC._xla_warm_up_cache(outputs, [])
        _XLAC._clear_pending_irs(str(self._device))
        return_freed_memory()

        def replay(*arguments: Any) -> Any:
            given = tree_flatten(arguments)[0]
            inputs = [given[source] if isinstance(source, int) else source for source in sources]
            return tree_unflatten(_XLAC._run_cached_graph(graph, inputs), structure)

        return replay

    def fetch(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.cpu().numpy())

    @contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        from torch_xla.debug import profiler

        profiler.start_trace(folder)
        try:
            yield
        finally:
            profiler.stop_trace()

    def peak_memory(self) -> int | None:
        return None  # under SPMD it has one virtual device, which keeps no statistics
