"""Build a PyTorch module: timm's, transformers', or the user's own. This needs PyTorch."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from meshrun.formats.text_task import TextTask
from meshrun.models import own
from meshrun.models.torch.built import Built, is_pretrained

__all__ = ["Built", "build", "is_pretrained"]


def build(
    model: Mapping[str, Any],
    shape: Sequence[int],
    classes: int,
    seed: int,
    text: TextTask | None = None,
) -> Built:
    """The module's own initial values, from the seed."""
    # Each library is an extra of its own. It is imported first, in case that draws numbers.
    make: Callable[..., Built]
    if text and model["name"] == "transformers":
        from meshrun.models.torch.from_transformers.text import build as of_text

        make = partial(of_text, task=text)
    elif model["name"] == "timm":
        from meshrun.models.torch.from_timm import build as make
    elif model["name"] == "transformers":
        from meshrun.models.torch.from_transformers.images import build as make
    else:
        make = partial(_own, text=text)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return make(model, shape, classes)


def _own(
    model: Mapping[str, Any], shape: Sequence[int], classes: int, text: TextTask | None
) -> Built:
    builder, arguments = own.builder(model, text)
    module = builder(tuple(shape), classes, **arguments)
    call = {"name": model["name"], "input_shape": list(shape), "arguments": arguments}
    keys = list(module.state_dict()) if isinstance(module, torch.nn.Module) else []
    return Built(module, for_export={"builder": call, "keys": keys})
