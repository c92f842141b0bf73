"""Beam search and concurrent requests on SmolLM2, beside the peers and llama.cpp."""

import json
import shutil
import statistics
import sys

from bench.engines import Bench, Failed, Word, execute
from bench.markdown import table
from bench.parts.llama import SOURCE
from bench.parts.python import with_package
from bench.serving import BEAMS, POSITIONS, REQUESTS


def of_llama(bench: Bench) -> list[str | float]:
    """Its own tool has only requests of one length, so they get the mean lengths."""
    file = bench.scratch / "f32.gguf"
    execute(sys.executable, "-m", "bench.gguf_file", SOURCE, file)
    prompt, answer = (round(statistics.mean(lengths)) for lengths in zip(*REQUESTS))
    sizes: list[Word] = ["-npp", prompt, "-ntg", answer, "-npl", len(REQUESTS), "-c", 8192]
    flags: list[Word] = ["-m", file, "-t", bench.options.threads, "--output-format", "jsonl"]
    printed, _ = execute("llama-batched-bench", *flags, *sizes)
    run = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    rate = len(REQUESTS) * answer / run["t"]
    return ["llama.cpp, equal lengths", "", rate, run["t_pp"], run["t_pp"]]


def run(bench: Bench) -> None:
    python, names = with_package(bench), ["ONNX Runtime", "OpenVINO", "anyshape"]
    words: list[Word] = [bench.model("smollm2"), bench.options.threads]
    rounds = [
        [json.loads(execute(*python, "-m", "bench.serving", name, *words)[0]) for name in names]
        for _ in range(bench.options.rounds)
    ]
    if any(report["beams"] != rounds[0][0]["beams"] for report in rounds[0]):
        raise Failed(f"the engines found different beams: {rounds[0]}")
    rows: list[list[str | float]] = []
    for name, reports in zip(names, zip(*rounds), strict=True):
        figures = [report["figures"] for report in reports]
        rows.append([name, min(figures)[0], *max(it[1:] for it in figures)])
    if shutil.which("llama-batched-bench"):
        rows.append(of_llama(bench))
    prompts, answers = (f"{min(lengths)} to {max(lengths)}" for lengths in zip(*REQUESTS))
    note = (
        f"SmolLM2 in f32. A step has {BEAMS} beams after {POSITIONS} positions. Then "
        f"{len(REQUESTS)} requests arrive at once, with prompts of {prompts} tokens and answers of "
        f"{answers}."
    )
    columns = ["Beam step, ms", "Tokens a second", "Mean first token, s", "Last first token, s"]
    table("Generation", note, ["Engine", *columns], rows)
    shared_buffer(bench, python)


def shared_buffer(bench: Bench, python: list[Word]) -> None:
    names = {"ONNX Runtime": "onnxruntime", "anyshape": "anyshape"}
    times: list[str | float] = [
        float(execute(*python, "-m", "bench.shared_buffer", module, bench.options.threads)[0])
        for module in names.values()
    ]
    note = (
        "Median microseconds of one GroupQueryAttention at 33 of 4,096 positions, with IOBinding."
    )
    table("One buffer as past and present", note, [*names], [times])
