"""A module with what comes before and after it: from pixels or padded ids to logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from meshrun.errors import InputError


class Preprocessing(NamedTuple):
    """The module gets (pixels / 255 - mean) / std, channels first."""

    mean: list[float] | None = None
    std: list[float] | None = None
    channels: str | None = None  # RGB or BGR; grey is repeated. None leaves them as they are
    size: list[int] | None = None  # where the module takes no other, images are resized to it


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    input_type = torch.float32

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.gives_probabilities = module, False

    def logits(self, *args: Any, **named: Any) -> Any:
        logits = _logits(self.module(*args, **named)).float()
        return logits.clamp_min(1e-30).log() if self.gives_probabilities else logits


class Wrapped(Wrapper):
    """Takes pixels from 0 to 255, channels last."""

    def __init__(self, module: Any, steps: Preprocessing) -> None:
        super().__init__(module)
        self.steps = steps

    def forward(self, pixels: Any) -> Any:
        x, steps = pixels.permute(0, 3, 1, 2) / 255, self.steps
        if steps.size:
            x = torch.nn.functional.interpolate(x, steps.size, mode="bilinear")
        if steps.channels:
            x = x.expand(-1, 3, -1, -1)
            x = x.flip(1) if steps.channels == "BGR" else x
        if steps.mean and steps.std:
            x = (x - torch.tensor(steps.mean)[:, None, None]) / torch.tensor(steps.std)[
                :, None, None
            ]
        return self.logits(x.contiguous())


class WrappedText(Wrapper):
    """Takes rows of ids whose padding is negative. With `masks`, the module is told where it is."""

    input_type = torch.int32

    def __init__(self, module: Any, pad_id: int, masks: bool) -> None:
        super().__init__(module)
        self.pad_id, self.masks = pad_id, masks

    def forward(self, rows: Any) -> Any:
        ids = torch.where(rows < 0, self.pad_id, rows).long()
        if not self.masks:
            return self.logits(ids)
        # A row without text keeps one place, so that a mean over its places is a number.
        mask = (rows >= 0) | (torch.arange(rows.shape[1]) == 0)
        return self.logits(ids, attention_mask=mask.long())


def are_probabilities(output: Any) -> bool:
    sums = output.sum(-1)
    return bool(torch.allclose(sums, torch.ones_like(sums), atol=1e-5) and output.min() >= 0)


def _logits(output: Any) -> Any:
    """Of several outputs, such as an auxiliary head's, the first."""
    if isinstance(output, Mapping) and output:  # PP-LCNet calls its logits last_hidden_state
        output = output.get("logits", next(iter(output.values())))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise InputError(f"model: its forward should return logits; got {output!r:.80}.")
    return output
