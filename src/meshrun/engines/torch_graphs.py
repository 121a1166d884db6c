"""Trace a function to a graph of PyTorch's own operations, and optimise that graph.

Replaying that leaves out Keras, autograd's bookkeeping, and needs no
compiler. No pass here changes a bit of any result.
"""

import operator
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode

from meshrun.engines import torch_adam, torch_schedule
from meshrun.errors import InputError

aten = torch.ops.aten
Node = Any
_IN_PLACE = {
    **{
        getattr(aten, name).Tensor: getattr(aten, f"{name}_").Tensor
        for name in ("add", "sub", "mul", "div")
    },
    **{
        getattr(aten, name).default: getattr(aten, f"{name}_").default
        for name in ("relu", "sqrt", "neg")
    },
}
# Calling a tensor's method is faster than calling the aten operator, and a step has hundreds.
_METHODS = {
    *_IN_PLACE,
    *_IN_PLACE.values(),
    aten.view.default,
    aten.reshape.default,
    aten.permute.default,
    aten.t.default,
}
_MOST_FOLDED = 1 << 20  # values of a constant that is kept rather than made anew


class _OnlyTensors(TorchFunctionMode):  # type: ignore[misc]
    """Refuses to hand a traced tensor to NumPy, whose result would be traced as a constant."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        leaves = function in (torch.Tensor.__array__, torch.Tensor.numpy, torch.Tensor.tolist)
        if leaves and (mode := get_proxy_mode()) and args[0] in mode.tracer.tensor_tracker:
            raise InputError(
                "model: a layer hands a tensor to NumPy, as in `x - array`, which the engine torch "
                "cannot follow. Use keras.ops.subtract(x, array) and the like, or set engine=jax."
            )
        return function(*args, **kwargs or {})


def trace(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    donated: int = 0,
    *,
    state: int = 0,
    gathers_on_use: bool = False,
) -> Any:
    """`function` takes and returns flat tensors. The first `donated` may be overwritten.

    The first `state` are weights and slots.
    """
    try:
        module = _traced(function, inputs)
    except RuntimeError as error:
        if "get value out of a tracing tensor" not in str(error):
            raise
        raise InputError(
            "model: a layer decides by a tensor's value, as keras.ops.cond does, and the engine "
            "torch replays one fixed graph. Use keras.ops.where, or set engine=jax."
        ) from None
    for node in module.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    _multiply_for_powers(module.graph)
    _compute_once(module)
    module.graph.eliminate_dead_code()
    if gathers_on_use:
        torch_schedule.gather_on_use(module.graph, state, _overwritten(module.graph))
    _reuse_memory(module.graph, donated)
    module.recompile()
    return module


def _traced(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """By shapes alone, where it can be. With values, it takes several times a step's memory."""
    with _OnlyTensors():
        try:
            module = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        except (RuntimeError, TypeError):  # a layer reads a tensor's values
            return make_fx(function)(*inputs)
    for node in module.graph.nodes:  # a kernel's result may have other strides than was foreseen
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    return module


def barrier(tensors: list[Any]) -> list[Any]:
    """Views that `_compute_once` does not see through."""
    return list(map(torch.ops.prims.view_of.default, tensors))


def for_rank(module: Any, device: Any, group: str) -> Any:
    """A copy on `device`, whose collectives go to `group`."""
    copy = GraphModule(module, deepcopy(module.graph))
    for node in copy.graph.nodes:
        if node.op == "get_attr" and getattr(copy, node.target).device.type == device.type:
            setattr(copy, node.target, getattr(copy, node.target).to(device))
        if getattr(node.kwargs.get("device"), "type", None) == device.type:
            node.update_kwarg("device", device)
        for at, argument in enumerate(_schema(node).arguments if _schema(node) else []):
            if argument.name == "group_name":
                node.update_arg(at, group)
        if node.target in _METHODS and not node.kwargs and isinstance(node.args[0], torch.fx.Node):
            node.op, node.target = "call_method", node.target._opname
    copy.recompile()
    return copy


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def _owners(graph: Any) -> dict[Node, Node]:
    """For each node, the node that owns its storage: itself, unless it is a view."""
    owners: dict[Node, Node] = {}
    for node in graph.nodes:
        if schema := _schema(node):
            is_foreign = node.target.namespace not in ("aten", "meshrun")
            unmarked = node.target is aten._unsafe_view.default or is_foreign
            shares = unmarked or any(result.alias_info for result in schema.returns)
        else:
            shares = node.target is operator.getitem and owners[node.args[0]] is not node.args[0]
        owners[node] = owners[node.all_input_nodes[0]] if shares and node.all_input_nodes else node
    return owners


def _overwritten(graph: Any) -> set[Node]:
    """The nodes whose storage is written in place at some time."""
    owners = _owners(graph)
    changing = (node for node in graph.nodes if _schema(node) and _schema(node).is_mutable)
    written = {owners[node.all_input_nodes[0]] for node in changing}
    return {node for node in graph.nodes if owners[node] in written}


def _multiply_for_powers(graph: Any) -> None:
    """The gradient of a square has a power of 1, which PyTorch computes as slowly as any other."""
    for node in graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar):
        x, exponent = node.args
        if exponent in (1, 2) and x.meta["val"].is_floating_point():
            node.target, node.args = aten.mul.Tensor, (x, x if exponent == 2 else 1)


def _compute_once(module: Any) -> None:
    """Constant folding, and elimination of common subexpressions and of products with 1."""
    graph, owners = module.graph, _owners(module.graph)
    changing = [node for node in graph.nodes if _schema(node) and _schema(node).is_mutable]
    unsafe = {owners[source] for node in changing for source in node.all_input_nodes}
    # Two results must not become one tensor, since the next step may write over each.
    results = {owners[source] for source in graph.output_node().all_input_nodes}
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if (
            getattr(node.target, "namespace", None) != "aten"
            or torch.Tag.nondeterministic_seeded in node.target.tags
            or not isinstance(node.meta.get("val"), torch.Tensor)
            or owners[node] in results
            or any(owners[each] in unsafe for each in (node, *sources))
        ):
            continue
        if _is_times_one(node):
            node.replace_all_uses_with(node.args[0])
            continue
        first: Node = seen.setdefault(call := repr((node.target, node.args, node.kwargs)), node)
        constant = all(source.op == "get_attr" for source in sources)
        if first.name == node.name and constant and node.meta["val"].numel() <= _MOST_FOLDED:
            args, named = map_arg((node.args, node.kwargs), lambda n: getattr(module, n.target))
            module.register_buffer(name := f"folded_{node.name}", node.target(*args, **named))
            with graph.inserting_before(node):
                first = graph.get_attr(name)
            owners[first] = seen[call] = first
        if first is not node:
            node.replace_all_uses_with(first)


def _is_times_one(node: Node) -> bool:
    if node.target is not aten.mul.Tensor or node.args[1] != 1:
        return False
    return "val" in node.args[0].meta and _form(node.args[0]) == _form(node)


def _reuse_memory(graph: Any, donated: int) -> None:
    """Make an elementwise operation in-place where nothing needs its operand afterwards."""
    owners, kept = _owners(graph), set(graph.find_nodes(op="placeholder")[donated:])
    last_user = {owners[source]: node for node in graph.nodes for source in node.all_input_nodes}

    def is_free(operand: Node, node: Node) -> bool:
        owner = owners[operand]
        others = (each for each in node.all_input_nodes if each is not operand)
        return (
            last_user[owner] is node
            and owner.op != "get_attr"
            and owner not in kept
            and not any(owners[each] is owner for each in others)
        )

    for node in graph.nodes:
        if node.target is torch_adam.ADAM:
            free = [
                is_free(x, node) and node.args.count(x) == 1 and _form(x) == _form_of(new)
                for x, new in zip(node.args, node.meta["val"], strict=False)
            ]
            node.target, node.kwargs = torch_adam.update, {"overwrite": tuple(free)}
            continue
        masks = node.target is aten.threshold_backward.default
        if not (masks or node.target in _IN_PLACE) or (operand := node.args[0]) not in owners:
            continue
        if not is_free(operand, node) or _form(operand) != _form(node):
            continue
        if masks:
            node.target = aten.threshold_backward.grad_input
            node.kwargs = {"grad_input": operand}
        else:
            node.target = _IN_PLACE[node.target]


def _form(node: Node) -> tuple[Any, ...]:
    return _form_of(node.meta["val"])


def _form_of(value: Any) -> tuple[Any, ...]:
    strides = [step for step, length in zip(value.stride(), value.shape, strict=True) if length > 1]
    return value.shape, value.dtype, value.device, strides
