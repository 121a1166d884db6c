"""Cut a model's graph into blocks, the units that an engine recomputes or gathers weights for."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from meshrun.models.interface import Compiler, Tensor

# A block computes at least so many times what it hands on: where that is one tensor, or several.
_LEAST_FOR_ONE, _LEAST_FOR_SEVERAL = 6, 40


class Operation(NamedTuple):
    reads: Collection[Hashable]
    writes: dict[Hashable, int]  # each result, with its number of values for one example
    has_weights: bool
    has_matrix: bool


def cut(operations: Sequence[Operation], inputs: Collection[Hashable]) -> list[range]:
    """Blocks end where few activations are alive, as between a network's residual blocks.

    Masks and positions do not count, since they depend on no weight or on no example.
    """
    last_use = {name: at for at, each in enumerate(operations) for name in each.reads}
    of_input, of_weights, alive = set(inputs), set[Hashable](), dict[Hashable, int]()
    blocks, start, computed, has_matrix = [], 0, 0, False
    for at, each in enumerate(operations):
        if of_input.intersection(each.reads):
            of_input.update(each.writes)
        if each.has_weights or of_weights.intersection(each.reads):
            of_weights.update(each.writes)
        new = {
            name: n for name, n in each.writes.items() if name in of_input and name in of_weights
        }
        alive = {name: n for name, n in (alive | new).items() if last_use.get(name, at) > at}
        computed, has_matrix = computed + sum(new.values()), has_matrix or each.has_matrix
        least = _LEAST_FOR_ONE if len(alive) == 1 else _LEAST_FOR_SEVERAL
        if has_matrix and alive and computed >= least * sum(alive.values()):
            blocks.append(range(start, start := at + 1))
            computed, has_matrix = 0, False
    return blocks + [range(start, len(operations))] * (start < len(operations))


def run(
    engine: Compiler,
    function: Callable[[list[Tensor], Any], Any],
    weights: list[Tensor],
    inputs: Any,
    recompute: bool,
) -> Any:
    """`engine.block`, for inputs and results that are nested, and need not all be tensors."""
    tensors, as_inputs = _flattened(inputs)
    as_results = as_inputs

    def flat(weights: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        nonlocal as_results
        results, as_results = _flattened(function(weights, as_inputs(tensors)))
        return results

    results = engine.block(flat, weights, tensors, recompute)
    return as_results(results)


def _flattened(nested: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Its tensors, and a function that puts others in their places."""
    from keras import ops, tree

    leaves = tree.flatten(nested)
    places = [at for at, leaf in enumerate(leaves) if ops.is_tensor(leaf)]

    def nested_again(tensors: Sequence[Tensor]) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return tree.pack_sequence_as(nested, [given.get(at, x) for at, x in enumerate(leaves)])

    return [leaves[at] for at in places], nested_again
