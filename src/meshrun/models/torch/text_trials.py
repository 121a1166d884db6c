"""Run a module of text in PyTorch, to see what its outputs depend on. This needs PyTorch."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from meshrun.errors import InputError
from meshrun.formats.text_task import CAUSAL_LM, PADDING, TextTask
from meshrun.models.torch.built import Built
from meshrun.models.torch.preprocessing import WrappedText, are_probabilities

_ROUNDING = 1e-4  # of the outputs' range
_MOST_LOOKED_AT = 256  # places. A published model takes seconds for each thousand


def wrapped(built: Built, task: TextTask) -> WrappedText:
    masks = "attention_mask" in inspect.signature(built.module.forward).parameters
    if built.config and task.objective == CAUSAL_LM and task.packing:
        masks = False  # no place sees the padding, which comes after it
    pad_id = task.pad_id if built.pad_id is None else built.pad_id
    wrapper: WrappedText = WrappedText(built.module, pad_id, masks).eval()
    return wrapper


def checked(built: Built, task: TextTask, outputs: int) -> WrappedText:
    """Run it once, which also initialises lazy modules."""
    wrapper = wrapped(built, task)
    # transformers' models take any length, and the user's own may take only the one.
    length = min(task.context, _MOST_LOOKED_AT) if built.config else task.context
    rows = _rows(task, [length] * 2, length)
    with torch.no_grad():
        output = wrapper(rows)
    shape = tuple(output.shape)
    if not task.is_language_model and shape != (2, outputs):
        raise InputError(
            f"model: for 2 texts it gives the shape {shape}, and should give {(2, outputs)}: one "
            "logit a class. Use num_classes."
        )
    if task.is_language_model and (shape[:-1] != (2, length) or shape[-1] < outputs):
        raise InputError(
            f"model: for 2 rows of {length} ids it gives the shape {shape}, and should give "
            f"{(2, length, outputs)}: at each place, one logit a token. Use num_classes."
        )
    wrapper.gives_probabilities = are_probabilities(output)
    if task.objective == CAUSAL_LM and _sees_ahead(_revealing(wrapper), task, rows):
        advice = "Mask its attention, as is_causal=True does."
        if built.config:
            advice = "It is an encoder: use masked_lm, or a decoder such as GPT-2 or Llama."
        raise InputError(
            "model: its logits at a place change with the tokens after it, so under causal_lm it "
            f"would read what it should predict. {advice}"
        )
    return wrapper


def lengths(wrapper: WrappedText, task: TextTask) -> list[int]:
    """Those of the task's at which the module gives what it gives on rows of the full length."""
    if not (shorter := task.lengths[:-1]):
        return [task.context]
    texts, found = [3, *shorter], []
    rows = _rows(task, texts, task.context)
    whole = _revealing(wrapper)(rows)
    for count, length in enumerate(shorter, 2):
        with suppress(Exception):  # it cannot take such rows
            output, expected = _revealing(wrapper)(rows[:count, :length]), whole[:count]
            if task.is_language_model:
                is_text = rows[:count, :length] != PADDING
                output, expected = output[is_text], expected[:, :length][is_text]
            found += [] if _differ(output, expected) else [length]
    return [*found, task.context]


def _sees_ahead(run: Any, task: TextTask, rows: Any) -> bool:
    rows, half = rows[:1].repeat(2, 1), rows.shape[1] // 2
    rows[:, half:] = rows[0, half]  # different tokens would cancel out in attention's mean
    rows[1, half:] = (rows[0, half] + 1) % task.vocabulary
    return bool(half) and _differ(*run(rows)[:, :half])


def _rows(task: TextTask, texts: Sequence[int], length: int) -> Any:
    """Padded rows of random ids, for texts of these lengths."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(task.vocabulary, (len(texts), length), generator=generator)
    return torch.where(torch.arange(length) < torch.tensor(texts)[:, None], ids, PADDING).int()


def _revealing(wrapper: WrappedText) -> Any:
    """A copy, since a call may change a module. A weight that starts at 0 would hide what its layer
    depends on, so the copy's is random. It shares the others."""
    generator, tensors = torch.Generator().manual_seed(0), {id(x): x for x in wrapper.buffers()}
    for each in wrapper.parameters():
        tensors[id(each)] = each
        if each.is_floating_point() and not each.any():
            random = 0.02 * torch.randn(each.shape, generator=generator)
            tensors[id(each)] = torch.nn.Parameter(random)
    return torch.no_grad()(copy.deepcopy(wrapper, tensors).forward)


def _differ(a: Any, b: Any) -> bool:
    a, b = (each.nan_to_num(0, 0, 0) for each in (a, b))  # a token may be ruled out
    return bool((a - b).abs().max() > _ROUNDING * (b.max() - b.min()))
