"""Quantised operators beside ONNX Runtime, and narrow types beside ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnxruntime import quantization

import anyshape

RANDOM = np.random.default_rng(0)
u8, i8, f32 = np.uint8, np.int8, np.float32


def ints(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def weights(*shape):
    """Small enough that ONNX Runtime's sums of pairs do not saturate on AVX2."""
    return RANDOM.integers(-63, 64, shape).astype(i8)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(f32)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(f32)


def operand(*shape):
    return [ints(u8, *shape), f32(0.05), u8(120)]


def build(nodes, fed, constants):
    """The first axis of each input is symbolic."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"{name}_0", *x.shape[1:]][: x.ndim]
        )
        for name, x in fed.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
    opsets = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=13).SerializeToString()


def compare(source, fed, step=1e-4):
    """A value that lies halfway between two codes may take either, so a few differ by one step."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(source, options).run(None, fed)
    model = anyshape.load(source)
    for ours, theirs in zip(model(fed).values(), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_allclose(ours.astype(f32), theirs, rtol=1e-5, atol=1 if ours.itemsize == 1 else step)
        assert np.mean(~np.isclose(ours, theirs, rtol=1e-4, atol=1e-4)) < 0.05
    return model


def optimised(source, tmp_path, capfd):
    (tmp_path / "model.onnx").write_bytes(source)
    assert anyshape._native.command(["anyshape", "dump", str(tmp_path / "model.onnx")]) == 0
    return capfd.readouterr().out


def single(operator, operands, fed=(0,), outputs=1, **attributes):
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(operator, names, results, domain="com.microsoft", **attributes)
    given = {name: np.asarray(x) for name, x in zip(names, operands) if name}
    inputs = {names[n]: given.pop(names[n]) for n in fed}
    return build([node], inputs, given), inputs


OUT = [f32(0.07), u8(110)]
SHARE = [f32(1 / 256), u8(0)]
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)
IDS = RANDOM.integers(0, 9, (2, 5)).astype(np.int32)
LAYERS = [
    single("QLinearAdd", [*operand(7, 40), *operand(40), *OUT], fed=(0, 3)),
    single(
        "QLinearAdd", [ints(i8, 99), f32(0.1), i8(0), i8(5), f32(0.2), i8(-3), f32(0.31), i8(9)]
    ),
    single("QLinearMul", [*operand(7, 40), *operand(7, 1), f32(0.31), u8(100)]),
    single("QLinearSigmoid", [*operand(7, 40), *SHARE]),
    single("QLinearLeakyRelu", [*operand(7, 40), *OUT], alpha=0.3),
    single("QLinearSoftmax", [*operand(3, 4, 5), *SHARE], opset=13, axis=1),
    single("QLinearSoftmax", [*operand(3, 4, 5), *SHARE], opset=11, axis=1),
    single("QLinearConcat", [*OUT, *operand(3, 9), *operand(3, 20)], fed=(2, 5), axis=-1),
    single("QLinearWhere", [floats(7, 40) > 0, *operand(7, 40), *operand(40), *OUT]),
    single("QLinearGlobalAveragePool", [*operand(2, 30, 5, 3), *OUT]),
    single("QLinearGlobalAveragePool", [*operand(2, 5, 3, 30), *OUT], channels_last=1),
    single("QLinearAveragePool", [*operand(2, 3, 7, 6), *OUT], kernel_shape=[3, 3], pads=[1] * 4),
    single(
        "QLinearAveragePool", [*operand(2, 7, 6, 3), *OUT], kernel_shape=[3, 1], channels_last=1
    ),
    single("NhwcMaxPool", [ints(u8, 2, 7, 6, 3)], kernel_shape=[2, 3], strides=[2, 1]),
    single("QuantizeLinear", [floats(4, 3), scales(3), ints(u8, 3)], axis=1),
    single("DequantizeLinear", [ints(np.int16, 4, 3), scales(), np.int16(5)]),
    single("MatMulInteger16", [ints(np.int16, 4, 3) // 4, ints(np.int16, 3, 5) // 4]),
    single(
        "QEmbedLayerNormalization",
        [IDS, IDS % 2, *(ints(u8, *rows, 16) for rows in [(9,), (6,), (2,), (), ()]), MASK]
        + [*scales(5), *ints(u8, 5)],
        fed=(0, 1, 7),
        outputs=2,
    ),
]
PRODUCTS = [
    single(
        "QLinearConv",
        [*operand(2, 6, 5, 8), weights(16, 8, 3, 3), scales(16), np.zeros(16, i8), f32(0.5), u8(99)]
        + [np.arange(16, dtype=np.int32) * 300],
        channels_last=1,
        pads=[1] * 4,
    ),
    single("QGemm", [*operand(5, 24), weights(24, 20), scales(), i8(3)], alpha=0.5),
    single(
        "QGemm",
        [*operand(24, 5), weights(20, 24), scales(20), weights(20) // 8]
        + [np.arange(20, dtype=np.int32) * 300, f32(0.3), u8(128)],
        transA=1,
        transB=1,
    ),
    single("DynamicQuantizeMatMul", [floats(2, 5, 24), weights(24, 20), scales(20)]),
    single("DynamicQuantizeMatMul", [floats(5, 24), weights(24, 20), scales(), i8(3), floats(20)]),
    single(
        "MatMulIntegerToFloat",
        [ints(u8, 2, 5, 24), weights(24, 20), scales(), scales(20), u8(7), weights(20), floats(20)],
    ),
    single(
        "QAttention",
        [ints(u8, 2, 5, 16), weights(16, 48), floats(48), scales(), scales(48), MASK, u8(128)]
        + [np.zeros(48, i8), floats(2, 2, 2, 0, 8)],
        fed=(0, 5),
        outputs=2,
        num_heads=2,
    ),
    single(
        "DynamicQuantizeLSTM",
        [floats(4, 1, 24), weights(2, 24, 64), weights(2, 16, 64), floats(2, 128), *[None] * 4]
        + [scales(2, 64) / 4, np.zeros((2, 64), i8), scales(2) / 4, np.zeros(2, i8)],
        outputs=3,
        hidden_size=16,
        direction="bidirectional",
    ),
]


def label(case):
    return onnx.load_from_string(case[0]).graph.node[0].op_type


@pytest.mark.parametrize("case", LAYERS, ids=label)
def test_layers_agree_with_onnx_runtime(case):
    compare(*case)


@pytest.mark.parametrize("case", PRODUCTS, ids=label)
def test_products_agree_and_multiply_bytes(case, tmp_path, capfd):
    compare(*case)
    products = [it for it in optimised(case[0], tmp_path, capfd).splitlines() if "d_matmul %" in it]
    assert products and all(": i32[" in line for line in products), products


def test_a_mean_which_onnx_runtime_only_defines():
    source, fed = single("QLinearReduceMean", [*operand(7, 41), *OUT], axes=[1], keepdims=0)
    expected = np.rint((fed["x0"].mean(axis=1) - 120) * 0.05 / 0.07) + 110
    assert_array_equal(anyshape.load(source)(fed)["y0"], expected)


@pytest.mark.parametrize(
    ("data", "blocks", "zeros", "attributes"),
    [
        (ints(ml_dtypes.int4, 9, 41), (9, 3), None, {}),
        (ints(ml_dtypes.uint4, 9, 41), (9, 3), ints(ml_dtypes.uint4, 9, 3), {}),
        (ints(ml_dtypes.int4, 33, 9), (3, 9), None, {"gather_axis": 1, "quantize_axis": 0}),
        (ints(u8, 9, 24), (9, 3), None, {}),
        (ints(u8, 9, 24), (9, 3), ints(u8, 9, 2), {}),
        (ints(u8, 9, 2, 12), (9, 2, 3), ints(u8, 9, 2, 1), {"bits": 2, "quantize_axis": 2}),
        (ints(u8, 9, 48), (9, 3), ints(u8, 9, 3), {"bits": 8}),
        (floats(9, 48).astype(ml_dtypes.float8_e4m3fn), (1, 1), None, {"block_size": 0}),
        (floats(9, 48).astype(ml_dtypes.float4_e2m1fn), (9, 3), None, {}),
    ],
)
def test_rows_are_gathered_from_a_packed_table(data, blocks, zeros, attributes, tmp_path, capfd):
    operands = [data, IDS - 3, scales(*blocks), zeros]
    source, fed = single("GatherBlockQuantized", operands, (1,), **{"block_size": 16, **attributes})
    model = compare(source, fed)
    held = [it for it in optimised(source, tmp_path, capfd).splitlines() if "= weight" in it]
    assert any(": u8[" in line for line in held) and not any(
        str([*data.shape]) in line for line in held if "f32" in line
    )
    assert not model(IDS + 9)["y0"].any(), "rows past the table are zeros"


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.uint2, i8])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_dequantised_blocks_stay_packed(dtype, is_transposed, tmp_path, capfd):
    stored = {"w": ints(dtype, 80, 24), "s": scales(3, 24), "z": ints(dtype, 3, 24)}
    stored = {name: x.T if is_transposed else x for name, x in stored.items()}
    nodes = [
        helper.make_node("DequantizeLinear", [*stored], ["d"], axis=is_transposed, block_size=32),
        helper.make_node("Gemm", ["x", "d"], ["y"], transB=is_transposed),
    ]
    fed = {"x": floats(5, 80)}
    source = build(nodes, fed, stored)
    compare(source, fed)
    assert "block_matmul" in optimised(source, tmp_path, capfd)


def network(path):
    stored = {"k": floats(8, 3, 3, 3) / 4, "w": floats(10, 16) / 2, "b": floats(10)}
    text = """<ir_version: 10, opset_import: ["": 21]> m (float[n, 3, 8, 8] x) => (float[n, 10] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k)
        l = LeakyRelu(c)
        s = Sigmoid(l)
        m = Mul(l, s)
        a = Add(m, c)
        j = Concat<axis = 1>(a, l)
        p = AveragePool<kernel_shape = [3, 3]>(j)
        q = GlobalAveragePool(p)
        f = Flatten(q)
        y = Gemm<transB = 1>(f, w, b)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    onnx.save(model, path)


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_what_the_quantiser_of_onnx_runtime_writes(form, tmp_path):
    fed, path = {"x": floats(16, 3, 8, 8)}, str(tmp_path / "quantised.onnx")
    samples = iter([fed])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    network(tmp_path / "plain.onnx")
    quantization.quantize_static(
        tmp_path / "plain.onnx",
        path,
        Reader(),
        form,
        None,
        True,
        True,
        quantization.QuantType.QUInt8,
    )
    stored = onnx.load(path).graph.initializer
    step = next(numpy_helper.to_array(it) for it in stored if it.name == "y_scale")
    compare(path, fed, 1.001 * step)


FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def cast(x, name, **attributes):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(name))
    node = helper.make_node("Cast", ["x"], ["y"], to=to, **attributes)
    return anyshape.load(build([node], {"x": x}, {}))(x)["y"].astype(f32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FLOATS)
def test_every_half_rounds_as_in_ml_dtypes(name):
    assert_array_equal(cast(HALVES, name, saturate=0), HALVES.astype(name).astype(f32))
    assert_array_equal(cast(HALVES, name), numpy_helper.saturate_cast(HALVES, name).astype(f32))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("saturate", [False, True])
def test_rounding_to_a_power_of_two(mode, saturate):
    x = np.arange(1 << 16, 0x7F80_0000, 1 << 16, dtype=np.uint32)
    x = np.concatenate([x - 1, x, x + 1]).view(f32)
    expected = numpy_helper.to_float8e8m0(x, saturate, mode).astype(f32)
    assert_array_equal(cast(x, "float8_e8m0fnu", round_mode=mode, saturate=saturate), expected)
