"""Models, written once in Keras. Importing this file loads no framework.

A builder is `build(input_shape, num_classes, **arguments)`, and returns a model from float32
channels-last pixels, 0 to 255, to logits. A new model is a builder and a line here.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from meshrun.errors import InputError, unknown
from meshrun.models import small_cnns

MODELS: dict[str, Callable[..., Any]] = {
    "compact_cnn": small_cnns.compact_cnn,
    "pooled_cnn": small_cnns.pooled_cnn,
    "sharded_cnn": small_cnns.sharded_cnn,
}


def with_defaults(model: Mapping[str, Any]) -> dict[str, Any]:
    """Check an experiment's `model` against its builder, and add the arguments it leaves out."""
    if model["name"] not in MODELS:
        raise InputError(f"model.name: {unknown('model', model['name'], MODELS)}")
    parameters = list(inspect.signature(MODELS[model["name"]]).parameters.values())[2:]
    defaults = {"name": model["name"]} | {each.name: each.default for each in parameters}
    for key, value in model.items():
        if key not in defaults:
            raise InputError(f"model.{key}: {unknown('key', key, defaults)}")
        expected = type(defaults[key])
        if type(value) is not expected and (expected, type(value)) != (float, int):
            raise InputError(f"model.{key}: should be like {defaults[key]!r}; got {value!r}.")
    return defaults | dict(model)
