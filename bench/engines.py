"""Runs the engines in turn, each in a process of its own, and keeps the best of the rounds."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import time as now

from bench import inputs
from bench.options import Options

Word = str | int | float | Path


class Failed(Exception):
    """A program ended with an error."""


def execute(*command: Word, seconds: float = 3600) -> tuple[str, int]:
    """Runs a command, and returns its standard output and its peak resident bytes."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(words, stdout=output)
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise Failed(f"exit status {process.returncode} from {' '.join(words)[:300]}")
        output.seek(0)
        return output.read(), usage.ru_maxrss * 1024


def input_flags(folders: Sequence[Path]) -> list[Word]:
    return [word for folder in folders for word in ("--inputs", folder)]


@dataclass(frozen=True)
class Timing:
    """Milliseconds for each input, which are infinite where the engine failed."""

    load: float
    first: list[float]
    median: list[float]
    peak_bytes: int
    # The norm of each call's first output, which only the peers report.
    norms: list[float | None]

    def checked(self, reference: "Timing", tolerance: float) -> "Timing":
        """Counts a call as failed if its output's norm is off by more than `tolerance`."""
        wrong = [
            got is not None and want is not None and not math.isclose(got, want, rel_tol=tolerance)
            for got, want in zip(self.norms, reference.norms)
        ]
        first, median = (
            [math.inf if failed else time for time, failed in zip(times, wrong)]
            for times in [self.first, self.median]
        )
        return replace(self, first=first, median=median)

    def best(self, other: "Timing") -> "Timing":
        return Timing(
            min(self.load, other.load),
            min(self.first, other.first, key=sum),
            [min(pair) for pair in zip(self.median, other.median)],
            min(self.peak_bytes, other.peak_bytes),
            self.norms,
        )


@dataclass(frozen=True)
class Engine:
    """An engine's command line for one model, to which inputs and a duration are added."""

    name: str
    command: list[Word]

    def named(self, name: str) -> "Engine":
        return replace(self, name=name)

    def until_answer(self, folder: Path) -> float:
        """Milliseconds from the start of the process until its first call has returned."""
        start = now()
        printed, _ = execute(*self.command, *input_flags([folder]), "--seconds", 0)
        run = json.loads(printed)["runs"][0]
        return (run["answered_at"] - start) * 1e3 if run else math.inf

    def time(self, folders: Sequence[Path], seconds: float) -> Timing:
        words = [*self.command, *input_flags(folders), "--seconds", seconds]
        try:
            printed, peak = execute(
                *words,
                seconds=60 + 10 * seconds * len(folders) if self.name == "OpenVINO" else 3600,
            )
        except Failed:
            # On one thread, OpenVINO never answers some calls.
            if self.name != "OpenVINO":
                raise
            never = [math.inf] * len(folders)
            return Timing(math.inf, never, never, 0, [None] * len(folders))
        report = json.loads(printed)
        first, median = (
            [run[key] if run else math.inf for run in report["runs"]]
            for key in ["first_ms", "median_ms"]
        )
        norms = [run.get("norm") if run else None for run in report["runs"]]
        return Timing(report["load_ms"], first, median, peak, norms)


@dataclass(frozen=True)
class Bench:
    """The options and the scratch folder that every part of the benchmark gets."""

    options: Options
    scratch: Path

    @property
    def anyshape(self) -> Path:
        return self.options.program("anyshape")

    def model(self, name: str) -> Path:
        return self.options.models / name / "model.onnx"

    def calls(self, name: str) -> list[Path]:
        return inputs.stored(self.options.models / name)

    def ours(self, model: Path, *flags: Word, threads: int = 0) -> Engine:
        threads = threads or self.options.threads
        command: list[Word] = [self.anyshape, "bench", model, "--json", "--threads", threads]
        return Engine("anyshape", [*command, *flags])

    def peer(self, name: str, engine: str, model: Path, threads: int = 0) -> Engine:
        """The command for a peer. `engine` is a name that bench/peer.py knows."""
        flags: list[Word] = [engine, model, "--threads", threads or self.options.threads]
        return Engine(name, [sys.executable, "-m", "bench.peer", *flags])

    def peers(self, model: Path, threads: int = 0) -> list[Engine]:
        engines = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
        return [self.peer(name, engine, model, threads) for name, engine in engines.items()]

    def race(
        self,
        engines: Sequence[Engine],
        folders: Sequence[Path],
        seconds: float,
        tolerance: float = 0.01,
    ) -> dict[str, Timing]:
        """Each engine's best timing, by name. A peer's outputs must agree with ONNX Runtime's."""
        best: dict[str, Timing] = {}
        for _ in range(self.options.rounds):
            for engine in engines:
                timing = engine.time(folders, seconds)
                timing = timing.checked(best.get("ONNX Runtime", timing), tolerance)
                best[engine.name] = timing.best(best.get(engine.name, timing))
        return best
