"""A graph is JSON: nodes in order, each an ATen operation. docs/internals/torch.md has the format.

PyTorch runs each operation itself, and PyTorch/XLA most. The others look it up in the table.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import keras
from keras import ops

from . import elementwise, products, reductions, resizing, shaping, windows  # noqa: F401
from .layouts import Tensor, cast, plain
from .table import TABLE

INPUT = "input"  # float32 pixels from 0 to 255, channels last; or int32 ids, padded with -1
NATIVE = keras.backend.backend() == "torch"
# Tensors may be laid out otherwise than when they were traced, which only `view` would mind.
_NATIVE_FORMS = {"view.default": "reshape.default", "_unsafe_view.default": "reshape.default"}
# PyTorch/XLA leaves these to the CPU with some arguments, or differs from PyTorch in them.
# Its own any, gather and scatter crash XLA's partitioner, and a frozen BatchNorm has no gradient.
_NOT_IN_XLA = re.compile(
    r"upsample|pool|(reflection|replication)_pad|batch_norm|cdist|^(any|gather|scatter)\.|"
    r"^(unfold|index_put|addmm|exp2|elu|hardtanh|leaky_relu|hardswish|hardsigmoid|softplus|mish)\."
)


class Node(NamedTuple):
    name: str
    op: str  # or `state`, whose argument is a path; or `getitem`
    args: list[Any]
    named: dict[str, Any]
    dtype: str | None  # None if it has several results
    shape: list[Any] | None  # of its first result; a length is written as an argument is
    module: str  # the path of the module that computes it
    line: str
    # The batch's axis has this many blocks, and in each the rows of one example are together.
    blocks: int = 1

    @property
    def place(self) -> str:
        return place(self.module, self.line)


def place(module: str, line: str) -> str:
    return (f"the module {module}" if module else "its own forward") + f" ({line})" * bool(line)


Call = Callable[[Node, list[Any], dict[str, Any]], Any]


def execute(node: Node, args: list[Any], named: dict[str, Any]) -> Any:
    if not NATIVE:
        return TABLE[node.op](node.dtype, args, named)
    import torch
    from keras.src.backend.torch.ops.core import get_device

    if node.op == "clone.default":
        return args[0]
    if node.op == "copy.default":  # which has no gradient in PyTorch
        return args[1].expand_as(args[0])
    if node.op in TABLE and _needs_table(node.op, args, str(get_device()) == "xla"):
        return plain(TABLE[node.op](None, args, named))
    name, overload = _NATIVE_FORMS.get(node.op, node.op).split(".")
    function = getattr(getattr(torch.ops.aten, name), overload)
    if any(each.name == "device" for each in function._schema.arguments):
        named = named | {"device": get_device()}
    return function(*args, **named)


def _needs_table(op: str, args: list[Any], on_xla: bool) -> bool:
    """Whether PyTorch's own kernel cannot be used."""
    if op == "convolution.default" and not on_xla:
        _, inputs, *size = args[1].shape
        return windows.is_narrow_pointwise(size, args[3], inputs)
    # With one row, BatchNorm's gradient on a CPU may mistake where the channels are.
    one_row = "batch_norm" in op and len(args[0]) == 1
    return one_row or bool(on_xla and _NOT_IN_XLA.search(op))


def typed(x: Any, dtype: str | None) -> Any:
    if not dtype:
        return x
    return plain(x).to(_native_type(dtype)) if NATIVE else cast(x, dtype)


def _native_type(name: str) -> Any:
    import torch

    return getattr(torch, name)


def resolved(argument: Any, values: Mapping[str, Any], batch: int) -> Any:
    match argument:
        case list():
            return [resolved(each, values, batch) for each in argument]
        case {"node": name}:
            return values[name]
        case {"batch": [times, plus]}:
            return times * batch + plus
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"dtype": name}:
            return _native_type(name) if NATIVE else name
    return argument


def sources(node: Node) -> Iterator[str]:
    """The names of the nodes that it reads, in the order of its arguments."""

    def within(argument: Any) -> Iterator[str]:
        if isinstance(argument, list):
            yield from chain.from_iterable(map(within, argument))
        elif isinstance(argument, dict) and "node" in argument:
            yield argument["node"]

    return within([node.args, list(node.named.values())])


def needed(nodes: list[Node], results: list[str], given: str = INPUT) -> list[Node]:
    """Those that compute the results from the given value."""
    names = set(results)
    for node in reversed(nodes):
        if node.name in names and node.name != given:
            names.update(sources(node))
    return [node for node in nodes if node.name in names and node.name != given]


def run(
    nodes: list[Node],
    given: Mapping[str, Tensor],
    state: Callable[[str], Any],
    call: Call = execute,
    batch: int | None = None,
) -> dict[str, Any]:
    """Every node's value, which may be `Permuted`. `given` has those that no node computes.

    The size of the `batch` is by default that of the first of them.
    """
    values, batch = dict(given), batch or next(iter(given.values())).shape[0]
    for node in nodes:
        args = resolved(node.args, values, batch)
        if node.op == "state":
            value = ops.convert_to_tensor(state(args[0]))
        elif node.op == "getitem":
            value = args[0][args[1]]
        else:
            named = {key: resolved(each, values, batch) for key, each in node.named.items()}
            try:
                value = call(node, args, named)
            except Exception as error:
                error.add_note(f"This is aten.{node.op}, in {node.place}.")
                raise
        values[node.name] = typed(value, node.dtype)
        if node.dtype and list(value.shape) != (shape := resolved(node.shape, {}, batch)):
            raise RuntimeError(
                f"aten.{node.op} in {node.place} gave the shape {list(value.shape)}, where "
                f"PyTorch gives {shape}. This is a fault of meshrun's; the engine torch may work."
            )
    return values
