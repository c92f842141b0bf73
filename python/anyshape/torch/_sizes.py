"""Translates PyTorch's symbolic numbers to ours, and reads layouts from its symbolic strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from .. import numpy as xp
from .._errors import UnsupportedError
from .._tracing import Array, Condition, Dim, call

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(number: Any) -> Any:
    """A number, symbolic or not, as SymPy's."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _real(x: Any) -> Any:
    return call("full", [], x, "f64") if isinstance(x, Dim | Condition | int | float) else x


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x if isinstance(x, Dim | int) else rounding(_real(x)).astype("int64").to_dim()


def _all(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def combine(a: Any, b: Any) -> Any:
        is_real = isinstance(a, float | Array) or isinstance(b, float | Array)
        return function(_real(a), _real(b)) if is_real else function(a, b)

    return lambda *args: functools.reduce(combine, args)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent >= 0:
        return math.prod([base] * exponent)
    return xp.power(_real(base), _real(exponent))


def indicator(condition: Any) -> Any:
    """1 where a condition on sizes holds, else 0."""
    return call("dim_map", "add", condition, 0)


def _piecewise(first: Any, *rest: Any) -> Any:
    value, holds = first
    if not rest:
        return value
    other = _piecewise(*rest)
    if all(isinstance(it, int | Dim | Condition) for it in (value, holds, other)):
        return other + (value - other) * indicator(holds)
    return xp.where(holds, _real(value), _real(other))


# By the names of the classes of SymPy and of `torch.utils._sympy.functions`. Floats are `f64` scalars.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _all(xp.add),
    "Mul": _all(xp.multiply),
    "Max": _all(xp.maximum),
    "Min": _all(xp.minimum),
    "And": _all(xp.logical_and),
    "Or": _all(xp.logical_or),
    "Not": xp.logical_not,
    "Equality": _all(xp.equal),
    "Unequality": _all(xp.not_equal),
    "StrictLessThan": _all(xp.less),
    "LessThan": _all(xp.less_equal),
    "StrictGreaterThan": _all(xp.greater),
    "GreaterThan": _all(xp.greater_equal),
    "Abs": lambda x: xp.maximum(x, -x),
    "Piecewise": _piecewise,
    "ExprCondPair": lambda *pair: pair,
    "Identity": lambda x: x,
    "CeilDiv": lambda a, b: -(-a // b),
    "ToFloat": _real,
    "TruncToFloat": lambda x: xp.trunc(_real(x)),
    "TruncToInt": _whole(xp.trunc),
    "RoundToInt": _whole(xp.rint),
    "OpaqueUnaryFn_sqrt": lambda x: xp.sqrt(_real(x)),
    "OpaqueUnaryFn_log": lambda x: xp.log(_real(x)),
    **dict.fromkeys(["FloorToInt", "floor"], _whole(xp.floor)),
    **dict.fromkeys(["CeilToInt", "ceiling"], _whole(xp.ceil)),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], xp.floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], xp.remainder),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], lambda a, b: _real(a) / _real(b)),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], _power),
}


def translate(expr: Any, known: Callable[[Any], Any]) -> Any:
    """`expr` as a number, a size, a condition or a scalar. `known` gives a part's value, or `None`."""
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if (found := known(expr)) is not None:
        return found
    if type(expr).__name__ not in _FUNCTIONS:
        raise UnsupportedError(f"it needs the symbolic number {expr}")
    return _FUNCTIONS[type(expr).__name__](*(translate(part, known) for part in expr.args))


def as_function(expr: Any, symbols: list[Any]) -> Any:
    """`expr` as a Python function of the values of `symbols`."""
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expr)}"
    function = eval(source, {"__name__": __name__, "math": math, "torch": torch})
    # FX needs a function to have a name and a module.
    function.__name__ = "size"
    return function


def bounds(number: Any) -> tuple[int | None, int | None]:
    """The least and the greatest value that PyTorch's guards allow. `None` is an open end."""
    found = number.node.shape_env.bound_sympy(number.node.expr)
    lower, upper = (
        int(end) if isinstance(end, sympy.Integer) and abs(end) < 2**62 else None
        for end in (found.lower, found.upper)
    )
    return lower, upper


def _typical(number: Any) -> int:
    """A size or a stride with every symbol large, where the sample's sizes of 1 would hide an order."""
    if isinstance(number, int):
        return number
    expr = expression(number)
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(1009))))


def memory_order(tensor: Any) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those of size 1 keep their places."""
    order = [*range(tensor.dim())]
    wide = [axis for axis in order if _typical(tensor.size(axis)) > 1]
    strides = {axis: _typical(tensor.stride(axis)) for axis in wide}
    if all(strides.values()):
        for place, axis in zip(wide, sorted(wide, key=lambda axis: -strides[axis])):
            order[place] = axis
    return order


def is_dense(tensor: Any) -> bool:
    """Whether the elements fill their memory from its start, in some order of the axes."""
    step = 1
    for axis in reversed(memory_order(tensor)):
        size = _typical(tensor.size(axis))
        if size > 1 and _typical(tensor.stride(axis)) != step:
            return False
        step *= size
    return _typical(tensor.storage_offset()) == 0
