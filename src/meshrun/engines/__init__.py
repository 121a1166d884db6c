"""The engines. Importing this file loads no framework; a new engine is a file and an entry here."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshrun.engines.interface import Engine
from meshrun.engines.starting import Options
from meshrun.sharding.plan import Layout


@dataclass(frozen=True)
class Need:
    """Something that must be installed."""

    any_of: tuple[str, ...]  # the packages that provide it
    requirements: tuple[str, ...]  # what installs it
    extra: str | None = None  # the extra of meshrun that has those
    library: str | None = None  # a system library that can be used instead
    replaces_engine: bool = False  # it is another build, and needs an environment of its own


@dataclass(frozen=True)
class MemoryCosts:
    """What an engine holds, as `make bench-memory` found it on a CPU."""

    runtime: int  # bytes of a process that trains a tiny model
    an_operation: int  # bytes that tracing and compiling leave for each of a model's
    scores: float  # copies of attention's scores
    unfreed: float = 0  # the share of activations that a CPU holds in spite of `remat`
    fuses_attention: bool = False  # it has no scores on a GPU, in bfloat16 and without a mask
    states: int = 1  # copies of the weights and the optimizer's slots


@dataclass(frozen=True)
class EngineInfo:
    module: str
    keras_backend: str  # also the framework's own module
    needs: Need
    # For each kind of accelerator: what drives it, or why nothing can.
    drivers: Mapping[str, Need | str]
    memory: MemoryCosts
    beside: tuple[str, ...] = ()  # dependencies that its package does not declare
    shards_weights: bool = True
    only_fsdp: bool = False  # FSDP is its only way to shard weights
    spreads_over_cores: bool = False  # one CPU device is faster than one for each core
    leaves_devices_out: bool = True  # it can run on some of a machine's accelerators
    # Why it cannot run in several processes, for each kind of accelerator where it cannot.
    one_process_on: Mapping[str, str] = field(default_factory=dict)
    one_cpu_a_process: bool = False  # where there are several processes
    listens_everywhere: bool = False  # its processes cannot be bound to one address
    platforms: tuple[str, ...] = ()  # none means all
    environment: Mapping[str, str] = field(default_factory=dict)


ENGINES = {
    "jax": EngineInfo(
        module="meshrun.engines.jax",
        keras_backend="jax",
        needs=Need(("jax",), ("jax>=0.10.2,<0.11",)),
        drivers={
            "gpu": Need(
                ("jax-cuda13-plugin", "jax-cuda12-plugin"), ("jax[cuda12]>=0.10.2,<0.11",), "cuda"
            ),
            "tpu": Need(("libtpu", "libtpu-nightly"), ("jax[tpu]>=0.10.2,<0.11",), "tpu"),
        },
        memory=MemoryCosts(330 << 20, 450 << 10, scores=2.5, fuses_attention=True),
    ),
    "tensorflow": EngineInfo(
        module="meshrun.engines.tensorflow",
        keras_backend="tensorflow",
        needs=Need(
            ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly"),
            ("tensorflow>=2.22,<2.23",),
            "tensorflow",
        ),
        drivers={
            "gpu": Need(
                ("nvidia-cuda-nvcc-cu12",),  # PyTorch brings the other libraries, and not this
                ("tensorflow[and-cuda]>=2.22,<2.23",),
                "tensorflow-cuda",
                library="cudnn",
            ),
            # There is no later build for TPUs. The engine runs on this version too.
            "tpu": Need(("tensorflow-tpu",), ("tensorflow-tpu==2.20.*",), replaces_engine=True),
        },
        memory=MemoryCosts(400 << 20, 400 << 10, scores=2.5),
        shards_weights=False,
        spreads_over_cores=True,
        one_process_on={"tpu": "its TPUStrategy drives a pod from one process"},
        one_cpu_a_process=True,
        listens_everywhere=True,
    ),
    "torch": EngineInfo(
        module="meshrun.engines.torch",
        keras_backend="torch",
        needs=Need(("torch",), ("torch>=2.9,<2.10",), "torch"),
        drivers={
            "gpu": Need(
                ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
                ("torch>=2.9,<2.10",),
                library="cudnn",
                replaces_engine=True,  # the one that is here was built for CPUs alone
            ),
            "tpu": "it has no TPU back end, and torch_xla has",
        },
        memory=MemoryCosts(400 << 20, 150 << 10, scores=0),
        only_fsdp=True,
        spreads_over_cores=True,
        environment={"KERAS_TORCH_DEVICE": "cpu"},
    ),
    "torch_xla": EngineInfo(
        module="meshrun.engines.torch_xla",
        keras_backend="torch",
        needs=Need(("torch-xla",), ("torch>=2.9,<2.10", "torch-xla>=2.9,<2.10"), "torch"),
        drivers={
            "gpu": "it has no CUDA back end",
            "tpu": Need(("libtpu", "libtpu-nightly"), ("torch-xla[tpu]>=2.9,<2.10",), "torch-tpu"),
        },
        memory=MemoryCosts(600 << 20, 500 << 10, scores=2, unfreed=0.4, states=2),
        beside=("torch",),
        leaves_devices_out=False,
        one_process_on={"cpu": "its all-reduce across CPU hosts returns its input unchanged"},
        platforms=("Linux x86_64",),
        # Keras's search for a default device calls a function that torch_xla has removed.
        environment={"KERAS_TORCH_DEVICE": "cpu"},
    ),
}


def start(name: str, layout: Layout, options: Options) -> Engine:
    """Take hold of the devices. Once a process, before Keras computes anything."""
    engine: Engine = importlib.import_module(ENGINES[name].module).start(layout, options)
    return engine
