"""Runs a model through the installed provider: the wheel's, or the library that is named."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import anyshape

library = Path(sys.argv[1] if sys.argv[1:] else anyshape.provider_library())
assert library.is_relative_to(Path.cwd()), f"{library} is not the installed one"
onnxruntime.register_execution_provider_library("anyshape", str(library))

text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
options = onnxruntime.SessionOptions()
anyshape.register_provider(options, {"backend": "llvm", "min_nodes": 1, "report": "report"})
session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
assert session.run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [-1, -1]
assert Path("report").read_text() == "anyshape: 1 Neg\n"
assert str(library.with_name("libLLVM-22.so")) in Path("/proc/self/maps").read_text()
print(f"{library} works")
