"""A module that has been built, with what its library says about it. This needs PyTorch."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from meshrun.errors import InputError, some
from meshrun.models import own
from meshrun.models.torch.preprocessing import Preprocessing


class Built(NamedTuple):
    module: Any
    steps: Preprocessing = Preprocessing()
    head: Sequence[str] = ()  # the paths of the modules that were made for these classes
    config: Mapping[str, Any] | None = None  # config.json, with which its library loads it
    revision: str | None = None  # the Hub's commit
    warnings: Sequence[str] = ()
    for_export: Mapping[str, Any] = {}  # what else `meshrun export` must know, as JSON
    pad_id: int | None = None  # what its configuration takes for padding, if it names an id


def is_pretrained(model: Mapping[str, Any]) -> bool:
    return bool(model.get("weights", "pretrained") == "pretrained")


def stand_in(module: Any) -> Any:
    """A copy that shares its weights. A forward pass may change a module: Swin's windows shrink."""
    shared = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, shared).eval()


def failure_at(module: Any, channels: int, size: Sequence[int]) -> str | None:
    """Why the module cannot take such images; None if it can."""
    trial = stand_in(module)
    try:
        with torch.no_grad():
            trial(torch.zeros(2, channels, *size))
    except Exception as error:
        return f"{type(error).__name__}: {own.one_line(error):.300}"
    return None


def steps_for(
    name: str, channels: int, shape: Sequence[int], published: Preprocessing
) -> Preprocessing:
    """The published scaling, for a module with so many channels, on images of this shape."""
    if channels not in (3, shape[2]):
        raise InputError(
            f"model: {name} takes images of {channels} channel(s), and these have {shape[2]}. "
            "Change the data set's `channels`, or the model's under `config`."
        )
    if not (published.mean and published.std):
        return Preprocessing(channels="RGB" if channels == 3 else None)
    mean, std = (
        list(values) if len(values) == channels else [sum(values) / len(values)] * channels
        for values in (published.mean, published.std)
    )
    return Preprocessing(mean, std, (published.channels or "RGB") if channels == 3 else None)


def resizing(
    name: str, module: Any, channels: int, shape: Sequence[int], size: Sequence[int] | None
) -> tuple[list[int], str]:
    """For a module that cannot take the data's size: its own `size`, and a warning."""
    if failure := failure_at(module, channels, size := list(size or shape[:2])):
        raise InputError(f"model: {name} fails on images of {size[0]} x {size[1]}. {failure}")
    return size, (
        f"{name} takes images of {size[0]} x {size[1]}, so those of {shape[0]} x {shape[1]} are "
        "resized again before it. For sharper ones, set the data set's image_size to its size."
    )


def unloaded(name: str, paths: Sequence[str], head: Sequence[str]) -> list[str]:
    """A warning, if tensors outside the head got no pretrained values."""
    paths = [path for path in paths if not any(path.startswith(f"{each}.") for each in head)]
    text = f"{name} has no weights that fit {some(sorted(paths))}, which start from the seed."
    return [text] if paths else []
