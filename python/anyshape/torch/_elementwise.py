"""ATen's elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.node import map_arg

from .. import numpy as xp
from .._tracing import Array, Traced, call
from ._lowering import HALVES, TYPES, Result, cast
from ._table import aligned, lowers


def pointwise(names: str, operands: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function whose first arguments are converted to the type of the result."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @lowers(names)
        def lower(out: Result, *args: Any) -> Any:
            converted = (it if it is None else cast(it, out.wide) for it in args[:operands])
            return function(*aligned(*converted), *args[operands:])

        return function

    return register


for _name in "abs ceil cos cosh erf exp expm1 floor log log10 log1p log2 relu round sigmoid sin sinh sqrt tan tanh trunc".split():
    pointwise(_name, 1)(getattr(xp, _name))
for _name in "cos cosh sin sinh tan tanh".split():
    pointwise(f"a{_name}", 1)(getattr(xp, f"arc{_name}"))
for _name in "bitwise_and bitwise_or bitwise_xor fmod remainder".split():
    pointwise(f"{_name}.Tensor {_name}.Scalar", 2)(getattr(xp, _name))

pointwise("neg", 1)(xp.negative)
pointwise("bitwise_not", 1)(xp.invert)
pointwise("reciprocal", 1)(lambda x: 1 / x)
pointwise("rsqrt", 1)(lambda x: 1 / xp.sqrt(x))
pointwise("silu", 1)(lambda x: x * xp.sigmoid(x))
pointwise("maximum clamp_min clamp_min.Tensor", 2)(xp.maximum)
pointwise("minimum clamp_max clamp_max.Tensor", 2)(xp.minimum)
pointwise("mul.Tensor mul.Scalar", 2)(xp.multiply)
pointwise("div.Tensor div.Scalar true_divide.Tensor", 2)(xp.divide)
pointwise("remainder.Scalar_Tensor", 2)(xp.remainder)
pointwise(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar",
    2,
)(xp.left_shift)
pointwise(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
    2,
)(xp.right_shift)
pointwise("clamp clamp.Tensor hardtanh", 3)(xp.clip)
pointwise("leaky_relu", 2)(lambda x, slope: xp.where(x > 0, x, x * slope))
pointwise("logical_not", 1)(xp.logical_not)
pointwise("logical_and", 2)(xp.logical_and)
pointwise("logical_or", 2)(xp.logical_or)
pointwise("logical_xor", 2)(xp.logical_xor)
lowers("isnan")(lambda out, x: xp.isnan(x))
lowers("isinf")(lambda out, x: xp.isinf(x))


def _times(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Traced) and alpha == 1 else x * cast(alpha, call("dtype", x))


pointwise("add.Tensor add.Scalar", 2)(lambda a, b, alpha: a + _times(b, alpha))
pointwise("sub.Tensor sub.Scalar", 2)(lambda a, b, alpha: a - _times(b, alpha))


@pointwise("sign", 1)
def sign(x: Any) -> Any:
    return xp.where(xp.isnan(x), False, xp.sign(x))


@pointwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", 2)
def power(base: Any, exponent: Any) -> Any:
    return base**exponent


@pointwise("div.Tensor_mode div.Scalar_mode", 2)
def divide(a: Any, b: Any, rounding: str | None) -> Any:
    if rounding == "trunc":
        return xp.trunc(a / b) if call("dtype", a)[0] == "f" else (a - xp.fmod(a, b)) // b
    return a // b if rounding else a / b


@pointwise("atan2", 2)
def atan2(y: Any, x: Any) -> Any:
    def is_negative(value: Any) -> Any:
        return (value < 0) | (1 / value < 0)

    # The quotient of two zeros or two infinities is NaN, but their angle is not.
    ratio = xp.where(y == 0, 0, xp.where(abs(y) == abs(x), 1, abs(y / x)))
    angle = xp.arctan(xp.where(xp.isnan(x), x, ratio))
    angle = xp.where(is_negative(x), math.pi - angle, angle)
    return xp.where(is_negative(y), -angle, angle)


@pointwise("elu", 4)
def elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return scale * xp.where(x > 0, x, alpha * xp.expm1(x * input_scale))


@pointwise("gelu", 1)
def gelu(x: Any, approximate: str) -> Any:
    if approximate == "none":
        return xp.gelu(x)
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@lowers("where.self")
def where(out: Result, condition: Any, a: Any, b: Any) -> Any:
    return xp.where(*aligned(condition, cast(a, out.dtype), cast(b, out.dtype)))


def _comparison(compare: Callable[..., Any]) -> Callable[..., Any]:
    def lower(out: Result, a: Any, b: Any) -> Any:
        fakes = map_arg(out.node.args, lambda node: node.meta["val"])
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        common = TYPES[elementwise_dtypes(*fakes, type_promotion_kind=kind)[1]]
        return compare(*aligned(cast(a, common), cast(b, common)))

    return lower


for _name, _compare in {
    "eq": xp.equal,
    "ne": xp.not_equal,
    "lt": xp.less,
    "le": xp.less_equal,
    "gt": xp.greater,
    "ge": xp.greater_equal,
}.items():
    lowers(f"{_name}.Tensor {_name}.Scalar")(_comparison(_compare))


@lowers("_to_copy prims::convert_element_type")
def convert(out: Result, x: Any, *_: Any) -> Any:
    # A float that a small integer cannot hold wraps in PyTorch, where our cast would saturate.
    wraps = out.dtype in ("u8", "i8", "i16") and call("dtype", x) in (*HALVES, "f32", "f64")
    return cast(cast(x, "i64") if wraps else x, out.dtype)


@lowers("copy")
def copy(out: Result, x: Any, source: Array, _: bool) -> Any:
    return xp.broadcast_to(convert(out, source), x.shape)


@lowers("view.dtype")
def reinterpret(out: Result, x: Any, dtype: torch.dtype) -> Any:
    return call("bitcast", x, out.dtype)
