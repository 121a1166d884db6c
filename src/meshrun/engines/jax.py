"""JAX: one jitted step over the whole mesh. XLA inserts the collectives that the shardings need,
so BatchNorm and the gradients see the global batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from meshrun.engines import jax_blocks, jax_cache, jax_grouped, jax_kernels, jax_rewrites
from meshrun.engines.interface import Array, Batch, Clock, Forward, Program, Shards, State, Step
from meshrun.engines.starting import Options, cannot_start, check_found
from meshrun.lazy import Value
from meshrun.models.interface import LOGITS_AT_ONCE, Block, Compiler
from meshrun.sharding.plan import Layout, Spec, axes_of

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}


def start(layout: Layout, options: Options) -> "JaxEngine":
    jax.config.update("jax_platforms", _PLATFORMS[layout.accelerator])
    if layout.accelerator == "cpu":
        jax.config.update("jax_num_cpu_devices", layout.devices // layout.processes)
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax_cache.use(options.cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if options.exact_matmuls:
        jax.config.update("jax_default_matmul_precision", "highest")
    if options.cluster:
        from meshrun.engines import jax_cluster

        jax_cluster.join(options.cluster, layout.accelerator)
    try:
        found = len(jax.local_devices()) * layout.processes
    except (RuntimeError, AssertionError) as error:  # the latter when no plugin registered
        raise cannot_start("jax", layout, error) from None
    check_found("jax", layout, found)
    return JaxEngine(layout)


class JaxEngine(Compiler):
    runs_ahead = True
    _has_branches = False  # the program that is being traced has conditionals or loops of ours

    def __init__(self, layout: Layout) -> None:
        each, self._single_process = layout.devices // layout.processes, layout.processes == 1
        devices = [d for p in range(layout.processes) for d in jax.local_devices(p)[:each]]
        self.device_names = [f"{layout.accelerator}:{index}" for index in range(len(devices))]
        self.held = [at for at, d in enumerate(devices) if d.process_index == jax.process_index()]
        self._devices = [devices[index] for index in self.held]
        self._mesh = Mesh(np.array(devices).reshape(*layout.mesh.values()), tuple(layout.mesh))
        self._shardings: dict[tuple[Any, ...], NamedSharding] = {}
        self._gather = jax.jit(lambda array: array, out_shardings=self._sharding([]))
        self._by_example = self._sharding(layout.batch_spec)
        self._on_cpu, self._batch_axes = layout.accelerator == "cpu", layout.batch_axes
        self.logits_at_once = LOGITS_AT_ONCE[layout.accelerator] * layout.ways(layout.batch_axes)

    def rewrites(self, layer: Any) -> dict[str, Callable[..., Array]]:
        return jax_rewrites.replacements(layer) if self._on_cpu else {}

    def kernels(self) -> dict[str, Callable[..., Array]]:
        if self._on_cpu:
            return {"convolve": jax_kernels.on_cpu}
        return {"convolve": jax_kernels.convolve, "attend": jax_kernels.attend}

    def block(
        self, function: Block, weights: list[Array], inputs: list[Array], recompute: bool
    ) -> list[Array]:
        if not (recompute or self.gathers_by_block):
            return function(weights, inputs)
        self._has_branches = True
        block = jax_blocks.checkpointed(function, self._gathered, recompute)
        return jax_blocks.apart(block, weights, inputs) if self._on_cpu else block(weights, inputs)

    def summed(self, function: Block, weights: list[Array], parts: list[Array]) -> Array:
        self._has_branches = True
        return jax_blocks.summed(function, list(map(self._gathered, weights)), parts)

    def _gathered(self, weight: Array) -> Array:
        if not self.gathers_by_block:
            return weight
        return jax.lax.with_sharding_constraint(weight, self._sharding([]))

    def _sharding(self, spec: Spec) -> NamedSharding:
        entries = tuple(tuple(axes_of(entry)) or None for entry in spec)
        if entries not in self._shardings:  # JAX's caches are keyed by a sharding's identity
            self._shardings[entries] = NamedSharding(self._mesh, PartitionSpec(*entries))
        return self._shardings[entries]

    def place(self, value: Value, spec: Spec) -> Array:
        # A CPU device would share the host array's memory, and donation would then write to it.
        sharding = self._sharding(spec)
        if self._single_process:
            return jax.device_put(np.asarray(value), sharding, may_alias=False)
        # Given the full array, `device_put` would make the processes compare their copies.
        shards = [
            jax.device_put(np.asarray(value[part or ()]), device, may_alias=False)
            for device, part in sharding.addressable_devices_indices_map(value.shape).items()
        ]
        return jax.make_array_from_single_device_arrays(value.shape, sharding, shards)

    def feed(self, value: Value, spec: Spec) -> Array:
        # This takes less than half the time of `device_put`.
        return jax.make_array_from_callback(
            value.shape, self._sharding(spec), lambda part: np.asarray(value[part or ()])
        )

    def shards(self, array: Array) -> list[Array]:
        held = {shard.device: shard.data for shard in array.addressable_shards}
        return [held[device] for device in self._devices if device in held]

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step:
        def step(state: State, batch: Batch, clock: Clock) -> tuple[State, Array]:
            (_, (figures, non_trainable)), gradients = jax.value_and_grad(
                program.loss, has_aux=True
            )(state.trainable, state.non_trainable, batch)
            state = state._replace(non_trainable=non_trainable)
            return program.update(state, gradients, figures, clock, Shards())

        shardings = (jax.tree.map(lambda array: array.sharding, state), self._sharding([]))
        jitted = jax.jit(step, donate_argnums=0, out_shardings=shardings)
        return self._compiled(jitted, state, (state, batch, clock))

    def compile_forward(self, forward: Forward, state: State, batch: Batch) -> Forward:
        jitted = jax.jit(forward, out_shardings=self._by_example)
        return self._compiled(jitted, state, (state.trainable, state.non_trainable, batch))

    def _compiled(self, jitted: Any, state: State, arguments: Any) -> Callable[..., Any]:
        weights = [*state.trainable, *state.non_trainable]
        self.gathers_by_block = jax_blocks.needs_gathering(weights, self._batch_axes)
        self._has_branches = False
        with jax_grouped.split_by_example(self._mesh):
            try:
                lowered = jitted.lower(*arguments)
            except jax.errors.UnexpectedTracerError:
                if not self.gathers_by_block:
                    raise
                # A layer keeps a tensor for another to read, so the model must be traced whole.
                self.gathers_by_block = False
                lowered = jitted.lower(*arguments)
        # Loaded from the cache, a program with collectives in branches can deadlock on CPU devices.
        may_deadlock = self._has_branches and self._on_cpu and self._mesh.size > 1
        with jax_cache.bypassed() if may_deadlock else nullcontext():
            compiled: Callable[..., Any] = lowered.compile()
        if not self._single_process:
            from meshrun.engines import jax_cluster

            jax_cluster.wait_for_all()
        return compiled

    def fetch(self, array: Array) -> NDArray[Any]:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = self._gather(array)
        elif array.nbytes > 1 << 20 and not (self._on_cpu and array.is_fully_replicated):
            array = jax.device_put(array, may_alias=False)  # an array keeps its copy on the host
        return np.asarray(array)

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        return jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)

    def peak_memory(self) -> int | None:
        statistics = (device.memory_stats() or {} for device in self._devices)
        return max(int(each.get("peak_bytes_in_use", 0)) for each in statistics) or None
