"""In tracing, transformers spells out a causal mask. Attention is faster with `is_causal`."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from keras import ops

from meshrun.models.torch.graph import interpreter
from meshrun.models.torch.graph.interpreter import INPUT, Node
from meshrun.models.torch.graph.layouts import plain
from meshrun.models.torch.training_operations import ATTENTION, is_random

_MASK, _IS_CAUSAL = 3, 5  # among attention's arguments


def replaced(graph: Mapping[str, Any], length: int) -> dict[str, Any]:
    """The graph for rows of this length, with `is_causal` in place of each mask that says that."""
    nodes = [Node(**each) for each in graph["nodes"]]

    @cache
    def is_causal(mask: str) -> bool:
        steps = interpreter.needed(nodes, [mask])
        if any(INPUT in interpreter.sources(x) or x.op == "state" or is_random(x) for x in steps):
            return False
        if steps[-1].dtype != "bool" or (steps[-1].shape or [])[-2:] != [length, length]:
            return False
        values = interpreter.run(
            steps, {INPUT: np.zeros((1, length))}, dict[str, Any]().__getitem__
        )
        return bool(np.all(ops.convert_to_numpy(plain(values[mask])) == np.tri(length, dtype=bool)))

    def changed(node: Node) -> Node:
        if node.op != ATTENTION or not node.args[_MASK] or not is_causal(node.args[_MASK]["node"]):
            return node
        args = list(node.args)
        args[_MASK], args[_IS_CAUSAL] = None, True
        return node._replace(args=args)

    results = [graph["output"], *graph["updates"].values()]
    left = interpreter.needed(list(map(changed, nodes)), results)
    return {**graph, "nodes": [node._asdict() for node in left]}
