"""Build one of timm's models, by its name there, or from a folder or the Hub."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import timm
import torch
from safetensors import SafetensorError
from timm.models._hub import _get_safe_alternatives, save_config_for_hf
from timm.models._input import _RESERVED_MODEL_ARG_KEYS, get_model_input_config

from meshrun.errors import InputError, unknown
from meshrun.models import own
from meshrun.models.torch import built, hub, storage
from meshrun.models.torch.preprocessing import Preprocessing

# Besides those that say where to load from, these would change what the model returns.
_NOT_SETTINGS = {*_RESERVED_MODEL_ARG_KEYS, "num_classes", "features_only"}
_WEIGHTS = (hub.WEIGHTS, "open_clip_model.safetensors")


class _Source(NamedTuple):
    name: str  # as `create_model` takes it
    overlay: dict[str, Any] | None = None
    commit: str | None = None


def build(model: Mapping[str, Any], shape: Sequence[int], classes: int) -> built.Built:
    name, settings = model["id"], model.get("config", {})
    for key in sorted(settings.keys() & _NOT_SETTINGS):
        raise InputError(f"model.config.{key}: meshrun decides this. Leave it out.")
    model = model if storage.has_values.get() else {**model, "weights": "none"}
    source, start = _source(model), torch.get_rng_state()

    def create(**size: Any) -> tuple[Any, list[str]]:
        torch.set_rng_state(start)
        return _create(model, source, {"num_classes": classes, **settings, **size})

    module, missing = create()
    channels, *size = get_model_input_config(module)["input_size"]
    fits = _fits(module, shape)
    if not fits and "img_size" not in settings:
        with suppress(InputError):  # it has no such setting, or cannot have this size
            # timm resamples the pretrained embeddings of positions.
            sized = create(img_size=shape[0] if shape[0] == shape[1] else tuple(shape[:2]))
            if fits := _fits(sized[0], shape):
                module, missing = sized
    with tempfile.NamedTemporaryFile() as stream:
        save_config_for_hf(module, stream.name)
        config = json.load(stream)
    published = config["pretrained_cfg"]
    steps = Preprocessing(published["mean"], published["std"])
    steps = built.steps_for(name, channels, shape, steps)
    head = published.get("classifier") or []
    head = [head] if isinstance(head, str) else head
    warnings = built.unloaded(name, missing, head)
    if not fits:
        size, warning = built.resizing(name, module, channels, shape, size)
        steps, warnings = steps._replace(size=size), [*warnings, warning]
    facts = {"versions": {"timm": timm.__version__}}
    return built.Built(module, steps, head, config, source.commit, warnings, facts)


def _fits(module: Any, shape: Sequence[int]) -> bool:
    stated = get_model_input_config(module)
    channels, *size = stated["input_size"]
    if stated["fixed_input_size"] and size != list(shape[:2]):
        return False
    return not built.failure_at(module, channels, shape[:2])


def _source(model: Mapping[str, Any]) -> _Source:
    name, revision = model["id"], model.get("revision")
    if hub.folder_of(name) or re.search("[/:]", name):
        published = hub.locate(name, revision)
        architecture = published.read(hub.CONFIG).get("architecture")
        if not isinstance(architecture, str):
            raise InputError(
                f"model.id: {name} is no model of timm's: its {hub.CONFIG} names no architecture. "
                "For a model of transformers, write `name: transformers`."
            )
        if not timm.is_model(architecture):
            raise InputError(f"model.id: timm {timm.__version__} has no {architecture}.")
        overlay = None
        if built.is_pretrained(model):  # left to itself, timm would take a pickle from the folder
            overlay = {"file": str(published.weights(*_WEIGHTS)), "source": None}
        return _Source(f"local-dir:{published.folder}", overlay, published.commit)
    if not timm.is_model(name):
        nearest = unknown("model of timm's", name.partition(".")[0], timm.list_models())
        raise InputError(f"model.id: there is no such folder, and an {nearest.split(' Choose')[0]}")
    try:
        known = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(f"model.id: {unknown('weights', name, tags)}") from None
    if not built.is_pretrained(model):
        return _Source(name)
    if not (known and known.hf_hub_id):
        raise InputError(f"model.id: {name} has no weights on the Hub. Add `weights: none`.")
    stated = known.hf_hub_filename or hub.WEIGHTS
    safe = stated if stated.endswith(".safetensors") else hub.WEIGHTS
    safe = next(iter(_get_safe_alternatives(stated)), safe)
    published, file = hub.weights_alone(known.hf_hub_id, revision, safe)
    return _Source(name, {"file": str(file)}, published.commit)


def _create(
    model: Mapping[str, Any], source: _Source, settings: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """The module, and the tensors that its pretrained weights lack."""
    try:
        with _loading_log() as records:
            module = timm.create_model(
                source.name,
                built.is_pretrained(model),
                pretrained_cfg_overlay=source.overlay,
                **settings,
            )
    except SafetensorError as error:
        raise InputError(f"model.id: the weights of {model['id']} are damaged: {error}.") from None
    except Exception as error:  # a model's constructor checks its arguments in any way
        key = "model.config" if model.get("config") else "model.id"
        advice = " Pretrained weights must fit; `weights: none` starts from the seed."
        raise InputError(
            f"{key}: timm cannot build {model['id']}. {type(error).__name__}: "
            f"{own.one_line(error):.400}{advice * ('state_dict' in str(error))}"
        ) from None
    found = (re.match(r"Missing keys \((.*)\) discovered", each.getMessage()) for each in records)
    return storage.runnable(module), [
        path for match in found if match for path in match[1].split(", ")
    ]


@contextmanager
def _loading_log() -> Iterator[list[logging.LogRecord]]:
    """With a new head, timm loads what it can, and names the rest only in its log."""
    logger, handler = logging.getLogger("timm.models._builder"), BufferingHandler(1 << 20)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
