"""Operators that have a choice of algorithms, beside ONNX Runtime, on each side of the choice."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import anyshape

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def check(operator, calls, *constants, fixed=(), outputs=1, domain="", formula=None, **attributes):
    """Each call has the first operands. Their axes are symbolic, but for those in `fixed`."""
    names = [f"x{n}" for n in range(len(calls[0]) + len(constants))]
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [size if axis in fixed else f"{name}_{axis}" for axis, size in enumerate(x.shape)],
        )
        for name, x in zip(names, calls[0])
    ]
    stored = map(numpy_helper.from_array, map(np.asarray, constants), names[len(inputs) :])
    results = [onnx.ValueInfoProto(name=f"y{n}") for n in range(outputs)]
    node = helper.make_node(operator, names, [y.name for y in results], domain=domain, **attributes)
    graph = helper.make_graph([node], "test", inputs, results, list(stored))
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", 3)]
    source = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    sessions = [anyshape.InferenceSession(source), onnxruntime.InferenceSession(source)]
    for call in calls:
        results, expected = (session.run(None, dict(zip(names, call))) for session in sessions)
        for ours, theirs in zip(results, formula(*call) if formula else expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if ours.dtype.kind == "f":
                assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
            else:
                assert_array_equal(ours, theirs)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", [(5, 0.5, 0.3), (1000, 0.1, -9.0), (1000, 0.0), (0,), ()])
def test_suppression(centred, limits):
    def call(batch, classes, count):
        boxes = RANDOM.uniform(1, 30, (batch, count, 4)).astype(np.float32)
        return boxes, floats(batch, classes, count).round(1)

    limits = [np.int64(x) if n == 0 else np.float32(x) for n, x in enumerate(limits)]
    calls = [call(1, 1, 1), call(2, 3, 33), call(1, 2, 700)]
    check("NonMaxSuppression", calls, *limits, center_point_box=centred)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("parts, inverse, onesided", [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0)])
def test_fourier_transforms_of_any_length(dtype, parts, inverse, onesided):
    calls = [[floats(2, length, parts).astype(dtype)] for length in [1, 2, 17, 360, 1031, 4096]]

    # ONNX Runtime loses three digits at a prime length.
    def by_numpy(x):
        transform = np.fft.rfft if onesided else np.fft.ifft if inverse else np.fft.fft
        y = transform(x.astype(np.float64) @ [1, 1j][:parts])
        return [np.stack([y.real, y.imag], -1).astype(dtype)]

    settings = {"formula": by_numpy, "axis": 1, "inverse": inverse, "onesided": onesided}
    check("DFT", calls, fixed=[2], **settings)
    check("DFT", calls[4:5], fixed=[1, 2], **settings)


@pytest.mark.parametrize("kernel", [(3, 3), (7, 4), (1, 5), (2, 6)])
@pytest.mark.parametrize("strides", [(2, 2), (3, 2), (1, 4)])
def test_transposed_convolutions(kernel, strides):
    calls = [[floats(2, 17, 3, 5)], [floats(1, 17, 2, 2)]]
    extra = {"output_padding": [0, 1], "pads": [0, 1, 1, 0]}
    check("ConvTranspose", calls, floats(17, 3, *kernel), fixed=[1], strides=strides, **extra)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("kernel, stride", [(3, 2), (2, 3), (5, 1), (9, 2), (19, 4)])
def test_pooling(operator, kernel, stride):
    calls = [[floats(2, 3, 21, 70)], [floats(1, 1, 19, 19)]]
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2, 0, 1, 1]}
    check(operator, calls, **window)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
def test_padding(mode):
    check("Pad", [[floats(4, 40)], [floats(3, 5)]], [2, 4, 1, 3], mode=mode)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_integer_products_of_two_inputs(dtype, batch):
    def call(rows, depth, cols):
        # ONNX Runtime saturates on AVX2 with larger signed operands.
        b = RANDOM.integers(*{np.uint8: (0, 256), np.int8: (-64, 64)}[dtype], (*batch, depth, cols))
        return RANDOM.integers(0, 256, (*batch, rows, depth)).astype(np.uint8), b.astype(dtype)

    calls = [call(1, 1, 1), call(7, 33, 65), call(300, 1030, 17)]
    check("MatMulInteger", calls)
    check("MatMulInteger", calls, np.uint8(200), dtype(3))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", [1, 7, 40])
def test_top_k(axis, count):
    calls = [[floats(*shape).round(1)] for shape in [(40, 41), (1500, 40), (40, 1500)]]
    check("TopK", calls, [count], outputs=2, axis=axis, largest=count % 2)


@pytest.mark.parametrize("spread", [1, 10**6])
def test_keys_that_are_close_together_or_far_apart(spread):
    keys = [spread * key for key in range(-40, 900, 3)]
    x = np.append(RANDOM.integers(-50, 950, 200) * spread, [-(2**63), 2**63 - 1])
    pairs = {"keys_int64s": keys, "values_int64s": range(len(keys)), "default_int64": -7}
    check("LabelEncoder", [[x]], domain="ai.onnx.ml", **pairs)


@pytest.mark.parametrize("count", [2, 3, 100, 20000])
def test_keys_from_the_whole_range(count):
    keys = RANDOM.integers(-(2**63), 2**63 - 1, count)
    x = np.concatenate([keys, keys + 1, [0, -1, -(2**63), 2**63 - 1]])
    pairs = {"keys_int64s": keys.tolist(), "values_int64s": range(count), "default_int64": -7}
    check("LabelEncoder", [[x]], domain="ai.onnx.ml", **pairs)
