"""What a call costs from Python."""

import shutil
import sys

import numpy as np
import onnx

from bench import inputs
from bench.engines import Bench, Engine, Word, execute
from bench.markdown import table
from bench.options import ROOT


def with_package(bench: Bench) -> list[Word]:
    """The command for a Python that finds this checkout's package."""
    # The package is put together by hand, so that nothing is installed in the user's environment.
    build = ["cargo", "build", "--profile", bench.options.profile, "-p", "anyshape-python"]
    execute(*build, "--manifest-path", ROOT / "Cargo.toml")
    package = shutil.copytree(
        ROOT / "python/anyshape", bench.scratch / "site/anyshape", dirs_exist_ok=True
    )
    shutil.copy(bench.options.program("lib_native.so"), package / "_native.abi3.so")
    return ["env", f"PYTHONPATH={package.parent}:{ROOT}", sys.executable]


def run(bench: Bench) -> None:
    python = [*with_package(bench), "-m", "bench.peer"]

    def engine(name: str, module: str, model: str) -> Engine:
        return Engine(name, [*python, module, model, "--threads", bench.options.threads])

    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    one_node = str(bench.scratch / "one_node.onnx")
    onnx.save(onnx.parser.parse_model(text), one_node)
    call = inputs.write(bench.scratch, "one_node", {"x": np.ones(8, np.float32)})
    both = [("ONNX Runtime", "onnxruntime"), ("anyshape", "anyshape")]
    timings = bench.race([engine(name, module, one_node) for name, module in both], [call], 1)
    note = "Median microseconds of `InferenceSession.run` on one Relu of eight elements."
    times: list[str | float] = [1e3 * timing.median[0] for timing in timings.values()]
    table("The cost of a call", note, [*timings], [times])

    model, calls = bench.model("minilm"), bench.calls("minilm")
    engines = [bench.ours(model), engine("Python", "anyshape", str(model))]
    from_rust, from_python = (timing.median for timing in bench.race(engines, calls, 0.5).values())
    table(
        "MiniLM from Python",
        "Median milliseconds per call.",
        ["Call", "Rust", "Python", "Python over Rust"],
        [
            [inputs.label(it), a, b, b / a]
            for it, a, b in zip(calls, from_rust, from_python, strict=True)
        ],
    )
