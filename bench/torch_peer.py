"""Times one model under one back end of `torch.compile`, in a process of its own, and prints JSON."""

import json
import statistics
import sys
import time
from typing import Any

import torch

from bench.torch_models import CASES

# The shapes of each model that are timed. They have a batch of one, so one trace serves them.
SHAPES = {
    "bert": [1, 2],
    "distilgpt2": [1, 2],
    "t5": [1, 2],
    "whisper_encoder": [1],
    "vit": [1],
    "resnet50": [1, 2],
}


def seconds(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median(work: Any) -> float:
    """The median seconds of at least five calls and a third of a second, after two that warm up."""
    times = [seconds(work) for _ in range(7)][2:]
    while sum(times) < 0.3:
        times.append(seconds(work))
    return statistics.median(times)


def main(name: str, backend: str, threads: str, rounds: str) -> None:
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    case = CASES[name]()
    shapes = [case.shapes[at] for at in SHAPES[name]]
    expected, eager = case.call(shapes[0]), case.module.forward
    ours: Any = __import__("anyshape.torch").torch if backend == "anyshape" else None
    case.compile(ours.backend if ours else backend)
    results = []
    first = seconds(lambda: results.append(case.call(shapes[0])))
    if not (results[0] - expected).abs().max() < 1e-3 * expected.abs().max():
        sys.exit(f"{backend} gives a wrong answer for {name}")
    if ours:
        ours.wait_until_optimized()
    # Eager mode takes turns with each compiled model, so that a slow spell of the machine hits both.
    times: dict[str, list[list[float]]] = {"compiled": [], "eager": []}
    forwards = {"compiled": case.module.forward, "eager": eager}
    for kind in [*forwards][: 2 if ours else 1] * int(rounds):
        case.module.forward = forwards[kind]
        times[kind].append([median(lambda shape=shape: case.call(shape)) for shape in shapes])
    best = {kind: [*map(min, zip(*each))] for kind, each in times.items()}
    print(json.dumps({"first": first, "shapes": shapes, **best}))


if __name__ == "__main__":
    main(*sys.argv[1:])
