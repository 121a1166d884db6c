"""The three ways in which a worker gets a Keras model: to plan it, train it, or run it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np
from numpy.typing import NDArray

from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Settings
from meshrun.formats.text_task import TextTask
from meshrun.models import code, freezing
from meshrun.models.interface import Compiler, Model, Trunk, Variable
from meshrun.models.keras import building, contract, lambdas, running_statistics, trial
from meshrun.models.keras.derived import derive_state
from meshrun.models.keras.footprint import footprint
from meshrun.models.keras.frozen import freeze, trunk_and_head
from meshrun.models.keras.initial import initial_value
from meshrun.models.keras.model import KerasModel
from meshrun.models.keras.softmax import ends_in_softmax

OUTPUT_AXIS = -1  # of a kernel


def describe(
    model: Mapping[str, Any], shape: Sequence[int], classes: int, text: TextTask | None = None
) -> dict[str, Any]:
    """What planning needs to know of a model."""
    built = building.build(model, shape, classes, text=text)
    if code.is_own(model["name"]):
        with building.unallocated():
            contract.check(built, shape, classes, text)
    adapted = freeze(built, model)
    variables = [
        {
            "path": variable.path,
            "shape": list(variable.shape),
            "itemsize": np.dtype(variable.dtype).itemsize,
            "trainable": variable.trainable,
        }
        for variable in built.weights
    ]
    planned = freezing.with_adapters(variables, adapted, model.get("lora"), OUTPUT_AXIS)
    return {"variables": planned, "footprint": footprint(built, text, shape[0]).to_json()}


def create(
    settings: Settings,
    data: PreparedData,
    engine: Compiler,
    pretrained: Path | None,
    initial: Mapping[str, NDArray[Any]] = {},
    *,
    cut_trunk: bool,
    text: TextTask | None = None,
) -> tuple[Model, Trunk | None]:
    """With `cut_trunk`, a model that has a frozen trunk is returned as its head and that trunk."""
    shape = [text.context] if text else data.image_shape
    by_token = bool(text and text.is_language_model)
    outputs = text.vocabulary if text and by_token else len(data.classes)
    build = partial(building.build, settings.model, shape, outputs, text=text)
    model, trunk = build(settings.precision), None
    given = ChainMap[str, Any](cast(Any, initial), np.load(pretrained) if pretrained else {})
    is_own = code.is_own(settings.model["name"])
    freeze(model, settings.model)
    from_data = running_statistics.starting_from_data(model, given)
    wrap = partial(KerasModel, seed=settings.seed, pretrained=given, from_data=from_data)
    derive_state(
        model, lambda v: given[v.path] if v.path in given else initial_value(v, settings.seed)
    )
    with building.unallocated():  # or the torch back end gives every variable a gradient
        drawing = trial.drawing_layers(model, shape) if is_own and cut_trunk else None
        parts = trunk_and_head(model, drawing) if cut_trunk else None
    softmax = (is_own and not by_token) and ends_in_softmax(
        model if settings.precision == "float32" else build(), shape
    )
    if parts:
        frozen, model = parts
        with lambdas.References().in_use():
            architecture = f"{keras.__version__} {frozen.to_json()}"
        trunk = Trunk(wrap(frozen), architecture, frozen.output.shape[1:])
    wrap = partial(wrap, rewrites=settings.rewrites, rebuild=build, ends_in_softmax=softmax)
    wrap = partial(wrap, text=text, remat=bool(settings.remat), defers_logits=by_token)
    return wrap(model, engine, settings.augment), trunk


def load(
    path: Path, text: TextTask | None = None, engine: Compiler | None = None
) -> tuple[Model, list[tuple[Variable, NDArray[Any]]]]:
    """A saved model, and each variable with its value, in the order that `describe` gave."""
    model, values = building.load(path)
    by_token = bool(text and text.is_language_model)
    loaded = KerasModel(model, engine, rewrites=False, text=text, defers_logits=by_token)
    return loaded, list(zip(model.weights, values, strict=True))
