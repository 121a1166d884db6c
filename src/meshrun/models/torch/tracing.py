"""Trace a module with torch.export, down to the operations of the table. This needs PyTorch."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshrun.errors import InputError
from meshrun.models import own
from meshrun.models.torch import causal_masks
from meshrun.models.torch.conversion import BY_VALUE, Converter
from meshrun.models.torch.graph.table import TABLE
from meshrun.models.torch.places import last_line, place_of
from meshrun.models.torch.training_operations import RANDOM
from meshrun.models.torch.unrecorded import watched

aten = torch.ops.aten
Traced = tuple[dict[str, Any], dict[str, Any]]
EXAMPLES = 3  # torch.export would take a batch of 1 for a fixed length
# PyTorch's own definitions of these in simpler operations save writing them for the table.
_DECOMPOSED = "grid_sampler_2d col2im diagonal_scatter addmv dist _euclidean_dist"


def _rrelu(
    x: Any, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Any, Any]:
    slope = lower + (upper - lower) * (torch.rand_like(x) if training else 0.5)
    return torch.where(x > 0, x, x * slope), noise


def _decompositions() -> Any:
    table = torch.export.default_decompositions()
    for packet in (getattr(aten, name) for name in _DECOMPOSED.split()):
        for overload in (getattr(packet, name) for name in packet.overloads()):
            if overload in decomposition_table and overload not in table:
                table[overload] = decomposition_table[overload]
    table[aten.rrelu_with_noise_functional.default] = _rrelu
    for name in TABLE.keys() | RANDOM:
        packet, overload = name.split(".")
        table.pop(getattr(getattr(aten, packet), overload), None)
    return table


@contextmanager
def _plain_attention() -> Iterator[None]:
    """A frozen Transformer layer would otherwise become one operation that has no gradient."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def trace(wrapper: Any, shape: Sequence[int]) -> Traced:
    """The graph for any batch size, in the mode that the modules are in; and its constants."""
    converter = Converter(wrapper, _program(wrapper, shape, [0]))
    return converter.graph(), converter.constants


def trace_lengths(wrapper: Any, lengths: Sequence[int]) -> list[Traced]:
    """A graph for each length of text. One trace serves all at which its assumptions hold."""
    found = {}
    if len(lengths) > 1:
        with suppress(InputError):  # the module may need a length as a number
            # The longest may be the module's limit, which torch.export would take as fixed.
            program = _program(wrapper, [min(lengths)], [0, 1])
            for length in (each for each in lengths if _holds_at(program, each)):
                converter = Converter(wrapper, program, length)
                found[length] = converter.graph(), converter.constants
    traces = ((length, *(found.get(length) or trace(wrapper, [length]))) for length in lengths)
    return [
        (causal_masks.replaced(graph, length), constants) for length, graph, constants in traces
    ]


def _holds_at(program: Any, length: int) -> bool:
    """Whether the module would have taken the same branches on rows of this length."""
    rows = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    if isinstance(symbolic := rows.shape[1], int) or not symbolic.node.expr.is_symbol:
        return False
    shapes, symbol = rows.fake_mode.shape_env, symbolic.node.expr
    sizes, bounds = shapes.var_to_val | {symbol: length}, shapes.var_to_range[symbol]
    assumed = [*shapes.guards, *chain(*shapes.deferred_runtime_asserts.values())]
    conditions = {each.expr for each in assumed if symbol in each.expr.free_symbols}
    if any(each.free_symbols - sizes.keys() for each in conditions):
        return False
    return length in bounds and all(bool(each.subs(sizes)) for each in conditions)


def _program(wrapper: Any, shape: Sequence[int], varying: Sequence[int]) -> Any:
    """`varying` are the axes of the input whose lengths stay symbols."""
    example = torch.zeros(EXAMPLES, *shape, dtype=wrapper.input_type)
    sizes = (dict.fromkeys(varying, torch.export.Dim.AUTO),)
    try:
        with watched(wrapper), _plain_attention(), torch.enable_grad():
            program = torch.export.export(wrapper, (example,), dynamic_shapes=sizes, strict=False)
        _check_any_batch(program)
        program = program.run_decompositions(_decompositions())
        _check_any_batch(program)
    except InputError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise _refusal(wrapper, error, f"has control flow that {BY_VALUE}") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {own.one_line(error):.300}"
        fault = f"cannot be traced by torch.export, so no engine can run it. {reason}"
        raise _refusal(wrapper, error, fault) from None
    return program


def _refusal(wrapper: Any, error: Exception, fault: str) -> InputError:
    frames = dropwhile(
        lambda each: each[0].f_locals.get("self") is not wrapper,
        traceback.walk_tb(error.__traceback__),
    )
    return InputError(f"model: {place_of(wrapper.module, frames)} {fault}")


def _check_any_batch(program: Any) -> None:
    pixels = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    if isinstance(batch := pixels.shape[0], int) or batch.node.expr.is_number:
        frames = (x.framework_loc for x in pixels.fake_mode.shape_env.replacements_slocs.values())
        line = last_line((x.filename, x.lineno) for x in frames if hasattr(x, "filename"))
        raise InputError(
            f"model: its forward{f' ({line})' * bool(line)} works only with one size of batch, and "
            "devices get batches of other sizes. No engine can run it. Take the size from "
            "x.shape[0] without int(), and do not loop over examples."
        )
