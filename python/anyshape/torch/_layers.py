"""ATen's products, norms, attention, convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import numpy as xp
from .._tracing import Traced, call
from ._lowering import Result, cast
from ._table import aligned, is_fixed, lowers, onnx, per_axis, refuse_if


def _is(number: Any, value: int) -> bool:
    return not isinstance(number, Traced) and number == value


def _plus(y: Any, bias: Any) -> Any:
    return y if bias is None else xp.add(*aligned(y, cast(bias, call("dtype", y))))


def _affine(y: Any, gain: Any, bias: Any) -> Any:
    return _plus(
        y if gain is None else xp.multiply(*aligned(y, cast(gain, call("dtype", y)))), bias
    )


def _per_channel(values: Any, rank: int) -> Any:
    return None if values is None else values.reshape(values.size, *[1] * (rank - 2))


@lowers("mm bmm mv dot matmul")
def matmul(out: Result, a: Any, b: Any) -> Any:
    if a.ndim > 2 and b.ndim > 2:
        aligned(*(xp.zeros(it.shape[:-2]) for it in (a, b)))
    return cast(a, out.wide) @ cast(b, out.wide)


@lowers("linear")
def linear(out: Result, x: Any, weight: Any, bias: Any) -> Any:
    return _plus(matmul(out, x, weight.T), bias)


@lowers("addmm")
def addmm(out: Result, bias: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    y = _affine(matmul(out, a, b), None if _is(alpha, 1) else alpha, None)
    bias = _affine(cast(bias, out.wide), None if _is(beta, 1) else beta, None)
    return y if _is(beta, 0) else _plus(y, bias)


def _number(value: Any) -> float:
    refuse_if(isinstance(value, Traced), "an epsilon or a scale that changes between calls")
    return float(value)


def _statistics(x: Any, axes: Any, epsilon: Any) -> tuple[Any, Any]:
    """The mean and the reciprocal of the standard deviation, which norms also return."""
    return x.mean(axes, keepdims=True), 1 / xp.sqrt(x.var(axes, keepdims=True) + epsilon)


def _as_rows(x: Any, axes: int) -> Any:
    return x.reshape([*x.shape[: x.ndim - axes], math.prod(x.shape[x.ndim - axes :])])


@lowers("layer_norm")
def layer_norm(
    out: Result, x: Any, shape: Sequence[Any], gain: Any, bias: Any, epsilon: Any, *_: Any
) -> Any:
    y = xp.layer_norm(_as_rows(cast(x, out.wide), len(shape)), _number(epsilon))
    return _affine(y.reshape(x.shape), gain, bias)


@lowers("native_layer_norm")
def native_layer_norm(out: Result, x: Any, shape: Sequence[Any], *rest: Any) -> Any:
    axes = [*range(-len(shape), 0)]
    return layer_norm(out, x, shape, *rest), *_statistics(cast(x, out.wide), axes, rest[-1])


@lowers("rms_norm")
def rms_norm(out: Result, x: Any, shape: Sequence[Any], gain: Any, epsilon: Any) -> Any:
    default = torch.finfo(torch.float64 if out.wide == "f64" else torch.float32).eps
    rows = _as_rows(cast(x, out.wide), len(shape))
    return _affine(
        xp.rms_norm(rows, _number(default if epsilon is None else epsilon)).reshape(x.shape),
        gain,
        None,
    )


@lowers("native_group_norm")
def group_norm(out: Result, x: Any, gain: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, area, groups, epsilon = sizes
    rows = cast(x, out.wide).reshape(batch, groups, channels // groups * area)
    y = xp.layer_norm(rows, _number(epsilon)).reshape(x.shape)
    y = _affine(y, _per_channel(gain, x.ndim), _per_channel(bias, x.ndim))
    return y, *(it.squeeze(-1) for it in _statistics(rows, -1, epsilon))


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    out: Result, x: Any, gain: Any, bias: Any, mean: Any, variance: Any, _: Any, epsilon: Any
) -> Any:
    scale = _affine(1 / xp.sqrt(cast(variance, out.wide) + epsilon), gain, None)
    shift = _plus(-cast(mean, out.wide) * scale, bias)
    y = _affine(cast(x, out.wide), _per_channel(scale, x.ndim), _per_channel(shift, x.ndim))
    return y, *(
        xp.zeros([*it.shape]) if not it.numel() else None for it in out.node.meta["val"][1:]
    )


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(out: Result, x: Any, gain: Any, bias: Any, *rest: Any) -> Any:
    x = cast(x, out.wide)
    mean, scale = _statistics(x, [0, *range(2, x.ndim)], rest[-1])
    y = _affine((x - mean) * scale, _per_channel(gain, x.ndim), _per_channel(bias, x.ndim))
    return y, mean.ravel(), scale.ravel()


@lowers("scaled_dot_product_attention")
def attention(out: Result, q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    dropout, is_causal, scale, shares_heads = options
    refuse_if(not _is(dropout, 0), "dropout in attention")
    if shares_heads:
        k, v = (it.repeat(q.shape[-3] // it.shape[-3], -3) for it in (k, v))
    aligned(*(xp.zeros(it.shape[:-2]) for it in (q, k, v)))
    if isinstance(scale, Traced):
        q, scale = _affine(cast(q, out.wide), scale, None), 1.0
    if is_causal:
        # PyTorch puts the first query with the first key.
        sees = xp.compute([q.shape[-2], k.shape[-2]], lambda query, key: key <= query)
        return xp.attention(q, k, v, mask=sees if mask is None else _both(sees, mask), scale=scale)
    y = xp.attention(q, k, v, mask=mask, scale=scale)
    if mask is None:
        return y
    # A query that sees no key gives zeros.
    sees = mask if call("dtype", mask) == "bool" else mask != -math.inf
    return xp.where(sees.any(-1, keepdims=True), y, False)


def _both(sees: Any, mask: Any) -> Any:
    return sees & mask if call("dtype", mask) == "bool" else xp.where(sees, mask, -math.inf)


@lowers("_native_multi_head_attention")
def multi_head_attention(
    out: Result, q: Any, k: Any, v: Any, width: int, heads: int, *rest: Any
) -> Any:
    """The fast path of `nn.MultiheadAttention`. Its mask is not zero where a key is hidden."""
    weight, bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = rest
    parts = (linear(out, *it) for it in zip((q, k, v), xp.split(weight, 3), xp.split(bias, 3)))
    q, k, v = (it.reshape(*it.shape[:2], heads, width // heads).swapaxes(1, 2) for it in parts)
    sees = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    y = xp.attention(q, k, v, mask=sees).swapaxes(1, 2)
    y = linear(out, y.reshape(*y.shape[:2], width), out_weight, out_bias)
    if not needs_weights:
        return y, None
    scores = q @ k.swapaxes(2, 3) * (width // heads) ** -0.5
    weights = xp.softmax(scores if sees is None else xp.where(sees, scores, -math.inf))
    return y, weights.mean(1) if averages else weights


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(out: Result, x: Any, width: int, heads: int, *rest: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    (is_gelu, is_norm_first, epsilon), (mask, mask_type) = rest[4:7], rest[15:]

    def attend(x: Any) -> Any:
        return multi_head_attention(
            out, x, x, x, width, heads, *rest[:4], mask, False, False, mask_type
        )[0]

    def feed_forward(x: Any) -> Any:
        return linear(
            out, (xp.gelu if is_gelu else xp.relu)(linear(out, x, *rest[11:13])), *rest[13:15]
        )

    for block, affine in (attend, rest[7:9]), (feed_forward, rest[9:11]):
        x = x + block(layer_norm(out, x, [width], *affine, epsilon) if is_norm_first else x)
        x = x if is_norm_first else layer_norm(out, x, [width], *affine, epsilon)
    return x


@lowers("convolution")
def convolution(out: Result, x: Any, filters: Any, bias: Any, *_: Any) -> Any:
    *slides, is_transposed, extra, groups = out.fixed(*range(3, 9))
    strides, padding, dilations, extra = (per_axis(it, x.ndim - 2) for it in (*slides, extra))
    x, filters = cast(x, out.wide), cast(filters, out.wide)
    window = {"strides": strides, "pads": padding * 2, "dilations": dilations, "group": groups}
    if is_transposed:
        y = onnx("ConvTranspose", x, filters, output_padding=extra, **window)
    else:
        y = onnx("Conv", x, filters, **window)
    return _plus(y, _per_channel(bias, x.ndim))


def _pool(name: str, axes: int, x: Any, window: Sequence[Any], **attributes: Any) -> Any:
    """Pools the last `axes` axes of `x`, which may lack the batch axis."""
    kernel = per_axis(window[0], axes)
    attributes |= {
        "strides": per_axis(window[1] or kernel, axes),
        "pads": per_axis(window[2], axes) * 2,
    }
    is_batch = x.ndim == axes + 2
    results = onnx(name, x if is_batch else x[None], kernel_shape=kernel, **attributes)
    return (
        results
        if is_batch
        else [it[0] for it in results]
        if isinstance(results, list)
        else results[0]
    )


def _max_pool(axes: int) -> Any:
    def lower(out: Result, x: Any, *window: Any) -> Any:
        options = {"dilations": per_axis(window[3], axes), "ceil_mode": window[4]}
        y, at = _pool("MaxPool", axes, x, window, outputs=2, **options)
        return y, at % math.prod(x.shape[-axes:])

    return lower


def _average_pool(axes: int) -> Any:
    def lower(out: Result, x: Any, *window: Any) -> Any:
        kernel, _, padding, rounds_up, counts_padding, divisor = (*window, None)[:6]
        x = cast(x, out.wide if out.wide[0] == "f" else "f64")
        options = {"ceil_mode": rounds_up, "count_include_pad": counts_padding and divisor is None}
        y = _pool("AveragePool", axes, x, window, **options)
        if divisor is None:
            return y
        for axis, (size, step, before) in enumerate(
            zip(*(per_axis(it, axes) for it in (kernel, window[1] or kernel, padding))), -axes
        ):
            start = xp.arange(y.shape[axis]) * step - before
            count = xp.minimum(start + size, x.shape[axis]) - xp.maximum(start, 0)
            y = y * cast(count, call("dtype", y)).reshape(count.size, *[1] * (-axis - 1))
        return (y if out.wide[0] == "f" else xp.rint(y)) / divisor

    return lower


def _adaptive_pool(out: Result, x: Any, sizes: Sequence[Any]) -> Any:
    x = cast(x, out.wide)
    if all(is_fixed(size, 1) for size in sizes):
        return x.mean([*range(-len(sizes), 0)], keepdims=True)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):

        def mean(*at: Any, x: Any = x, axis: int = axis, size: Any = size) -> Any:
            start, end = (
                at[axis] * x.shape[axis] // size,
                -(-(at[axis] + 1) * x.shape[axis] // size),
            )
            total = xp.sum_over(end - start, lambda k: x[(*at[:axis], start + k, *at[axis + 1 :])])
            return total / (end - start)

        x = xp.compute([*x.shape[:axis], size, *x.shape[axis + 1 :]], mean)
    return x


lowers("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")(_adaptive_pool)
for _axes in (1, 2, 3):
    lowers(f"avg_pool{_axes}d")(_average_pool(_axes))
    lowers(f"max_pool{_axes}d_with_indices")(_max_pool(_axes))


@lowers("col2im")
def col2im(
    out: Result,
    x: Any,
    image: Sequence[Any],
    kernel: Any,
    dilations: Any,
    padding: Any,
    strides: Any,
) -> Any:
    sizes = [xp.stack([cast(size, "i64") for size in it]) for it in (image, per_axis(kernel, 2))]
    window = {
        "dilations": per_axis(dilations, 2),
        "pads": per_axis(padding, 2) * 2,
        "strides": per_axis(strides, 2),
    }
    y = onnx("Col2Im", x if x.ndim == 3 else x[None], *sizes, **window)
    return y if x.ndim == 3 else y[0]


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    out: Result, x: Any, grid: Any, mode: int, padding: int, aligns_corners: bool
) -> Any:
    how = {
        "mode": ["linear", "nearest", "cubic"][mode],
        "padding_mode": ["zeros", "border", "reflection"][padding],
    }
    return onnx("GridSample", x, grid, align_corners=aligns_corners, **how)
