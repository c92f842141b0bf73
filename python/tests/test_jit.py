"""`anyshape.jit`: traced functions against the same functions in NumPy."""

import gc
import inspect
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anyshape
import anyshape.numpy as xp


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


FUNCTIONS = [
    lambda x, y: np.exp(-abs(x)) / (1 + y**2) - 3 % np.maximum(y, 0.5) + 2 // (x * x + 1),
    lambda x, y: np.where((x > y) & ~(x >= 1), np.tanh(x), np.arctan(y)).clip(-0.5, 0.5),
    lambda x, y: (x @ y.T, np.einsum("ij,kj->ki", x, y), np.outer(x[0], y[:, -1])),
    lambda x, y: (x.sum(), x.mean(0), np.max(x, axis=1, keepdims=True), x.std(1), y.var(0)),
    lambda x, y: (
        x.argmax(1),
        np.argmin(y),
        (x > 0).any(0),
        np.all(y < 2),
        np.count_nonzero(x > 0),
    ),
    lambda x, y: (np.cumsum(x, 1), y.cumprod(), np.diff(x), np.sort(x, 0), np.argsort(y)),
    lambda x, y: (np.median(x, 1), np.quantile(y, 0.3), np.linalg.vector_norm(x, axis=0)),
    lambda x, y: (x[1:, ::-2], x[..., None, -1], x[x > 0], y[x.argmax(0), [0]], *np.nonzero(y > 0)),
    lambda x, y: (x.reshape(-1, x.shape[0]), np.moveaxis(np.stack([x, y]), 0, -1), y.T.ravel()),
    lambda x, y: (np.concatenate([x, y[:1]]), np.roll(x, 2, 1), np.flip(y), np.tile(x, (2, 1))),
    lambda x, y: (np.pad(x, ((1, 0), (2, 3))), np.pad(y, 1, constant_values=4), x.repeat(2, 1)),
    lambda x, y: (np.tril(x), np.triu(y, 1), np.diagonal(x, 1), np.trace(y), *np.split(x, [1], 1)),
    lambda x, y: (
        np.take_along_axis(x, y.argsort(), 1),
        x.take([0, -1]),
        np.zeros_like(x) + x.size,
    ),
    lambda x, y: (
        x.astype(np.int8) * 3,
        x.astype(np.int32) + np.int64(1),
        y * np.float64(2),
        x / x.shape[1],
    ),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_trace_matches_numpy_at_every_shape(function):
    traces = []
    jitted = anyshape.jit(lambda x, y: traces.append(x) or function(x, y), backend="cranelift")
    for shape in [(3, 5), (1, 1), (17, 33)]:
        x, y = sample(*shape), sample(*shape, seed=1)
        ours, theirs = (
            it if isinstance(it, tuple) else (it,) for it in (jitted(x, y), function(x, y))
        )
        for a, b in zip(ours, theirs, strict=True):
            assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
    assert len(traces) == 1


def test_arguments_may_be_nested_and_only_fixed_ones_trace_again():
    traces = []

    @anyshape.jit
    def layer(x, weights, scale=1.0, *, axis=0):
        traces.append(axis)
        return {"y": (x @ weights["w"] + weights["b"][0]) * (scale / 2), "sums": [x.sum(axis)]}

    x, weights = sample(2, 3), {"w": sample(3, 4), "b": (sample(4),)}
    for scale, axis in [(2.0, 0), (3.5, 0), (3.5, 1)]:
        result = layer(x, weights, scale, axis=axis)
        assert_allclose(
            result["y"], (x @ weights["w"] + weights["b"][0]) * scale / 2, rtol=1e-5, strict=True
        )
        assert_allclose(result["sums"][0], x.sum(axis), rtol=1e-5)
    assert traces == [0, 1]
    assert layer(x.astype(np.float64), weights)["y"].dtype == np.float64
    with pytest.raises(anyshape.InputError, match="neither an array nor hashable"):
        layer(x, weights, axis={1})


def test_named_sizes_constants_and_artifacts(tmp_path):
    w = sample(8, 4)

    @anyshape.jit(shapes={"x": ("rows", 8)})
    def dense(x):
        assert x.shape[1] == 8 and repr(x) == "<f32[rows, 8]>"
        return xp.softmax(xp.layer_norm(x) @ w)

    x = sample(5, 8)
    scores = np.exp((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) @ w)
    dense.compile(x).save(tmp_path / "dense.anyshape")
    w[:] = 0
    for y in dense(x), anyshape.load(tmp_path / "dense.anyshape")(x)["output"]:
        assert_allclose(y, scores / scores.sum(1, keepdims=True), rtol=1e-4)
    assert anyshape.load(dense.to_text(x).encode()).inputs[0].shape == ("rows", 8)
    with pytest.raises(anyshape.InputError):
        dense(sample(5, 7))
    with pytest.raises(anyshape.OptionsError, match="`z`"):
        anyshape.jit(lambda x: x, shapes={"z": (1,)})(x)


def test_creation_updates_and_layers():
    @anyshape.jit
    def function(x, k):
        n = x.shape[0]
        ranges = xp.arange(n, 0, -2), xp.eye(n), xp.linspace(0, 1, n), xp.full((n - 1, 2), 7)
        updated = x.at[0].set(1).at[[1, 1]].add(x[:2]), xp.top_k(x, k.to_dim())[0]
        smoothed = xp.conv(x[None, None], np.ones((1, 1, 3), np.float32), padding=1)[0, 0]
        attended = xp.attention(*[x[:, None]] * 3, causal=True)[0]
        return *ranges, *updated, smoothed, attended, xp.default_rng(1).random(n)

    x = np.float32([3, 5, 4])
    *results, noise = function(x, np.int64(2))
    expected = [[3, 1], np.eye(3), [0, 0.5, 1], [[7, 7]] * 2, [1, 13, 4], [5, 4], [8, 12, 9], [3]]
    for ours, theirs in zip(results, expected, strict=True):
        assert_array_equal(ours, theirs)
    assert not np.array_equal(noise, function(x, np.int64(2))[-1])


def test_compute_branches_and_loops():
    @anyshape.jit
    def filtered(x, taps):
        def element(i):
            return (
                xp.sum_over(taps.shape[0], lambda j: xp.where(j <= i, x[i - j] * taps[j], 0))
                + i / 2
            )

        return xp.compute(x.shape, element)

    assert_array_equal(filtered(np.float32([1, 2, 3]), np.float32([1, 10])), [1, 12.5, 24])

    @anyshape.jit
    def root(x):
        def newton():
            is_far, step = (
                lambda s: (abs(s[0] * s[0] / x - 1) > 1e-12).any(),
                lambda s: ((s[0] + x / s[0]) / 2, s[1] + 1),
            )
            return xp.while_loop(is_far, step, (x, 0))[0]

        return xp.cond((x > 0).all(), newton, lambda: x[:0])

    assert_allclose(root(np.float64([9, 144])), [3, 12])
    assert root(np.float64([-1])).shape == (0,)


def line_of(function):
    return f"test_jit.py:{inspect.getsourcelines(function)[1] + 1}: "


def test_shape_errors_point_at_the_users_line():
    def product(x, y):
        return np.matmul(x, y)

    with pytest.raises(anyshape.ModelError, match=line_of(product) + "matmul of"):
        anyshape.jit(product, shapes={"x": (None, 3), "y": (4, None)})(sample(2, 3), sample(4, 2))
    with pytest.raises(anyshape.InputError, match=line_of(product)[:-2]):
        anyshape.jit(product)(sample(2, 3), sample(4, 2))


def test_python_cannot_branch_on_a_traced_value():
    def by_value(x):
        return x if x.sum() > 0 else -x

    def by_size(x):
        return x if x.shape[0] > 2 else -x

    for function in by_value, by_size:
        with pytest.raises(anyshape.ModelError, match=line_of(function) + ".*`where`.*`cond`"):
            anyshape.jit(function)(sample(3))
    assert anyshape.jit(lambda x: x if x.shape[0] >= 0 else None)(sample(3)).shape == (3,)


def test_misuse_raises_and_leaves_the_function_usable():
    leaked = []

    def assign(x):
        x[0] = 1

    def fail():
        raise KeyError("mine")

    for function, error, message in [
        (assign, anyshape.ModelError, r"at\[index\].set"),
        (
            lambda x: leaked.append(x) or np.asarray(x),
            anyshape.ModelError,
            "cannot be a NumPy array",
        ),
        (lambda x: x + leaked[0], anyshape.ModelError, "different graphs"),
        (lambda x: xp.cond(x.any(), lambda: x, lambda: (x, x)), anyshape.ModelError, "tuples"),
        (lambda x: xp.cond(x.any(), fail, lambda: x), KeyError, "mine"),
        (lambda x: xp.while_loop(lambda it: it.any(), lambda _: fail(), x), KeyError, "mine"),
        (lambda x: xp.compute(3, lambda _: fail()), KeyError, "mine"),
        (lambda x: x.sum(3), anyshape.ModelError, "axis"),
        (lambda x: np.fft.fft(x), TypeError, "no implementation"),
    ]:
        with pytest.raises(error, match=message):
            anyshape.jit(function)(sample(3))
    with pytest.raises(anyshape.ModelError, match="only while"):
        leaked[0] + 1
    thread = threading.Thread(target=lambda: (leaked.clear(), gc.collect()))
    thread.start()
    thread.join()


def test_jitted_functions_nest_and_serve_as_methods():
    class Scaler:
        @anyshape.jit
        def twice(self, x):
            return anyshape.jit(lambda x: 2 * x)(x)

    assert_array_equal(Scaler().twice(np.int32([1, 2])), np.int32([2, 4]), strict=True)
