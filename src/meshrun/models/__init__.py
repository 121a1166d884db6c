"""Models, in Keras or in PyTorch. Importing this file loads no framework.

A built-in builder is `build(input_shape, num_classes, **arguments)`, and returns a Keras model from
float32 channels-last pixels, 0 to 255, to logits. One for text also gets `text`, and its model
takes padded ids. A new model is a builder and a line here.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

from meshrun.errors import InputError, unknown
from meshrun.models import code, freezing
from meshrun.models.keras import gpt, resnet, small_cnns

MODELS: dict[str, Callable[..., Any]] = {
    "compact_cnn": small_cnns.compact_cnn,
    "gpt": gpt.gpt,
    "pooled_cnn": small_cnns.pooled_cnn,
    "resnet18": resnet.resnet18,
    "resnet50": resnet.resnet50,
    "sharded_cnn": small_cnns.sharded_cnn,
}
# Libraries of PyTorch models, and the type of each of their keys.
_OF_BOTH: dict[str, type] = {"id": str, "weights": str, "revision": str, "config": dict}
LIBRARIES = {"timm": _OF_BOTH, "transformers": _OF_BOTH | {"trust_remote_code": bool}}


def with_defaults(model: Mapping[str, Any]) -> dict[str, Any]:
    """Check an experiment's `model` against its builder, and add the arguments it leaves out."""
    if code.is_own(model["name"]):  # only a worker may import it, and so see its arguments
        return _as_json(model)
    if model["name"] not in (names := [*MODELS, *LIBRARIES]):
        raise InputError(
            f"model.name: {unknown('model', model['name'], names)} Your own is module:function."
        )
    freezing.check(model)
    if model["name"] in LIBRARIES:
        return _of_library(model)
    arguments = dict(list(inspect.signature(MODELS[model["name"]]).parameters.items())[2:])
    arguments.pop("text", None)
    for key, value in model.items():
        if key in ("name", *freezing.KEYS):
            continue
        if key not in arguments:
            raise InputError(
                f"model.{key}: {unknown('key', key, {'name', *arguments, *freezing.KEYS})}"
            )
        _check(f"model.{key}", value, arguments[key].annotation)
    if model.get("freeze") is True and model["name"] != "gpt" and not model.get("weights"):
        raise InputError("model.freeze: it would keep random weights. Add `weights: imagenet`.")
    return {key: argument.default for key, argument in arguments.items()} | dict(model)


def _as_json(model: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(model, allow_nan=False)))
    except (TypeError, ValueError):
        raise InputError(
            f"model: arguments are finite numbers, text, lists or maps; got {model!r:.200}."
        ) from None


def _of_library(model: Mapping[str, Any]) -> dict[str, Any]:
    types, nouns = LIBRARIES[model["name"]], {str: "text", dict: "a map", bool: "true or false"}
    model = {**model, "weights": "none"} if model.get("weights", "") is None else model
    for key in model.keys() - {"name", *freezing.KEYS}:
        if key not in types:
            advice = " The model's own settings go under `config`."
            raise InputError(
                f"model.{key}: {unknown('key', key, [*types, *freezing.KEYS])}{advice}"
            )
        if not isinstance(model[key], types[key]):
            raise InputError(
                f"model.{key}: should be {nouns[types[key]]}; got {model[key]!r:.200}."
            )
    if not model.get("id"):
        raise InputError("model.id: this key is required: a model's name, or a folder.")
    if (weights := model.get("weights", "pretrained")) not in ("pretrained", "none"):
        raise InputError(f"model.weights: {unknown('value', weights, ['pretrained', 'none'])}")
    return _as_json(model)


def _check(key: str, value: Any, annotation: Any) -> None:
    """A number is `Annotated` with its type, its lowest value and its highest."""
    if annotation == str | None:
        if not isinstance(value, annotation) or value == "":
            raise InputError(f"{key}: should be text, or null; got {value!r:.200}.")
        return
    if get_origin(annotation) is Literal:
        if value not in get_args(annotation):
            raise InputError(f"{key}: {unknown('value', value, get_args(annotation))}")
        return
    kind, lowest, highest = get_args(annotation)
    if type(value) not in (kind, int) or not lowest <= value <= highest:
        noun = "a whole number" if kind is int else "a number"
        raise InputError(f"{key}: should be {noun} from {lowest} to {highest}; got {value!r:.200}.")
