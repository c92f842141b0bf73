import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import BLOCK, GROWING, TWO, model
from numpy.testing import assert_array_equal

import anyshape

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_precision_and_weights():
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in [(5, 64), (64, 32)])
    text = "g (float[n, 64] x) => (float[n, 32] y) {[dense] y = MatMul(x, w)}"
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))

    def error(**options):
        y = anyshape.load(proto.SerializeToString(), **options)(x=x)["y"]
        return np.linalg.norm(y - x @ w) / np.linalg.norm(y)

    assert 1e-3 < error(precision="bf16") < error(precision="int8") < error(weights="int4") < 0.1
    assert error(precision="int8", keep_f32="den*") < 1e-6
    with pytest.raises(anyshape.OptionsError, match="f32, int16, f16, bf16, int8, not `fp16`"):
        error(precision="fp16")


def test_a_model_takes_inputs_in_order_by_name_or_in_a_mapping():
    two = anyshape.load(TWO)
    assert two.inputs[0] == anyshape.Port("x", np.dtype("float32"), ("batch", 3))
    assert [port.name for port in two.outputs] == ["minus", "picked"]
    assert two.metadata["graph_name"] == "two"
    for outputs in [two(X, [2]), two(X, picks=[2]), two({"picks": [2], "x": X})]:
        assert_array_equal(outputs["minus"], -X, strict=True)
        assert_array_equal(outputs["picked"], X[:, [2]], strict=True)
    # The gather would fail, and is skipped.
    assert [*two.run({"x": X, "picks": [9]}, ["minus"])] == ["minus"]
    assert two.stats()["compiles"] == 1


def test_outputs_go_to_the_callers_memory():
    two, room = anyshape.load(TWO), np.full(10, 7, np.float32)
    view = two.run_into({"x": X, "picks": [0]}, {"minus": room})["minus"]
    assert_array_equal(view, -X)
    assert np.shares_memory(view, room) and room[6] == 7
    frozen = room.copy()
    frozen.flags.writeable = False
    for bad, why in [(X, "shares memory"), (room[::2], "dense"), (frozen, "writable")]:
        with pytest.raises(anyshape.InputError, match=why):
            two.run_into({"x": X, "picks": [0]}, {"minus": bad})


def test_state_is_carried_copied_and_cut():
    growing = anyshape.load(GROWING, bind={"longer": "so_far"})
    state = growing.new_state()
    assert [growing.run({"x": [n]}, state=state)["total"] for n in (1, 2, 4)] == [1, 3, 7]
    other = state.copy()
    state.truncate(1)
    assert_array_equal(state.get("so_far"), [1])
    assert_array_equal(other.get("so_far"), [1, 2, 4])


def test_the_options_of_the_command_line():
    fixed = anyshape.load(
        TWO, constants={"picks": np.array([1])}, shapes={"x": ["n", 3]}, dims={"n": range(1, 3)}
    )
    assert [port.shape for port in fixed.inputs + fixed.outputs] == [("n", 3), ("n", 3), ("n", 1)]
    with pytest.raises(anyshape.InputError, match=r"declared size n=1\.\.2"):
        fixed(np.zeros((3, 3), np.float32))
    plain = anyshape.load(TWO, backend="cranelift", threads=1, cache=False)
    special = anyshape.load(
        TWO, backend="cranelift", specialize={"batch": 5}, specialize_for={"x": X}
    )
    assert special.stats()["kernels_compiled"] > plain.stats()["kernels_compiled"]


def test_artifacts_and_pickles_need_no_source_and_no_compile(tmp_path):
    source = tmp_path / "two.onnx"
    source.write_bytes(TWO)
    two = anyshape.load(source)
    two.save(tmp_path / "saved")
    anyshape.compile(
        source, tmp_path / "compiled", target_cpu=["x86-64-v2", "x86-64-v4", "aarch64"]
    )
    source.unlink()
    copies = [anyshape.load(tmp_path / name) for name in ("saved", "compiled")]
    for copy in [*copies, pickle.loads(pickle.dumps(two))]:
        assert_array_equal(copy(X, [0])["minus"], -X)
        assert copy.stats()["compiles"] == 0


def test_a_model_that_compiles_in_calls_can_be_pickled_too():
    summing = model("sum (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    copy = pickle.loads(pickle.dumps(anyshape.load(summing)))
    axes = np.zeros(1, np.int64)
    for axis in (0, 1, 0):
        axes[0] = axis
        assert_array_equal(copy(X, axes)["y"], X.sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("source", "options", "kind", "text"),
    [
        ("/no/such.onnx", {}, anyshape.FileError, "/no/such.onnx"),
        (b"<html>", {}, anyshape.ModelError, "web page"),
        (model("m (float x) => (y) { y = Odd(x) }"), {}, anyshape.UnsupportedError, "Odd"),
        (TWO, {"thread": 1}, anyshape.OptionsError, "no option `thread`"),
        (TWO, {"threads": -1}, anyshape.OptionsError, "`threads`"),
        (TWO, {"backend": "gcc"}, anyshape.OptionsError, "not `gcc`"),
        (TWO, {"dims": 3}, anyshape.OptionsError, "wrong type"),
        (TWO, {"dims": {"seq": 1}}, anyshape.OptionsError, "`seq` is not one"),
        (TWO, {"fallback": "tvm"}, anyshape.OptionsError, "tvm"),
        (7, {}, TypeError, "a path or bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_load_is_an_exception_that_names_the_cause(source, options, kind, text):
    with pytest.raises(kind, match=text) as raised:
        anyshape.load(source, **options)
    assert type(pickle.loads(pickle.dumps(raised.value))) is kind


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ({"x": X}, "`picks` is missing"),
        ({"x": X, "picks": [0], "z": X}, "no input `z`"),
        ({"x": X.astype(float), "picks": [0]}, "holds f64"),
        ({"x": X.astype(complex), "picks": [0]}, "complex128"),
        ({"x": X, "picks": [0.5]}, "holds f64"),
        ({"x": X, "picks": None}, "object"),
        ({"x": [[1], [2, 3]], "picks": [0]}, "`x` cannot be read"),
        ({"x": X, "picks": [3]}, "index 3 is out of range"),
        ({0: X}, "inputs have names"),
    ],
)
def test_a_bad_call_is_an_exception_and_the_model_goes_on(inputs, text):
    two = anyshape.load(TWO)
    with pytest.raises(anyshape.InputError, match=text):
        two(inputs)
    assert two(X, [])["picked"].shape == (2, 0)


def test_the_package_has_the_command():
    command = [sys.executable, "-m", "anyshape", "run", BLOCK]
    assert b"y: f32[1, 7, 64]" in subprocess.check_output([*command, "--at", "batch=1,seq=7"])
    assert subprocess.run(command, capture_output=True).returncode == 1
