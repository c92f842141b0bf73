"""The models and inputs that code in the docs takes for granted, such as `model.onnx`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from .session import WORK

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>'

DENSE = """dense (float[batch, seq, 64] x) => (float[batch, seq, 64] y) { y = MatMul(x, w) }"""

ENCODER = """
    encoder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
        => (float[batch, seq] last_hidden_state) {
        kept = Mul(input_ids, attention_mask)
        last_hidden_state = Cast<to = 1>(kept)
    }"""

CLASSIFIER = """
    classifier (float[n, 2] x) => (seq(map(int64, float)) chances) {
        scores = Softmax(x)
        [zip] chances = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(scores)
    }"""

POOLED = """
    pooled (float[n, 2, 4] x, int32[n, 2, 4] mask) => (float[n, 2, 3] y) {
        scores = Softmax(x)
        [pool] y = com.microsoft.MaxpoolWithMask<kernel_shape = [2]>(scores, mask)
    }"""


def write(folder: Path, code: str = "") -> None:
    """Writes the files into `folder`. `model.onnx` gets the inputs that `code` names."""
    random = np.random.default_rng(0)
    if "input_ids" in code:
        model = onnx.parser.parse_model(HEADER + ENCODER)
    else:
        model = onnx.parser.parse_model(HEADER + DENSE)
        weights = random.standard_normal((64, 64), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "model.onnx")
    onnx.save(onnx.parser.parse_model(HEADER + CLASSIFIER), folder / "classifier.onnx")
    pooled = onnx.parser.parse_model(HEADER + POOLED)
    pooled.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(pooled, folder / "pooled.onnx")
    x = random.standard_normal((1, 7, 64), np.float32)
    for name in ["x.npy", "sample/input_0.npy", "samples/first/input_0.npy"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, x)


def new_folder(code: str = "") -> Path:
    """A new folder with the files of `write`."""
    (WORK / "runs").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=WORK / "runs"))
    write(folder, code)
    return folder
