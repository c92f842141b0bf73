"""Hand-written kernels from Python. The language itself is tested in Rust."""

import inspect
import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anyshape
from anyshape import script
from anyshape.script import tasks as each

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}_kernel.py"))


@pytest.mark.parametrize(
    "options", [{"backend": "cranelift"}, {"backend": "llvm"}, {"target": "cuda-sim"}]
)
def test_the_tutorials_kernels(options):
    a, b = (
        np.random.default_rng(0).integers(-3, 4, it).astype(np.float32)
        for it in [(13, 17), (17, 67)]
    )
    matmul, scan = example("matmul")["matmul"], example("scan")
    assert_array_equal(
        anyshape.jit(lambda a, b: matmul(a + 1, b) * 2, **options)(a, b), (a + 1) @ b * 2
    )
    inputs = scan["sample"](2, 5, 19)
    ours = anyshape.jit(lambda *all: scan["selective_scan"](*all), **options)(*inputs)
    for results in ours, scan["selective_scan"].interpret(*inputs):
        for mine, theirs in zip(results, scan["reference"](*inputs), strict=True):
            assert_allclose(mine, theirs, rtol=1e-4, atol=1e-5)


def test_the_tutorial_shows_the_examples_code():
    examples = "".join(it.read_text() for it in ROOT.glob("examples/*_kernel.py"))
    examples = examples.replace(": Any", "").replace(" -> None", "")
    shown = re.findall(
        r"^def [^:]*:\n((?:    .*\n|\n)+)```", (ROOT / "docs/kernels.md").read_text(), re.M
    )
    assert len(shown) >= 5 and all(body in examples for body in shown)


def clamp(limit):
    @anyshape.kernel("f32[n] -> f32[n]")
    def clamped(x: "a type", y):  # noqa: F722
        """Its docstring, its annotations and the names from around it are no trouble."""
        for i in each(x.shape[0]):
            if x[i] > limit:
                y[i] = limit
            elif x[i] < -(limit**2):
                y[i] = -np.inf
            else:
                y[i] = script.sqrt(x[i + 0 * i])

    return clamped


def test_a_kernel_is_a_function_an_onnx_operator_and_part_of_an_artifact(tmp_path):
    x, expected = np.float32([9, -30, 4]), [5, -np.inf, 2]
    assert_array_equal(pickle.loads(pickle.dumps(clamp(5)))(x), expected)
    assert_array_equal(clamp(-2.0)(np.float32([0, -5])), [-2, -np.inf])
    header = '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
    model = onnx.parser.parse_model(
        header + "g (float[n] x) => (float[n] y) {y = com.example.Clamp(x)}"
    )
    model, ops = model.SerializeToString(), clamp(5).as_operator("com.example.Clamp")
    anyshape.load(model, ops=ops).save(tmp_path / "clamp.anyshape")
    assert_array_equal(anyshape.load(tmp_path / "clamp.anyshape")(x)["y"], expected)
    assert anyshape.verify(model, {"x": abs(x)}, against="interpreter", ops=ops)["passed"]
    assert anyshape.profile(model, {"x": x}, ops=ops)[0]["schedule"] == "hand-written: clamped"


def test_errors_give_the_line_in_the_users_file():
    def shifted(x, y):
        for i in each(x.shape[0]):
            y[i] = x[i + 1]

    line = inspect.getsourcelines(shifted)[1] + 2
    with pytest.raises(anyshape.InputError, match=f"shifted, line {line}.*index 2 is out of range"):
        anyshape.kernel("f32[n] -> f32[n]")(shifted)(np.zeros(2, np.float32))
    with pytest.raises(
        anyshape.ModelError, match=f"`shifted`, line {line}: expected a value of i32"
    ):
        anyshape.kernel("f32[n] -> i32[n]")(shifted)(np.zeros(2, np.float32))
    with pytest.raises(anyshape.ModelError, match="signature"):
        anyshape.kernel("f32[n")(shifted)
    with pytest.raises(anyshape.ModelError, match="only within"):
        each(3)
