"""The environment variables of a worker: what must be settled before its process starts."""

import ctypes
import os
import platform

from meshrun.engines import ENGINES

CORES = "MESHRUN_WORKER_CORES"
# A step frees and asks for the same large buffers again. By default glibc hands them back to the
# kernel, which then faults every page in anew. Other C libraries ignore these.
_MALLOC = {"mmap_threshold": 32 << 20, "trim_threshold": 1 << 40, "hugetlb": 1}
# What one block frees must serve the next: on another thread, and between small cached chunks.
_WITH_REMAT = {"tensorflow": {"arena_max": 1}, "torch": {"tcache_count": 0, "mxfast": 0}}
_M_MMAP_THRESHOLD = -3  # as in malloc.h


def variables(engine: str, accelerator: str, cores: int, remat: bool = False) -> dict[str, str]:
    """`cores` is the worker's share of the machine's."""
    env = {"KERAS_BACKEND": ENGINES[engine].keras_backend, **ENGINES[engine].environment}
    env["PYTHONUNBUFFERED"] = "1"  # or a killed worker's last output would be lost
    env[CORES] = str(cores)
    if accelerator != "tpu":
        # TPU clients otherwise ask the cloud's metadata server whether there is one.
        env |= {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}
        # If the machine has a TPU, importing torch_xla then parses this instead. Any type will do.
        env["TPU_ACCELERATOR_TYPE"] = "v6e-1"
    if accelerator == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        malloc = _MALLOC | (_WITH_REMAT.get(engine, {}) if remat else {})
        tunables = [f"glibc.malloc.{name}={value}" for name, value in malloc.items()]
        env |= _prepended("GLIBC_TUNABLES", ":", tunables)
        env |= _prepended("XLA_FLAGS", " ", ["--xla_cpu_prefer_vector_width=512"])
        if engine == "tensorflow" and platform.machine() == "x86_64":
            # By itself it uses oneDNN only on processors with instructions for neural networks.
            env["TF_ENABLE_ONEDNN_OPTS"] = os.environ.get("TF_ENABLE_ONEDNN_OPTS") or "1"
    if accelerator == "gpu":
        env["KERAS_TORCH_DEVICE"] = "cuda"
    else:
        env["PJRT_DEVICE"] = accelerator.upper()
    return env


def return_large_blocks() -> None:
    """From now on, save memory rather than page faults: gathered weights fragment the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2 << 20)


def return_freed_memory() -> None:
    """Once, after compiling. XLA maps a step's memory anew, and would never use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _prepended(name: str, separator: str, settings: list[str]) -> dict[str, str]:
    """The user's own value comes last, so that it overrides these settings."""
    return {name: separator.join(filter(None, [*settings, os.environ.get(name)]))}
