"""The plugin execution provider, in sessions of the real ONNX Runtime."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest
from models import COUNTING, HERE, model, python, wait_for_llvm
from numpy.testing import assert_allclose, assert_array_equal

import anyshape

ROOT = HERE.parents[1]
DOMAINS = ', "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1'
X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)

# `POOL` is an operator that only ONNX Runtime has.
MIXED = """m (float[n, 3] x) => (float[n, 3] y)
<int64[1] axes = {1}, int32[1, 1, 3] mask = {1, 1, 1}> {
    a = Sin(x) b = Abs(a) c = Sqrt(b) d = Add(c, x) e = Unsqueeze(d, axes)
    [pool] f = POOL(e, mask)
    g = Squeeze(f, axes) h = Cos(g) i = Mul(h, x) j = Softmax(i) [last] y = Sub(j, a)
}"""


def parsed(text):
    pool = "com.microsoft.MaxpoolWithMask<kernel_shape = [2], pads = [0, 1]>"
    return model(text.replace("POOL", pool), DOMAINS)


def dense(rows=64, value=0.5):
    """A layer whose weight is large enough to be mapped from its file."""
    text = (
        "m (float[n, k] x, float[n, 64] b) => (float[n, 64] y) { p = MatMul(x, w) y = Mul(p, b) }"
    )
    proto = onnx.load_from_string(model(text))
    weight = np.full((rows, 64), value, np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return proto


ONES = {"x": np.ones((2, 64), np.float32), "b": np.ones((2, 64), np.float32)}


@pytest.fixture
def open_session(tmp_path):
    def open_session(source, options=None, **chosen):
        options, report = options or onnxruntime.SessionOptions(), tmp_path / "report"
        anyshape.register_provider(options, {"min_nodes": 1, "report": report} | chosen)
        session = onnxruntime.InferenceSession(source, options, enable_fallback=0)
        session.report = report.read_text()
        lines = session.report.splitlines()
        session.engines = [line.split(":")[0] for line in lines if line[0] != " "]
        return session

    return open_session


def agree(session, source, *feeds):
    plain = onnxruntime.InferenceSession(source)
    for feed in feeds:
        for got, want in zip(session.run(None, feed), plain.run(None, feed), strict=True):
            if isinstance(want, np.ndarray) and want.dtype.kind == "f":
                assert_allclose(got, want, atol=1e-6, strict=True)
            else:
                np.testing.assert_equal(got, want)


OURS, THEIRS = "anyshape", "ONNX Runtime"

CASES = {
    "a foreign node in the middle": (MIXED, [OURS, THEIRS, OURS], "MaxpoolWithMask `pool`: "),
    "a size that depends on data": (
        "m (float[n, 3] x) => (y, z) { a = Floor(x) y = NonZero(a) z = Neg(x) }",
        [OURS],
        "",
    ),
    "an input of no rank": ("m (float[] x) => (float[] y) { y = Softmax(x) }", [OURS], ""),
    "strings on both boundaries": (
        """m (float[n, 3] x) => (y) { i = Cast<to = 7>(x) s = Cast<to = 8>(i)
            t = com.microsoft.MurmurHash3<positive = 0>(s) u = Transpose(s) v = Cast<to = 8>(t)
            w = Transpose(v) y = StringConcat(u, w) }""",
        None,
        "",
    ),
    "a sequence within a partition": (
        "m (float[n, 3] x) => (y) { s = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = 0>(s) }",
        [OURS],
        "",
    ),
    "a sequence that leaves it": (
        "m (float[n, 3] x) => (seq(float[?, ?]) s) { a = Neg(x) s = SplitToSequence<axis = 1>(a) }",
        [OURS, THEIRS],
        "`s` is not a tensor",
    ),
    "a whole If and a whole Loop": (
        """m (float[n, 3] x) => (float[n, 3] y) <int64 times = {3}, float nine = {9}> {
            s = ReduceSum<keepdims = 0>(x) c = Less(s, nine)
            a = If(c) <then_branch = t () => (float[n, 3] r) { r = Neg(x) },
                       else_branch = e () => (float[n, 3] q) { q = Sqrt(x) }>
            y = Loop(times, "", a) <body = b (int64 i, bool go, float[n, 3] v) => (bool on, float[n, 3] w) {
                on = Identity(go) w = Add(v, x) }>
        }""",
        [OURS],
        "1 If",
    ),
    "a foreign node in a branch": (
        """m (float[n, 3] x) => (y) <int64[1] axes = {1}, int32[1, 1, 3] mask = {1, 1, 1}, float nine = {9}> {
            s = ReduceSum<keepdims = 0>(x) c = Less(s, nine) u = Unsqueeze(x, axes)
            [choice] y = If(c) <then_branch = t () => (float[n, 1, 3] r) { r = Neg(u) },
                else_branch = e () => (float[n, 1, 3] q) { a = Sin(u) [pool] q = POOL(a, mask) }>
        }""",
        [OURS, THEIRS],
        "within `e` of `choice`:\n    anyshape: 1 Sin\n",
    ),
    "a function of the model's": (
        """m (float[n, 3] x) => (y) { a = Abs(x) b = local.Twice(a) y = Sqrt(b) }
        <domain: "local", opset_import: ["": 21]> Twice (p) => (q) { q = Add(p, p) }""",
        [OURS],
        "1 Add",
    ),
}


@pytest.mark.parametrize(("text", "engines", "told"), CASES.values(), ids=CASES)
def test_partitions_give_onnx_runtimes_results(open_session, tmp_path, text, engines, told):
    (tmp_path / "m.onnx").write_bytes(source := parsed(text))
    for place in [source, tmp_path / "m.onnx"]:
        session = open_session(place)
        agree(session, source, {"x": X}, {"x": X[:1] - 1}, {"x": np.tile(X, (9, 1))})
        assert session.engines == (engines or session.engines) and OURS in session.engines
        assert told in session.report


def test_optionals_sequences_and_maps_enter_a_partition(open_session):
    source = parsed("""m (optional(float[2]) maybe, seq(float[?]) parts, map(int64, float) counts)
    => (has, joined, dense) {
        has = OptionalHasElement(maybe) joined = ConcatFromSequence<axis = 0>(parts)
        dense = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 7]>(counts)
    }""")
    session, feed = open_session(source), {"parts": [X[0], X[1, :1]], "counts": {7: 2.0}}
    assert session.engines == [OURS]
    agree(session, source, feed, feed | {"maybe": X[0, :2]})


def test_small_partitions_and_excluded_nodes_stay_with_onnx_runtime(open_session):
    source = parsed(MIXED)
    session = open_session(source, min_nodes=6)
    assert session.engines == [THEIRS] and "a partition of 5 is under `min_nodes`" in session.report
    session = open_session(source, exclude="Sin,last")
    assert session.engines == [THEIRS, OURS, THEIRS, OURS, THEIRS]
    assert "Sub `last`: `exclude` lists `last`" in session.report
    agree(session, source, {"x": X})


def test_a_node_that_fails_to_compile_is_left_with_a_logged_reason(open_session, capfd):
    # Only importing the node shows that its result has more axes than anyshape allows.
    ones = ", ".join(["1"] * 80)
    source = parsed(f"""m (float[n, 3] x) => (y) <int64[81] shape = {{{ones}, -1}}> {{
        a = Sin(x) [deep] b = Reshape(a, shape) y = Flatten<axis = 0>(b) }}""")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(source, options)
    assert session.engines == [OURS, THEIRS] and "`deep`: the compile failed" in session.report
    assert "left to ONNX Runtime" in capfd.readouterr().err
    agree(session, source, {"x": X})


def test_a_stale_shape_annotation_is_only_a_hint(open_session):
    source = parsed(MIXED.replace("int64[1] axes", "float[1, 1, 3] f, int64[1] axes"))
    agree(open_session(source), source, {"x": X[:1]}, {"x": X})


def test_options_reach_the_compiler_and_bad_ones_are_named(open_session):
    source = dense(value=1 + 2**-12).SerializeToString()
    assert open_session(source).run(None, ONES)[0][0, 0] == 64 + 2**-6
    assert open_session(source, precision="bf16").run(None, ONES)[0][0, 0] == 64
    limited = open_session(source, dims="n=3..8", backend="cranelift", specialize="n=3;n=4")
    with pytest.raises(Exception, match="anyshape: .*n"):
        limited.run(None, ONES)
    for options, why in [
        ({"precison": "bf16"}, "`precison`.*no such option"),
        ({"precision": "f8"}, "one of f32, int16"),
        ({"dims": "n"}, "NAME=VALUE"),
        ({"precision": "bf16", "keep_f32": "nothing"}, "nothing"),
    ]:
        with pytest.raises(Exception, match=why):
            open_session(source, **options)


def test_outputs_may_be_bound_even_over_an_input(open_session):
    session = open_session(model("m (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"))
    x = np.arange(40 * 40, dtype=np.float32).reshape(40, 40) % 7
    expected = x @ x
    for y in [np.empty_like(x), x]:
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        assert_array_equal(y, expected)


def test_threads_may_share_a_session(open_session):
    source = parsed(MIXED)
    session = open_session(source)
    feeds = [{"x": np.tile(X, (rows, 1))} for rows in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda _: agree(session, source, *feeds), range(4))]


def test_terminate_stops_a_call_within_a_partition(open_session):
    session, options = open_session(COUNTING), onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(Exception, match="cancelled"):
        session.run(None, {"times": np.array(2**60)}, options)
    assert session.run(None, {"times": np.array(3)}) == [2]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_sessions_thread_count_is_ours(tmp_path, threads):
    onnx.save(dense(rows=2048), tmp_path / "m.onnx")
    script = """
        import glob, sys, numpy as np, onnxruntime, anyshape
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(sys.argv[2])
        anyshape.register_provider(options, {"min_nodes": 1, "backend": "llvm"})
        feed = {"x": np.ones((999, 2048), "f"), "b": np.ones((999, 64), "f")}
        onnxruntime.InferenceSession(sys.argv[1], options).run(None, feed)
        names = [open(it).read() for it in glob.glob("/proc/self/task/*/comm")]
        print(sum(name.startswith("anyshape-") for name in names))
    """
    assert int(python(script, tmp_path / "m.onnx", threads)) == threads - 1


@pytest.mark.parametrize("external", [False, True])
def test_weights_come_from_their_file_and_the_cache_follows_it(
    open_session, tmp_path, monkeypatch, external
):
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path / "cache"))

    def stored():
        wait_for_llvm()
        return len([*tmp_path.glob("cache/programs/*.anyshape")])

    for count, (folder, value) in enumerate([("a", 1), ("b", 2)], 1):
        (tmp_path / folder).mkdir()
        path = tmp_path / folder / "m.onnx"
        onnx.save(dense(value=value), path, save_as_external_data=external, location="w.bin")
        for _ in range(2):
            session = open_session(path)
            assert session.run(None, ONES)[0][0, 0] == 64 * value and stored() == count
    file = path.with_name("w.bin") if external else path
    assert str(file) in Path("/proc/self/maps").read_text()
    # A model in memory stays off the disk.
    assert open_session(dense(value=3).SerializeToString()).run(None, ONES) and stored() == 2
    file.write_bytes(b"")
    assert session.run(None, ONES)[0][0, 0] == 128
    with pytest.raises(Exception, match="has changed since it was loaded"):
        session.run(None, ONES | {"b": ONES["b"][:1]})


def test_a_weight_that_the_session_replaces_is_not_taken_from_the_file(open_session, tmp_path):
    onnx.save(dense(value=1), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    options, other = onnxruntime.SessionOptions(), np.full((64, 64), 2, np.float32)
    options.add_external_initializers(["w"], [onnxruntime.OrtValue.ortvalue_from_numpy(other)])
    assert open_session(tmp_path / "m.onnx", options).run(None, ONES)[0][0, 0] == 128


@pytest.mark.parametrize("embedded", [False, True])
def test_a_precompiled_model_loads_only_when_it_is_trusted(open_session, tmp_path, embedded):
    source, compiled = (
        parsed(MIXED.replace("int64[1] axes", "float[n, 1, 3] f, int64[1] axes")),
        tmp_path / "c.onnx",
    )
    options = onnxruntime.SessionOptions()
    anyshape.register_provider(options)
    compiler = onnxruntime.ModelCompiler(options, source, embed_compiled_data_into_model=embedded)
    compiler.compile_to_file(str(compiled))
    operators = [node.op_type for node in onnx.load(compiled).graph.node]
    assert operators == ["EPContext", "MaxpoolWithMask", "EPContext"]
    assert len([*tmp_path.glob("*.anyshape")]) == (0 if embedded else 2)
    with pytest.raises(Exception, match="machine code.*trust_precompiled"):
        open_session(compiled)
    session = open_session(compiled, trust_precompiled=1)
    assert session.engines == [OURS, THEIRS, OURS]
    agree(session, source, {"x": X}, {"x": X[:1]})
    if not embedded:
        next(tmp_path.glob("*.anyshape")).unlink()
        with pytest.raises(Exception, match="missing"):
            open_session(compiled, trust_precompiled=1)


def with_tokenizer(folder):
    """MiniLM behind the tokenizer of onnxruntime-extensions."""
    proto = onnx.load(f"{folder}/onnx/model.onnx")
    words = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    names, helper = ["input_ids", "token_type_ids", "attention_mask"], onnx.helper
    flat = [f"{name}.flat" for name in names]
    vocabulary = "\n".join(sorted(words, key=words.get))
    front = [
        helper.make_node(
            "BertTokenizer", ["text"], flat, domain="ai.onnx.contrib", vocab_file=vocabulary
        ),
        *(helper.make_node("Unsqueeze", [a], [b], axes=[0]) for a, b in zip(flat, names)),
    ]
    for node in reversed(front):
        proto.graph.node.insert(0, node)
    del proto.graph.input[:]
    proto.graph.input.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, [1]))
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    return proto.SerializeToString()


def test_an_operator_from_a_library_for_onnx_runtime_in_front_of_minilm(open_session, minilm):
    source, feed = with_tokenizer(minilm), {"text": np.array(["A cat sleeps on the mat."])}

    def options(ort):
        made = ort.SessionOptions()
        made.register_custom_ops_library(onnxruntime_extensions.get_library_path())
        return made

    [expected] = onnxruntime.InferenceSession(source, options(onnxruntime)).run(None, feed)
    assert expected.shape == (1, 9, 384)
    session = open_session(source, options(onnxruntime))
    assert session.engines == [THEIRS, OURS] and "ONNX Runtime: 1 BertTokenizer\n" in session.report
    assert_allclose(session.run(None, feed)[0], expected, atol=1e-4)
    for ort in [anyshape, onnxruntime]:
        ours = anyshape.InferenceSession(source, options(ort))
        assert_allclose(ours.run(None, feed)[0], expected, atol=1e-4)
        assert ours.model.summary().startswith("ONNX Runtime: 1 BertTokenizer\n")
        assert ours.model.stats()["compiles"] == 1


@pytest.mark.parametrize("language", ["Python", "C", "Rust"])
def test_the_examples(tmp_path, language):
    (path := tmp_path / "m.onnx").write_bytes(parsed(MIXED))
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
    library, examples = built / "libanyshape_provider.so", ROOT / "provider/examples"
    if language == "Python":
        command = [sys.executable, examples / "run.py", path]
    elif language == "Rust":
        [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
        command = [built / "examples/with_ort", runtime, library, path]
    else:
        # The wheel has no headers. This build is also the oldest release that the provider takes.
        prefix = ROOT / "target/onnxruntime"
        if not prefix.exists():
            pytest.skip("NOT TESTED: scripts/test needs micromamba for ONNX Runtime's headers")
        flags = [f"-I{prefix}/include/onnxruntime/core/session", f"-L{prefix}/lib", "-lonnxruntime"]
        flags += [f"-Wl,-rpath,{prefix}/lib", "-Wall", "-Werror", "-o", tmp_path / "run"]
        subprocess.run(["cc", examples / "run.c", *flags], check=True)
        command = [tmp_path / "run", library, path]
    lines = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    assert sum(line.startswith("anyshape: ") for line in lines) == 2
    [y] = onnxruntime.InferenceSession(path).run(None, {"x": X})
    assert_allclose([float(line) for line in lines[-6:]], y.ravel(), atol=1e-6)
