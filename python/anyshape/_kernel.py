"""`kernel`, which gives the source of a Python function to the compiler of hand-written kernels."""

from __future__ import annotations

import ast
import inspect
import numbers
import types
from collections.abc import Callable
from typing import Any

from . import _native, script
from ._errors import ModelError
from ._jit import jit
from ._operators import NamedKernel
from ._tracing import call


class _Resolver(ast.NodeTransformer):
    """Replaces each name from outside the function by its number, or by the builtin that it is."""

    def __init__(self, function: Any) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        self.outer = {**function.__globals__, **{name: it.cell_contents for name, it in cells}}
        for name in function.__code__.co_varnames:
            self.outer.pop(name, None)

    def find(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and isinstance(
            module := self.find(node.value), types.ModuleType
        ):
            return getattr(module, node.attr, None)
        return self.outer.get(node.id) if isinstance(node, ast.Name) else None

    def visit(self, node: ast.AST) -> Any:
        found = self.find(node)
        if isinstance(found, script._Builtin):
            return ast.Name(found.name)
        if isinstance(found, numbers.Real):
            number = (
                found
                if isinstance(found, bool)
                else int(found)
                if isinstance(found, numbers.Integral)
                else float(found)
            )
            return ast.Name(f"({number!r})")
        return self.generic_visit(node)


def _add_source(lines: list[str], function: Any) -> None:
    """Appends the function without its decorators, annotations and docstring, on its file's line numbers."""
    try:
        text, first = inspect.getsourcelines(function)
    except (OSError, TypeError) as error:
        raise ModelError(
            f"a kernel needs its function's source, or must be text: {error}"
        ) from None
    # A block around it makes an indented function valid.
    is_nested = text[0][0].isspace()
    definition: Any = ast.parse("if 1:\n" * is_nested + "".join(text)).body[0]
    definition, resolver = definition.body[0] if is_nested else definition, _Resolver(function)
    if not isinstance(definition, ast.FunctionDef):
        raise ModelError("a kernel is written with `def`")

    def add(node: Any, depth: int, code: str) -> None:
        lines.extend([""] * (first + node.lineno - is_nested - 2 - len(lines)))
        lines.append("    " * depth + code)

    def block(body: list[Any], depth: int) -> None:
        for node in body:
            if isinstance(node, ast.For | ast.If):
                test = ast.unparse(
                    resolver.visit(node.test if isinstance(node, ast.If) else node.iter)
                )
                add(
                    node,
                    depth,
                    f"if {test}:"
                    if isinstance(node, ast.If)
                    else f"for {ast.unparse(node.target)} in {test}:",
                )
                block(node.body, depth + 1)
                if node.orelse:
                    # Python keeps no line for an `else`, and an `elif` has none of its own.
                    is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
                    start = len(lines)
                    lines.extend([] if is_elif else ["    " * depth + "else:"])
                    block(node.orelse, depth + (not is_elif))
                    if is_elif:
                        at = next(at for at in range(start, len(lines)) if lines[at])
                        lines[at] = lines[at].replace("if", "elif", 1)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                add(node, depth, ast.unparse(resolver.visit(node)))

    add(
        definition,
        0,
        f"def {definition.name}({', '.join(inspect.signature(function).parameters)}):",
    )
    block(definition.body, 1)


class Kernel:
    """A hand-written kernel. Experimental: its language may change.

    Within `anyshape.jit`, a call adds it to the program. Elsewhere, a call runs it on arrays.
    """

    def __init__(self, signature: str, source: str) -> None:
        self.signature, self.source = signature, source
        self._native = _native.Kernel(signature, source)
        self._jitted = jit(lambda *inputs: _unpacked(call("launch", signature, source, inputs)))

    def __call__(self, *inputs: Any) -> Any:
        """Returns the output, or a tuple if there are several."""
        return self._jitted(*inputs)

    def interpret(self, *inputs: Any) -> Any:
        """Runs it in an interpreter that checks every access, and finds races and unwritten outputs."""
        return _unpacked(self._native.interpret([*inputs]))

    def on_gpu(self, function: Callable[..., Any]) -> Kernel:
        """Returns a kernel that also has this function over `blocks`, which a GPU runs instead."""
        lines = self.source.splitlines()
        _add_source(lines, function)
        return Kernel(self.signature, "\n".join(lines))

    def as_operator(self, name: str) -> NamedKernel:
        """The ONNX operator of this domain and name, as in `com.example.Scan`, for `ops=`."""
        return NamedKernel(name, self.signature, self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.signature, self.source)


def _unpacked(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def kernel(signature: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Compiles a function that is written with the names of `anyshape.script`. Experimental.

    `signature` is as in `f32[m, k], f32[k, n] -> f32[m, n]`, and the function has a parameter for
    each input and then for each output. Numbers from around the function are read now.
    """

    def compiled(function: Callable[..., Any]) -> Kernel:
        lines: list[str] = []
        _add_source(lines, function)
        return Kernel(signature, "\n".join(lines))

    return compiled
