"""What planning needs of a timm or transformers model, without its weights. This needs PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from meshrun.formats.text_task import TextTask
from meshrun.models import own
from meshrun.models.torch import building, exporting, storage, text_trials, tracing, trainable
from meshrun.models.torch.preprocessing import Wrapped


def outline(
    model: Mapping[str, Any],
    shape: Sequence[int],
    classes: int,
    text: Mapping[str, Any] | None,
    least_bytes: int,
) -> dict[str, Any] | None:
    """The keys of a traced file's description that planning reads. None for a smaller model."""
    task = TextTask.from_json(text) if text else None
    with storage.without_values():
        built = building.build(model, shape, classes, 0, task)
    if sum(each.nbytes for each in built.module.parameters()) < least_bytes:
        return None
    wrapper = (
        text_trials.wrapped(built, task) if task else Wrapped(built.module, built.steps).eval()
    )
    with trainable.calls(built.module) as called, FakeTensorMode(allow_non_fake_inputs=True):
        if model.get("freeze") or model.get("lora"):  # which need to know the last layer
            wrapper(torch.zeros(2, *shape, dtype=wrapper.input_type))
    resting, adapted, _ = trainable.freeze(built, model, called, task)
    trainable.start_training(wrapper, resting)
    graph, _ = tracing.trace_lengths(wrapper, shape)[0] if task else tracing.trace(wrapper, shape)
    description, _ = exporting.described(built.module, {"training": graph})
    description = exporting.with_text(description, task, {}) if task else description
    return {
        **exporting.for_planning(description, adapted, task),
        **{key: description[key] for key in ("variables", "only_in_pytorch")},
        "lora": own.ours(model).get("lora"),
    }
