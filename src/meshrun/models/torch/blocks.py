"""Cut a traced module's graph into blocks, and find a language model's head in it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from meshrun.models import blocks
from meshrun.models.interface import Compiler, Tensor
from meshrun.models.torch.graph.interpreter import Node, resolved, sources
from meshrun.models.torch.graph.layouts import Permuted

_LINEAR = "linear.default"
# What may follow a head's linear layer: a bias, a scale, a cap.
_BY_PLACE = ("add", "sub", "mul", "div", "tanh", "_to_copy", "clone", "alias")


def values_of(node: Node) -> int:
    """For one example."""
    return math.prod(resolved(node.shape or [], {}, 1))


def head_of(nodes: Sequence[Node], output: str) -> tuple[list[Node], str] | None:
    """The last linear layer with what follows it, and the name of its input."""
    by_name, head = {node.name: node for node in nodes}, list[Node]()
    while (node := by_name.get(output)) and len(node.shape or []) == 3:
        read = [by_name.get(name) for name in sources(node)]
        computed = [each for each in read if not each or each.op != "state"]
        if len(computed) != 1 or not computed[0]:
            return None
        state = [each for each in read if each and each.op == "state"]
        head, output = [*state, node, *head], computed[0].name
        if node.op == _LINEAR:
            return head, output
        if node.op.partition(".")[0] not in _BY_PLACE or computed[0].shape != node.shape:
            return None
        if any(len(each.shape or []) > 1 for each in state):
            return None
    return None


def for_places(head: Sequence[Node], places: int) -> list[Node]:
    return [
        node._replace(shape=[node.shape[0], places, node.shape[2]])
        if node.shape and node.op != "state"
        else node
        for node in head
    ]


def cut(nodes: Sequence[Node], given: str, variables: Collection[str]) -> list[list[Node]]:
    """Each block begins with the nodes of the state that it reads."""
    state = {node.name: node for node in nodes if node.op == "state"}
    others = [node for node in nodes if node.op != "state"]

    def operation(node: Node) -> blocks.Operation:
        read = [state[x] for x in sources(node) if x in state and state[x].args[0] in variables]
        has_matrix = any(len(each.shape or []) > 1 for each in read)
        writes: dict[Any, int] = {node.name: values_of(node)}
        return blocks.Operation(list(sources(node)), writes, bool(read), has_matrix)

    parts = ([others[at] for at in x] for x in blocks.cut(list(map(operation, others)), [given]))
    return [
        [*{x: state[x] for node in part for x in sources(node) if x in state}.values(), *part]
        for part in parts
    ]


def run(
    engine: Compiler,
    parts: Sequence[list[Node]],
    given: Mapping[str, Tensor],
    results: Collection[str],
    weights: Mapping[str, Tensor],
    keys: Tensor,
    interpret: Callable[[int, dict[str, Any], dict[str, Tensor], Tensor], dict[str, Any]],
    recompute: bool,
) -> dict[str, Any]:
    """The values of `results`. `interpret` gets a block's number, inputs and weights, and keys."""
    values = dict(given)

    def run_block(at: int, nodes: list[Node]) -> dict[str, Any]:
        paths = list({n.args[0]: 0 for n in nodes if n.op == "state" and n.args[0] in weights})
        later = (x for part in parts[at + 1 :] for node in part for x in sources(node))
        needed = {*later, *results}
        written = [n.name for n in nodes if n.op != "state" and n.name in needed]
        read = list({x: 0 for node in nodes for x in sources(node) if x in values})

        def function(ours: list[Tensor], inputs: Any) -> Any:
            known = dict(zip(read, map(_wrapped, inputs[1]), strict=True))
            found = interpret(at, known, dict(zip(paths, ours, strict=True)), inputs[0])
            return [_unwrapped(found[name]) for name in written]

        inputs = keys, [_unwrapped(values[name]) for name in read]
        found = blocks.run(engine, function, [weights[p] for p in paths], inputs, recompute)
        return dict(zip(written, map(_wrapped, found), strict=True))

    for at, nodes in enumerate(parts):
        values |= run_block(at, nodes)
    return values


def _unwrapped(x: Any) -> Any:
    if isinstance(x, Permuted):
        return {"data": x.data, "axes": x.axes}
    return list(map(_unwrapped, x)) if isinstance(x, list | tuple) else x


def _wrapped(x: Any) -> Any:
    if isinstance(x, dict):
        return Permuted(x["data"], tuple(x["axes"]))
    return list(map(_wrapped, x)) if isinstance(x, list) else x
