"""Unmodified sentence-transformers and optimum, before and after `patch_onnxruntime`.

They need PyTorch, so only `scripts/test-all` installs them.
"""

import importlib.util
import json
import subprocess
import sys
import textwrap

import pytest
from models import python
from numpy.testing import assert_allclose

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("optimum"), reason="NOT TESTED: scripts/test-all installs optimum"
)


def compare(script, *args):
    """The script sets `session`, and `results` to a list of arrays."""
    script = textwrap.dedent(script) + (
        "import json\n"
        "print(json.dumps([type(session).__module__, [it.tolist() for it in results]]))"
    )
    setups = ["import sys", "import sys, anyshape; anyshape.patch_onnxruntime()"]
    printed = (python(f"{setup}\n{script}", *args).splitlines()[-1] for setup in setups)
    (theirs, expected), (ours, results) = map(json.loads, printed)
    assert theirs.startswith("onnxruntime") and ours.startswith("anyshape")
    for got, want in zip(results, expected, strict=True):
        assert_allclose(got, want, atol=1e-5)
    return expected


@pytest.fixture
def exported(request):
    """Exports a model with optimum, once for all runs of the tests."""

    def exported(name, task):
        folder = request.config.cache.mkdir("exported") / name.split("/")[1]
        if not folder.exists():
            command = [sys.executable, "-m", "optimum.exporters.onnx", "--model", name]
            partial = folder.with_suffix(".partial")
            subprocess.run([*command, "--task", f"{task}-with-past", partial], check=True)
            partial.rename(folder)
        return folder

    return exported


def test_sentence_transformers():
    script = """
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer("Xenova/all-MiniLM-L6-v2", backend="onnx")
        results = [encoder.encode(["A cat sleeps.", "Shares fell sharply on Monday."])]
        session = encoder[0].auto_model.session
    """
    assert len(compare(script)[0][1]) == 384


TEXT = """
    from transformers import AutoTokenizer
    inputs = AutoTokenizer.from_pretrained(sys.argv[1])(
        "translate English to German: The house is small.", return_tensors="pt")
"""
SOUND = """
    import numpy as np
    from transformers import AutoProcessor
    wave = np.sin(np.arange(32000) * np.linspace(0.05, 0.2, 32000))
    inputs = AutoProcessor.from_pretrained(sys.argv[1])(wave, sampling_rate=16000, return_tensors="pt")
"""


@pytest.mark.parametrize(
    ("name", "task", "kind", "inputs"),
    [
        ("google-t5/t5-small", "text2text-generation", "Seq2SeqLM", TEXT),
        ("openai/whisper-tiny", "automatic-speech-recognition", "SpeechSeq2Seq", SOUND),
        ("distilbert/distilgpt2", "text-generation", "CausalLM", TEXT),
    ],
    ids=["t5", "whisper", "gpt2"],
)
def test_optimum_generates_the_same_tokens(exported, name, task, kind, inputs):
    script = f"""{inputs}
    from optimum.onnxruntime import ORTModelFor{kind}

    network = ORTModelFor{kind}.from_pretrained(sys.argv[1])
    results = [network.generate(**inputs, min_new_tokens=12, max_new_tokens=12, num_beams=beams) for beams in (1, 2)]
    session = getattr(network, "decoder", network).session
    # Neither the placeholders nor the growing cache cost a compile.
    assert not hasattr(session, "model") or session.model.stats()["compiles"] == 1
    """
    assert len(compare(script, exported(name, task))[0][0]) >= 12
