"""A worker process: `python -m meshrun.training.worker REQUEST REPLY`, both JSON files.

Frameworks are imported only once the request has said which devices they are to take.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from meshrun import engines
from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Engine, Options
from meshrun.errors import MeshrunError
from meshrun.files import write_json
from meshrun.training.run_folder import RunFolder

# Keras and the frameworks import these whenever they are installed. That costs seconds and
# hundreds of megabytes, and a second framework would take the accelerator from the first.
_FRAMEWORKS = {"jax", "tensorflow", "torch"}
_UNWANTED = {"torchax", "pandas", "sklearn", "matplotlib", "IPython"}


class _Refusal(MetaPathFinder, Loader):
    """It fails in loading and not in finding, because PyTorch looks packages up unguarded."""

    def __init__(self, framework: str) -> None:
        self._refused = _UNWANTED | (_FRAMEWORKS - {framework})

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Keras wants scipy.signal at import only for audio files; a layer may ask for it later.
        keras_is_loading = not hasattr(sys.modules.get("keras"), "__version__")
        refused = name in self._refused or (name == "scipy.signal" and keras_is_loading)
        return ModuleSpec(name, self) if refused else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        raise ModuleNotFoundError(f"this worker does not load {name}", name=name)


def describe(model: dict[str, Any], image_shape: list[int], classes: int) -> dict[str, Any]:
    from meshrun.models import building

    return building.describe(model, image_shape, classes)


def train(**where: str) -> None:
    opened = _open(**where)
    from meshrun.training.loop import Trainer

    Trainer(*opened).train()


def probe(nudge: int, **where: str) -> None:
    opened = _open(**where)
    from meshrun.training.probe import Probe

    Probe(*opened, nudge).train()


def evaluate(**where: str) -> dict[str, float]:
    opened = _open(**where)
    from meshrun.training import evaluation

    return evaluation.evaluate(*opened)


def _open(run: str, data: str, cache: str) -> tuple[Engine, RunFolder, PreparedData]:
    folder = RunFolder(Path(run))
    config = folder.read_record()["experiment"]
    options = Options(Path(cache, config["engine"]), config.get("matmul_precision") == "highest")
    engine = engines.start(config["engine"], folder.read_plan(), options)
    return engine, folder, PreparedData.open(Path(data))


_JOBS: dict[str, Callable[..., object]] = {
    "describe": describe,
    "train": train,
    "probe": probe,
    "evaluate": evaluate,
}


def main(request_path: str, reply_path: str) -> None:
    request = json.loads(Path(request_path).read_bytes())
    sys.meta_path.insert(0, _Refusal(os.environ["KERAS_BACKEND"]))
    try:
        reply = {"result": _JOBS[request["job"]](**request["arguments"])}
    except MeshrunError as error:
        reply = {"error": str(error), "exit_status": error.exit_status}
    except Exception as error:
        traceback.print_exc()
        reply = {"error": f"{type(error).__name__}: {error}", "unexpected": True}
    write_json(Path(reply_path), reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
