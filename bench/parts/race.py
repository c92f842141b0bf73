"""Time per call beside the peers, and as a share of the machine's limit."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from bench import inputs, machine
from bench.engines import Bench, Failed, Word, execute
from bench.markdown import table

SECONDS = 0.3
PEERS = ["ONNX Runtime", "OpenVINO"]
AVX2 = "x86-64-v3"


@dataclass
class Call:
    title: str
    model: Path
    folder: Path
    # Milliseconds by engine, with all threads and with one.
    times: dict[str, float]
    alone: dict[str, float]


def profile(bench: Bench, call: Call, cpu: str) -> tuple[float, float]:
    """The call's millions of operations, and the machine's limit in GFLOP/s."""
    flags = ["--profile", "--target-cpu", cpu, "--threads", str(bench.options.threads)]
    printed, _ = execute(bench.anyshape, "explain", call.model, "--inputs", call.folder, *flags)
    total = re.search(r"^total +([\d.]+) ms.*?([\d.]+) GFLOP/s", printed, re.MULTILINE)
    limit = re.search(r"limits of this machine: (\d+) GFLOP/s", printed)
    if not total or not limit:
        raise Failed("`anyshape explain --profile` printed no summary")
    return float(total[1]) * float(total[2]), float(limit[1])


def time_calls(bench: Bench, name: str) -> list[Call]:
    model, folders = bench.model(name), bench.calls(name)
    engines = [bench.ours(model), *bench.peers(model)]
    engines.append(bench.ours(model, "--backend", "cranelift").named("Cranelift"))
    if machine.has_avx512():
        engines.append(bench.ours(model, "--target-cpu", AVX2).named(AVX2))
    together = bench.race(engines, folders, SECONDS)
    alone = bench.race([bench.ours(model, threads=1), *bench.peers(model, 1)], folders, SECONDS)
    return [
        Call(
            f"{name} {inputs.label(folder)}",
            model,
            folder,
            {engine: timing.median[n] for engine, timing in together.items()},
            {engine: timing.median[n] for engine, timing in alone.items()},
        )
        for n, folder in enumerate(folders)
    ]


def beside_peers(
    bench: Bench, names: list[str], *flags: Word, tolerance: float = 0.01
) -> dict[str, dict[str, float]]:
    """For each call of these models, the milliseconds of each engine."""
    calls = {}
    for name in names:
        model, folders = bench.model(name), bench.calls(name)
        timings = bench.race(
            [bench.ours(model, *flags), *bench.peers(model)], folders, SECONDS, tolerance
        )
        for n, folder in enumerate(folders):
            calls[f"{name} {inputs.label(folder)}"] = {
                engine: it.median[n] for engine, it in timings.items()
            }
    return calls


def compare(title: str, calls: dict[str, dict[str, float]], ours: list[str]) -> None:
    def lead(times: dict[str, float], engine: str) -> float:
        return min(times[peer] for peer in PEERS) / times[engine]

    rows: list[list[str | float]] = []
    for call, times in calls.items():
        rows.append([call, *(times[peer] for peer in PEERS)])
        rows[-1] += [cell for engine in ours for cell in (times[engine], lead(times, engine))]
    rows.append(["Geometric mean", *("" for _ in PEERS)])
    for engine in ours:
        rows[-1] += ["", geometric_mean(lead(times, engine) for times in calls.values())]
    note = "Median milliseconds per call. A speed-up is the faster peer's time over anyshape's."
    head = ["Call", *PEERS, *(cell for engine in ours for cell in (engine, "Speed-up"))]
    table(title, note, head, rows)


def shares(bench: Bench, calls: list[Call]) -> None:
    work, limits = zip(*(profile(bench, call, "native") for call in calls))
    limit = {"anyshape": max(limits)}
    head = ["Call", "GFLOP/s", "Share"]
    note = f"The limit that `explain --profile` measures is {max(limits):.0f} GFLOP/s"
    if machine.has_avx512():
        limit[AVX2] = max(profile(bench, calls[0], AVX2)[1] for _ in range(3))
        head += ["AVX2, ms", "AVX2, GFLOP/s", "AVX2, share"]
        note += f", and {limit[AVX2]:.0f} with `--target-cpu {AVX2}`"
    rows: list[list[str | float]] = []
    for call, millions in zip(calls, work):
        rows.append([call.title])
        for engine, most in limit.items():
            rate = millions / call.times[engine]
            rows[-1] += [call.times[engine]] if engine == AVX2 else []
            rows[-1] += [rate, f"{rate / most:.0%}"]
    note += ". Winograd's kernels count as the direct convolution, so a share can exceed 100%."
    table("Share of the machine's limit", note, head, rows)


def run(bench: Bench) -> None:
    calls = [call for name in bench.options.raced for call in time_calls(bench, name)]
    together = {call.title: call.times for call in calls}
    compare(f"{bench.options.threads} threads", together, ["anyshape", "Cranelift"])
    compare("One thread", {call.title: call.alone for call in calls}, ["anyshape"])
    shares(bench, calls)
