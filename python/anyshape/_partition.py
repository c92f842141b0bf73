"""Partitions an ONNX graph into parts that alternate between anyshape and ONNX Runtime."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import onnx

from ._errors import ModelError


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _stored(graph: onnx.GraphProto) -> set[str]:
    dense = {tensor.name for tensor in graph.initializer}
    return dense | {tensor.values.name for tensor in graph.sparse_initializer}


def _reads(node: onnx.NodeProto) -> list[str]:
    """The values that a node reads: its inputs, and those that its subgraphs capture."""
    names = [name for name in node.input if name]
    for body in _bodies(node):
        own = _stored(body) | {it.name for it in body.input}
        own |= {name for inner in body.node for name in inner.output}
        used = [name for inner in body.node for name in _reads(inner)]
        names += [name for name in used + [it.name for it in body.output] if name not in own]
    return names


@dataclass
class Part:
    """A set of nodes, by position, that one engine runs in one call."""

    is_ours: bool
    nodes: list[int] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


class Graph:
    """An ONNX model that is ready to be partitioned. Each of its nodes has a unique name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.nodes = model, model.graph.node
        self.reads = [_reads(node) for node in self.nodes]
        self.makers = {name: n for n, node in enumerate(self.nodes) for name in node.output if name}
        # Each part that needs one of these gets a copy.
        self.constants = {n for n, node in enumerate(self.nodes) if node.op_type == "Constant"}
        self.stored = _stored(model.graph)
        self.owners = self._name_nodes()

    def _name_nodes(self) -> dict[str, set[int]]:
        """Names every node at any depth, and maps each name to the top-level nodes that run it."""
        functions = {(it.domain, it.name): it for it in self.model.functions}
        owners: dict[str, set[int]] = {}

        def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
            for node in nodes:
                yield node
                yield from within(inner for body in _bodies(node) for inner in body.node)

        for node in within([*self.nodes, *(it for f in functions.values() for it in f.node)]):
            name = node.name or f"{node.op_type}:{''.join(node.output[:1])}"
            node.name = f"{name}#{len(owners)}" if name in owners else name
            owners[node.name] = set()
        for position, outermost in enumerate(self.nodes):
            pending = [*within([outermost])]
            for node in pending:
                function = functions.get((node.domain, node.op_type))
                if function and position not in owners[node.name]:
                    pending += within(function.node)
                owners[node.name].add(position)
        return owners

    def touching(self, value: str) -> set[int]:
        """The nodes that produce or read a value."""
        readers = {n for n, names in enumerate(self.reads) if value in names}
        return readers | ({self.makers[value]} if value in self.makers else set())

    def _needed(self) -> list[int]:
        """The nodes that the outputs depend on, in topological order."""
        before: dict[int, set[int]] = {}
        pending = [self.makers[it.name] for it in self.model.graph.output if it.name in self.makers]
        for n in pending:
            if n not in before:
                before[n] = {self.makers[name] for name in self.reads[n] if name in self.makers}
                pending += before[n]
        try:
            return [*TopologicalSorter(before).static_order()]
        except CycleError:
            raise ModelError("the model's nodes form a cycle") from None

    def cut(self, theirs: Mapping[int, str]) -> list[Part]:
        """Partitions the graph. A node joins its engine's earliest part that has its operands."""
        results = [it.name for it in self.model.graph.output]
        levels: dict[int, int] = {}
        for n in self._needed():
            if n not in self.constants or self.nodes[n].output[0] in results:
                known = (levels.get(self.makers.get(name, -1), 0) for name in self.reads[n])
                level = max(known, default=0)
                levels[n] = level + (level % 2 != (n in theirs))
        parts = {level: Part(level % 2 == 0) for level in sorted(set(levels.values()))}
        for n, level in levels.items():
            parts[level].nodes.append(n)
        wanted = set(results)
        for part in reversed(parts.values()):
            read = dict.fromkeys(name for n in part.nodes for name in self.reads[n])
            part.outputs = [it for n in part.nodes for it in self.nodes[n].output if it in wanted]
            copied = {self.makers.get(name, -1) for name in read} & self.constants
            part.nodes[:0] = sorted(copied.difference(part.nodes))
            made = {name for n in part.nodes for name in self.nodes[n].output}
            part.inputs = [name for name in read if name not in made and name not in self.stored]
            wanted.update(part.inputs)
        return [*parts.values()]

    def extract(self, part: Part, types: Iterable[onnx.TypeProto]) -> bytes:
        """Extracts a part as a model whose inputs have these types."""
        whole, read = self.model.graph, {name for n in part.nodes for name in self.reads[n]}
        graph = onnx.GraphProto(
            name=whole.name,
            node=[self.nodes[n] for n in part.nodes],
            input=map(onnx.helper.make_value_info, part.inputs, types),
            output=[onnx.ValueInfoProto(name=name) for name in part.outputs],
            initializer=[it for it in whole.initializer if it.name in read],
            sparse_initializer=[it for it in whole.sparse_initializer if it.values.name in read],
        )
        model = onnx.ModelProto(
            # From version 4 on, an initializer need not be an input.
            ir_version=max(self.model.ir_version, 4),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=graph,
        )
        return bytes(model.SerializeToString())
