"""A traced module's footprint, by what each operation needs for its gradient."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from meshrun.models.footprint import BlockSizes, Footprint
from meshrun.models.torch import blocks
from meshrun.models.torch.blocks import values_of
from meshrun.models.torch.graph import interpreter
from meshrun.models.torch.graph.interpreter import INPUT, Node, sources
from meshrun.models.torch.training_operations import ATTENTION, batch_axis, is_random

_VIEW = re.compile(r"(_unsafe_)?view|permute|t|transpose|expand|(un)?squeeze|alias|clone|getitem")
_SAVES_NOTHING = re.compile(
    r"add|sub|neg|cat|mean|sum|slice|select|split.*|_to_copy|embedding|constant_pad_nd|.*avg_pool.*"
)
_SAVES_OUTPUT = ("relu", "tanh", "sigmoid", "_softmax", "exp", "rsqrt")


def footprint(
    graph: Mapping[str, Any], variables: Sequence[Mapping[str, Any]], by_token: bool
) -> Footprint:
    nodes = [Node(**each) for each in graph["nodes"]]
    by_name, head = {node.name: node for node in nodes}, None
    if by_token and (head := blocks.head_of(nodes, graph["output"])):
        nodes = interpreter.needed(nodes, [head[1], *graph["updates"].values()])
    trainable = {each["path"] for each in variables if each["trainable"]}
    walk = _Walk(by_name, trainable)
    parts = map(walk.sizes, blocks.cut(nodes, INPUT, {each["path"] for each in variables}))
    weights = sum(values_of(node) for node in head[0] if node.op == "state") if head else 0
    return Footprint.of(parts, values_of(by_name[graph["output"]]) * by_token, weights)


class _Walk:
    def __init__(self, nodes: Mapping[str, Node], trainable: Collection[str]) -> None:
        self._nodes, self._owners = nodes, dict[str, str]()  # of a view's storage
        self._learning = {x for x, n in nodes.items() if n.op == "state" and n.args[0] in trainable}

    def sizes(self, nodes: Sequence[Node]) -> BlockSizes:
        sizes = BlockSizes(operations=len(nodes))
        for node in nodes:
            if node.op == "state":
                sizes.weights[node.args[0]] = values_of(node)
            read, kind = list(sources(node)), node.op.partition(".")[0]
            if _VIEW.fullmatch(kind):
                self._owners[node.name] = self._owners.get(read[0], read[0])
            if self._learning.intersection(read):
                self._learning.add(node.name)
            if batch_axis(node) is not None:
                sizes.results = values_of(node)
                sizes.largest = max(sizes.largest, sizes.results)
                if node.name in self._learning:
                    self._add(node, kind, read, sizes)
        return sizes

    def _add(self, node: Node, kind: str, read: list[str], sizes: BlockSizes) -> None:
        is_scaling = kind in ("mul", "div") and len(self._learning.intersection(read)) < 2
        if is_scaling or _VIEW.fullmatch(kind) or _SAVES_NOTHING.fullmatch(kind):
            return
        if node.op == ATTENTION:
            scores = (
                values_of(node) // (node.shape or [])[-1] * (self._nodes[read[1]].shape or [])[-2]
            )
            if is_random(node):  # the softmax, the mask, and what dropout leaves
                sizes.saved[f"{node.name} scores"] = 2.25 * scores
            else:
                sizes.scores += scores
        elif is_random(node):
            sizes.saved[f"{node.name} mask"], read = values_of(node) / 4, []
        for name in [node.name] if kind in _SAVES_OUTPUT else read:
            if name in self._nodes and batch_axis(self._nodes[name]) is not None:
                sizes.saved[self._owners.get(name, name)] = values_of(self._nodes[name])
