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

import numpy as np

from meshrun import engines
from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Engine, Options
from meshrun.errors import InputError, MeshrunError
from meshrun.files import write_json
from meshrun.models import own
from meshrun.sharding.plan import Layout
from meshrun.training.run_folder import RunFolder

# Keras and the frameworks import these whenever they are installed. That costs seconds and
# hundreds of megabytes, and a second framework would take the accelerator from the first.
_FRAMEWORKS = {"jax", "tensorflow", "torch"}
_UNWANTED = {"torchax", "pandas", "sklearn", "matplotlib", "IPython"}


class _Refusal(MetaPathFinder, Loader):
    """It fails in loading and not in finding, because PyTorch looks packages up unguarded."""

    def __init__(self, framework: str, runs_own_code: bool) -> None:
        self._refused = (_FRAMEWORKS - {framework}) | (set() if runs_own_code else _UNWANTED)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Keras wants scipy.signal at import only for audio files; a layer may ask for it later.
        keras_is_loading = not hasattr(sys.modules.get("keras"), "__version__")
        refused = name in self._refused or (
            keras_is_loading and name in {"scipy.signal", *_UNWANTED}
        )
        return ModuleSpec(name, self) if refused else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        advice = ". A model for every engine is written with `import keras` and keras.ops"
        message = f"this worker does not load {name}{advice * (name in _FRAMEWORKS)}"
        raise ModuleNotFoundError(message, name=name)


def describe(model: dict[str, Any], image_shape: list[int], classes: int) -> dict[str, Any]:
    from meshrun.models import building

    return building.describe(model, image_shape, classes)


def train(features: str, pretrained: str | None, **where: str) -> None:
    opened = _open(**where)
    from meshrun.training.loop import Trainer

    Trainer(*opened, Path(features), Path(pretrained) if pretrained else None).train()


def probe(features: str, pretrained: str | None, nudge: int, **where: str) -> None:
    opened = _open(**where)
    from meshrun.training.probe import Probe

    Probe(*opened, Path(features), Path(pretrained) if pretrained else None, nudge=nudge).train()


def time_steps(features: str, pretrained: str | None, socket: str, **where: str) -> None:
    opened = _open(**where)
    from meshrun.training.timer import Timer

    Timer(*opened, Path(features), Path(pretrained) if pretrained else None).serve(socket)


def evaluate(**where: str) -> dict[str, float]:
    opened = _open(**where)
    from meshrun.training import evaluation

    return evaluation.evaluate(*opened)


def predict(
    model: str, images: str, shape: list[int], output: str, engine: str, **settings: Any
) -> None:
    """From a file of bare uint8 pixels to one of bare float32 probabilities."""
    layout, cache = Layout(**settings["layout"]), Path(settings["cache"], engine)
    started = engines.start(engine, layout, Options(cache, settings["exact_matmuls"]))
    from meshrun.training import evaluation

    pixels = np.memmap(images, np.uint8, "r").reshape(-1, *shape)
    with Path(output).open("wb") as stream:
        for batch in evaluation.probabilities(started, layout, Path(model), pixels):
            stream.write(batch.astype(np.float32).tobytes())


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
    "time": time_steps,
    "evaluate": evaluate,
    "predict": predict,
}


def main(request_path: str, reply_path: str) -> None:
    request = json.loads(Path(request_path).read_bytes())
    sys.meta_path.insert(0, _Refusal(os.environ["KERAS_BACKEND"], bool(request["code"])))
    own.folder = request["code"] and Path(request["code"])
    try:
        reply = {"result": _JOBS[request["job"]](**request["arguments"])}
    except MeshrunError as error:
        reply = {"error": str(error), "exit_status": error.exit_status}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reply = {"error": f"{type(error).__name__}: {error}", "unexpected": True}
        mistake = own.explain(error)
        if own.folder and request["job"] == "describe":  # it runs nothing but the user's model
            mistake = mistake or f"model: {type(error).__name__}: {own.plain(error)}"
        if mistake:
            reply = {"error": mistake, "exit_status": InputError.exit_status}
    write_json(Path(reply_path), reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
