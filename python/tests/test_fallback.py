import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from models import COUNTING, model, python
from numpy.testing import assert_allclose, assert_array_equal

import anyshape

DOMAINS = ', "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'

# An operator that only ONNX Runtime has. Each use takes an operand and a mask.
POOL = "com.microsoft.MaxpoolWithMask<kernel_shape = [2], pads = [0, 1]>"

CASES = {
    # Both of its nodes for ONNX Runtime make one part, though ours lie between them in the file.
    "two islands": (
        """m (float[n, 1, 3] x) => (float[n, 1, 3] y)
        <float[3] w = {1, 2, 3}, int32[1, 1, 3] mask = {1, 1, 1}> {
            two = Constant<value = float {2}>()
            a = Mul(x, two)
            b = POOL(a, mask)
            c = Add(a, w)
            d = POOL(c, mask)
            e = Add(b, d)
            y = Mul(e, two)
        }""",
        ["anyshape", "ONNX Runtime", "anyshape"],
    ),
    # ONNX cannot infer what follows this operator.
    "unknown types": (
        """m (float[n, 1, 3] x) => (float[n, 1, 3] y) {
            a = POOL(x, mask) b = Exp(a) y = Neg(b)
            mask = Constant<value = int32[1, 1, 3] {1, 1, 1}>()
        }""",
        ["ONNX Runtime", "anyshape"],
    ),
    "strings in the middle": (
        """m (float[n, 1, 3] x) => (float[3, 1, n] y) {
            a = Floor(x) p = POOL(a, mask) b = Cast<to = 8>(p) c = Transpose(b)
            d = Cast<to = 1>(c) y = Neg(d)
            mask = Constant<value = int32[1, 1, 3] {1, 1, 1}>()
        }""",
        ["anyshape", "ONNX Runtime", "anyshape"],
    ),
    "within a branch and a function": (
        """m (float[n, 1, 3] x) => (float[n, 1, 3] y) {
            a = Abs(x)
            yes = Constant<value = bool {1}>()
            b = If(yes) <then_branch = t () => (float[n, 1, 3] r) { r = local.Scaled(a) },
                         else_branch = e () => (float[n, 1, 3] s) { s = Neg(a) }>
            y = Sqrt(b)
        }
        <domain: "local", opset_import: ["": 21, "com.microsoft": 1]>
        Scaled (p) => (q) { mask = Constant<value = int32[1, 1, 3] {1, 1, 1}>() q = POOL(p, mask) }""",
        ["anyshape", "ONNX Runtime", "anyshape"],
    ),
}


def engines(split):
    return [line.split(":")[0] for line in split.summary().splitlines() if line[0] != " "]


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_only_what_is_unsupported_goes_to_onnx_runtime(text, expected):
    source = model(text.replace("POOL", POOL), DOMAINS)
    with pytest.raises(anyshape.UnsupportedError):
        anyshape.load(source)
    split = anyshape.load(source, fallback="onnxruntime")
    for rows in (1, 5, 2):
        x = np.random.default_rng(rows).uniform(1, 9, (rows, 1, 3)).astype(np.float32)
        [y] = onnxruntime.InferenceSession(source).run(None, {"x": x})
        assert_allclose(split(x)["y"], y, rtol=1e-6)
    assert engines(split) == expected
    assert split.stats()["compiles"] == expected.count("anyshape")
    assert_array_equal(pickle.loads(pickle.dumps(split))(x)["y"], split(x)["y"])


def test_a_classifier_with_strings_and_maps_and_the_reasons():
    text = """m (float[n, 2] x) => (seq(map(string, float)) chances)
    <int64[1] axes = {1}, int32[1, 1, 2] mask = {1, 1}> {
        a = Unsqueeze(x, axes) b = POOL(a, mask) c = Squeeze(b, axes)
        [soft] scores = Softmax(c)
        [zip] chances = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog"]>(scores)
    }"""
    session = anyshape.InferenceSession(
        model(text.replace("POOL", POOL), DOMAINS), fallback="onnxruntime"
    )
    assert session.run(None, {"x": [[1, 1]]}) == [[{"cat": 0.5, "dog": 0.5}]]
    summary = session.model.summary()
    assert "1 Softmax\nONNX Runtime: 1 ZipMap\n  ZipMap `zip`: " in summary
    for feed, why in [({}, "missing"), ({"x": np.ones((1, 2))}, "float64"), ({"x": [1]}, "shape")]:
        with pytest.raises(anyshape.InputError, match=why):
            session.run(None, feed)
    with pytest.raises(anyshape.UnsupportedError, match="has no `save`"):
        session.model.save("never")


def test_what_neither_engine_has_is_refused_and_a_whole_model_stays_whole():
    with pytest.raises(anyshape.UnsupportedError, match="neither.*Odd"):
        anyshape.load(model("m (float[2] x) => (y) { y = Odd(x) }"), fallback="onnxruntime")
    whole = anyshape.load(model("m (float[2] x) => (y) { y = Neg(x) }"), fallback="onnxruntime")
    assert engines(whole) == ["anyshape"]


def test_the_error_names_the_fallback():
    source = model(CASES["unknown types"][0].replace("POOL", POOL), DOMAINS)
    with pytest.raises(
        anyshape.UnsupportedError, match='(?s)MaxpoolWithMask.*fallback="onnxruntime"'
    ):
        anyshape.InferenceSession(source)


def test_the_users_own_operators_run_beside_onnx_runtimes():
    @anyshape.operator("local.Scaled", "f32[a, b, c] -> f64[a, b, c]")
    def scaled(x, *, by):
        if np.isnan(x).any():
            raise ArithmeticError
        return x.astype(np.float64) * by

    text = f"""m (float[n, 1, 3] x) => (y) <int32[1, 1, 3] mask = {{1, 1, 1}}> {{
        a = local.Scaled<by = 2.0>(x) b = Cast<to = 1>(a) c = {POOL}(b, mask)
        d = Reshape(c, shape) y = local.Scaled<by = 5.0>(d)
        shape = Constant<value = int64[3] {{-1, 1, 3}}>()
    }}"""
    split = anyshape.load(model(text, DOMAINS), ops=scaled, fallback="onnxruntime")
    assert split([[[1, 3, 2]]])["y"].tolist() == [[[30, 30, 20]]]
    assert engines(split) == ["anyshape", "ONNX Runtime", "anyshape"]
    with pytest.raises(anyshape.InputError) as raised:
        split([[[np.nan] * 3]])
    assert isinstance(raised.value.__cause__, ArithmeticError)


def test_terminate_and_ctrl_c_stop_a_split_model():
    proto = onnx.load_from_string(COUNTING)
    foreign = onnx.parser.parse_node("a, b = com.microsoft.BifurcationDetector(v, v, i)")
    proto.graph.node.append(foreign)
    proto.graph.input.extend(onnx.helper.make_tensor_value_info(it, 7, [1]) for it in "vi")
    proto.graph.output.add(name="a")
    proto.graph.node[1].attribute[0].g.input[0].name = "j"
    proto.graph.node[1].attribute[0].g.node[1].input[0] = "j"
    proto.opset_import.add(domain="com.microsoft", version=1)
    session = anyshape.InferenceSession(proto.SerializeToString(), fallback="onnxruntime")
    feed, options = {"times": 2**60, "v": [0], "i": [0]}, anyshape.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(anyshape.CancelledError):
        session.run(None, feed, options)
    script = """
        import os, signal, sys, threading, anyshape
        split = anyshape.load(bytes.fromhex(sys.argv[1]), fallback="onnxruntime")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            split(times=2**60, v=[0], i=[0])
        except KeyboardInterrupt:
            print(split(times=3, v=[0], i=[0])["last"])
    """
    assert python(script, proto.SerializeToString().hex()) == "2\n"


def test_a_part_that_proves_unsupported_in_a_call_moves_to_onnx_runtime():
    # The input has no rank, so nothing is imported at load. The loop then changes a rank.
    text = """m (float[] x) => (float[] y) <int64[1] axes = {0}, bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w) {
            w = Unsqueeze(v, axes) most = ReduceMax<keepdims = 0>(v)
            count = Cast<to = 1>(i) on = Less(count, most)
        }>
    }"""
    split = anyshape.load(model(text), fallback="onnxruntime")
    assert engines(split) == ["anyshape"]
    assert split([2])["y"].tolist() == [[[[2]]]]
    assert engines(split) == ["ONNX Runtime"] and "the compile failed" in split.summary()
