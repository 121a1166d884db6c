"""The two ways in which a worker gets a traced module: to train it, or to run a saved one."""

import hashlib
from collections import ChainMap
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.formats.record import Settings
from meshrun.formats.zipped import checked_members
from meshrun.lazy import Lazy, Value
from meshrun.models.interface import Compiler, Model, Trunk, Variable
from meshrun.models.torch.graph import interpreter, stored
from meshrun.models.torch.graph.interpreter import INPUT
from meshrun.models.torch.model import Computing, Graph, GraphModel
from meshrun.models.torch.training_operations import is_batch_norm, is_random


def _graphs(file: stored.ModuleFile) -> list[Graph]:
    return [Graph.from_json(file.description["graphs"][x]) for x in ("training", "inference")]


def create(
    settings: Settings,
    engine: Compiler,
    path: Path,
    initial: Mapping[str, NDArray[Any]] = {},
    *,
    cut_trunk: bool,
) -> tuple[Model, Trunk | None]:
    """With `cut_trunk`, a model of images with a frozen trunk is returned as its head and that."""
    file, trunk = stored.ModuleFile(path), None
    if initial:
        _start_from(file, initial)
    graphs, variables = _graphs(file), file.description["variables"]
    computing = Computing(
        engine,
        settings.rewrites,
        settings.precision,
        on_cpu=settings.accelerator == "cpu",
        remat=bool(settings.remat),
        defers_logits=file.is_language_model,
    )
    changing = {each["path"] for each in variables if each["trainable"]} | set(graphs[0].updates)
    cut_trunk = cut_trunk and "text" not in file.description
    cuts = [_cut(graph, changing) if cut_trunk else None for graph in graphs]
    if cuts[0] and cuts[1] and cuts[0][2] == cuts[1][2]:
        frozen, _, architecture = cuts[1]
        graphs = [cuts[0][1], cuts[1][1]]
        of_trunk = [each for each in variables if each["path"] in frozen.paths()]
        only_there = frozen.paths() - graphs[0].paths() - graphs[1].paths()
        variables = [each for each in variables if each["path"] not in only_there]
        model = GraphModel(file, frozen, frozen, of_trunk, computing)
        shape = tuple((frozen.nodes[-1].shape or [])[1:])
        constants = sorted(frozen.paths() - {each["path"] for each in of_trunk})
        digest = hashlib.sha256(b"".join(file.tensors[name].tobytes() for name in constants))
        trunk = Trunk(model, f"{architecture} {digest.hexdigest()} {settings.precision}", shape)
    return GraphModel(file, graphs[0], graphs[1], variables, computing, settings.augment), trunk


def _start_from(file: stored.ModuleFile, initial: Any) -> None:
    """An exported adapter must then carry whatever is no longer as in the published model."""
    traced, differing, retyped = cast(Any, file.tensors), set[str](), {}
    for path, value in initial.items():
        if not np.array_equal(value, own := traced[path]):
            differing.add(path)
        if value.dtype != own.dtype:  # a count is float32 in a run in which it changes
            retyped[path] = value.astype(own.dtype)
    names = (
        name for name, (path, _) in file.description["state_dict"].items() if path in differing
    )
    facts = file.description["for_export"]
    facts["fresh"] = sorted({*facts.get("fresh", []), *names})
    file.tensors = ChainMap(retyped, cast(Any, initial), traced)


def _cut(graph: Graph, changing: Collection[str]) -> tuple[Graph, Graph, str] | None:
    """The trunk, the head, and a hash of what the trunk computes.

    The cut is at the last tensor that is the same at every step, and that no path skips.
    """
    fixed, of_input, weighted, hashes = {INPUT}, {INPUT}, set[str](), {INPUT: INPUT}
    last_use = {name: at for at, n in enumerate(graph.nodes) for name in interpreter.sources(n)}
    live, cut = {INPUT}, None
    for at, node in enumerate(graph.nodes):
        sources = list(interpreter.sources(node))
        changes = node.op == "state" and node.args[0] in changing
        if fixed.issuperset(sources) and not (changes or is_random(node) or is_batch_norm(node)):
            fixed.add(node.name)
            args = interpreter.resolved([node.args, list(node.named.values())], hashes, 1000)
            hashes[node.name] = hashlib.sha256(repr((node.op, args)).encode()).hexdigest()
        if weighted.intersection(sources) or (node.op == "state" and ":" not in node.args[0]):
            weighted.add(node.name)
        if of_input.intersection(sources):
            if node.name not in fixed:
                break
            of_input.add(node.name)
            live = {name for name in (*live, node.name) if last_use.get(name, at) > at}
            by_example = (node.shape or [None])[0] == {"batch": [1, 0]} and node.dtype == "float32"
            if live == {node.name} and by_example and node.name in weighted:
                cut = node.name
    if not cut:
        return None
    head = interpreter.needed(graph.nodes, [graph.output, *graph.updates.values()], cut)
    trunk = Graph(interpreter.needed(graph.nodes, [cut]), cut, {})
    return trunk, graph._replace(nodes=head, input=cut), hashes[cut]


def load(path: Path, engine: Compiler) -> tuple[Model, list[tuple[Variable, Value]]]:
    """A saved model, and each variable with its value, in the order of its plan."""
    checked_members(path)
    file = stored.ModuleFile(path)
    if file.description["version"] > stored.FORMAT:
        raise InputError(f"{path} is in a newer format. Upgrade meshrun.")
    if (lacking := file.description["only_in_pytorch"]) and not interpreter.NATIVE:
        raise InputError(f"model: {lacking}, which only the engine torch has. Use --engine torch.")
    training, inference = _graphs(file)
    variables, classifies = file.description["variables"], not file.is_language_model
    computing = Computing(engine, rewrites=True, defers_logits=not classifies)
    model = GraphModel(file, training, inference, variables, computing, probabilities=classifies)
    return model, [(v, Lazy(v.shape, partial(model.initial_value, v))) for v in model.variables]
