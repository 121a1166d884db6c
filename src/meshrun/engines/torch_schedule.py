"""Reorder a traced step, so that one layer's weights and gradients are whole at a time."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from meshrun.engines.torch_collectives import GATHER, SCATTER

Node = Any
_ADD = torch.ops.aten.add.Tensor


def gather_on_use(graph: Any, state: int, changed: Collection[Node]) -> None:
    """The first `state` inputs are no part of the batch. `changed` are nodes written in place."""
    _reduce_apart(graph, changed)
    of_batch = set(graph.find_nodes(op="placeholder")[state:]) | set(changed)
    for node in graph.nodes:
        if node.op == "output" or of_batch.intersection(node.all_input_nodes):
            of_batch.add(node)
    _reduce_early(graph, of_batch, changed)
    _gather_late(graph, of_batch)


def _reduce_apart(graph: Any, changed: Collection[Node]) -> None:
    """A tied embedding's gradient as the head would stay whole until the backward pass's end."""
    for scatter in graph.find_nodes(op="call_function", target=SCATTER):
        total, *others = scatter.args
        terms, shape = total.all_input_nodes, total.meta["val"].shape
        is_sum = total.target is _ADD and not total.kwargs and len(total.users) == 1
        is_sum = is_sum and not any(x in changed for x in (total, *terms))
        if is_sum and len(shape) > 1 and [x.meta["val"].shape for x in terms] == [shape] * 2:
            with graph.inserting_before(scatter):
                parts = [graph.call_function(SCATTER, (term, *others)) for term in terms]
            for part in parts:
                part.meta = scatter.meta
            scatter.target, scatter.args = _ADD, tuple(parts)
            graph.erase_node(total)


def _reduce_early(graph: Any, of_batch: set[Node], changed: Collection[Node]) -> None:
    """Autograd leaves the weights' own operations to the end, and keeps each gradient till then."""
    follows, placed = defaultdict[Node, list[Node]](list), dict[Node, None]()
    for scatter in graph.find_nodes(op="call_function", target=SCATTER):
        node = scatter
        while len(sources := [x for x in node.all_input_nodes if x in of_batch]) == 1:
            if sources[0] in changed:  # what reads it must stay where it is
                break
            (node,) = sources
        follows[node].append(scatter)

    def place(node: Node) -> None:
        if node not in placed:
            for source in node.all_input_nodes:
                place(source)
            placed[node] = None

    output = graph.output_node()
    for node in [x for x in graph.nodes if x is not output]:
        for each in (node, *follows[node] * (node.op != "placeholder")):
            place(each)
    for node in placed:
        output.prepend(node)


def _gather_late(graph: Any, of_batch: set[Node]) -> None:
    """What depends on matrices alone, such as a cast or a merged adapter, is computed for each use.

    Uses share it only where no other matrix is gathered between them.
    """
    gathers: dict[Node, frozenset[Node]] = {}  # on which each such node depends
    for node in (x for x in graph.nodes if x not in of_batch):
        if node.target is GATHER and node.meta["val"].ndim > 1:
            gathers[node] = frozenset([node])
        elif found := [gathers[x] for x in node.all_input_nodes if x in gathers]:
            gathers[node] = frozenset().union(*found)
    copies: dict[Node, Node] = {}

    def copied(node: Node) -> Node:
        if node in gathers and node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies.get(node, node)

    for node in [x for x in graph.nodes if x in of_batch]:
        read = [x for x in node.all_input_nodes if x in gathers]
        if not all(gathers[x] <= copies.keys() for x in read):
            copies.clear()
        for source in read:
            with graph.inserting_before(node):
                node.replace_input_with(source, copied(source))
    for node in reversed(gathers):
        graph.erase_node(node)
