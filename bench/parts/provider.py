"""What a call costs through ONNX Runtime with anyshape as its provider, and through the fallback.

The engines run as `python -m bench.parts.provider`, with the arguments of bench/peer.py.
"""

import argparse
import json
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx

from bench import inputs, peer
from bench.engines import Bench, Engine, Word
from bench.markdown import table
from bench.parts.python import with_package


def run(bench: Bench) -> None:
    python = with_package(bench)

    def engines(model: Word, *names: str) -> list[Engine]:
        flags: list[Word] = [model, "--threads", bench.options.threads]
        return [Engine(name, [*python, "-m", __name__, name, *flags]) for name in names]

    rows: list[list[str | float]] = []
    for name in bench.options.raced:
        calls, model = bench.calls(name), bench.model(name)
        all_three = [bench.ours(model), *engines(model, "session", "provider")]
        medians = (timing.median for timing in bench.race(all_three, calls, 0.3).values())
        rows += [
            [name, inputs.label(it), a, b, c, c / a, c / b] for it, a, b, c in zip(calls, *medians)
        ]
    table(
        "Through ONNX Runtime",
        "Median milliseconds per call. The command moves its weights to huge pages at once, and the two in Python do not.",
        [
            "Model",
            "Call",
            "Command",
            "`InferenceSession`",
            "Provider",
            "Over the command",
            "Over the session",
        ],
        rows,
    )

    calls, names = (
        bench.calls(first := bench.options.raced[0]),
        ["onnxruntime", "mixed", "mixed-without-spinning"],
    )
    timings = bench.race(engines(bench.model(first), *names), calls, 0.5)
    table(
        f"{first} with each Softmax left to ONNX Runtime",
        "Median milliseconds per call.",
        ["Call", "ONNX Runtime", "Provider", "Provider, `allow_spinning=0`"],
        [
            [inputs.label(it), *(t.median[n] for t in timings.values())]
            for n, it in enumerate(calls)
        ],
    )

    text = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    g (float[1, 1, n] x) => (float[1, 1, ?] y) <int32[1, 1, 8] mask = {1, 1, 1, 1, 1, 1, 1, 1}> {
        y = com.microsoft.MaxpoolWithMask<kernel_shape = [2]>(x, mask)
    }"""
    onnx.save(onnx.parser.parse_model(text), foreign := bench.scratch / "foreign.onnx")
    call = inputs.write(bench.scratch, "foreign", {"x": np.ones((1, 1, 8), np.float32)})
    timings = bench.race(engines(foreign, "onnxruntime", "fallback"), [call], 1)
    note = "Median microseconds of a call, on one small node that only ONNX Runtime has."
    times: list[str | float] = [1e3 * timing.median[0] for timing in timings.values()]
    table("The cost of the fallback", note, ["ONNX Runtime", "`fallback`"], [times])


def session(name: str, file: str, threads: int) -> peer.Model:
    anyshape, onnxruntime = import_module("anyshape"), import_module("onnxruntime")
    if name == "session":
        opened = anyshape.InferenceSession(file, backend="llvm", threads=threads)
    elif name == "fallback":
        opened = anyshape.InferenceSession(file, fallback="onnxruntime", threads=threads)
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        if name == "mixed-without-spinning":
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if name != "onnxruntime":
            excluded = {"exclude": "Softmax"} if "mixed" in name else {}
            anyshape.register_provider(options, {"backend": "llvm"} | excluded)
        opened = onnxruntime.InferenceSession(file, options, enable_fallback=0)
    return partial(opened.run, None)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, kind in [("engine", str), ("model", str), ("--threads", int), ("--seconds", float)]:
        parser.add_argument(name, type=kind)
    parser.add_argument("--inputs", type=Path, action="append")
    args = parser.parse_args()
    model = session(args.engine, args.model, args.threads)
    runs = [peer.repeat(model, inputs.read(folder), args.seconds) for folder in args.inputs]
    print(json.dumps({"load_ms": 0, "runs": runs}))


if __name__ == "__main__":
    main()
