"""ATen's reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import numpy as xp
from .._tracing import call
from ._lowering import Result, cast
from ._table import lowers, onnx, with_axis


def _axes(x: Any, axes: Sequence[int] | int | None) -> Any:
    """The axes to reduce, where an empty list stands for all."""
    return None if not x.ndim or axes is None or axes in ([], ()) else axes


def _reduction(name: str, converts: bool) -> Callable[..., Any]:
    def lower(out: Result, x: Any, axes: Any = None, keep: bool = False, *_: Any) -> Any:
        return getattr(cast(x, out.wide) if converts else x, name)(_axes(x, axes), keepdims=keep)

    return lower


lowers("sum.dim_IntList")(_reduction("sum", True))
lowers("mean.dim")(_reduction("mean", True))
lowers("prod.dim_int")(_reduction("prod", True))
lowers("amax max")(_reduction("max", False))
lowers("amin min")(_reduction("min", False))
lowers("argmax")(_reduction("argmax", False))
lowers("argmin")(_reduction("argmin", False))
lowers("mean")(lambda out, x, _: cast(x, out.wide).mean())
lowers("prod")(lambda out, x, _: cast(x, out.wide).prod())
lowers("cumsum")(lambda out, x, axis, _: with_axis(cast(x, out.wide)).cumsum(axis).reshape(x.shape))
lowers("cumprod")(
    lambda out, x, axis, _: with_axis(cast(x, out.wide)).cumprod(axis).reshape(x.shape)
)


@lowers("any any.dim any.dims")
def any_(out: Result, x: Any, axes: Any = None, keep: bool = False) -> Any:
    return x.any(axes if x.ndim else None, keepdims=keep)


@lowers("max.dim")
def greatest(out: Result, x: Any, axis: int, keep: bool) -> Any:
    return x.max(_axes(x, axis), keepdims=keep), x.argmax(_axes(x, axis), keepdims=keep)


@lowers("min.dim")
def least(out: Result, x: Any, axis: int, keep: bool) -> Any:
    return x.min(_axes(x, axis), keepdims=keep), x.argmin(_axes(x, axis), keepdims=keep)


@lowers("var_mean.correction")
def var_mean(out: Result, x: Any, axes: Any, correction: float | None, keep: bool) -> Any:
    x, axes = cast(x, out.wide), _axes(x, axes)
    count = cast(x.size if axes is None else math.prod(x.shape[it] for it in axes), out.wide)
    squares = xp.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keep)
    freedom = xp.maximum(count - (1 if correction is None else correction), 0)
    return squares / freedom, x.mean(axes, keepdims=keep)


lowers("var.correction")(lambda out, *args: var_mean(out, *args)[0])
lowers("var.dim")(
    lambda out, x, axes, unbiased, keep: var_mean(out, x, axes, int(unbiased), keep)[0]
)
lowers("prims::var")(
    lambda out, x, axes, correction, *_: var_mean(out, x, axes, correction, False)[0]
)


@lowers("topk")
def topk(out: Result, x: Any, k: Any, axis: int, largest: bool, _: bool = True) -> Any:
    count = xp.asarray(k if x.ndim else 1, "int64")[None]
    both = onnx("TopK", with_axis(x), count, outputs=2, axis=axis, largest=largest)
    return both if x.ndim else [it.reshape(()) for it in both]


@lowers("sort")
def sort(out: Result, x: Any, axis: int, descending: bool) -> Any:
    return topk(out, x, with_axis(x).shape[axis], axis, descending)


lowers("sort.stable")(lambda out, x, _, axis, descending: sort(out, x, axis, descending))


@lowers("_softmax")
def softmax(out: Result, x: Any, axis: int, _: Any) -> Any:
    return xp.softmax(with_axis(cast(x, out.wide)), axis).reshape(x.shape)


@lowers("_log_softmax")
def log_softmax(out: Result, x: Any, axis: int, _: bool) -> Any:
    return onnx("LogSoftmax", with_axis(cast(x, out.wide)), axis=axis).reshape(x.shape)


@lowers("_cdist_forward")
def cdist(out: Result, a: Any, b: Any, p: float, *_: Any) -> Any:
    return xp.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


@lowers("_pdist_forward")
def pdist(out: Result, x: Any, p: float) -> Any:
    rows = xp.arange(x.shape[0])
    pairs = cdist(out, x, x, p)[rows[:, None] < rows]
    return call("narrow", pairs, 0, 0, 1, out.shape[0])
