"""Keeps every test on this machine, and away from the developer's own servers."""

import gc
import json
import os

import pytest
from hypothesis import settings

import meshrun  # it switches third-party telemetry off
from meshrun.config.workspace import Workspace
from tests import workspaces

gc.set_threshold(50_000)  # imports make many objects that never die

# A pytest worker takes one file at a time. These go first, so that neither worker ends alone.
LONG_FILES = (
    "tests/doors/",
    "tests/releases/",
    "tests/tracking/",
    "tests/engines/",
    "tests/training/",
)

for name in list(os.environ):
    configures_a_service = name.startswith(("MESHRUN_", "MLFLOW_", "PREFECT_", "DVC_"))
    if configures_a_service and not any(word in name for word in ("TELEMETRY", "ANALYTICS")):
        del os.environ[name]
os.environ.update(
    MESHRUN_OFFLINE="1",
    KERAS_BACKEND="jax",
    JAX_PLATFORMS="cpu",
    # Otherwise the cache's own path is in each key, and workspaces cannot share compiled steps.
    JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES="none",
    CUDA_VISIBLE_DEVICES="",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    NO_PROXY="127.0.0.1",
    PATH=f"{workspaces.BIN}{os.pathsep}{os.environ['PATH']}",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONG_FILES])


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A workspace with only a params.yaml, as the current folder."""
    (tmp_path / "params.yaml").write_text(workspaces.PARAMS)
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)


@pytest.fixture
def prepare(bare):
    """Prepare a data set with these keys in the bare workspace; by default the folder `photos`."""

    def prepare(force=False, **keys):
        keys = {"source": "folder", "path": "photos", "image_size": 8} | keys
        keys = {key: value for key, value in keys.items() if value is not None}
        bare.params.write_text(json.dumps({"datasets": {"own": keys}}))
        return meshrun.prepare(meshrun.load_dataset("own"), force=force)

    return prepare


@pytest.fixture(scope="session")
def new_workspace(tmp_path_factory):
    return workspaces.Factory(tmp_path_factory)


@pytest.fixture(scope="session", autouse=True)
def mesh_of_eight(tmp_path_factory):
    """Eight virtual CPU devices for JAX in this process, before any test has started it with one.

    Tests here compile much and compute little, so XLA optimizes less. Workers use its defaults.
    """
    import jax

    compiled = workspaces.session_folder(tmp_path_factory) / "compiled-in-process"
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.devices()
