"""What PyTorch computes for a module in one training step, beside the module's traced file."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.models.comparison import distances
from meshrun.formats.text_task import PADDING, TextTask
from meshrun.models.torch import exporting, text_trials
from meshrun.models.torch.graph import stored
from meshrun.models.torch.preprocessing import Wrapped, WrappedText, Wrapper

BATCH = 4  # not the size that it is traced with
_ROUNDINGS = 4  # PyTorch's runs in float32
Tensors = dict[str, NDArray[Any]]


def without_blind_spots(wrapper: Wrapper, shape: Sequence[int]) -> None:
    """Switch dropout off, move the weights that start near 0 and would hide a whole branch, and
    give BatchNorm the statistics of a batch, without which inference gives only the last bias."""
    for each in wrapper.modules():
        for name, value in vars(each).items():
            is_rate = "drop" in name.lower() or (name == "p" and "Drop" in type(each).__name__)
            if is_rate and isinstance(value, float):
                setattr(each, name, 0.0)
    norms = [x for x in wrapper.modules() if isinstance(x, torch.nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    with torch.no_grad():
        for parameter in wrapper.parameters():
            if parameter.abs().max() < 1e-3:
                parameter += torch.randn_like(parameter) * (0.3 if parameter.ndim < 2 else 0.03)
        for norm in norms:
            norm.momentum = 1.0
            if norm.affine and norm.weight.abs().max() < 0.1:  # MobileViT's scales are about 0.02
                norm.weight += 1
        if norms:
            wrapper.train()(torch.rand(2 * BATCH, *shape) * 255)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def write(wrapper: Wrapped, shape: Sequence[int], path: Path, seed: int = 0, **notes: Any) -> None:
    """The traced module; its input; PyTorch's results in float64; and how far rounding moves them.

    That is the most of several runs in float32, on pixels that differ in their last bit. Rounding
    may put a value on the other side of a ReLU, which changes the gradients before it.
    """
    generator = np.random.default_rng(seed)
    pixels = generator.uniform(0, 255, (BATCH, *shape)).astype("float32")
    try:
        exact = _results(wrapper, pixels, torch.float64)
    except RuntimeError:  # some modules cast to float32 themselves
        exact = _results(wrapper, pixels, torch.float32)
    rounding: dict[str, float] = dict.fromkeys(exact, 0)
    for _ in range(_ROUNDINGS):
        near = np.nextafter(pixels, generator.choice(np.array([0, 255], "float32"), pixels.shape))
        for name, distance in distances(_results(wrapper, near, torch.float32), exact).items():
            rounding[name] = max(rounding[name], distance)
    graphs, constants = exporting.traced(wrapper, shape, set())
    description, tensors = exporting.described(wrapper.module, graphs["graphs"])
    _store(path, description | {"rounding": rounding, **notes}, tensors | constants, pixels, exact)


def write_text(wrapper: WrappedText, task: TextTask, path: Path, seed: int = 0) -> None:
    """As `write`, on texts of unequal lengths."""
    rows = np.random.default_rng(seed).integers(task.vocabulary, size=(BATCH, task.context))
    texts = np.linspace(task.context, 2, BATCH)[:, None]
    rows = np.where(np.arange(task.context) < texts, rows, PADDING).astype("int32")
    exact = _results(wrapper, rows, torch.float64)
    rounding = distances(_results(wrapper, rows, torch.float32), exact)
    lengths = text_trials.lengths(wrapper.eval(), task)
    graphs, constants = exporting.traced(wrapper, [task.context], set(), lengths)
    description, tensors = exporting.described(wrapper.module, graphs["graphs"])
    description = exporting.with_text(description, task, graphs["shorter"])
    _store(path, description | {"rounding": rounding}, tensors | constants, rows, exact)


def _store(path: Path, description: Any, tensors: Tensors, x: NDArray[Any], exact: Tensors) -> None:
    given = {
        "x": x,
        "keys": np.arange(BATCH, dtype="int32"),
        "factors": _factors(exact["output:training"].shape),
    }
    tensors |= {f"given:{name}": value for name, value in given.items()}
    tensors |= {f"exact:{name}": value for name, value in exact.items()}
    stored.write(path, description, tensors)


def _factors(shape: Sequence[int]) -> NDArray[Any]:
    """The loss is the mean over the examples of the outputs' sum, with these factors."""
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def _results(wrapper: Wrapper, inputs: NDArray[Any], dtype: Any) -> Tensors:
    wrapper, x = copy.deepcopy(wrapper).to(dtype), torch.tensor(inputs)
    x = x.to(dtype) if x.is_floating_point() else x
    # Under no_grad, a TransformerEncoder would leave out its padded places.
    results = {"output:inference": wrapper.eval()(x).detach().flatten(1)}
    results["output:training"] = output = wrapper.train()(x).flatten(1)
    (output * torch.tensor(_factors(output.shape))).sum(1).mean().backward()
    for path, parameter in wrapper.module.named_parameters():
        if parameter.grad is not None:
            results[f"gradient:{path}"] = parameter.grad
    results |= {f"statistic:{path}": x for path, x in wrapper.module.named_buffers()}
    return {name: value.detach().float().numpy() for name, value in results.items()}
