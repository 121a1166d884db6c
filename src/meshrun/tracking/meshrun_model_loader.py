"""Copied into every logged model, where `mlflow.pyfunc` imports it. It must not need meshrun."""

import os
from importlib.util import find_spec
from typing import Any


class Classifier:
    def __init__(self, model: Any) -> None:
        self._model = model

    def predict(self, pixels: Any) -> Any:
        return self._model.predict(pixels, verbose=0)

    def get_raw_model(self) -> Any:
        return self._model


def _load_pyfunc(path: str) -> Classifier:
    # Keras assumes TensorFlow, whether it is installed or not.
    installed = (name for name in ("jax", "tensorflow", "torch") if find_spec(name))
    os.environ.setdefault("KERAS_BACKEND", next(installed, "jax"))
    import keras

    return Classifier(keras.saving.load_model(path))
