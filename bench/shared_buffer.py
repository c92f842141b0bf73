"""Times a step on a cache that is both past and present: python -m bench.shared_buffer MODULE THREADS."""

import statistics
import sys
from importlib import import_module
from time import perf_counter

import numpy as np
import onnx

from bench import inputs

TEXT = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    step (float[b, s, 2048] q, float[b, s, 512] k, float[b, s, 512] v, float[b, 8, p, 64] past_k,
          float[b, 8, p, 64] past_v, int32[b] last, int32 total)
      => (float[b, s, 2048] y, float[b, 8, t, 64] present_k, float[b, 8, t, 64] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 32, kv_num_heads = 8>(
            q, k, v, past_k, past_v, last, total)
    }"""


def main() -> None:
    library = import_module(sys.argv[1])
    options = library.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[2])
    model = onnx.parser.parse_model(TEXT).SerializeToString()
    session = library.InferenceSession(model, options, ["CPUExecutionProvider"])
    if library.__name__ == "anyshape":
        session.model.wait_until_optimized()
    binding = session.io_binding()
    for name, width in {"q": 2048, "k": 512, "v": 512}.items():
        binding.bind_cpu_input(name, inputs.normal(1, 1, width))
    binding.bind_cpu_input("last", np.array([32], np.int32))
    binding.bind_cpu_input("total", np.array(33, np.int32))
    arrays = [
        inputs.normal(1, 1, 2048),
        inputs.normal(1, 8, 4096, 64),
        inputs.normal(1, 8, 4096, 64),
    ]
    result, *caches = map(library.OrtValue.ortvalue_from_numpy, arrays)
    binding.bind_ortvalue_output("y", result)
    for name, cache in zip("kv", caches, strict=True):
        binding.bind_ortvalue_input(f"past_{name}", cache)
        binding.bind_ortvalue_output(f"present_{name}", cache)
    times = []
    for _ in range(1000):
        start = perf_counter()
        session.run_with_iobinding(binding)
        times.append(perf_counter() - start)
    print(1e6 * statistics.median(times))


if __name__ == "__main__":
    main()
