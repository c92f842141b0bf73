"""Compares each case's results with PyTorch's on the GPU, and times both."""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import anyshape

from . import neighbours
from .cases import CASES, PRECISIONS, Case, Sizes

# Enough that a call is launched kernel by kernel, made into a graph, and replayed.
CHECKED_CALLS = 3

TIMED_SECONDS = 0.1


def build(number: int, folder: Path, target: str) -> float:
    """Exports and compiles a case, and lets the driver cache its code. Gives the first load's time."""
    case = CASES[number]
    torch.set_num_threads(1)
    stem = folder / case.name
    weights = case.export(stem.with_suffix(".onnx"))
    torch.save([*weights.values()], stem.with_suffix(".pt"))
    options = PRECISIONS[case.precision].options | {"constants": weights}
    start = time.perf_counter()
    model = anyshape.load(stem.with_suffix(".onnx"), target=target, cache=False, **options)
    took = time.perf_counter() - start
    model.save(stem.with_suffix(".anyshape"))
    if case.is_quantised:
        anyshape.compile(stem.with_suffix(".onnx"), stem.with_suffix(".cpu.anyshape"), **options)
    return took


def median_ms(call: Callable[[], Any]) -> float:
    """A call starts with its inputs on the device, and ends when the device is done."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    times, end = [once() for _ in range(8)][3:], time.perf_counter() + TIMED_SECONDS
    while time.perf_counter() < end:
        times.append(once())
    return statistics.median(times) * 1e3


def distance(ours: Tensor, expected: Tensor) -> float:
    """The relative error in the 2-norm. It may be NaN, which passes no comparison."""
    if ours.shape != expected.shape:
        return float("inf")
    return float((ours.double() - expected.double()).norm() / expected.double().norm())


def use_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def laid_out(x: Tensor) -> Tensor:
    """cuDNN's tensor cores want the channels last."""
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


class Race:
    def __init__(self, case: Case, folder: Path) -> None:
        stem = folder / case.name
        self.case, self.model = case, anyshape.load(stem.with_suffix(".anyshape"))
        self.weights = torch.load(stem.with_suffix(".pt"), map_location="cuda")
        self.cpu = anyshape.load(stem.with_suffix(".cpu.anyshape")) if case.is_quantised else None

    def peer(self, feed: dict[str, Tensor], dtype: torch.dtype) -> Callable[[], list[Tensor]]:
        weights = [it.to(dtype) for it in self.weights]
        inputs = [it.to(dtype) if it.is_floating_point() else it for it in feed.values()]
        if "image" in feed and (dtype != torch.float32 or self.case.precision == "tf32"):
            weights, inputs = [*map(laid_out, weights)], [*map(laid_out, inputs)]
        return lambda: self.case.function(dtype, weights)(*inputs)

    def check(self, feed: dict[str, Tensor]) -> dict[str, Any]:
        def ours() -> list[Tensor]:
            return [torch.from_dlpack(it) for it in self.model.run_on_device(feed).values()]

        first, *later = (ours() for _ in range(CHECKED_CALLS))
        use_tf32(False)
        if self.cpu is None:
            expected = self.peer(feed, torch.float32)()
        else:
            expected = [torch.from_numpy(it).cuda() for it in self.cpu.run(feed).values()]
        errors = [distance(*pair) for pair in zip(first, expected, strict=True)]
        repeats = all(
            torch.equal(a, b) for again in later for a, b in zip(first, again, strict=True)
        )
        is_close = all(error <= PRECISIONS[self.case.precision].tolerance for error in errors)
        return {"error": max(errors), "repeats": repeats, "passed": is_close and repeats}

    def time(self, feed: dict[str, Tensor]) -> dict[str, float]:
        use_tf32(self.case.precision == "tf32")
        dtype = torch.float16 if self.case.is_quantised else PRECISIONS[self.case.precision].dtype
        eager, graph = self.peer(feed, dtype), torch.cuda.CUDAGraph()
        ours = median_ms(lambda: self.model.run_on_device(feed))
        wait = torch.cuda.current_stream().synchronize
        times = {"ours": ours, "eager": median_ms(lambda: (eager(), wait()))}
        with torch.cuda.graph(graph):
            eager()
        return times | {"graph": median_ms(lambda: (graph.replay(), wait()))}

    def call(self, sizes: Sizes) -> tuple[str, dict[str, Any]]:
        name = f"{self.case.name} " + ",".join(f"{name}={size}" for name, size in sizes.items())
        feed = self.case.feed(sizes, "cuda")
        result = self.check(feed)
        line = f"{name:44} {result['error']:7.1e} {'ok' if result['passed'] else 'FAILED':6}"
        if sizes in self.case.timed:
            ours, eager, graph = (times := self.time(feed)).values()
            line += (
                f" {ours:8.3f} {eager:8.3f} {eager / ours:5.2f} {graph:8.3f} {graph / ours:5.2f}"
            )
            result["ms"] = times
        print(line, flush=True)
        return name, result


def run(target: str, only: str, report: Path | None) -> bool:
    """Runs the cases, and returns whether every call passed."""
    chosen = [number for number, case in enumerate(CASES) if only in case.name]
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        # No process has used CUDA yet, so it may fork.
        workers = min(len(chosen) or 1, os.cpu_count() or 1)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            built = {n: pool.submit(build, n, Path(scratch), target) for n in chosen}
        torch.backends.cudnn.benchmark = True
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in ms")
        print(f"{'':44} {'error':14} {'ours':>8} {'eager':>8} ratio {'graph':>8} ratio")
        for number in chosen:
            case = CASES[number]
            try:
                results[case.name] = {"first_load_s": built[number].result(), "passed": True}
                results.update(map(Race(case, Path(scratch)).call, [*case.checked, *case.timed]))
            except anyshape.Error as error:
                results[case.name] = {"passed": False}
                print(f"{case.name} FAILED: {error}", flush=True)
    results |= neighbours.run(target)
    if report:
        report.write_text(json.dumps(results, indent=1))
    failed = sum(not result["passed"] for result in results.values())
    print(f"{failed} failed")
    return not failed
