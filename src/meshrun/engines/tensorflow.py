"""TensorFlow: every replica of a tf.distribute strategy holds all the weights, and runs the step
on its own examples. Gradients and BatchNorm's statistics are averaged over the replicas."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from packaging.requirements import Requirement
from tensorflow.python.distribute.values import PerReplica

from meshrun.engines import tensorflow_blocks, tensorflow_rewrites
from meshrun.engines.interface import Array, Batch, Clock, Forward, Program, Shards, State, Step
from meshrun.engines.starting import Cluster, Options, cannot_start, check_found
from meshrun.lazy import Value
from meshrun.models.interface import LOGITS_AT_ONCE, Block, Compiler
from meshrun.sharding import tiles
from meshrun.sharding.plan import Layout, Spec

_ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on buffers that are less aligned


def start(layout: Layout, options: Options) -> "TensorFlowEngine":
    if options.exact_matmuls:
        tf.config.experimental.enable_tensor_float_32_execution(False)  # on TPUs too
    # With this pass, a step may lose the order between reading a variable and assigning it a value
    # that does not depend on the old one. The forward pass then reads the new value, at random.
    tf.config.optimizer.set_experimental_options({"dependency_optimization": False})
    try:
        on_tpu = layout.accelerator == "tpu"
        strategy = _tpu_strategy(layout) if on_tpu else _strategy(layout, options.cluster)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise cannot_start("tensorflow", layout, error) from None
    return TensorFlowEngine(layout, strategy, options.cluster.host if options.cluster else 0)


def _strategy(layout: Layout, cluster: Cluster | None) -> Any:
    kind, each = layout.accelerator.upper(), layout.devices // layout.processes
    physical = tf.config.list_physical_devices(kind)
    if kind == "CPU":
        logical = [tf.config.LogicalDeviceConfiguration()] * each
        tf.config.set_logical_device_configuration(physical[0], logical)
        tf.config.experimental.enable_op_determinism()
    else:
        check_found("tensorflow", layout, len(physical) * layout.processes)
        tf.config.set_visible_devices(physical[:each], kind)
    if cluster:
        return _multi_worker_strategy(cluster, kind, each)
    names = [f"/{kind}:{index}" for index in range(layout.devices)]
    if layout.devices == 1:
        return tf.distribute.OneDeviceStrategy(names[0])
    if kind == "GPU" and _has_its_nccl():
        return tf.distribute.MirroredStrategy(names)
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def _multi_worker_strategy(cluster: Cluster, kind: str, devices: int) -> Any:
    os.environ.pop("TF_CONFIG", None)
    addresses = ",".join(address.rpartition(":")[0] for address in cluster.addresses)
    os.environ["no_grpc_proxy"] = addresses  # noqa: SIM112 - gRPC's name
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": cluster.addresses}),
        task_type="worker",
        task_id=cluster.host,
        num_accelerators={"GPU": devices if kind == "GPU" else 0},
        rpc_layer="grpc",
    )
    how = tf.distribute.experimental.CommunicationImplementation
    implementation = how.NCCL if kind == "GPU" and _has_its_nccl() else how.RING
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)


def _has_its_nccl() -> bool:
    """Whether NCCL suits TensorFlow; PyTorch pins an older one. A system NCCL is trusted."""
    with suppress(metadata.PackageNotFoundError):
        for needed in map(Requirement, metadata.requires("tensorflow") or []):
            if needed.name.startswith("nvidia-nccl"):
                return metadata.version(needed.name) in needed.specifier
    return True


def _tpu_strategy(layout: Layout) -> Any:
    # "local" means this machine's own chips; any other name is looked up in Google's cloud.
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    check_found("tensorflow", layout, topology.num_tasks * topology.num_tpus_per_task)
    chosen = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=layout.devices)
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=chosen)


def _mean_over_replicas(value: Any) -> Any:
    context = tf.distribute.get_replica_context()
    # The gradient that TensorFlow gives an all-reduce is correct only for a sum.
    total = context.all_reduce(tf.distribute.ReduceOp.SUM, value)
    return tf.nest.map_structure(lambda x: x / context.num_replicas_in_sync, total)


def _on_host(value: NDArray[Any]) -> Array:
    """`tf.constant` runs an operation, and takes ten times as long."""
    memory = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    aligned[...] = value
    return tf.experimental.dlpack.from_dlpack(aligned.__dlpack__())


def _take_over(own: State, given: State) -> None:
    """A graph reads the variables that it was traced with, so another state is copied to them."""
    for ours, theirs in zip(chain(*own), chain(*given), strict=True):
        if ours is not theirs:
            ours.assign(theirs)


class TensorFlowEngine(Compiler):
    def __init__(self, layout: Layout, strategy: Any, host: int = 0) -> None:
        self._layout, self._strategy = layout, strategy
        self._devices = strategy.extended.worker_devices
        self.runs_ahead = layout.accelerator != "cpu"
        self.device_names = [f"{layout.accelerator}:{index}" for index in range(layout.devices)]
        self.held = list(range(host * len(self._devices), (host + 1) * len(self._devices)))
        self.mean_over_replicas = _mean_over_replicas if layout.devices > 1 else None
        self.replicas, self.logits_at_once = layout.devices, LOGITS_AT_ONCE[layout.accelerator]

    def rewrites(self, layer: Any) -> dict[str, Callable[..., Array]]:
        if self._layout.accelerator != "cpu":
            return {}
        return tensorflow_rewrites.replacements(layer, self._layout.devices)

    def kernels(self) -> dict[str, Callable[..., Array]]:
        alone = self._layout.accelerator == "cpu" and self.replicas == 1
        return {"normalise": tensorflow_rewrites.compiled_normalise} if alone else {}

    def fused(self, function: Callable[..., Array]) -> Callable[..., Array]:
        # Outside XLA, a GPU would also leave all int32 arithmetic to the host.
        on_tpu = self._layout.accelerator == "tpu"
        return function if on_tpu else tf.function(function, jit_compile=True, autograph=False)

    def block(
        self, function: Block, weights: list[Array], inputs: list[Array], recompute: bool
    ) -> list[Array]:
        if not recompute:
            return function(weights, inputs)
        return tensorflow_blocks.recomputed(function, weights, inputs)

    def place(self, value: Value, spec: Spec) -> Array:
        with self._strategy.scope():
            return tf.Variable(np.asarray(value))

    def feed(self, value: Value, spec: Spec) -> Array:
        if self._layout.devices == 1 and self._layout.accelerator == "cpu":
            return _on_host(np.asarray(value))
        parts = tiles.slices(self._layout, spec, value.shape)

        def part(context: Any) -> Array:
            replica = context.replica_id_in_sync_group
            with tf.device(self._devices[replica - self.held[0]]):
                return tf.identity(np.asarray(value[parts[replica]]))

        fed = self._strategy.experimental_distribute_values_from_function(part)
        return PerReplica(self.shards(fed)) if self._layout.processes > 1 else fed

    def shards(self, array: Array) -> list[Array]:
        return list(self._strategy.experimental_local_results(array))

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step:
        def on_replica(batch: Batch, clock: Clock) -> Array:
            now = tf.nest.map_structure(tf.convert_to_tensor, state)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(now.trainable)
                loss, (figures, non_trainable) = program.loss(
                    now.trainable, now.non_trainable, batch
                )
            gradients = tape.gradient(loss, now.trainable, unconnected_gradients="zero")
            gradients = list(map(tf.convert_to_tensor, gradients))  # an embedding's are sparse
            figures, gradients = self._average(figures, gradients)
            new, figures = program.update(
                now._replace(non_trainable=non_trainable), gradients, figures, clock, Shards()
            )
            # Each replica writes its own copy, and they all write the same.
            tf.nest.map_structure(lambda variable, value: variable.assign(value), state, new)
            return figures

        traced = self._compile(on_replica, lambda figures: self.shards(figures)[0], batch, clock)
        # TensorFlow optimises and compiles a graph when it first runs, so take a step and undo it.
        variables = tf.nest.flatten(state)
        values = list(map(self.fetch, variables))
        self.fetch(traced(batch, clock))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

        def step(given: State, batch: Batch, clock: Clock) -> tuple[State, Array]:
            _take_over(state, given)
            return state, traced(batch, clock)

        return step

    def _average(self, figures: Array, gradients: list[Array]) -> tuple[Array, list[Array]]:
        if self.mean_over_replicas:
            figures, *gradients = self.mean_over_replicas([figures, *gradients])
        return figures, gradients

    def compile_forward(self, forward: Forward, state: State, batch: Batch) -> Forward:
        def on_replica(batch: Batch) -> Array:
            now = tf.nest.map_structure(tf.convert_to_tensor, state._replace(slots=[]))
            return forward(now.trainable, now.non_trainable, batch)

        def join(outputs: Array) -> Array:
            if self._layout.processes > 1:
                return PerReplica(self.shards(outputs))
            rows = self.shards(outputs)
            shards = tiles.holders(self._layout, self._layout.batch_spec)
            return tf.concat([rows[devices[0]] for devices in shards], axis=0)

        # The variables of `state` are updated in place, so the graph can keep reading them.
        traced = self._compile(on_replica, join, batch)

        def outputs(trainable: list[Array], non_trainable: list[Array], batch: Batch) -> Array:
            _take_over(state._replace(slots=[]), State(trainable, non_trainable, []))
            return traced(batch)

        return outputs

    def _compile(
        self, on_replica: Callable[..., Array], join: Callable[[Array], Array], *inputs: Any
    ) -> Callable[..., Array]:
        def on_all(*inputs: Any) -> Array:
            return join(self._strategy.run(on_replica, inputs))

        traced: Callable[..., Array]
        traced = tf.function(on_all, autograph=False).get_concrete_function(*inputs)
        return traced

    def fetch(self, array: Array) -> NDArray[Any]:
        if isinstance(array, PerReplica):
            array = self._strategy.gather(array, axis=0)
        return np.asarray(array.numpy())

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        profile: AbstractContextManager[object] = tf.profiler.experimental.Profile(str(folder))
        return profile

    def peak_memory(self) -> int | None:
        if self._layout.accelerator == "cpu":
            return None
        try:
            statistics = list(map(tf.config.experimental.get_memory_info, self._devices))
        except (ValueError, tf.errors.OpError):  # its allocator keeps no statistics
            return None
        return max(int(each["peak"]) for each in statistics) or None
