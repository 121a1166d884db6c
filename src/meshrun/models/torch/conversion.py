"""From the program that torch.export gives to a graph as plain data. This needs PyTorch."""

import hashlib
import operator
import re
from itertools import chain
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from meshrun.errors import InputError
from meshrun.models.torch.examples import Examples, by_size
from meshrun.models.torch.graph.interpreter import INPUT, Node, place
from meshrun.models.torch.places import last_line
from meshrun.models.torch.training_operations import RANDOM, is_random
from meshrun.models.torch.unrecorded import CHANGES_A_PARAMETER

ROOT = "module"  # the attribute of the traced wrapper that holds the author's module
BY_VALUE = (
    "depends on a tensor's values, and every engine compiles one fixed graph. No engine can run "
    "it. Use torch.where, or multiply by a mask."
)
# Where a tensor is kept is the engine's concern.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class Converter:
    def __init__(self, wrapper: Any, program: Any, length: int | None = None) -> None:
        """`length` is that of a text's rows, if the program leaves it open."""
        self._program, self.constants = program, dict[str, Any]()
        module, self._training = getattr(wrapper, ROOT), wrapper.training
        self._paths = {
            id(x): path for path, x in chain(module.named_parameters(), module.named_buffers())
        }
        self._tensors = dict(wrapper.named_parameters(remove_duplicate=False))
        self._tensors |= dict(wrapper.named_buffers(remove_duplicate=False))
        self._inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        (self._input,) = (
            node
            for node in program.graph.find_nodes(op="placeholder")
            if self._inputs[node.name].kind is InputKind.USER_INPUT
        )
        batch, *shape = self._input.meta["val"].shape
        self._batch, self._fixed = batch.node.expr, {shape[0].node.expr: length} if length else {}
        self._lengths: dict[Any, Any] = {}
        self._examples = Examples([{"batch": [1, 0]}, *self._argument(shape)])

    def graph(self) -> dict[str, Any]:
        results = self._program.graph.output_node().args[0]
        output, updates, needed = None, {}, set()
        for spec, result in zip(self._program.graph_signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                output = result.name
            elif spec.kind is OutputKind.BUFFER_MUTATION:
                updates[self._path(spec.target)] = result.name
            elif spec.kind is OutputKind.PARAMETER_MUTATION:
                raise InputError(f"model: {place(*_where(result))} {CHANGES_A_PARAMETER}")
            else:
                continue
            needed.add(result)
        for node in reversed(self._program.graph.nodes):
            if node in needed:
                needed.update(x for x in node.all_input_nodes if _is_needed_by_its_users(x))
        nodes = [
            self._node(node)._asdict()
            for node in self._program.graph.nodes
            if node in needed and node is not self._input
        ]
        return {"nodes": nodes, "output": output, "updates": updates}

    def _path(self, target: str) -> str:
        """Tied tensors have one path. Any other tensor of the module is named by its content."""
        tensor = self._tensors.get(target, self._program.constants.get(target))
        if path := self._paths.get(id(tensor)):
            return str(path)
        value = tensor.detach().numpy()
        digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        self.constants[path := f"constant:{digest.hexdigest()[:16]}"] = value
        return path

    def _node(self, traced: Any) -> Node:
        value, where = traced.meta.get("val"), _where(traced)
        name, args, named = self._call(traced, place(*where))
        single = isinstance(value, torch.Tensor)
        dtype = str(value.dtype).removeprefix("torch.") if single else None
        try:
            shape = self._argument(list((value if single else value[0]).shape))
            args = {key: self._argument(each) for key, each in args.items()}
            named = {key: self._argument(each) for key, each in named.items()}
        except ValueError:
            raise by_size(name, place(*where)) from None
        if name == "squeeze.dims":  # on a device with one example, it would drop the batch's axis
            name, args = "view.default", {"self": args["self"], "size": shape}
        if name == "upsample_nearest2d.vec" and args["scale_factors"]:
            # At these ratios PyTorch's gradient ignores the factor, as do some of its kernels.
            pairs = zip(traced.args[0].meta["val"].shape[2:], shape[2:], strict=True)
            ratios = zip((new / old for old, new in pairs), args["scale_factors"], strict=True)
            args["scale_factors"] = [ratio if ratio in (1, 2) else f for ratio, f in ratios]
        node = Node(traced.name, name, list(args.values()), named, dtype, shape, *where)
        if is_random(node) and not self._training:
            raise InputError(
                f"model: {node.place} draws numbers with aten.{name} outside training too, and "
                "predictions are not random on any engine. Draw them only if self.training."
            )
        return self._examples.followed(node, args | named)

    def _call(self, node: Any, where: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The operation; every positional argument, with defaults; the keywords that were given."""
        if node.op == "placeholder":
            return "state", {"path": self._path(self._inputs[node.name].target)}, {}
        if node.target is operator.getitem:
            return "getitem", dict(zip(("of", "at"), node.args, strict=True)), {}
        name = str(node.target).removeprefix("aten.")
        if not isinstance(node.target, torch._ops.OpOverload):
            raise InputError(f"model: {name} in {where} {BY_VALUE}")
        if node.target.namespace != "aten":
            raise InputError(
                f"model: {where} uses {name}, which is not one of PyTorch's own operations. No "
                "engine can run it."
            )
        if free_unbacked_symbols(node.meta.get("val")):
            raise InputError(f"model: what aten.{name} gives in {where} {BY_VALUE}")
        if torch.Tag.nondeterministic_seeded in node.target.tags and name not in RANDOM:
            raise InputError(
                f"model: {where} draws numbers with aten.{name}, which meshrun cannot draw for "
                "each example. No engine can run it. Dropout, bernoulli, rand and randn work."
            )
        if name == "as_strided.default":
            return _unstrided(node, where)
        if name == "slice.Tensor" and _shape(node) == _shape(node.args[0]):
            return "alias.default", {"self": node.args[0]}, {}
        args, named = {}, {}
        for at, each in enumerate(node.target._schema.arguments):
            value = node.kwargs.get(each.name, each.default_value)
            value = node.args[at] if at < len(node.args) else value
            is_length = "int" in str(each.type) or name.startswith("arange")
            if isinstance(value, torch.fx.Node) and _is_symbol(value) and not is_length:
                raise by_size(name, where)
            if not each.kwarg_only:
                args[each.name] = value
            elif each.name in node.kwargs.keys() - _IGNORED:
                named[each.name] = value
        return name, args, named

    def _argument(self, value: Any) -> Any:
        match value:
            case list() | tuple():
                return list(map(self._argument, value))
            case torch.fx.Node() if _is_symbol(value):
                return self._argument(value.meta["val"])
            case torch.fx.Node():
                return {"node": INPUT if value is self._input else value.name}
            case torch.SymInt():
                return self._length(value.node.expr)
            case torch.SymFloat() | torch.SymBool():
                raise ValueError(value)
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case complex():
                return {"complex": [value.real, value.imag]}
        return value

    def _length(self, length: Any) -> Any:
        """A length is a whole number, or a multiple of the batch size and a whole number."""
        if length not in self._lengths:
            of_batch = length.subs(self._fixed)
            at = {size: int(of_batch.subs(self._batch, size)) for size in (2, 3, 4, 7, 1000)}
            times = at[3] - at[2]
            if any(found != at[2] + times * (size - 2) for size, found in at.items()):
                raise ValueError(length)
            self._lengths[length] = {"batch": [times, at[2] - 2 * times]} if times else at[2]
        return self._lengths[length]


def _is_symbol(node: Any) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLS)


def _shape(node: Any) -> str:
    """Comparing symbolic lengths would constrain them."""
    return str(node.meta["val"].shape)


def _is_needed_by_its_users(node: Any) -> bool:
    """A length is written into the nodes that use it, unless it came from a tensor's values."""
    if node.op == "get_attr":  # a branch of torch.cond, which is refused itself
        return False
    return not _is_symbol(node) or bool(free_unbacked_symbols(node.meta["val"]))


def _where(node: Any) -> tuple[str, str]:
    stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = next((path for path in reversed(stack) if path.startswith(ROOT)), "")
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return module[len(ROOT) + 1 :], last_line(lines)


def _unstrided(node: Any, where: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """PyTorch's pooling restates a tensor's strides, which changes none of its elements."""

    def form(x: Any) -> str:
        steps = [(n, step) for n, step in zip(x.shape, x.stride(), strict=True) if str(n) != "1"]
        return str((x.shape, steps, x.storage_offset()))

    if form(node.meta["val"]) != form(node.args[0].meta["val"]):
        raise InputError(
            f"model: aten.as_strided.default in {where} reads a tensor's memory, which each "
            "engine lays out in its own way. No engine can run it. Use unfold, or indexing."
        )
    return "alias.default", {"self": node.args[0]}, {}
