"""The engines. Importing this file loads no framework; a new engine is a file and an entry here."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from meshrun.engines.interface import Engine
from meshrun.sharding.plan import Layout


@dataclass(frozen=True)
class EngineInfo:
    module: str
    keras_backend: str
    package: str
    # For each kind of accelerator: the packages that drive it, and what installs one.
    plugins: Mapping[str, tuple[tuple[str, ...], str]]


ENGINES = {
    "jax": EngineInfo(
        module="meshrun.engines.jax",
        keras_backend="jax",
        package="jax",
        plugins={
            "gpu": (("jax-cuda13-plugin", "jax-cuda12-plugin"), "jax[cuda12]"),
            "tpu": (("libtpu",), "jax[tpu]"),
        },
    ),
}


def start(name: str, layout: Layout, cache: Path) -> Engine:
    """Take hold of the devices. Once a process, before Keras computes anything."""
    engine: Engine = importlib.import_module(ENGINES[name].module).start(layout, cache)
    return engine
