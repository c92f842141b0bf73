"""Traced values: the arrays, sizes and elements that a function sees while its program is built.

Each operation is one call of the Rust builder, which holds all the rules for shapes and types.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

import numpy as np

from . import _native
from ._arrays import numpy_type, our_name
from ._errors import ModelError

Size: TypeAlias = "int | Dim"
Axes: TypeAlias = int | Sequence[int] | None

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, np.__file__))
_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Trace:
    """A program under construction. Within `with`, traced operations add to it."""

    def __init__(self) -> None:
        self.builder = _native.Builder()
        # The origin of new nodes, for a front end that knows better than Python's stack.
        self.place: str | None = None

    def __enter__(self) -> Trace:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def is_tracing() -> bool:
    return _current.get() is not None


def _users_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def call(method: str, *args: Any) -> Any:
    """Calls a method of the builder for the program that is being traced."""
    trace = _current.get()
    if trace is None:
        raise ModelError("traced arrays exist only while `anyshape.jit` calls its function")
    return wrapped(trace.builder.apply(trace.place or _users_line(), method, args))


def wrapped(result: Any) -> Any:
    if isinstance(result, _native.Term):
        return _CLASSES[result.kind](result)
    return [wrapped(item) for item in result] if isinstance(result, list) else result


def type_name(dtype: Any) -> str:
    name = our_name(np.dtype(dtype))
    if name is None:
        raise ModelError(f"{np.dtype(dtype)} is not a supported element type")
    return name


def sizes(shape: Any) -> Any:
    """A shape as a sequence, from one or from a single size."""
    return shape if isinstance(shape, tuple | list) else (shape,)


def _axes(axis: Axes, keepdims: bool) -> tuple[Any, bool]:
    return None if axis is None else [*sizes(axis)], keepdims


_ON_SIZES = {"add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum"}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_ON_CONDITIONS = {
    **dict.fromkeys(["bitwise_and", "logical_and"], "both"),
    **dict.fromkeys(["bitwise_or", "logical_or"], "either"),
    **dict.fromkeys(["invert", "logical_not"], "negate"),
}


def elementwise(name: str, *operands: Any) -> Any:
    """Applies the function that NumPy calls `name` to arrays, sizes, conditions or elements."""
    kinds = set(map(type, operands))
    if kinds <= {int, Dim} and name in _ON_SIZES:
        return call("dim_map", name, *operands)
    if kinds <= {int, Dim} and name in _COMPARISONS:
        return call("dim_compare", name, *operands)
    if kinds <= {bool, Condition} and name in _ON_CONDITIONS:
        return call(_ON_CONDITIONS[name], *operands)
    if Expr in kinds or _in_compute.get() and not any(map(np.ndim, operands)):
        return call("map_elements", name, operands)
    if Float not in kinds:
        return call("map", name, operands)
    if kinds <= {Float, float, int}:
        result = call("map", name, operands)
        return result if name in _COMPARISONS else Float(result._term)
    typed = (it for it in operands if type(it) is not Float and hasattr(it, "dtype"))
    floats = [it.dtype for it in typed if type_name(it.dtype).startswith(("f", "bf"))]
    dtype = max(floats, key=lambda it: it.itemsize, default=np.float32)
    return call("map", name, [it.astype(dtype) if type(it) is Float else it for it in operands])


# Within `compute`, a size may be an index, so a function of sizes gives an element.
_in_compute = ContextVar("in_compute", default=False)


def for_elements(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """Adapts a user's function of indices to the builder's callbacks."""

    def element(indices: list[Any]) -> Any:
        token = _in_compute.set(True)
        try:
            return function(*wrapped(indices))
        finally:
            _in_compute.reset(token)

    return element


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: elementwise(name, self)


def _binary(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return lambda a, b: elementwise(name, a, b), lambda a, b: elementwise(name, b, a)


class Traced:
    """A value that exists only when the program runs. It has Python's operators."""

    __slots__ = ("_term",)

    def __init__(self, term: _native.Term) -> None:
        self._term = term

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("power")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("absolute"), _unary("invert")

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else elementwise("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else elementwise("not_equal", self, other)

    def __pos__(self) -> Any:
        return self

    @property
    def ndim(self) -> int:
        return 0

    def _refuse(self, use: str) -> NoReturn:
        raise ModelError(
            f"{_users_line()}: {self!r} has no value until the program runs, so {use}. Use `where` "
            "to choose between elements, `cond` to choose between branches, or `while_loop`"
        )

    def __bool__(self) -> bool:
        self._refuse("Python's `if`, `while`, `and`, `or` and `not` cannot test it")

    def __index__(self) -> int:
        self._refuse("it cannot be a Python number")

    def __array__(self, *_: Any, **__: Any) -> Any:
        self._refuse("it cannot be a NumPy array")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **named: Any) -> Any:
        if method != "__call__" or named:
            return NotImplemented
        return self.__array_function__(ufunc, (), args, named)

    def __array_function__(self, function: Any, _: Any, args: Any, named: Any) -> Any:
        ours = getattr(importlib.import_module("anyshape.numpy"), function.__name__, None)
        return NotImplemented if ours is None else ours(*args, **named)


class Dim(Traced):
    """An integer that is known only in a call: a size, or an index within `compute`."""

    __slots__ = ()

    def __neg__(self) -> Any:
        return self * -1

    def __repr__(self) -> str:
        return f"<size {call('show', self)}>" if is_tracing() else "<size>"


class Condition(Traced):
    """A comparison of sizes. Join them with `&`, `|` and `~`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<a condition on sizes>"


class Expr(Traced):
    """One element, within `compute`."""

    __slots__ = ()

    def astype(self, dtype: Any) -> Any:
        return call("cast_element", self, type_name(dtype))

    def __repr__(self) -> str:
        return "<an element>"


def _reduction(name: str) -> Callable[..., Array]:
    def reduce(self: Array, axis: Axes = None, *, keepdims: bool = False) -> Any:
        return call(name, self, _axes(axis, keepdims))

    return reduce


def _spread(name: str) -> Callable[..., Array]:
    def spread(self: Array, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        return call(name, self, _axes(axis, keepdims), ddof)

    return spread


def _along(name: str) -> Callable[..., Array]:
    def along(self: Array, axis: int | None = None) -> Any:
        return call(name, self.ravel(), 0) if axis is None else call(name, self, axis)

    return along


class Array(Traced):
    """An array within a traced function. It has NumPy's methods, and cannot be changed in place."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        """For each axis an `int`, or a `Dim` if the size may differ between calls."""
        return tuple(call("shape", self))

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(call("dtype", self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        count = 1
        for size in self.shape:
            count = count * size
        return count

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def at(self) -> _Places:
        """`x.at[i].set(v)` and `x.at[i].add(v)` give a changed copy."""
        return _Places(self, ())

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        is_element = _in_compute.get() and all(isinstance(it, int | Dim | Expr) for it in index)
        return call("at" if is_element else "get", self, index)

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        advice = "use `x = x.at[index].set(values)`"
        raise ModelError(f"{_users_line()}: a traced array cannot be changed in place; {advice}")

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __matmul__(self, other: Any) -> Any:
        return call("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return call("matmul", other, self)

    def __repr__(self) -> str:
        return f"<{call('describe', self)}>" if is_tracing() else "<a traced array>"

    def astype(self, dtype: Any) -> Any:
        return call("astype", self, type_name(dtype))

    def to_dim(self) -> Any:
        """Its one integer element as a size, which the program computes while it runs."""
        return call("to_dim", self)

    def reshape(self, *shape: Any) -> Any:
        return call("reshape", self, sizes(shape[0]) if len(shape) == 1 else shape)

    def ravel(self) -> Any:
        return self.reshape(self.size)

    flatten = ravel

    def transpose(self, *axes: Any) -> Any:
        rank, order = self.ndim, axes[0] if len(axes) == 1 else axes or None
        order = range(rank)[::-1] if order is None else sizes(order)
        return call(
            "transpose", self, [axis + rank if -rank <= axis < 0 else axis for axis in order]
        )

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        return call("swapaxes", self, axis1, axis2)

    def squeeze(self, axis: int) -> Any:
        return call("squeeze", self, axis)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else elementwise("maximum", self, min)
        return raised if max is None else elementwise("minimum", raised, max)

    def repeat(self, repeats: Size, axis: int | None = None) -> Any:
        return call("repeat", self.ravel() if axis is None else self, repeats, axis or 0)

    def take(self, indices: Any, axis: int | None = None) -> Any:
        return call("take", self.ravel() if axis is None else self, indices, axis or 0)

    def argsort(self, axis: int = -1) -> Any:
        return call("argsort", self, axis)

    def nonzero(self) -> tuple[Any, ...]:
        return tuple(call("nonzero", self))

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    max, min, all, any = _reduction("max"), _reduction("min"), _reduction("all"), _reduction("any")
    argmax, argmin = _reduction("argmax"), _reduction("argmin")
    var, std = _spread("var"), _spread("std")
    cumsum, cumprod = _along("cumsum"), _along("cumprod")


class Float(Array):
    """A Python float that was passed to a traced function. It takes the type of an array beside it."""

    __slots__ = ()


class _Places:
    """The elements of an array that `Array.at` picks."""

    def __init__(self, array: Array, index: tuple[Any, ...]) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> _Places:
        return _Places(self._array, index if isinstance(index, tuple) else (index,))

    def set(self, values: Any) -> Any:
        """A copy with these elements replaced. Where an index repeats, the last value stays."""
        return call("set", self._array, self._index, values)

    def add(self, values: Any) -> Any:
        """A copy with `values` added to these elements. A repeated index adds again."""
        return call("add_at", self._array, self._index, values)


class Generator:
    """A source of `float32` random arrays, which differ from one call of the program to the next."""

    def __init__(self, term: _native.Term) -> None:
        self._term = term

    def random(self, size: Any = ()) -> Any:
        return call("uniform", self, sizes(size))

    def standard_normal(self, size: Any = ()) -> Any:
        return call("normal", self, sizes(size))


_CLASSES = {it.__name__: it for it in (Array, Dim, Condition, Expr, Generator)}
