"""NumPy's functions for the arrays within `anyshape.jit`, with layers, branches and loops.

NumPy's own functions of these names call them when an argument is traced.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as _np

from . import _trees
from ._errors import ModelError
from ._tracing import Array, Axes, Condition, Dim, Expr, Size, _axes, _in_compute, wrapped
from ._tracing import call as _call
from ._tracing import elementwise as _elementwise
from ._tracing import for_elements as _for_elements
from ._tracing import sizes as _sizes


def asarray(a: Any, dtype: Any = None) -> Any:
    """A NumPy array, a number or a size as a traced array. A float is a `float32`."""
    if not isinstance(a, Array):
        is_exact = dtype is not None and not isinstance(a, Dim | Condition)
        a = _call("constant", _np.asarray(a, dtype) if is_exact else a)
    return a if dtype is None else a.astype(dtype)


def _ufunc(name: str) -> Callable[..., Any]:
    return lambda *operands: _elementwise(name, *operands)


def _method(name: str) -> Callable[..., Any]:
    return lambda a, *args, **named: getattr(asarray(a), name)(*args, **named)


add, subtract, multiply, divide = map(_ufunc, ["add", "subtract", "multiply", "divide"])
floor_divide, remainder, fmod, power = map(_ufunc, ["floor_divide", "remainder", "fmod", "power"])
maximum, minimum, negative, absolute = map(_ufunc, ["maximum", "minimum", "negative", "absolute"])
equal, not_equal, less, greater = map(_ufunc, ["equal", "not_equal", "less", "greater"])
less_equal, greater_equal = map(_ufunc, ["less_equal", "greater_equal"])
logical_and, logical_or = map(_ufunc, ["logical_and", "logical_or"])
logical_xor, logical_not, invert = map(_ufunc, ["logical_xor", "logical_not", "invert"])
bitwise_and, bitwise_or, bitwise_xor = map(_ufunc, ["bitwise_and", "bitwise_or", "bitwise_xor"])
left_shift, right_shift = map(_ufunc, ["left_shift", "right_shift"])
sign, floor, ceil, trunc, rint = map(_ufunc, ["sign", "floor", "ceil", "trunc", "rint"])
square, sqrt, exp, expm1 = map(_ufunc, ["square", "sqrt", "exp", "expm1"])
log, log1p, log2, log10 = map(_ufunc, ["log", "log1p", "log2", "log10"])
sin, cos, tan, sinh, cosh, tanh = map(_ufunc, ["sin", "cos", "tan", "sinh", "cosh", "tanh"])
arcsin, arccos, arctan = map(_ufunc, ["arcsin", "arccos", "arctan"])
arcsinh, arccosh, arctanh = map(_ufunc, ["arcsinh", "arccosh", "arctanh"])
isnan, isinf, isfinite = map(_ufunc, ["isnan", "isinf", "isfinite"])
erf, sigmoid, gelu = map(_ufunc, ["erf", "sigmoid", "gelu"])
abs, round, mod = absolute, rint, remainder

sum, prod, mean, var, std = map(_method, ["sum", "prod", "mean", "var", "std"])
max, min, argmax, argmin, all, any = map(_method, ["max", "min", "argmax", "argmin", "all", "any"])
cumsum, cumprod, argsort, nonzero = map(_method, ["cumsum", "cumprod", "argsort", "nonzero"])
ravel, swapaxes, squeeze, repeat = map(_method, ["ravel", "swapaxes", "squeeze", "repeat"])
take, astype = map(_method, ["take", "astype"])
amax, amin = max, min


def shape(a: Any) -> Any:
    return asarray(a).shape


def ndim(a: Any) -> Any:
    return a.ndim


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return broadcast_to(asarray(fill_value, dtype), shape)


def zeros(shape: Any, dtype: Any = _np.float32) -> Any:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = _np.float32) -> Any:
    return full(shape, 1, dtype)


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def zeros_like(a: Any, dtype: Any = None) -> Any:
    return full_like(a, 0, dtype)


def ones_like(a: Any, dtype: Any = None) -> Any:
    return full_like(a, 1, dtype)


def arange(start: Size, stop: Size | None = None, step: int = 1, dtype: Any = None) -> Any:
    """Integers from `start` up to `stop`, which is left out."""
    start, stop = (0, start) if stop is None else (start, stop)
    return asarray(_call("arange", -((start - stop) // step)) * step + start, dtype)


def linspace(start: float, stop: float, num: Size = 50) -> Any:
    return _call("linspace", start, stop, num)


def eye(N: Size, dtype: Any = _np.float32) -> Any:
    return (arange(N)[:, None] == arange(N)).astype(dtype)


def default_rng(seed: int) -> Any:
    """A generator with `random` and `standard_normal`. The values are not those of NumPy."""
    return _call("rng", seed)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds, else `y`. Within `compute`, a condition on indices evaluates only one."""
    if _in_compute.get() and isinstance(condition, bool | Condition):
        return _call("choose", condition, x, y)
    return _elementwise("where", condition, x, y)


def clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    return Array.clip(a, a_min, a_max)


def reshape(a: Any, shape: Any) -> Any:
    return asarray(a).reshape(shape)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    return asarray(a).transpose(axes)


def expand_dims(a: Any, axis: int) -> Any:
    return _call("expand_dims", a, axis)


def broadcast_to(array: Any, shape: Any) -> Any:
    return _call("broadcast_to", array, _sizes(shape))


def moveaxis(a: Any, source: int, destination: int) -> Any:
    return _call("moveaxis", a, source, destination)


def flip(m: Any, axis: Axes = None) -> Any:
    return _call("flip", m, _axes(axis, False))


def roll(a: Any, shift: Size, axis: int | None = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    return _call("roll", a, shift, axis)


def tile(A: Any, reps: Any) -> Any:
    return _call("tile", A, _sizes(reps))


def pad(array: Any, pad_width: Any, *, constant_values: Any = 0) -> Any:
    """Pads with a constant. `pad_width` is a size, a pair, or a pair for each axis."""
    widths = _sizes(pad_width)
    pairs = [_sizes(it) for it in widths] if isinstance(widths[0], tuple | list) else [widths]
    pairs = [tuple(pair) * (2 // len(pair)) for pair in pairs]
    return _call("pad", array, pairs * array.ndim if len(pairs) == 1 else pairs, constant_values)


def split(ary: Any, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[Any]:
    """Cuts an axis into so many equal parts, or at these positions."""
    length, cuts = ary.shape[axis], indices_or_sections
    if isinstance(cuts, int):
        require(length % cuts == 0)
        size = length // cuts
        return [_call("narrow", ary, axis, size * part, 1, size) for part in range(cuts)]
    before = (slice(None),) * (axis % ary.ndim)
    return [ary[(*before, slice(*ends))] for ends in zip([None, *cuts], [*cuts, None])]


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _call("concatenate", arrays, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _call("stack", arrays, axis)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    pair = [axis1 % a.ndim, axis2 % a.ndim]
    last = a.transpose([axis for axis in range(a.ndim) if axis not in pair] + pair)
    return _call("diagonal", last[..., builtins.max(-offset, 0) :, builtins.max(offset, 0) :])


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1)


def tril(m: Any, k: Size = 0) -> Any:
    return _call("tril", m, k)


def triu(m: Any, k: Size = 0) -> Any:
    return _call("triu", m, k)


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    return _call("take_along_axis", arr, indices, axis)


def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return asarray(a, bool).sum(axis, keepdims=keepdims)


def vector_norm(x: Any, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    return _call("norm", x, _axes(axis, keepdims), ord)


def quantile(a: Any, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return _call("quantile", a, _axes(axis, keepdims), q)


def median(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return quantile(a, 0.5, axis, keepdims=keepdims)


def diff(a: Any, *, axis: int = -1) -> Any:
    return _call("diff", a, axis)


def sort(a: Any, axis: int = -1) -> Any:
    return _call("sort", a, axis)


def top_k(a: Any, k: Size, axis: int = -1) -> tuple[Any, ...]:
    """The `k` greatest elements along an axis, the greatest first, and their indices."""
    return tuple(_call("top_k", a, k, axis))


def matmul(x1: Any, x2: Any) -> Any:
    return _call("matmul", x1, x2)


def outer(a: Any, b: Any) -> Any:
    return ravel(a)[:, None] * ravel(b)


def einsum(subscripts: str, *operands: Any) -> Any:
    return _call("einsum", subscripts, operands)


def relu(x: Any) -> Any:
    return maximum(x, 0)


def softmax(x: Any, axis: int = -1) -> Any:
    return _call("softmax", x, axis)


def layer_norm(x: Any, epsilon: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(variance + epsilon)` along the last axis."""
    return _call("layer_norm", x, epsilon)


def rms_norm(x: Any, epsilon: float = 1e-5) -> Any:
    """`x / sqrt(mean(x * x) + epsilon)` along the last axis."""
    return _call("rms_norm", x, epsilon)


def conv(
    x: Any, filters: Any, *, strides: Any = 1, padding: Any = 0, dilations: Any = 1, groups: int = 1
) -> Any:
    """Slides `[filters, channels / groups, kernel..]` over `[batch, channels, image..]`, as PyTorch does."""
    return _call("conv", x, filters, _sizes(strides), _sizes(dilations), _sizes(padding), groups)


def attention(
    q: Any, k: Any, v: Any, *, mask: Any = None, scale: float | None = None, causal: bool = False
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`. With `causal`, the last query goes with the last key."""
    return _call("attention", q, k, v, mask, scale, causal)


def require(condition: Condition | bool) -> None:
    """Makes a call fail unless its sizes meet `condition`. Later operations may rely on it."""
    _call("require", condition)


def compute(shape: Any, element: Callable[..., Any]) -> Any:
    """An array whose elements are `element` of their indices. It is fused like any other operation."""
    return _call("compute", _sizes(shape), _for_elements(element))


def _over(name: str) -> Callable[[Size, Callable[[Any], Any]], Expr]:
    return lambda count, term: _call(name, count, _for_elements(term))


# Within `compute`, these reduce `term(k)` over each `k` below `count`.
sum_over, prod_over, max_over, min_over = map(
    _over, ["sum_over", "prod_over", "max_over", "min_over"]
)


class _Structure:
    """The tuples, lists and dicts that both branches, or all iterations, must give alike."""

    def __init__(self) -> None:
        self.seen: list[Any] = []

    def flatten(self, tree: Any) -> list[Any]:
        leaves: dict[str, Any] = {}
        self.seen.append(_trees.flatten(tree, "", leaves))
        if self.seen[-1] != self.seen[0]:
            raise ModelError("the results differ in their tuples, lists or dicts")
        return [*leaves.values()]

    def unflatten(self, leaves: list[Any]) -> Any:
        return _trees.unflatten(self.seen[0], iter(wrapped(leaves)))


def cond(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then()` if `condition` holds, else `otherwise()`. Only that one runs, and sizes may differ."""
    tree = _Structure()
    branches = [lambda _, it=it: tree.flatten(it()) for it in (then, otherwise)]
    return tree.unflatten(_call("cond", condition, *branches))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    """Replaces `initial` by `body` of it while `condition` of it is true. Its sizes may change."""
    tree = _Structure()
    results = _call(
        "while_loop",
        tree.flatten(initial),
        lambda values: condition(tree.unflatten(values)),
        lambda values: tree.flatten(body(tree.unflatten(values))),
    )
    return tree.unflatten(results)
