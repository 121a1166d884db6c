"""Build one of transformers' image classifiers, from a folder or the Hub."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from meshrun.errors import InputError
from meshrun.models.torch import built, storage
from meshrun.models.torch.from_transformers.loading import Loader, for_export
from meshrun.models.torch.preprocessing import Preprocessing


def build(model: Mapping[str, Any], shape: Sequence[int], classes: int) -> built.Built:
    name, loader = model["id"], Loader(model, AutoModelForImageClassification, "image classifier")
    config = loader.config(published := loader.published(), classes)
    channels, fresh = getattr(_vision(config), "num_channels", 3), list[str]()
    scaling, size, warnings = _scaling(loader, channels)
    steps = built.steps_for(name, channels, shape, scaling)

    asked = _size_of(config) if _size_of(config) != _size_of(published) else None
    if built.is_pretrained(model):
        module, fresh = loader.pretrained(
            _with_size(config, _size_of(published)) if asked else config
        )
        head = loader.head(module, fresh)
        warnings += built.unloaded(name, fresh, head)
    else:
        module = loader.from_seed(config)
        head, fresh = loader.head(module, []), list(module.state_dict())

    def at_size(size: Sequence[int]) -> tuple[Any, list[str]]:
        with loader.explained():
            other = loader.from_seed(_with_size(config, size))
            return other, fresh + _take_weights(other, module, fresh)

    if asked and built.is_pretrained(model):
        module, fresh = at_size(asked)
    fits = not built.failure_at(module, channels, shape[:2])
    if not (fits or asked) and _size_of(config):
        with suppress(InputError):  # it cannot have this size
            sized = at_size(shape[:2])
            if fits := not built.failure_at(sized[0], channels, shape[:2]):
                module, fresh = sized
    if not fits:
        size, warning = built.resizing(name, module, channels, shape, _size_of(config) or size)
        steps, warnings = steps._replace(size=size), [*warnings, warning]
    stored, facts = for_export(module, fresh, torch.zeros(2, channels, *(steps.size or shape[:2])))
    return built.Built(module, steps, head, stored, loader.source.commit, warnings, facts)


def _vision(config: Any) -> Any:
    return getattr(config, "vision_config", config)


def _size_of(config: Any) -> list[int] | None:
    size = getattr(_vision(config), "image_size", None)
    return [size, size] if isinstance(size, int) else list(size or ()) or None


def _with_size(config: Any, size: Sequence[int] | None) -> Any:
    config = copy.deepcopy(config)
    if size:
        _vision(config).image_size = size[0] if size[0] == size[1] else list(size)
    return config


def _take_weights(module: Any, source: Any, fresh: Sequence[str]) -> list[str]:
    """Fill a module from one for another size of image. Returns the tensors that were resampled."""
    values, resampled = source.state_dict(), []
    for path, wanted in module.state_dict().items():
        if values[path].shape == wanted.shape:
            continue
        resampled.append(path)
        if path in fresh:
            values[path] = wanted
        elif "position_embedding" in path:
            values[path] = _resampled(values[path], _grid(source.config), _grid(module.config))
        else:
            raise InputError(f"model.config: the pretrained {path} fits no other image_size.")
    if storage.has_values.get():
        module.load_state_dict(values)
    return resampled


def _grid(config: Any) -> list[int]:
    patch = np.broadcast_to(_vision(config).patch_size, 2)
    return [int(side // each) for side, each in zip(_size_of(config) or (), patch, strict=True)]


def _resampled(embeddings: Any, old: Sequence[int], new: Sequence[int]) -> Any:
    """As `interpolate_pos_encoding` does in each forward pass. Class tokens come first."""
    rows, count = embeddings.reshape(-1, embeddings.shape[-1]), math.prod(old)
    grid = rows[-count:].T.reshape(1, -1, *old)
    grid = torch.nn.functional.interpolate(grid, list(new), mode="bicubic", align_corners=False)
    rows = torch.cat([rows[:-count], grid[0].flatten(1).T])
    return rows.reshape(*embeddings.shape[:-2], *rows.shape)


def _scaling(loader: Loader, channels: int) -> tuple[Preprocessing, list[int] | None, list[str]]:
    """Each family describes its scaling in its own way, so plain colours are put through it.

    Returns that, the size that it gives, and warnings.
    """
    source = loader.source
    if not source.find("preprocessor_config.json", "processor_config.json"):
        warning = f"{source.name} has no image processor, so the model gets pixels from 0 to 1."
        return Preprocessing(), None, [warning]
    with loader.explained(as_published=True):
        processor = AutoImageProcessor.from_pretrained(**loader.place)
        is_grey = channels == 1 and np.size(getattr(processor, "image_mean", 0)) == 1
        images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
        images = [image.convert("L") for image in images] if is_grey else images
        values = processor(images, return_tensors="pt").get("pixel_values")
    if values is None or values.ndim != 4:
        raise InputError(f"model.id: {source.name} takes patches or tokens, and not pixels.")
    height, width = values.shape[2:]
    black, white, red = values[:, :, height // 2, width // 2].double().numpy()
    std, order = 1 / (white - black), "RGB" if red[0] != black[0] else "BGR"
    mean, std = ([float(f"{x + 0:.6g}") for x in each] for each in (-black * std, std))
    return Preprocessing(mean, std, order), [height, width], []
