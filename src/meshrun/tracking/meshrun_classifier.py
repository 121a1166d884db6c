"""Copied into every logged model, where `mlflow.pyfunc` imports it. It must not need meshrun."""

import base64
import binascii
import importlib
import importlib.util
import os
import sys
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import Model

_BATCH = 16


class Classifier:
    def __init__(self, model: Any, card: dict[str, Any], decoding: Any) -> None:
        self._model, self._card, self._decoding = model, card, decoding

    def predict(self, inputs: Any, params: dict[str, Any] | None = None) -> Any:
        """Class names for image files, as bytes or base64; probabilities for arrays of pixels."""
        inputs, classes = np.asarray(inputs), self._card["classes"]
        if inputs.ndim > 1 and not isinstance(inputs.flat[0], str | bytes):
            return self._model.predict(self._as_pixels(inputs), verbose=0)
        files, rows = inputs.ravel().tolist(), []
        for start in range(0, len(files), _BATCH):
            batch = [self._decode(*each) for each in enumerate(files[start:][:_BATCH], start)]
            count = len(batch)
            batch += batch[-1:] * ((1 << (count - 1).bit_length()) - count)  # each size compiles
            rows += self._model.predict_on_batch(np.array(batch, np.float32))[:count].tolist()
        labels = [classes[row.index(max(row))] for row in rows]
        if not (params or {}).get("probabilities"):
            return labels
        return [
            {"label": label, "probabilities": dict(zip(classes, row, strict=True))}
            for label, row in zip(labels, rows, strict=True)
        ]

    def _as_pixels(self, inputs: Any) -> Any:
        shape = tuple(self._card["image_shape"])
        if inputs.shape[1:] != shape:
            raise _refusal(f"each image should have the shape {shape}; got {inputs.shape[1:]}")
        pixels = inputs.astype(np.float32)
        low, high = pixels.min(initial=0), pixels.max(initial=0)
        if not -high / 4 <= low <= high <= 255 * 1.25:  # resizing overshoots a little
            raise _refusal(
                f"the pixels run from {low:g} to {high:g}. Send them from 0 to 255, or 0 to 1, "
                "without normalising them"
            )
        # As in an .npz file, 1 is white. But a photo of only 0 and 1 is a very dark one.
        from_arrays = self._card["recipe"].get("source") == "npz"
        if high <= 1.1 and (from_arrays or (pixels != np.rint(pixels)).any()):
            pixels *= 255
        return pixels

    def _decode(self, index: int, file: Any) -> Any:
        try:
            if isinstance(file, str):
                text = file.rpartition(";base64,")[2]  # a browser's data URL
                file = base64.b64decode(text, altchars="-_" if {"-", "_"} & set(text) else None)
            if not isinstance(file, bytes):
                raise binascii.Error
            return self._decoding.decode(file, self._card["image_shape"], self._card["resize"])[0]
        except (self._decoding.UnreadableError, self._decoding.TooLargeError) as error:
            raise _refusal(f"inputs[{index}]: {error}") from None
        except ValueError:
            raise _refusal(f"inputs[{index}] should be an image file in base64") from None

    def get_raw_model(self) -> Any:
        return self._model


def _refusal(message: str) -> Exception:
    return MlflowException.invalid_parameter_value(f"{message}.")  # type: ignore[no-any-return]


@contextmanager
def _own_objects(folder: Path) -> Iterator[dict[str, Any]]:
    """The custom layers and functions of the user's own model.

    Modules of the same names, such as another version's, are set aside while it loads.
    """
    files = sorted(file.relative_to(folder).with_suffix("") for file in folder.rglob("*.py"))
    tops = {file.parts[0] for file in files} - sys.stdlib_module_names
    namesakes = {
        name: sys.modules.pop(name)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in tops and "site-packages" not in repr(module)
    }
    if files:
        sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
    objects: dict[str, Any] = {}
    for name in (".".join(file.parts).removesuffix(".__init__") for file in files):
        with suppress(Exception, SystemExit):  # Keras names a class that it then lacks
            members = vars(importlib.import_module(name)).items()
            objects |= {k: v for k, v in members if getattr(v, "__module__", None) == name}
    try:
        yield objects
    finally:
        sys.modules.update(namesakes)


def _load_pyfunc(path: str) -> Any:
    card = Model.load(Path(path).parents[1]).metadata or {}
    if card.get("module", {}).get("only_in_pytorch"):
        os.environ.setdefault("KERAS_BACKEND", "torch")
    # Keras assumes TensorFlow, whether it is installed or not.
    installed = (name for name in ("jax", "tensorflow", "torch") if importlib.util.find_spec(name))
    os.environ.setdefault("KERAS_BACKEND", next(installed, "jax"))
    if importlib.util.find_spec("torch_xla"):  # beside it, Keras fails to choose a device
        os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")
    import keras

    with zipfile.ZipFile(path) as archive:  # Keras ignores a wrong checksum
        if archive.testzip():
            raise MlflowException(f"{path} is damaged: its checksum is wrong.")
    data = Path(path).parent
    if path.endswith(".keras"):
        with _own_objects(data / "code") as objects:
            model = keras.saving.load_model(path, objects, compile=False)
    else:
        graph = _imported(data / "graph" / "__init__.py")
        model = importlib.import_module(".serving", graph.__name__).Predictor(path)
    if "text" in card:
        text, *parts = (_imported(data / f"{x}.py") for x in ("text", "encoding", "sampling"))
        return text.TextModel(model, card, data / "tokenizer", *parts)
    return Classifier(model, card, _imported(data / "decoding.py"))


def _imported(file: Path) -> Any:
    """Under a name of its own, so that each model in a process runs the code it was saved with."""
    spec = importlib.util.spec_from_file_location(f"meshrun_{uuid.uuid4().hex}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
