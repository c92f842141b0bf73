"""Where ONNX's text is silent or agrees with ONNX Runtime, anyshape gives what that gives."""

import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from models import model
from numpy.testing import assert_allclose, assert_array_equal

import anyshape

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def combinations(count, **choices):
    """A seeded sample of them."""
    every = [dict(zip(choices, it, strict=True)) for it in itertools.product(*choices.values())]
    return random.Random(0).sample(every, min(count, len(every)))


def agree(operator, inputs, outputs=1, opset=21, atol=1e-5, **attributes):
    """Where ONNX Runtime gives NaN for a padded query, anyshape must give a number."""
    domain, _, name = operator.rpartition(".")
    names = ["" if it is None else f"x{n}" for n, it in enumerate(inputs)]
    feed = {name: np.asarray(it) for name, it in zip(names, inputs, strict=True) if name}
    results = [f"y{n}" for n in range(outputs)]
    attributes = {key: value for key, value in attributes.items() if value is not None}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, results, domain=domain, **attributes)],
        "node",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(it.dtype), it.shape
            )
            for name, it in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [onnx.helper.make_opsetid(*it) for it in [("", opset), ("com.microsoft", 1)]]
    file = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    theirs = onnxruntime.InferenceSession(file).run(None, feed)
    for ours, expected in zip(anyshape.InferenceSession(file).run(None, feed), theirs, strict=True):
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        expected = np.where(np.isnan(expected), 0, expected).astype(float)
        # The absolute tolerance shrinks with an output whose values are all small.
        scale = min(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        assert_allclose(ours.astype(float), expected, 1e-4, atol * scale, equal_nan=False)


def left_padding(counts, queries, keys):
    bias = normal(len(counts), 1, queries, keys)
    for item, count in enumerate(counts):
        bias[item, ..., :count] = -np.inf
    return bias


TRANSFORMS = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@pytest.mark.parametrize("scale", [0.3, 0.6, 1.1, 1.2, 4 / 3, 2.2])
def test_nearest_resize(scale):
    for case in combinations(
        12, coordinate_transformation_mode=TRANSFORMS, nearest_mode=ROUNDINGS, size=[5, 30, 49]
    ):
        x = np.arange(case.pop("size"), dtype=np.float32)
        agree("Resize", [x, None, np.float32([scale])], **case)
        agree("Resize", [x, None, None, np.int64([int(len(x) * scale)])], **case)
    agree("Resize", [np.arange(30, dtype=np.float32), np.float32([scale])], opset=10)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_clip_has_finite_default_bounds(dtype):
    for bounds in [[], [dtype(0)], [None, dtype(0)]]:
        agree("Clip", [dtype([-np.inf, -1, 1, np.inf]), *bounds])
    agree("Clip", [np.float32([-np.inf, np.inf])], opset=6, min=0.0)


def test_empty_operands():
    agree("Squeeze", [normal(1, 2, 1), np.int64([])])
    for axes in [[0], [1], []]:
        agree("ReduceMean", [normal(0, 3), np.int64(axes)], keepdims=0)


def test_each_ngram_has_its_own_weight():
    pool = {"ngram_counts": [0, 2], "ngram_indexes": [2, 0, 1], "pool_int64s": [1, 2, 1, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    for mode in ["TF", "IDF", "TFIDF"]:
        tokens = np.int64([[1, 2, 1, 2, 2]])
        agree("TfIdfVectorizer", [tokens], mode=mode, weights=[0.1, 0.2, 0.7], **pool, **lengths)


def test_a_quantised_average_counts_the_overhang():
    x = RNG.integers(0, 256, (1, 6, 6, 6), np.uint8)
    inputs = [x, np.float32(0.1), np.uint8(120), np.float32(0.1), np.uint8(100)]
    for case in combinations(
        8, count_include_pad=[0, 1], channels_last=[0, 1], pads=[[0] * 4, [1] * 4]
    ):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
        agree("com.microsoft.QLinearAveragePool", inputs, atol=1, **window, **case)


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
def test_a_cast_to_four_bits_rounds_to_nearest(kind):
    to = getattr(onnx.TensorProto, kind)
    file = model(f"m (float[n] x) => (y) {{ a = Cast<to = {to}>(x) y = Cast<to = 1>(a) }}")
    x = np.float32([0.4, 0.6, 1.5, 2.49, 6.9, 7.6, -0.4, -0.6])
    assert_array_equal(
        anyshape.load(file)(x)["y"], onnxruntime.InferenceSession(file).run(None, {"x": x})[0]
    )
    # ONNX gives ties to the even integer, where ONNX Runtime rounds them away from zero.
    assert anyshape.load(file)([0.5, 2.5, 3.5])["y"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_on_padded_prompts(unidirectional):
    options = {"num_heads": 2, "unidirectional": unidirectional}
    x, weights = normal(3, 4, 8), [normal(8, 24) / 3, normal(24)]
    bias = left_padding([0, 2, 4], 4, 4)
    mask = np.isfinite(bias[:, 0, 0]).astype(np.int32)
    for padding, value in [([None, bias], None), ([mask, None], -np.inf), ([mask, bias], -3.0)]:
        options["mask_filter_value"] = value
        agree("com.microsoft.MultiHeadAttention", [x, x, x, None, *padding], **options)
        agree("com.microsoft.Attention", [x, *weights, padding[0], None, padding[1]], **options)
    agree("com.microsoft.MultiHeadAttention", [x[:, :2], x, x], **options)


# The queries, the new keys, the cache's room, each item's last position, and the total length.
STEPS = {
    "prompt": (4, 4, None, [3, 3], 4),
    "padded on the right": (4, 4, 6, [3, 1], 4),
    "decode": (1, 1, 6, [4, 2], 5),
    "chunk": (2, 2, 3, [4], 5),
    "shared prompt": (4, 0, 4, [3, 1], 4),
    "shared decode": (1, 0, 5, [4, 2], 5),
}


@pytest.mark.parametrize(("queries", "new", "room", "last", "total"), STEPS.values(), ids=STEPS)
def test_grouped_query_attention(queries, new, room, last, total):
    batch = len(last)
    past = [None if room is None else normal(batch, 1, room, 16) for _ in range(2)]
    start = [normal(batch, queries, 32), normal(batch, new, 16), normal(batch, new, 16), *past]
    start += [np.int32(last), np.int32(total), normal(12, 8), normal(12, 8)]
    ids, bias = RNG.integers(0, 5, (batch, queries)), left_padding([1, 2][:batch], queries, total)
    for rest, options in [
        ([], {}),
        ([ids], {}),
        ([None, bias], {}),
        ([], {"causal": 0}),
        ([], {"local_window_size": 2 if min(last) >= queries - 1 else None}),
    ]:
        heads = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
        agree("com.microsoft.GroupQueryAttention", start + rest, 3, **heads, **options)
