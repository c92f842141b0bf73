"""ATen's operators that create tensors, or move and pick their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import numpy as xp
from .._errors import UnsupportedError
from .._tracing import Traced, call
from ._lowering import OPERATORS, Result, cast, is_view
from ._sizes import indicator, is_dense, memory_order
from ._table import aligned, is_fixed, lowers, onnx, refuse_if, with_axis

lowers("alias clone detach lift_fresh_copy")(lambda out, x, *_: x)
lowers("view _unsafe_view")(lambda out, x, shape: x.reshape(shape))
lowers("permute")(lambda out, x, order: x.transpose(order))
lowers("t")(lambda out, x: x.T)
lowers("transpose.int")(lambda out, x, a, b: x.swapaxes(a, b) if x.ndim else x)
lowers("unsqueeze")(lambda out, x, axis: xp.expand_dims(x, axis))
lowers("flip")(lambda out, x, axes: xp.flip(x, axes) if x.ndim else x)
lowers("repeat")(lambda out, x, counts: xp.tile(x, counts))
lowers("diagonal")(lambda out, x, *args: xp.diagonal(x, *args))
lowers("tril")(lambda out, x, k: xp.tril(x, k))
lowers("triu")(lambda out, x, k: xp.triu(x, k))
lowers("select.int")(lambda out, x, axis, at: x[_along(x, axis, at)])

lowers("full")(lambda out, shape, value, *_: _filled(out, shape, value))
lowers("full_like fill.Scalar fill.Tensor")(lambda out, x, value, *_: _filled(out, x.shape, value))
lowers("scalar_tensor")(lambda out, value, *_: cast(value, out.dtype))
lowers("empty.memory_format empty_strided empty_permuted")(
    lambda out, shape, *_: _filled(out, shape, 0)
)

lowers("sym_size.int")(lambda out, x, axis: x.shape[axis])
lowers("sym_numel")(lambda out, x: x.size)
lowers("_assert_scalar")(lambda out, holds, _: xp.require(holds))
lowers("_assert_tensor_metadata sym_constrain_range_for_size")(lambda out, *_: None)


def _filled(out: Result, shape: Sequence[Any], value: Any) -> Any:
    return xp.broadcast_to(cast(value, out.dtype), shape)


def _along(x: Any, axis: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (axis % x.ndim), index


@lowers("_local_scalar_dense")
def item(out: Result, x: Any) -> Any:
    number = out.node.meta["val"]
    if isinstance(number, torch.SymFloat):
        return cast(x.reshape(()), "f64")
    return x.to_dim() != 0 if isinstance(number, torch.SymBool) else x.to_dim()


@lowers("arange.start_step")
def arange(out: Result, start: Any, end: Any, step: Any, *_: Any) -> Any:
    dtype = "f64" if out.wide[0] == "f" else "i64"
    steps = cast(xp.arange(out.shape[0]), dtype)
    steps = steps if is_fixed(step, 1) else steps * cast(step, dtype)
    return cast(steps if is_fixed(start, 0) else steps + cast(start, dtype), out.dtype)


lowers("prims::iota")(lambda out, _, start, step, *rest: arange(out, start, None, step))


def _generator(out: Result) -> Any:
    return xp.default_rng([*out.node.graph.nodes].index(out.node))


lowers("rand")(lambda out, shape, *_: _generator(out).random(shape))
lowers("randn")(lambda out, shape, *_: _generator(out).standard_normal(shape))
lowers("randperm")(lambda out, count, *_: _generator(out).random(count).argsort())


@lowers("native_dropout")
def dropout(out: Result, x: Any, p: float, is_training: bool | None) -> Any:
    p = 0 if is_training is False else p
    kept = _generator(out).random(x.shape) >= p
    return cast(x, out.wide) * kept * (0 if p == 1 else 1 / (1 - p)), kept


@lowers("expand")
def expand(out: Result, x: Any, shape: Sequence[Any], _: bool) -> Any:
    own = [1] * (len(shape) - x.ndim) + [*x.shape]
    return xp.broadcast_to(x, [a if is_fixed(b, -1) else b for a, b in zip(own, shape)])


@lowers("squeeze squeeze.dim squeeze.dims")
def squeeze(out: Result, x: Any, axes: Any = None) -> Any:
    listed = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = {axis % max(x.ndim, 1) for axis in listed}
    return x.reshape(
        [n for axis, n in enumerate(x.shape) if axis not in chosen or not is_fixed(n, 1)]
    )


def _clamped(position: Any, length: Any) -> Any:
    """A bound of a slice, which may count from the end, as a position from 0 to `length`."""
    return xp.clip(position + length * indicator(position < 0), 0, length)


@lowers("slice.Tensor")
def slice_(out: Result, x: Any, axis: int, start: Any, end: Any, step: Any) -> Any:
    try:
        # PyTorch's size is simpler than ours, since its guards have decided what is clamped.
        size = out.shape[axis]
    except UnsupportedError:
        return x[_along(x, axis, slice(start, end, step))]
    return call(
        "narrow", x, axis, 0 if start is None else _clamped(start, x.shape[axis]), step, size
    )


@lowers("split_with_sizes")
def split(out: Result, x: Any, sizes: Sequence[Any], axis: int) -> Any:
    starts = itertools.accumulate(sizes, initial=0)
    return [call("narrow", x, axis, start, 1, size) for start, size in zip(starts, sizes)]


@lowers("cat")
def cat(out: Result, parts: Sequence[Any], axis: int) -> Any:
    # An empty vector joins a tensor of any rank.
    kept = [it for it in parts if it.ndim > 1 or not is_fixed(it.shape[0], 0)]
    return xp.concatenate([cast(it, out.dtype) for it in kept], axis) if kept else parts[0]


@lowers("slice_scatter")
def slice_scatter(
    out: Result, x: Any, part: Any, axis: int, start: Any, end: Any, step: Any
) -> Any:
    part, length = cast(part, out.dtype), x.shape[axis]
    if not is_fixed(step, 1):
        return x.at[_along(x, axis, slice(start, end, step))].set(part)
    first = 0 if start is None else _clamped(start, length)
    last = first + part.shape[axis]
    before, after = (
        call("narrow", x, axis, at, 1, n) for at, n in [(0, first), (last, length - last)]
    )
    return xp.concatenate([before, part, after], axis)


@lowers("select_scatter")
def select_scatter(out: Result, x: Any, part: Any, axis: int, at: Any) -> Any:
    return slice_scatter(out, x, xp.expand_dims(part, axis), axis, at, None, 1)


@lowers("as_strided")
def as_strided(
    out: Result, x: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Any:
    base = out.node
    while is_view(base):
        base = base.all_input_nodes[0]
    fake, lowering = base.meta["val"], out.lowering
    is_unknown = (
        base.op == "placeholder" and not lowering.owns_inputs or base not in lowering.values
    )
    refuse_if(is_unknown or not is_dense(fake), "views of the storage around a tensor")
    storage = lowering.value(base).transpose(memory_order(fake)).ravel()
    first = lowering.number(out.node.meta["val"].storage_offset())
    return xp.compute(shape, lambda *at: storage[sum(map(math.prod, zip(at, strides)), first)])


def _pairs(x: Any, amounts: Sequence[Any]) -> list[tuple[Any, Any]]:
    """PyTorch's padding, which starts at the last axis, as a pair for each axis."""
    pairs = [*zip(amounts[::2], amounts[1::2])]
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowers("constant_pad_nd")
def pad(out: Result, x: Any, amounts: Sequence[Any], value: Any) -> Any:
    pairs = _pairs(x, amounts)
    x = call(
        "pad", x, [(xp.maximum(a, 0), xp.maximum(b, 0)) for a, b in pairs], cast(value, out.dtype)
    )
    for axis, pair in enumerate(pairs):
        before, after = (xp.maximum(-it, 0) for it in pair)
        x = call("narrow", x, axis, before, 1, x.shape[axis] - before - after)
    return x


def _pad_by(x: Any, amounts: Sequence[Any], source: Any) -> Any:
    axes = [*zip(x.shape, _pairs(x, amounts))]

    def element(*index: Any) -> Any:
        places = (
            at if is_fixed(before, 0) and is_fixed(after, 0) else source(at - before, size - 1)
            for at, (size, (before, after)) in zip(index, axes)
        )
        return x[tuple(places)]

    return xp.compute([size + sum(pair) for size, pair in axes], element)


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflect(out: Result, x: Any, amounts: Sequence[Any]) -> Any:
    return _pad_by(x, amounts, lambda at, last: xp.minimum(xp.maximum(at, -at), 2 * last - at))


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replicate(out: Result, x: Any, amounts: Sequence[Any]) -> Any:
    return _pad_by(x, amounts, lambda at, last: xp.clip(at, 0, last))


def _not_negative(indices: Any, size: Any) -> Any:
    """Moves negative indices out of range, for the operators in which they do not count from the end."""
    indices = cast(indices, "i64")
    return xp.where(indices < 0, indices - size, indices)


@lowers("embedding")
def embedding(out: Result, table: Any, indices: Any, *_: Any) -> Any:
    return table.take(_not_negative(indices, table.shape[0]), 0)


@lowers("index_select")
def index_select(out: Result, x: Any, axis: int, indices: Any) -> Any:
    picked = with_axis(x).take(_not_negative(indices.ravel(), with_axis(x).shape[axis]), axis)
    return picked if x.ndim else picked.reshape(())


@lowers("gather")
def gather(out: Result, x: Any, axis: int, indices: Any, _: bool) -> Any:
    if is_fixed(indices.size, 0):
        return _filled(out, indices.shape, 0)
    at = _not_negative(with_axis(indices), with_axis(x).shape[axis])
    return onnx("GatherElements", with_axis(x), at, axis=axis).reshape(indices.shape)


def _subscripts(indices: Sequence[Any]) -> tuple[Any, ...]:
    is_mask = [it is not None and call("dtype", it) in ("bool", "u8") for it in indices]
    aligned(*(it for it, mask in zip(indices, is_mask) if not mask))
    return tuple(
        slice(None) if it is None else cast(it, "bool") if mask else it
        for it, mask in zip(indices, is_mask)
    )


@lowers("index.Tensor _unsafe_index.Tensor")
def index(out: Result, x: Any, indices: Sequence[Any]) -> Any:
    return x[_subscripts(indices)]


@lowers("index_put _unsafe_index_put")
def index_put(out: Result, x: Any, indices: Sequence[Any], values: Any, accumulates: bool) -> Any:
    places = x.at[_subscripts(indices)]
    while values.ndim and is_fixed(values.shape[0], 1):
        values = values[0]
    return places.add(values) if accumulates else places.set(values)


def _scatter(x: Any, axis: int, indices: Any, source: Any, reduction: str) -> Any:
    if is_fixed(indices.size, 0):
        return x
    into, at = with_axis(x), _not_negative(with_axis(indices), with_axis(x).shape[axis])
    source = cast(source, call("dtype", x))
    for each, size in enumerate(at.shape[: source.ndim]):
        source = call("narrow", source, each, 0, 1, size)
    source = xp.broadcast_to(source, at.shape)
    return onnx("ScatterElements", into, at, source, axis=axis, reduction=reduction).reshape(
        x.shape
    )


lowers("scatter.src scatter.value")(
    lambda out, x, axis, at, source: _scatter(x, axis, at, source, "none")
)
lowers("scatter_add")(lambda out, x, axis, at, source: _scatter(x, axis, at, source, "add"))


@lowers("scatter_reduce.two scatter.reduce scatter.value_reduce")
def scatter_reduce(
    out: Result, x: Any, axis: int, at: Any, source: Any, how: str, keeps_own: bool = True
) -> Any:
    reduction = {"prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}.get(how, "add")
    x = cast(x, out.wide)
    if not keeps_own:
        # One of a place's own updates leaves its maximum and its minimum as they are.
        x = _scatter(x, axis, at, {"add": 0, "mul": 1}.get(reduction, source), "none")
    total = _scatter(x, axis, at, source, reduction)
    if how != "mean":
        return total
    count = xp.maximum(_scatter(_filled(out, x.shape, keeps_own), axis, at, 1, "add"), 1)
    return total / count if out.wide[0] == "f" else total // count


@lowers("masked_scatter")
def masked_scatter(out: Result, x: Any, mask: Any, source: Any) -> Any:
    shape = xp.where(*aligned(mask, x, x)).shape
    mask = xp.broadcast_to(mask, shape)
    # Position 0 is for the places that keep their own element.
    at = xp.where(mask, mask.cumsum().reshape(shape), 0)
    return xp.where(mask, xp.pad(source.ravel(), (1, 0)).take(at), x)


@lowers("nonzero")
def nonzero(out: Result, x: Any) -> Any:
    return xp.stack(with_axis(x).nonzero(), 1)[:, : x.ndim]


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(out: Result, table: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    _, mode, _, weights, has_end, padding = options
    count, (length,) = offsets.shape[0] - int(has_end), indices.shape
    rows = cast(embedding(out, table, indices), out.wide)
    rows = rows if weights is None else rows * weights[:, None]
    bags = xp.zeros(length + 1, "int64").at[offsets].add(1).cumsum()[:-1] - 1
    # One more bag takes the padding, and what follows the last offset.
    bags = xp.where(indices == padding, count, xp.minimum(bags, count))
    at, zeros = (
        xp.broadcast_to(bags[:, None], rows.shape),
        _filled(out, [count + 1, table.shape[1]], 0),
    )
    bagged = scatter_reduce(out, zeros, 0, at, rows, ["sum", "mean", "amax"][mode], False)
    return call("narrow", bagged, 0, 0, 1, count), None, None, None


def cond(out: Result, holds: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(holds, Traced):
        return out.lowering.run(then if holds else otherwise, operands)
    run = out.lowering.run
    return xp.cond(holds, lambda: [*run(then, operands)], lambda: [*run(otherwise, operands)])


OPERATORS[torch.ops.higher_order.cond] = cond
