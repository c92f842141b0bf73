import pickle
import subprocess
import sys

import numpy as np
import pytest
from models import model, python
from numpy.testing import assert_allclose, assert_array_equal

import anyshape

DOMAIN = ', "com.example": 1'
X = np.array([[4, 0, 2], [1, 1, 1]], np.float32)


@anyshape.operator("com.example.Above", "T[..., n] -> T[count], i64[]")
def above(x, *, limit, order):
    kept = np.sort(x[x > limit])
    return kept[:: -1 if order == "down" else 1], len(kept)


ABOVE = model(
    """m (float[a, b] x) => (y, count) {
        kept, count = com.example.Above<limit = 0.5, order = "down">(x)
        y = Neg(kept)
    }""",
    DOMAIN,
)


def test_a_function_gets_attributes_and_sizes_its_result(tmp_path):
    loaded = anyshape.load(ABOVE, ops=above)
    assert [len(port.shape) for port in loaded.outputs] == [1, 0]
    loaded.save(tmp_path / "saved")
    with pytest.raises(anyshape.Error, match="com.example.Above"):
        anyshape.load(tmp_path / "saved")
    copies = [anyshape.load(tmp_path / "saved", ops=[above]), pickle.loads(pickle.dumps(loaded))]
    for one in [loaded, *copies]:
        for x, kept in [(X, [4, 2, 1, 1, 1]), (X[:1], [4, 2]), (X * 0, [])]:
            assert_array_equal(-one(x)["y"], kept)
            assert one(x)["count"] == len(kept)


def test_a_failure_names_the_node_and_keeps_its_cause():
    results = iter([KeyError("mine"), KeyboardInterrupt(), X.astype(float), X.T, (X, X), X])

    @anyshape.operator("com.example.Moody", "f32[a, b] -> f32[a, b]")
    def moody(_):
        if isinstance(result := next(results), BaseException):
            raise result
        return result

    text = "m (float[a, b] x) => (y) { [here] y = com.example.Moody(x) }"
    loaded = anyshape.load(model(text, DOMAIN), ops=moody)
    with pytest.raises(anyshape.Error, match="`here`.*mine") as raised:
        loaded(X)
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(KeyboardInterrupt):
        loaded(X)
    for why in [r"f64\[2, 3\], not f32", r"f32\[3, 2\], not", "2 results"]:
        with pytest.raises(anyshape.Error, match=why):
            loaded(X)
    assert_array_equal(loaded(X)["y"], X)
    with pytest.raises(anyshape.OptionsError, match="@anyshape.operator"):
        anyshape.load(ABOVE, ops=print)


def test_a_new_operator_as_a_library_and_as_a_wheel(tmp_path):
    def run(*arguments):
        subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, check=True)

    run("anyshape", "new-op", "smooth", "--lang", "c")
    run("pip", "install", "--quiet", "--target", "site", "./smooth")
    text = "m (float[a, b] x) => (y) { y = com.example.Smooth<alpha = 0.5>(x) }"
    (tmp_path / "m.onnx").write_bytes(model(text, DOMAIN))
    options = anyshape.SessionOptions()
    options.register_custom_ops_library(tmp_path / "smooth/libsmooth.so")
    [y] = anyshape.InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": X})
    assert_allclose(y, [[4, 2, 2], [1, 1, 1]])
    script = """
        import sys, anyshape
        sys.path.append(sys.argv[1] + "/site")
        print(anyshape.load(sys.argv[1] + "/m.onnx")([[4, 0, 2]])["y"])
    """
    assert python(script, tmp_path) == "[[4. 2. 2.]]\n"


def test_a_library_for_onnx_runtime_is_named_as_one(tmp_path):
    (tmp_path / "theirs.c").write_text("void *RegisterCustomOps(void) { return 0; }")
    subprocess.run("cc -shared -fPIC theirs.c -o theirs.so".split(), cwd=tmp_path, check=True)
    options = anyshape.SessionOptions()
    options.register_custom_ops_library(tmp_path / "theirs.so")
    with pytest.raises(anyshape.Error, match="ONNX Runtime"):
        anyshape.InferenceSession(ABOVE, options)
