"""`verify`, `calibrate`, `tune` and `profile`, and the commands that need ONNX Runtime."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from models import BLOCK, GROWING, HERE, model
from onnx import numpy_helper

import anyshape

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(size=(32, 32)), "v": RANDOM.normal(size=(32, 10))}

# A fault in an operator: ONNX Runtime runs the model's function, and we this definition.
FAULTY = """anyshape 1
operator "com.example.Twice" {
  %x: T[..., n] = input x
  %y = mul %x, %x
  output y = %y
}"""


def classifier() -> onnx.ModelProto:
    text = """
        classifier (float[batch, 32] x) => (float[batch, 10] scores) {
            product = MatMul(x, w)
            active = Relu(product)
            doubled = com.example.Twice(active)
            summed = Add(doubled, x)
            scores = MatMul(summed, v)
        }
        <domain: "com.example", opset_import: ["": 21]>
        Twice (a) => (b) { b = Add(a, a) }"""
    proto = onnx.load_from_string(model(text, ', "com.example": 1'))
    for name, weights in WEIGHTS.items():
        proto.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    return proto


def batch(rows: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(rows).normal(size=(rows, 32)).astype(np.float32)}


def command(folder: Path, line: str) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-m", *shlex.split(line)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    onnx.save(classifier(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "faulty.any").write_text(FAULTY)
    (tmp_path / "samples").mkdir()
    for number in range(3):
        np.savez(tmp_path / f"samples/{number}.npz", **batch(number + 1))
    return tmp_path


def test_the_commands_of_the_manual_run(folder: Path) -> None:
    page = (HERE / "../../docs/verifying.md").read_text()
    lines = re.findall(r"^anyshape .*", page, re.MULTILINE)
    assert len(lines) == 12
    printed = {}
    for line in lines:
        done = command(folder, line)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        printed[line] = done.stdout
    assert f"agrees with ONNX Runtime {onnxruntime.__version__}" in printed[lines[1]]
    assert "over 6 rows: top-1 1.0000" in printed[lines[1]]
    assert printed[lines[4]].count("verified") == 3
    assert json.loads(printed[lines[6]])["calls"][0]["outputs"][0]["error"] > 1e-4
    assert "active: f32[1, 32]" in printed[lines[10]]
    assert not (folder / "bug.onnx").exists()


def test_a_faulty_operator_is_named_and_reduced(folder: Path) -> None:
    flags = "--ops faulty.any --against onnxruntime --inputs samples --reduce bug.onnx"
    done = command(folder, f"anyshape verify model.onnx {flags}")
    assert done.returncode == 1
    assert "first differs at node `Twice:doubled` (com.example.Twice)" in done.stderr
    onnx.checker.check_model(folder / "bug.onnx", full_check=True)
    assert [node.op_type for node in onnx.load(folder / "bug.onnx").graph.node] == ["Twice"]
    again = "anyshape verify bug.onnx --inputs bug.data"
    assert command(folder, again).returncode == 0
    assert command(folder, f"{again} --ops faulty.any").returncode == 1


def test_random_numbers_are_blamed_only_if_they_matter(folder: Path) -> None:
    proto = classifier()
    nodes = [
        onnx.helper.make_node("RandomNormalLike", ["given"], ["noise"]),
        onnx.helper.make_node("Mul", ["noise", "scale"], ["scaled"]),
        onnx.helper.make_node("Add", ["given", "scaled"], ["x"]),
    ]
    proto.graph.input[0].name = "given"
    proto.graph.input.append(onnx.helper.make_tensor_value_info("scale", 1, []))
    for node in reversed(nodes):
        proto.graph.node.insert(0, node)
    for scale, blamed in [(0.0, "doubled"), (1.0, "noise")]:
        inputs, ops = {"given": batch(2)["x"], "scale": scale}, folder / "faulty.any"
        report = anyshape.verify(proto.SerializeToString(), inputs, against="onnxruntime", ops=ops)
        assert report["first_difference"]["value"] == blamed


def test_verify_returns_the_figures_that_numpy_gives(folder: Path) -> None:
    path, inputs = folder / "model.onnx", batch(5)
    ours = anyshape.load(path)(inputs)["scores"].astype(np.float64)
    wanted = (ours + RANDOM.normal(size=ours.shape) * 20).astype(np.float32)
    report = anyshape.verify(path, inputs, expected={"scores": wanted}, logits=True)
    (found,), apart = report["calls"][0]["outputs"], np.abs(ours - wanted)
    assert not report["passed"]
    assert found["absolute"]["error"] == apart.max()
    assert tuple(found["absolute"]["at"]) == np.unravel_index(apart.argmax(), apart.shape)
    assert found["relative"]["error"] == pytest.approx((apart / np.abs(wanted)).max())
    lengths = np.linalg.norm(ours) * np.linalg.norm(wanted)
    assert found["cosine"] == pytest.approx((ours * wanted).sum() / lengths)
    log_q, log_p = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (ours, wanted))
    (agreement,) = report["agreement"]
    assert agreement["top1"] == np.mean(ours.argmax(1) == wanted.argmax(1))
    assert agreement["kl"] == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(1).mean(), 1e-4)
    lax = {"min_cosine": found["cosine"] - 1e-6}
    assert anyshape.verify(path, inputs, expected={"scores": wanted}, thresholds=lax)["passed"]


def test_verify_takes_each_reference(folder: Path) -> None:
    path, calls = folder / "model.onnx", [batch(1), batch(4)]
    anyshape.compile(path, folder / "m.anyshape")
    for against in [None, "interpreter", "onnxruntime", folder / "m.anyshape"]:
        report = anyshape.verify(path, calls, against=against)
        assert report["passed"]
        assert len(report["calls"]) == 2
    assert anyshape.verify(path, calls, precision="bf16")["accuracy"]["layers"]

    ops = folder / "faulty.any"
    report = anyshape.verify(path, calls, against="onnxruntime", reduce=True, ops=ops)
    assert report["first_difference"]["value"] == "doubled"
    reduced = report["reduced"]
    np.testing.assert_array_equal(
        anyshape.load(reduced["model"])(reduced["inputs"])["doubled"],
        reduced["expected"]["doubled"],
    )


def test_strings_sequences_and_maps_reach_onnx_runtime() -> None:
    text = """
        all (string[n] words, seq(float[m]) parts, float[n, 2] p)
            => (string[n] same, seq(float[m]) more, seq(map(string, float)) named) {
            same = Identity(words)
            joined = ConcatFromSequence<axis = 0>(parts)
            more = SequenceInsert(parts, joined)
            named = ai.onnx.ml.ZipMap<classlabels_strings = ["z", "a"]>(p)
        }"""
    inputs = {
        "words": np.array(["été", ""], object),
        "parts": [np.ones(2, np.float32), np.zeros(0, np.float32)],
        "p": np.array([[1, 2], [3, 4]], np.float32),
    }
    report = anyshape.verify(model(text, ', "ai.onnx.ml": 3'), inputs, against="onnxruntime")
    assert report["passed"], report
    assert [it["name"] for it in report["calls"][0]["outputs"]] == ["same", "more", "named"]


def test_bad_arguments_are_named(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path, inputs = folder / "model.onnx", batch(1)
    monkeypatch.setenv("ANYSHAPE_ONNXRUNTIME", str(folder / "absent.so"))
    for arguments, message in [
        ({"thresholds": {"cosine": 1}}, "no threshold `cosine`"),
        ({"thresholds": {"min_top1": 99}}, "from 0 to 1"),
        ({"expected": [inputs, inputs]}, "2 calls"),
        ({"logits": "x"}, "`x` is not a compared output"),
        ({"against": "onnxruntime"}, "absent.so"),
    ]:
        with pytest.raises(anyshape.Error, match=message):
            anyshape.verify(path, inputs, **arguments)
    with pytest.raises(anyshape.InputError, match="`x`"):
        anyshape.verify(path, {"x": "text"})
    with pytest.raises(anyshape.Error, match="external data"):
        anyshape.calibrate(path, inputs, folder / "weights")


def test_calibrate_and_tune_write_what_load_reads(folder: Path) -> None:
    path, calls = folder / "model.onnx", [batch(8), batch(3)]
    found = anyshape.calibrate(path, iter(calls), folder / "c.json", method="percentile")
    assert (found["samples"], len(found["layers"])) == (2, 2)
    assert found["layers"][0]["min"] < 0 < found["layers"][0]["max"]
    tuned = anyshape.tune(path, calls, folder / "t.json", seconds=2)
    assert tuned["choices"] == json.loads((folder / "t.json").read_text())["choices"]
    options = {"precision": "int8", "calibration": folder / "c.json", "tuning": folder / "t.json"}
    assert anyshape.verify(path, calls, thresholds={"tolerance": 0.05}, **options)["passed"]


def test_profile_gives_each_kernel() -> None:
    kernels = anyshape.profile(BLOCK, {"x": np.ones((1, 3, 64), np.float32)})
    assert (kernels[0]["operator"], kernels[0]["flops"]) == ("packed_matmul", 3 * 192 * 129)
    inputs = {"x": np.ones(2, np.float32), "so_far": np.ones(1000, np.float32)}
    kernels = anyshape.profile(GROWING, inputs, bind={"longer": "so_far"})
    assert sum(it["flops"] for it in kernels if "ReduceSum:total" in it["nodes"]) >= 1002
