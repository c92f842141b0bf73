"""Lowers the nodes of a functional ATen graph through the builder."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.dlpack import to_dlpack

from .. import numpy as xp
from .._errors import ModelError, UnsupportedError
from .._tracing import Array, Trace, call
from ._sizes import SYMBOLIC, bounds, expression, translate

aten = torch.ops.aten

TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALVES = ("f16", "bf16")

# Each function takes a `Result`, and then every argument of the operator's schema in order.
OPERATORS: dict[Any, Callable[..., Any]] = {}


class Refused(UnsupportedError):
    """A node cannot be lowered."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{origin(node)}: {reason}")
        self.node, self.reason = node, reason


def origin(node: Node) -> str:
    """A node's name in errors and profiles, after the path of the module that it is in."""
    path, _ = next(
        reversed(node.meta.get("nn_module_stack", {"": ("", None)}).values()), ("", None)
    )
    return f"{path.removeprefix('L[').partition('.')[2] if path.startswith('L[') else path}/{node.name}".lstrip(
        "/"
    )


def tensors_of(node: Node) -> list[Any]:
    """The fake tensors that describe the node's results."""
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    return [it for it in values if isinstance(it, torch.Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def obstacle(node: Node) -> str | None:
    """Why the node cannot be lowered, as far as its operator and its types tell."""
    if node.target not in OPERATORS:
        return "anyshape lacks the operator"
    for tensor in (it for each in [node, *node.all_input_nodes] for it in tensors_of(each)):
        if tensor.dtype not in TYPES or tensor.layout != torch.strided:
            return f"it has a tensor of {tensor.layout if tensor.dtype in TYPES else tensor.dtype}"
    return None


def capsule(tensor: Any) -> Any:
    """The tensor's elements in C order, for DLPack. It copies only if they are in another."""
    return to_dlpack(tensor.resolve_neg().contiguous())


def constant(tensor: Any) -> Any:
    return call("constant", capsule(tensor.cpu()))


def cast(x: Any, dtype: str) -> Any:
    """An array or a number as an array of this type. An integer wraps, as in PyTorch."""
    if isinstance(x, Array):
        return call("astype", x, dtype)
    if type(x) is int and dtype[0] in "iu" and -(2**63) <= x < 2**63:
        return call("astype", call("full", [], x, "i64"), dtype)
    return call("full", [], x, dtype)


@dataclass
class Result:
    """What PyTorch has inferred of a node's first result."""

    lowering: Lowering
    node: Node

    @property
    def dtype(self) -> str:
        return TYPES[tensors_of(self.node)[0].dtype]

    @property
    def wide(self) -> str:
        """The type to compute in. As in PyTorch, that is `f32` for f16 and bf16."""
        return "f32" if self.dtype in HALVES else self.dtype

    @property
    def shape(self) -> list[Any]:
        return [*map(self.lowering.number, tensors_of(self.node)[0].shape)]

    def fixed(self, *positions: int) -> Any:
        """These arguments with no symbolic integers, on whose values Dynamo then guards."""

        def fix(node: Node) -> int:
            value = int(node.meta["val"])
            xp.require(self.lowering.value(node) == value)
            return value

        return map_arg([self.node.args[at] for at in positions], fix)


class Lowering:
    """The values of nodes in one program. A node is lowered when it is first asked for."""

    def __init__(
        self, trace: Trace, sources: dict[Any, Node], *, owns_inputs: bool = False
    ) -> None:
        self.trace, self.sources = trace, dict(sources)
        # Whether the inputs are known to be dense and to have no other elements in their storage.
        self.owns_inputs = owns_inputs
        self.values: dict[Node, Any] = {}
        self.sizes: dict[Any, Any] = {}
        self._declared: dict[Any, tuple[Any, Any]] = {}

    def input(self, node: Node, name: str, order: list[int] | None = None) -> None:
        """Declares a tensor, whose axes come in this `order`."""
        tensor = node.meta["val"]
        order = [*range(tensor.dim())] if order is None else order
        sizes = [tensor.size(axis) for axis in order]
        shape = []
        for axis, expr in enumerate(map(expression, sizes)):
            if not expr.is_Integer:
                self._declared.setdefault(expr, (sizes[axis], f"{name}_{axis}"))
            shape.append(int(expr) if expr.is_Integer else self._declared[expr][1])
        x = call("input", name, TYPES[tensor.dtype], shape)
        self.sizes |= dict(zip(map(expression, sizes), x.shape))
        self.values[node] = x.transpose(sorted(range(len(order)), key=order.__getitem__))

    def relate_sizes(self) -> dict[str, tuple[int | None, int | None]]:
        """Requires the formulas among the inputs' sizes. Returns the range of each by its name."""
        for expr in (it for it in self._declared if not it.is_Symbol):
            unknown = [it for it in expr.free_symbols if it not in self.sizes]
            if len(unknown) == 1 and (step := expr.coeff(unknown[0])).is_Integer and step > 0:
                rest = expr - step * unknown[0]
                if not rest.has(unknown[0]):
                    offset = translate(rest, self.sizes.get)
                    self.sizes[unknown.pop()] = (self.sizes[expr] - offset) // int(step)
            if not unknown:
                # Without the formula the size is only less known.
                with contextlib.suppress(UnsupportedError):
                    formula = translate(expr, {it: self.sizes[it] for it in expr.free_symbols}.get)
                    xp.require(self.sizes[expr] == formula)
        return {name: bounds(size) for size, name in self._declared.values()}

    def require_range(self, size: Any, number: Any) -> None:
        """Takes over the bounds that PyTorch's guards have put on `number`."""
        lower, upper = bounds(number)
        xp.require((lower is None or size >= lower) & (upper is None or size <= upper))

    def number(self, number: Any) -> Any:
        return translate(number.node.expr, self._known) if isinstance(number, SYMBOLIC) else number

    def _known(self, expr: Any) -> Any:
        if expr not in self.sizes and expr in self.sources:
            # The source may be the size of the very node that asks, which must then work it out.
            source = self.sources.pop(expr)
            self.sizes[expr] = self.values[source] if source in self.values else self._apply(source)
        return self.sizes.get(expr)

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._lower(node)
        return self.values[node]

    def run(self, module: Any, operands: Iterable[Any]) -> Any:
        """Lowers the body of a higher-order operator."""
        inner = Lowering(self.trace, symbol_sources(module.graph.nodes) | self.sources)
        inner.sizes = dict(self.sizes)
        inner.values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        *nodes, output = module.graph.nodes
        try:
            for node in nodes:
                inner.value(node)
        except Refused as error:
            raise UnsupportedError(f"in its body, {error.node.target}: {error.reason}") from None
        return map_arg(output.args[0], inner.value)

    def _lower(self, node: Node) -> Any:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return constant(held) if isinstance(held, torch.Tensor) else held
        if is_number(node):
            return self.number(node.meta["val"])
        if node.target is operator.getitem:
            whole = node.all_input_nodes[0]
            if (part := self.value(whole)[node.args[1]]) is None:
                raise Refused(whole, f"its result {node.args[1]} is used")
            return part
        if reason := obstacle(node):
            raise Refused(node, reason)
        try:
            return self._checked(self._apply(node), node.meta.get("val"))
        except Refused:
            raise
        except ModelError as error:
            raise Refused(node, str(error).removeprefix(f"{origin(node)}: ")) from None

    def _apply(self, node: Node) -> Any:
        if node.target not in OPERATORS:
            raise UnsupportedError(f"it needs the number {node.name}")
        args, named = map_arg(node.args, self.value), map_arg(node.kwargs, self.value)
        rest = node.target._schema.arguments[len(args) :] if hasattr(node.target, "_schema") else []
        self.trace.place = origin(node)
        args = (*args, *(named.get(it.name, it.default_value) for it in rest))
        return OPERATORS[node.target](Result(self, node), *args)

    def _checked(self, result: Any, fake: Any) -> Any:
        """Gives `result` the type that PyTorch inferred, and learns our form of each of its sizes."""
        if isinstance(fake, tuple | list):
            return [self._checked(*pair) for pair in zip(result, fake, strict=True)]
        if result is None or not isinstance(fake, torch.Tensor):
            return result
        dtype, shape = TYPES[fake.dtype], result.shape
        differs = (type(a) is type(b) is int and a != b for a, b in zip(shape, fake.shape))
        if len(shape) != fake.dim() or any(differs):
            raise UnsupportedError(f"it gives {result!r}, and not the shape {[*fake.shape]}")
        for size, theirs in zip(shape, fake.shape):
            if not isinstance(theirs, int):
                self.sizes.setdefault(theirs.node.expr, size)
        is_widened = dtype in HALVES and call("dtype", result) == "f32"
        return call("demote" if is_widened else "astype", result, dtype)


def symbol_sources(nodes: Iterable[Node]) -> dict[Any, Node]:
    """For each symbol, the first node whose value it is."""
    sources: dict[Any, Node] = {}
    for node in filter(is_number, nodes):
        expr = expression(node.meta["val"])
        # A bool from data is `Eq(symbol, 1)`.
        if (
            isinstance(expr, sympy.Symbol)
            or node.target is aten._local_scalar_dense.default
            and expr.free_symbols
        ):
            sources.setdefault(expr, node)
    return sources
