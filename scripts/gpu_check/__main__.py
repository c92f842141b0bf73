"""Checks and times the CUDA path.

prepare   On any machine with Rust: writes a bundle of the program and of PTX artifacts.
run       In that bundle, on a machine with a GPU. It needs no network and no LLVM.
simulate  In that bundle, on any machine: the small calls, on the simulator.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import peer
from .cases import CASES, Case, Sizes

HOME = Path(__file__).resolve().parent.parent
TARGETS = ["cuda:sm_80", "cuda:sm_90"]
MOST_BYTES, MOST_SECONDS = 50_000_000, 480

# PyTorch's time over ours.
GOALS = {
    "matmul-f16 m=4096,k=4096,n=4096": 0.6,
    "bert-f32 batch=1,seq=128": 2.0,
    "bert-f16 batch=1,seq=128": 2.0,
}


def files(folder: Path, case: Case, target: str) -> tuple[Path, Path]:
    """A case's model and its artifact."""
    stem = folder / "models" / case.name
    return stem.with_suffix(".any"), stem.with_suffix(f".{target.split(':')[-1]}.anyshape")


def flags(case: Case) -> list[str]:
    return ["--tf32"] if case.precision == "tf32" else []


def prepare(output: Path, profile: str) -> None:
    build = f"cargo build --profile {profile} --package anyshape-bench --bin gpu_checker"
    command = [*build.split(), "--message-format", "json-render-diagnostics"]
    built = subprocess.run(command, cwd=HOME.parent, stdout=subprocess.PIPE, check=True)
    program = json.loads(built.stdout.splitlines()[-2])["executable"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "gpu-check")
        (folder / "models").mkdir(parents=True)
        shutil.copytree(HOME / "gpu_check", folder / "gpu_check")
        shutil.copy(HOME / "gpu-check", folder)
        subprocess.run(["strip", "-o", folder / "gpu_checker", program], check=True)
        for case in CASES:
            for target in TARGETS:
                model, artifact = files(folder, case, target)
                model.write_text(case.text())
                command = [
                    program,
                    "compile",
                    str(model),
                    str(artifact),
                    target,
                    *flags(case),
                ]
                subprocess.run(command, check=True)
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        if size > MOST_BYTES:
            sys.exit(f"the bundle has {size} bytes, over its limit of {MOST_BYTES}")
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-czf", output.resolve(), "-C", scratch, "gpu-check"], check=True)
    print(f"wrote {output}: {output.stat().st_size / 1e6:.1f} MB, {size / 1e6:.1f} MB unpacked")


def checker(arguments: list[str], deadline: float) -> tuple[list[str], str]:
    """The lines that the bundled program prints, and what stopped it, if anything did."""
    try:
        ran = subprocess.run(
            [HOME / "gpu_checker", *arguments],
            env={**os.environ, "ANYSHAPE_LLVM": "none"},
            timeout=max(deadline - time.monotonic(), 0),
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        return [], "the time ran out"
    problem = ran.stderr.strip() or f"exit status {ran.returncode}"
    return ran.stdout.splitlines(), problem if ran.returncode else ""


def label(case: Case, sizes: Sizes) -> str:
    return f"{case.name} " + ",".join(f"{name}={size}" for name, size in sizes.items())


def compare(case: Case, target: str | None, deadline: float) -> dict[str, Any]:
    """The result of each call of a case, on the simulator if there is no target."""
    model, artifact = files(HOME, case, target or TARGETS[0])
    calls = [*case.small, *case.large, *case.timed] if target else case.small
    source = ["--artifact", str(artifact)] if target else flags(case)
    lines, problem = checker(["check", str(model), *source, *map(json.dumps, calls)], deadline)
    results = {}
    for number, sizes in enumerate(calls):
        result = json.loads(lines[number]) if number < len(lines) else {"error": None}
        close = result["error"] is not None and result["error"] <= case.tolerance
        result["passed"] = close and result["repeats"] and not problem
        error = "wrong or missing" if result["error"] is None else f"{result['error']:.1e}"
        verdict = "ok" if result["passed"] else "FAILED"
        print(f"{label(case, sizes):44} error {error}, {verdict}", flush=True)
        results[label(case, sizes)] = result
    if problem:
        print(f"{case.name}: {problem}")
    return results


def race(results: dict[str, Any], deadline: float) -> None:
    torch = peer.load()
    print(f"\n{'':44} {'ours, ms':>9} {'PyTorch':>9}  ratio")
    for case in CASES:
        for sizes in case.timed:
            name, result = label(case, sizes), results[label(case, sizes)]
            if not result["passed"]:
                continue
            line = f"{name:44} {result['median_ms']:9.3f}"
            if torch and time.monotonic() < deadline:
                result["pytorch_ms"] = peer.median_ms(torch, case, sizes)
                ratio = result["pytorch_ms"] / result["median_ms"]
                line += f" {result['pytorch_ms']:9.3f}  {ratio:5.2f}"
                if goal := GOALS.get(name):
                    line += f"  goal {goal}: {'met' if ratio >= goal else 'MISSED'}"
            print(line, flush=True)
    if torch:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    else:
        print("NOT COMPARED: this Python has no PyTorch that finds a GPU")


def run(on_gpu: bool, report: Path | None) -> None:
    if not (HOME / "gpu_checker").exists():
        sys.exit("this runs in the bundle that `scripts/gpu-check prepare` writes")
    start, target = time.monotonic(), None
    # A race that has begun by then still has time to end. The simulator may take far longer.
    deadline = start + (MOST_SECONDS - 30 if on_gpu else 3600)
    if on_gpu:
        lines, problem = checker(["device"], deadline)
        target = sys.exit(problem) if problem else lines[0]
    results = {}
    for case in CASES:
        results.update(compare(case, target, deadline))
    try:
        if on_gpu:
            race(results, deadline)
    finally:
        if report:
            report.write_text(json.dumps({"target": target, "calls": results}, indent=1))
    passed, took = (
        sum(result["passed"] for result in results.values()),
        time.monotonic() - start,
    )
    print(f"{passed} of {len(results)} calls agree on {target or 'the simulator'}, in {took:.0f} s")
    sys.exit(passed < len(results))


def main() -> None:
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, formatter_class=plain)
    parser.add_argument("step", choices=["prepare", "run", "simulate"])
    parser.add_argument("-o", "--output", type=Path, help="the bundle, or the results as JSON")
    parser.add_argument("--profile", default="release", help="cargo's profile for the program")
    args = parser.parse_args()
    if args.step == "prepare":
        prepare(args.output or HOME.parent / "target/gpu-check.tar.gz", args.profile)
    else:
        run(args.step == "run", args.output)


main()
