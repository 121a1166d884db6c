"""A worker process: `python -m meshrun.training.worker REQUEST REPLY`, both JSON files.

Frameworks are imported only once the request has said which devices they are to take.
"""

import json
import sys
import traceback
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any

from meshrun import engines
from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Engine
from meshrun.errors import MeshrunError
from meshrun.files import write_json
from meshrun.training.run_folder import RunFolder

# Keras imports these whenever they are installed. That costs seconds and hundreds of megabytes,
# and TensorFlow would take the GPU from another engine.
_UNWANTED = ("tensorflow", "torch", "pandas", "sklearn", "matplotlib", "IPython")


class _Refusal(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        # Keras wants scipy.signal at import only for audio files; a layer may ask for it later.
        keras_is_loading = not hasattr(sys.modules.get("keras"), "__version__")
        if fullname in _UNWANTED or (fullname == "scipy.signal" and keras_is_loading):
            raise ModuleNotFoundError(f"meshrun's workers do not load {fullname}", name=fullname)


def describe(model: dict[str, Any], image_shape: list[int], classes: int) -> list[dict[str, Any]]:
    import numpy as np

    from meshrun.models.building import build

    return [
        {
            "path": variable.path,
            "shape": list(variable.shape),
            "itemsize": np.dtype(variable.dtype).itemsize,
            "trainable": variable.trainable,
        }
        for variable in build(model, image_shape, classes).weights
    ]


def train(**where: str) -> None:
    opened = _open(**where)
    from meshrun.training.loop import Trainer

    Trainer(*opened).train()


def evaluate(**where: str) -> dict[str, float]:
    opened = _open(**where)
    from meshrun.training import evaluation

    return evaluation.evaluate(*opened)


def _open(run: str, data: str, cache: str) -> tuple[Engine, RunFolder, PreparedData]:
    folder = RunFolder(Path(run))
    name = folder.read_record()["experiment"]["engine"]
    engine = engines.start(name, folder.read_plan(), Path(cache, name))
    return engine, folder, PreparedData.open(Path(data))


_JOBS: dict[str, Callable[..., object]] = {
    "describe": describe,
    "train": train,
    "evaluate": evaluate,
}


def main(request_path: str, reply_path: str) -> None:
    request = json.loads(Path(request_path).read_bytes())
    sys.meta_path.insert(0, _Refusal())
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
