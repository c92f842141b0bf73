"""Splits an ATen graph into stages, which run in turn in PyTorch and in anyshape.

Views and symbolic numbers belong to no stage: each side works out those that it needs. So only
tensors that own their memory cross, and PyTorch makes the views that the caller sees, with the
strides and aliases of eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._tracing import Trace, call
from ._lowering import (
    Lowering,
    Refused,
    constant,
    is_number,
    is_view,
    obstacle,
    symbol_sources,
    tensors_of,
)
from ._sizes import as_function, expression, is_dense, memory_order


@dataclass
class Stage:
    """The nodes of one program, with the nodes that it is given and that it returns."""

    sources: dict[Any, Node]
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)

    def lower(self, constants: dict[Node, Any]) -> tuple[Any, list[Node]]:
        """Returns the program with these inputs compiled in, and the inputs that it takes."""
        with Trace() as trace:
            trace.place = "inputs"
            lowering = Lowering(trace, self.sources)
            tensors = [it for it in self.inputs if not is_number(it) and it not in constants]
            for node in tensors:
                lowering.input(node, node.name, memory_order(node.meta["val"]))
            lowering.relate_sizes()
            for node, tensor in constants.items():
                lowering.values[node] = constant(tensor)
                sizes = zip(map(expression, node.meta["val"].shape), tensor.shape)
                lowering.sizes |= dict(sizes)
            numbers = [it for it in self.inputs if is_number(it)]
            numbers = [it for it in numbers if expression(it.meta["val"]) not in lowering.sizes]
            is_real = [isinstance(it.meta["val"], torch.SymFloat) for it in numbers]
            given = [
                call("input", it.name, "f64" if real else "i64", [])
                for it, real in zip(numbers, is_real)
            ]
            for node, real, scalar in zip(numbers, is_real, given):
                lowering.sizes[expression(node.meta["val"])] = scalar if real else scalar.to_dim()
            for size in (it for node in self.inputs for it in _integers(node.meta["val"])):
                lowering.require_range(lowering.number(size), size)
            for node in self.nodes:
                lowering.value(node)
            outputs = [
                (it.name, lowering.value(it).transpose(memory_order(it.meta["val"])))
                for it in self.outputs
            ]
            return trace.builder.finish(outputs), tensors + numbers


def _integers(fake: Any) -> list[Any]:
    numbers = fake.shape if isinstance(fake, torch.Tensor) else [fake]
    return [it for it in numbers if isinstance(it, torch.SymInt)]


def _reason(node: Node, has_strided_views: bool) -> str | None:
    """Why PyTorch must run this node, as far as that shows without lowering it."""
    tensors = [it for each in [node, *node.all_input_nodes] for it in tensors_of(each)]
    if any(it.device.type != "cpu" for it in tensors):
        return "its tensors are not on the CPU"
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_random and node.target is not torch.ops.aten.scaled_dot_product_attention.default:
        return "it draws from PyTorch's random generator"
    if has_strided_views and not is_view(node) and not all(map(is_dense, tensors_of(node))):
        return "its result has gaps that `as_strided` may see"
    return obstacle(node)


class Partition:
    """The stages of a graph. Those with odd numbers are ours."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.nodes = module, [*module.graph.nodes]
        self.sources = symbol_sources(self.nodes)
        self.calls = [
            node
            for node in self.nodes
            if node.op == "call_function"
            and node.target is not operator.getitem
            and not is_number(node)
            and not self._checks_a_layout(node)
        ]
        has_strided_views = any("as_strided" in str(node.target) for node in self.calls)
        reasons = ((node, _reason(node, has_strided_views)) for node in self.calls)
        # The nodes that PyTorch runs, each with the reason.
        self.refused = {node: reason for node, reason in reasons if reason}
        self.stages: dict[int, Stage] = {}
        while True:
            self._assign()
            try:
                for stage in self.stages.values():
                    stage.lower({})
                return
            except Refused as error:
                self.refused[error.node] = error.reason

    def _checks_a_layout(self, node: Node) -> bool:
        """Whether the node asserts the range of a view's offset or stride, which cannot fail."""
        if node.target is not torch.ops.aten._assert_scalar.default or not node.all_input_nodes:
            return False
        layouts = torch.ops.aten.sym_storage_offset.default, torch.ops.aten.sym_stride.int
        sources = self._symbols(node.all_input_nodes[0]) or [node]
        return all(it.target in layouts for it in sources)

    def _whole(self, node: Node) -> Node:
        return self._whole(node.all_input_nodes[0]) if node.target is operator.getitem else node

    def _is_shared(self, node: Node) -> bool:
        if node.op == "placeholder":
            return self._symbols(node) is not None
        if self._whole(node) in self.refused:
            return False
        return node.op == "get_attr" or is_number(node) or is_view(node)

    def _symbols(self, node: Node) -> list[Node] | None:
        """The nodes that give a number's symbols their values, if it is a formula of such nodes."""
        if not is_number(node) or self.sources.get(expr := expression(node.meta["val"])) is node:
            return None
        parts = [expr] if expr in self.sources else sorted(expr.free_symbols, key=str)
        found = [*map(self.sources.get, parts)]
        is_known = (it and (it.op == "placeholder" or it < node) for it in found)
        return [*filter(None, found)] if all(is_known) else None

    def _reads(self, node: Node) -> list[Node]:
        symbols = self._symbols(node)
        return node.all_input_nodes if symbols is None else symbols

    def _needs(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """The nodes that are not shared among `nodes`, or behind them."""
        found: dict[Node, None] = {}
        pending, seen = [*nodes][::-1], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if self._is_shared(node):
                    pending += self._reads(node)[::-1]
                else:
                    found[node] = None
        return found

    def _assign(self) -> None:
        self.numbers = dict.fromkeys(self.module.graph.find_nodes(op="placeholder"), 0)
        self.stages, latest, calls = {}, 0, set(self.calls)
        for node in self.nodes:
            number = max((self.numbers[it] for it in self._reads(node)), default=0)
            if node in self.refused or node.op == "output":
                # PyTorch's nodes keep their order, which random numbers depend on.
                number = latest = max(number + number % 2, latest)
            elif (
                self._whole(node) in calls
                and self._whole(node) not in self.refused
                and not self._is_shared(node)
            ):
                number |= 1
                self.stages.setdefault(number, Stage({})).nodes.append(node)
            self.numbers[node] = number

        crossing = self._needs(
            it for node in [*self.refused, self.nodes[-1]] for it in node.all_input_nodes
        )
        for number, stage in self.stages.items():
            needed = self._needs(it for node in stage.nodes for it in node.all_input_nodes)
            stage.inputs = [it for it in needed if self.numbers[it] != number]
            stage.sources = {
                expr: it
                for expr, it in self.sources.items()
                if self._is_shared(it) and self._needs([it]).keys() <= needed.keys()
            }
            crossing |= dict.fromkeys(stage.inputs)
        for stage in self.stages.values():
            stage.outputs = [it for it in stage.nodes if it in crossing]
            if not stage.outputs:
                # It has only assertions.
                self.refused |= {
                    it: "it checks PyTorch's results" for it in stage.nodes if self._whole(it) is it
                }
                return self._assign()

    def stitch(self, program: Callable[[Stage], Any]) -> GraphModule:
        """The graph in which a call of `program(stage).run` replaces each of our stages."""
        graph, values = Graph(), dict[Node, Any]()
        held: dict[str, Any] = {
            str(it.target): operator.attrgetter(it.target)(self.module)
            for it in self.module.graph.find_nodes(op="get_attr")
        }

        def value(node: Node) -> Any:
            if node not in values:
                symbols = self._symbols(node)
                if symbols is None or not isinstance(node.meta["val"], int | torch.SymInt):
                    values[node] = graph.node_copy(node, value)
                elif (expr := expression(node.meta["val"])) in self.sources:
                    values[node] = value(self.sources[expr])
                else:
                    # A size does not need the tensor that it was read from.
                    given = [expression(it.meta["val"]) for it in symbols]
                    size = as_function(expr, given)
                    values[node] = graph.call_function(size, tuple(map(value, symbols)))
            return values[node]

        for node in self.module.graph.find_nodes(op="placeholder"):
            values[node] = graph.node_copy(node)
        for number in range(max(self.numbers.values()) + 1):
            if stage := self.stages.get(number):
                held[f"stage_{number}"] = program(stage)
                run = graph.get_attr(f"stage_{number}")
                results = graph.call_method("run", (run, *map(value, stage.inputs)))
                for at, node in enumerate(stage.outputs):
                    values[node] = graph.call_function(operator.getitem, (results, at))
            for node in self.calls:
                if node in self.refused and self.numbers[node] == number:
                    value(node)
        graph.output(map_arg(self.nodes[-1].args[0], value))
        return GraphModule(held, graph)
