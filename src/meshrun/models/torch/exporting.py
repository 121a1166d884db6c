"""From an experiment's `model` to a file that every engine can train. This needs PyTorch."""

import hashlib
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import atomic, json_sha256
from meshrun.formats.text_task import TextTask
from meshrun.formats.zipped import is_whole
from meshrun.models import freezing, own
from meshrun.models.torch import building, storage, text_trials, tracing, trainable
from meshrun.models.torch.footprint import footprint
from meshrun.models.torch.graph import stored
from meshrun.models.torch.graph.interpreter import Node, resolved
from meshrun.models.torch.lacking import lacking
from meshrun.models.torch.preprocessing import Wrapped, Wrapper, are_probabilities
from meshrun.models.torch.training_operations import example_shape, is_random

Tensors = dict[str, NDArray[Any]]


def export(
    model: Mapping[str, Any],
    shape: Sequence[int],
    classes: int,
    seed: int,
    cache: Path,
    code: str,
    text: Mapping[str, Any] | None = None,
) -> Path | None:
    """The file in `cache`, named by its content; or None if the builder gives a Keras model.

    `code` stands for all source that the graphs depend on. `text` is a TextTask.
    """
    task = TextTask.from_json(text) if text else None
    with storage.in_files(cache):
        built = building.build(model, shape, classes, seed, task)
    if any(kind.__module__.startswith("keras.") for kind in type(built.module).__mro__):
        return None
    if not isinstance(built.module, torch.nn.Module):
        raise InputError(f"model: the builder should return a model; got {built.module!r:.80}.")
    with trainable.calls(built.module.float()) as called:
        wrapper = (
            text_trials.checked(built, task, classes) if task else _checked(built, shape, classes)
        )
    lengths = text_trials.lengths(wrapper, task) if task else []
    resting, adapted, warnings = trainable.freeze(built, model, called, task)
    key = json_sha256([code, list(shape), lengths, _settings(wrapper, resting)])
    file = cache / f"graphs-{key[:32]}.npz"
    if not is_whole(file):
        with atomic(file) as draft:
            stored.write(draft, *traced(wrapper, shape, resting, lengths))
    graphs = stored.ModuleFile(file)
    description, tensors = described(built.module, graphs.description["graphs"])
    if task:
        description = with_text(description, task, graphs.description["shorter"])
    weights = _digest(tensors)
    tensors |= {path: graphs.tensors[path] for path in graphs.paths}
    description |= {
        "kind": "module" if built.config is None else model["name"],
        "id": model.get("id") if built.config else None,
        **for_planning(description, adapted, task),
        "lora": own.ours(model).get("lora"),
        "config": built.config,
        "preprocessing": {"pad_id": wrapper.pad_id, "attention_mask": wrapper.masks}
        if task
        else wrapper.steps._asdict(),
        "gives_probabilities": wrapper.gives_probabilities,
        "head": list(built.head),
        "for_export": built.for_export,
        "revision": built.revision,
        "pretrained_sha256": weights if built.config and building.is_pretrained(model) else None,
        "warnings": [*built.warnings, *warnings],
    }
    if not is_whole(file := cache / f"{json_sha256([description, weights])[:32]}.npz"):
        with atomic(file) as draft:
            stored.write(draft, description, tensors)
    return file


def for_planning(
    description: Mapping[str, Any], adapted: Sequence[str], task: TextTask | None
) -> dict[str, Any]:
    variables, by_token = description["variables"], bool(task and task.is_language_model)
    return {
        "adapted": [v["path"] for v in variables if v["trainable"] and v["path"] in adapted],
        "footprint": footprint(description["graphs"]["training"], variables, by_token).to_json(),
    }


def _checked(built: building.Built, shape: Sequence[int], classes: int) -> Wrapped:
    """Run it once, which also initialises lazy modules."""
    wrapper: Wrapped = Wrapped(built.module, built.steps).eval()
    pixels = torch.linspace(0, 255, 2 * math.prod(shape)).reshape(2, *shape)
    with torch.no_grad():
        output = wrapper(pixels)
    if output.shape != (2, classes):
        raise InputError(
            f"model: for 2 images it gives the shape {tuple(output.shape)}, and should give "
            f"{(2, classes)}: one logit a class. Use num_classes."
        )
    wrapper.gives_probabilities = are_probabilities(output)
    return wrapper


def _settings(wrapper: Wrapper, resting: set[str]) -> list[Any]:
    """All that the graphs depend on besides the code: every attribute, and the user's globals."""

    def text(value: Any) -> str:
        value = value.detach().numpy() if torch.is_tensor(value) else value
        if isinstance(value, np.ndarray):
            return _digest({"": value})
        if isinstance(value, list | tuple | dict):
            return str([text(x) for x in (value.items() if isinstance(value, dict) else value)])
        return re.sub(r" at 0x\w+", "", repr(value))

    standard = vars(torch.nn.Module()).keys()
    spaces = [vars(each) for each in wrapper.modules()]
    spaces += [vars(m) for m in list(sys.modules.values()) if own.is_users(m)]
    return [
        sorted(resting),
        [
            (path, type(each).__qualname__)
            for path, each in wrapper.named_modules(remove_duplicate=False)
        ],
        [(path, list(x.shape), str(x.dtype)) for path, x in _state(wrapper).items()],
        [
            [(k, text(v)) for k, v in s.items() if k not in standard and k[:2] != "__"]
            for s in spaces
        ],
    ]


def _state(module: Any) -> dict[str, Any]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for path, value in tensors.items():
        digest.update(f"{path} {value.dtype} {value.shape}".encode())
        digest.update(np.asarray(value, order="C").data)
    return digest.hexdigest()


def traced(
    wrapper: Wrapper, shape: Sequence[int], resting: set[str], lengths: Sequence[int] = ()
) -> tuple[Any, Tensors]:
    """The graphs and their constants. `lengths` are those of a text's rows, the longest last."""
    constants: Tensors = {}

    def graphs() -> Iterator[Any]:
        each = (
            tracing.trace_lengths(wrapper, lengths) if lengths else [tracing.trace(wrapper, shape)]
        )
        for graph, more in each:
            constants.update(more)
            yield graph

    wrapper.eval()
    inferring = list(graphs())
    trainable.start_training(wrapper, resting)
    pairs = [{"training": a, "inference": b} for a, b in zip(graphs(), inferring, strict=True)]
    learnt, predicted = (
        next(node["shape"][1:] for node in graph["nodes"] if node["name"] == graph["output"])
        for graph in pairs[-1].values()
    )
    if learnt != predicted:
        raise InputError(
            f"model: an example's output has the shape {learnt} in train(), and {predicted} in "
            "eval(). Both should be its logits."
        )
    shorter = {
        str(length): pair
        for length, pair in zip(lengths[:-1], pairs, strict=False)
        if _trains_alike(pair["training"], pairs[-1]["training"], lengths[-1] - length)
    }
    return {"graphs": pairs[-1], "shorter": shorter}, constants


def _trains_alike(shorter: Any, whole: Any, cut: int) -> bool:
    """Whether a step on rows with `cut` places less of padding is the same step.

    A buffer might count the padding. And a number is drawn by its index along each axis, so an
    axis into which the places were merged with another would get other numbers.
    """

    def drawn(graph: Any) -> list[tuple[str, list[int]]]:
        nodes = filter(is_random, (Node(**each) for each in graph["nodes"]))
        return [(n.module, example_shape(n, resolved(n.shape, {}, 1), 1)) for n in nodes]

    ours, theirs = drawn(shorter), drawn(whole)
    return not (shorter["updates"] or whole["updates"]) and all(
        a
        and b
        and a[0] == b[0]
        and len(a[1]) == len(b[1])
        and set(np.subtract(b[1], a[1])) <= {0, cut}
        for a, b in zip_longest(ours, theirs)
    )


def with_text(description: dict[str, Any], task: TextTask, shorter: Any) -> dict[str, Any]:
    """What `described` gave, and what a model of text has besides."""
    nodes = {each["name"]: Node(**each) for each in description["graphs"]["training"]["nodes"]}
    products = [node for node in nodes.values() if node.op in ("mm.default", "addmm.default")]
    products = [node for node in products if nodes.get(node.args[-1]["node"], node).op == "state"]
    paths = {nodes[node.args[-1]["node"]].args[0] for node in products}
    others = (graph["nodes"] for pair in shorter.values() for graph in pair.values())
    lacks = (lacking([Node(**node) for node in each]) for each in others)
    return description | {
        "text": task.to_json(),
        "shorter": shorter,
        "variables": [
            each | {freezing.TRANSPOSED: True} if each["path"] in paths else each
            for each in description["variables"]
        ],
        "only_in_pytorch": description["only_in_pytorch"] or next(filter(None, lacks), None),
    }


def described(module: Any, graphs: Mapping[str, Any]) -> tuple[dict[str, Any], Tensors]:
    """Variables are the parameters and the buffers that change, all in float32 so that every
    engine can hold them. Other buffers are constants."""
    nodes = {name: [Node(**each) for each in graph["nodes"]] for name, graph in graphs.items()}
    used = {node.args[0] for node in nodes["training"] if node.op == "state"}
    state, saved = _state(module), module.state_dict(keep_vars=True)
    paths = {id(tensor): path for path, tensor in state.items()}
    names = {name: paths[id(tensor)] for name, tensor in saved.items() if id(tensor) in paths}
    tensors, variables = {path: x.detach().numpy() for path, x in state.items()}, []
    for path, tensor in state.items():
        is_weight = tensor.is_floating_point() and path in names.values()
        if is_weight or path in graphs["training"]["updates"]:
            tensors[path] = tensors[path].astype("float32", copy=False)
            # PyTorch's optimizers leave a parameter alone that has no gradient.
            learns = tensor.requires_grad and path in used
            variables.append(
                {"path": path, "shape": list(tensor.shape), "itemsize": 4, "trainable": learns}
            )
    if not any(variable["trainable"] for variable in variables):
        raise InputError("model: it has no trainable parameters.")
    types = {name: str(state[path].dtype).removeprefix("torch.") for name, path in names.items()}
    return {
        "graphs": graphs,
        "variables": variables,
        "state_dict": {name: [path, types[name]] for name, path in names.items()},
        "only_in_pytorch": lacking(list(chain(*nodes.values()))),
    }, tensors
