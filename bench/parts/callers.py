"""Many callers that share one model."""

import json

import numpy as np

from bench import inputs
from bench.engines import Bench, Engine, Word, execute, input_flags
from bench.markdown import table

CALLERS = 8
SECONDS = 6


def serve(engine: Engine, flags: list[Word]) -> list[float]:
    """Calls per second, and the median and 99th percentile of their milliseconds."""
    report = json.loads(execute(*engine.command, *flags)[0])
    times = report["calls_ms"]
    return [len(times) / report["seconds"], *map(float, np.percentile(times, [50, 99]))]


def run(bench: Bench) -> None:
    model, options = bench.model("minilm"), bench.options
    folders = inputs.traffic(bench.scratch / "traffic")
    flags = [*input_flags(folders), "--callers", CALLERS, "--seconds", SECONDS]
    engines = [
        Engine("anyshape", [options.program("callers"), model, "--threads", options.threads]),
        bench.peers(model)[0],
        # Servers often run it this way, so that its pool does not compete with the callers.
        bench.peers(model, 1)[0].named("ONNX Runtime, one thread for each call"),
    ]
    rounds = [[serve(engine, flags) for engine in engines] for _ in range(options.rounds)]
    table(
        "Concurrent callers",
        f"{CALLERS} threads call one MiniLM without pause for {SECONDS} s, at {len(folders)} "
        "shapes. Each row is the round with the most calls.",
        ["Engine", "Calls per second", "Median, ms", "99th percentile, ms"],
        [[engine.name, *max(results)] for engine, results in zip(engines, zip(*rounds))],
    )
