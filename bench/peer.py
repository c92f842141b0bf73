"""Times ONNX Runtime or OpenVINO, with the arguments and the JSON output of `anyshape bench`."""

import argparse
import json
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from time import time as now
from typing import Any

import numpy as np

from bench import inputs
from bench.inputs import Feed

Model = Callable[[Feed], Any]
WARM_UPS = 2
MIN_CALLS = 5


def onnxruntime(library: Any, file: str, threads: int) -> Model:
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = library.InferenceSession(file, options, ["CPUExecutionProvider"])
    if library.__name__ == "anyshape":
        session.model.wait_until_optimized()
    return lambda feed: session.run(None, feed)


def openvino(library: Any, file: str, threads: int, precision: str = "f32") -> Model:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Without a hint it computes in bf16 where the CPU can.
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = library.Core().compile_model(file, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)


def milliseconds(model: Model, feed: Feed) -> float:
    start = perf_counter()
    model(feed)
    return (perf_counter() - start) * 1e3


def repeat(model: Model, feed: Feed, seconds: float) -> dict[str, float] | None:
    """Times repeated calls on `feed`. `None` if the engine cannot run this shape."""
    try:
        first, answered_at = milliseconds(model, feed), now()
        for _ in range(WARM_UPS):
            model(feed)
    except RuntimeError:
        return None
    end = perf_counter() + seconds
    times: list[float] = []
    while len(times) < MIN_CALLS or perf_counter() < end:
        times.append(milliseconds(model, feed))
    # `np.linalg.norm` would leave BLAS's threads spinning, which slows the next call.
    norm = float(np.sqrt(np.square(np.asarray(model(feed)[0], np.float64)).sum()))
    return {
        "first_ms": first,
        "answered_at": answered_at,
        "median_ms": statistics.median(times),
        "norm": norm,
    }


def serve(model: Model, feeds: list[Feed], callers: int, seconds: float) -> dict[str, object]:
    """Times concurrent callers, as src/bin/callers.rs does. A call releases the GIL."""
    for feed in feeds:
        model(feed)
    start = perf_counter()

    def caller(number: int) -> list[float]:
        offset = number * len(feeds) // callers
        times: list[float] = []
        while perf_counter() < start + seconds:
            times.append(milliseconds(model, feeds[(offset + len(times)) % len(feeds)]))
        return times

    with ThreadPoolExecutor(callers) as pool:
        times = [time for some in pool.map(caller, range(callers)) for time in some]
    return {"seconds": perf_counter() - start, "calls_ms": times}


def main() -> None:
    loaders: dict[str, Callable[[Any, str, int], Model]] = {
        "onnxruntime": onnxruntime,
        "anyshape": onnxruntime,
        "openvino": openvino,
        "openvino-bf16": partial(openvino, precision="bf16"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=loaders)
    parser.add_argument("model")
    parser.add_argument("--inputs", type=Path, action="append", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--callers", type=int)
    args = parser.parse_args()
    feeds = [inputs.read(folder) for folder in args.inputs]
    library = import_module(args.engine.partition("-")[0])
    start = perf_counter()
    model = loaders[args.engine](library, args.model, args.threads)
    load = (perf_counter() - start) * 1e3
    if args.callers:
        print(json.dumps(serve(model, feeds, args.callers, args.seconds)))
    else:
        runs = [repeat(model, feed, args.seconds) for feed in feeds]
        print(json.dumps({"load_ms": load, "runs": runs}))


if __name__ == "__main__":
    main()
