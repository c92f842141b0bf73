"""Unmodified libraries, before and after `patch_onnxruntime`."""

import importlib.util
import json
import textwrap
import warnings

import pytest
from models import python
from numpy.testing import assert_allclose

SETUPS = {
    "theirs": "",
    "patched": "import anyshape; anyshape.patch_onnxruntime()",
    "not installed": "import sys, anyshape; sys.modules['onnxruntime'] = None\n"
    "anyshape.patch_onnxruntime()",
}


def compare(script, *args):
    results = {
        name: json.loads(python(f"{setup}\n{textwrap.dedent(script)}", *args))
        for name, setup in SETUPS.items()
    }
    engine, expected = results.pop("theirs")
    assert engine.startswith("onnxruntime")
    for engine, values in results.values():
        assert engine.startswith("anyshape")
        assert_allclose(values, expected, atol=1e-5)
    return expected


def test_fastembed(minilm):
    script = """
        import json, sys
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        name = "Xenova/all-MiniLM-L6-v2"
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
        embedder = TextEmbedding(name, specific_model_path=sys.argv[1], local_files_only=True)
        vectors = embedder.embed(["A cat sleeps.", "Shares fell sharply on Monday."])
        vectors = [vector.tolist() for vector in vectors]
        print(json.dumps([type(embedder.model.model).__module__, vectors]))
    """
    assert len(compare(script, minilm)[1]) == 384


def test_silero_vad():
    if not importlib.util.find_spec("torch"):
        warnings.warn("silero-vad runs with a stand-in for PyTorch", stacklevel=1)
    script = """
        import importlib.util, json, sys
        import numpy as np
        if not importlib.util.find_spec("torch"):
            import little_torch
            sys.modules["torch"] = little_torch
        import torch
        from silero_vad import load_silero_vad

        # Faint noise, and then something like a vowel.
        vad, chances = load_silero_vad(onnx=True), []
        for rate, chunk in [(16000, 512), (8000, 256)]:
            time = np.arange(30 * chunk) / rate
            phase = 2 * np.pi * (120 * time + 20 * time**2)
            formants = lambda hertz: sum(1 / (1 + ((hertz - f) / 90) ** 2) for f in (700, 1200))
            sound = sum(formants(135 * n) * np.sin(n * phase) for n in range(1, 25)) * (time > 0.3)
            noise = np.random.default_rng(9).normal(0, 0.003, len(time))
            for part in (0.1 * sound + noise).astype(np.float32).reshape(-1, chunk):
                chances.append(vad(torch.from_numpy(part), rate).item())
        print(json.dumps([type(vad.session).__module__, chances]))
    """
    chances = compare(script)
    assert min(chances) < 0.1 and max(chances) > 0.5


@pytest.mark.parametrize("fallback", [None, "onnxruntime"])
def test_names_that_were_imported_earlier_are_patched_too(fallback):
    script = f"""
        from onnxruntime import InferenceSession, SessionOptions
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented
        import numpy as np
        import anyshape
        from models import model

        early = SessionOptions()
        anyshape.patch_onnxruntime(fallback={fallback!r})
        pool = "y = com.microsoft.MaxpoolWithMask<kernel_shape = [2]>(x, mask)"
        ports = "m (float[1, 1, 2] x) => (y) <int32[1, 1, 2] mask = {{1, 1}}>"
        text = model(ports + "{{" + pool + "}}", ', "com.microsoft": 1')
        x = np.array([[[3, 7]]], np.float32)
        try:
            print(InferenceSession(text, early).run(None, {{"x": x}})[0].item())
        except NotImplemented as error:
            print(type(error).__name__)
    """
    assert python(script) == ("7.0\n" if fallback else "UnsupportedError\n")


def test_onnx_runtimes_own_tools_still_write_their_files(tmp_path):
    script = """
        import json, sys
        import numpy as np, onnx, onnxruntime
        from onnxruntime.quantization.shape_inference import quant_pre_process
        from models import model

        text = "m (float[n, 64] x) => (float[n, 64] y) { v = Neg(w) a = Identity(x) y = MatMul(a, v) }"
        proto = onnx.load_from_string(model(text))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
        onnx.save(proto, path := sys.argv[1] + "/in.onnx")
        found = []
        for source, skips in [(path, True), (path, False), (proto, True)]:
            quant_pre_process(source, out := sys.argv[1] + "/out.onnx", skip_symbolic_shape=skips)
            found.append([node.op_type for node in onnx.load(out).graph.node])

        from onnxruntime.transformers.optimizer import optimize_by_onnxruntime
        out = optimize_by_onnxruntime(path, optimized_model_path=sys.argv[1] + "/best.onnx")
        print(json.dumps([*found, [node.op_type for node in onnx.load(out).graph.node]]))
    """
    if not importlib.util.find_spec("torch"):
        # The optimiser asks PyTorch for its version before it does anything.
        stub = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(version=None)\n"
        script = textwrap.dedent(script).replace(
            "from onnxruntime.transformers", stub + "from onnxruntime.transformers"
        )
    printed = python(f"{SETUPS['patched']}\n{textwrap.dedent(script)}", tmp_path)
    assert json.loads(printed) == [["MatMul"]] * 4


def test_no_option_that_promises_a_file_is_ignored_in_silence(tmp_path):
    script = """
        import warnings, onnxruntime
        from models import TWO

        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.enable_profiling = sys.argv[1], True
        options.add_session_config_entry("ep.context_enable", "1")
        with warnings.catch_warnings(record=True) as caught:
            onnxruntime.InferenceSession(TWO, options)
        print(*(str(it.message).split("`")[1] for it in caught))
    """
    for setup, more in [("not installed", " optimized_model_filepath"), ("patched", "")]:
        whole = f"import sys\n{SETUPS[setup]}\n{textwrap.dedent(script)}"
        assert python(whole, tmp_path / "out") == f"enable_profiling ep.context_enable{more}\n"
        assert (tmp_path / "out").exists() == (not more)
