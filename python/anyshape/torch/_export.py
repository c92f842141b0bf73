"""Reads the programs of `torch.export`, with their ranges as declared dims."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _native
from .._errors import FileError, UnsupportedError
from .._tracing import Trace, call
from . import _decompositions
from ._lowering import Lowering, Refused, constant, is_number, obstacle, symbol_sources
from ._sizes import expression


def read(source: ExportedProgram | str) -> tuple[_native.Source, dict[str, tuple[int, int]]]:
    """Lowers a program or a `.pt2` file. Also returns the range of each size that has one."""
    if isinstance(source, str):
        try:
            source = torch.export.load(source)
        except Exception as error:
            raise FileError(f"cannot read `{source}`: {error}") from error
    rules = torch.export.default_decompositions().materialize()
    program = source.run_decompositions(
        _decompositions.without_ours(rules) | _decompositions.table()
    )
    calls = [
        it
        for it in program.graph.nodes
        if isinstance(it.target, torch._ops.OperatorBase) and not is_number(it)
    ]
    if lacked := sorted({f"{it.target}: {obstacle(it)}" for it in calls if obstacle(it)}):
        raise UnsupportedError("\n  ".join(["the program cannot be compiled whole", *lacked]))
    with Trace() as trace:
        trace.place = "inputs"
        lowering = Lowering(trace, symbol_sources(program.graph.nodes), owns_inputs=True)
        ranges = _declare(program, lowering)
        try:
            for node in calls:
                lowering.value(node)
            outputs = [(name, _as_array(lowering, result)) for name, result in _outputs(program)]
        except Refused as error:
            raise UnsupportedError(f"{error.node.target} cannot be compiled, at {error}") from None
        return trace.builder.finish(outputs), ranges


def _as_array(lowering: Lowering, result: Any) -> Any:
    return call("constant", lowering.value(result) if isinstance(result, Node) else result)


def _declare(program: ExportedProgram, lowering: Lowering) -> dict[str, tuple[int, int]]:
    """Adds the inputs and the weights. A buffer that the program updates is an input."""
    signature = program.graph_signature
    updated = {it.target for it in signature.output_specs if it.kind != OutputKind.USER_OUTPUT}
    held, numbers = {**program.state_dict, **program.constants}, []
    for spec, node in zip(
        signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    ):
        fake = node.meta.get("val")
        if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise UnsupportedError(f"`{node.name}` is an object or an effect, and not a tensor")
        if spec.kind != InputKind.USER_INPUT and spec.target not in updated:
            if node.users:
                lowering.values[node] = constant(held[spec.target])
        elif isinstance(fake, torch.Tensor):
            lowering.input(node, spec.target or node.name)
        elif isinstance(fake, torch.SymInt):
            numbers.append((node, call("input", node.name, "i64", [])))
    ranges = lowering.relate_sizes()
    for node, scalar in numbers:
        size = lowering.sizes.setdefault(expression(node.meta["val"]), scalar.to_dim())
        call("require", size == scalar.to_dim())
    # Export assumes that a size is at least 2 while it traces, but its programs accept 1.
    return {
        name: (lower if lower and lower != 2 else int(lower == 2), upper or 2**63 - 1)
        for name, (lower, upper) in ranges.items()
    }


def _outputs(program: ExportedProgram) -> Iterator[tuple[str, Any]]:
    names = _names(program.call_spec.out_spec, "")
    for spec, result in zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    ):
        name = next(names) if spec.kind == OutputKind.USER_OUTPUT else f"{spec.target}.updated"
        if result is not None:
            yield name, result


def _names(tree: Any, path: str) -> Iterator[str]:
    """A name for each leaf of what the module returns: its keys and positions, as `jit` has them."""
    if tree.is_leaf():
        yield path or "output"
    keys = getattr(tree.context, "_fields", tree.context)
    has_keys = isinstance(keys, list | tuple) and all(isinstance(it, str) for it in keys)
    for at, child in enumerate(tree.children()):
        own = (
            f"{path}.{keys[at]}".lstrip(".")
            if has_keys and len(keys) == tree.num_children
            else f"{path or 'output'}.{at}"
        )
        yield from _names(child, own)
