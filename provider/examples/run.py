"""Runs a model in ONNX Runtime, with anyshape as its execution provider.

Usage: `python run.py MODEL`. The model has an input `x` of f32[rows, 3].
"""

import sys

import numpy as np
import onnxruntime

import anyshape

options = onnxruntime.SessionOptions()
anyshape.register_provider(options, {"report": "-"})
session = onnxruntime.InferenceSession(sys.argv[1], options)

[y] = session.run(None, {"x": np.array([[1, 2, 3], [4, 5, 6]], np.float32)})
print(*y.flat, sep="\n")
