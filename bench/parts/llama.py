"""SmolLM2 at 8 and 4 bits beside llama.cpp, whose tools must be on `PATH`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.engines import Bench, Failed, Word, execute
from bench.generate import CONTEXT, GENERATED, PROMPT, REPEATS
from bench.markdown import table
from bench.parts.python import with_package
from bench.parts.skipping import paragraphs

SOURCE, CHUNKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
# llama.cpp's format, and the options that match it.
FORMATS: dict[str, dict[str, Any]] = {
    "Q8_0": {"weights": "int8", "precision": "int16"},
    "Q4_0": {"weights": "int4", "precision": "int8"},
}


def their_speeds(file: Path, threads: int) -> list[float]:
    sizes: list[Word] = ["-p", PROMPT, "-n", GENERATED, "-r", REPEATS, "-t", threads]
    printed, _ = execute("llama-bench", "-m", file, *sizes, "-fa", "0,1", "-o", "json")
    # Each is taken with or without flash attention, whichever is faster.
    runs = json.loads(printed)
    return [max(run["avg_ts"] for run in runs if run[key]) for key in ["n_prompt", "n_gen"]]


def their_perplexity(file: Path, text: Path) -> float:
    command = ["llama-perplexity", "-m", file, "-f", text, "-c", CONTEXT, "--chunks", CHUNKS]
    ran = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if found := re.search(r"Final estimate: PPL = ([\d.]+)", ran.stdout + ran.stderr):
        return float(found[1])
    raise Failed(f"llama-perplexity printed no estimate: {ran.stderr[-300:]}")


def run(bench: Bench) -> None:
    if not shutil.which("llama-bench"):
        raise Failed("llama-bench is not on PATH; conda-forge's package is llama.cpp")
    whole, text, ids = (bench.scratch / name for name in ["f32.gguf", "text.txt", "ids.npy"])
    execute(sys.executable, "-m", "bench.gguf_file", SOURCE, whole)
    text.write_text(" ".join(paragraphs()))
    tokenizer = Tokenizer.from_file(hf_hub_download(SOURCE, "tokenizer.json"))
    np.save(ids, tokenizer.encode(text.read_text()).ids[: CHUNKS * CONTEXT])
    python, threads = with_package(bench), bench.options.threads

    def ours(options: dict[str, Any], *more: Word) -> Any:
        words = [bench.model("smollm2"), json.dumps(options | {"threads": threads}), *more]
        return json.loads(execute(*python, "-m", "bench.generate", *words)[0])

    rows: list[list[str | float]] = []
    for name, options in FORMATS.items():
        file = bench.scratch / f"{name}.gguf"
        execute("llama-quantize", whole, file, name)
        rounds = [[their_speeds(file, threads), ours(options)] for _ in range(bench.options.rounds)]
        theirs, own = np.max(rounds, axis=0)
        flags = " ".join(f"--{key} {value}" for key, value in options.items())
        rows.append([f"llama.cpp, {name}", *theirs, their_perplexity(file, text)])
        rows.append([f"anyshape, `{flags}`", *own, ours(options, ids)])
    note = (
        f"Tokens a second for a prompt of {PROMPT}, and for {GENERATED} more from an empty cache. "
        f"The perplexity is on {CHUNKS} chunks of the Python language reference. In f32 it is "
        f"{their_perplexity(whole, text):.2f} in llama.cpp and {ours({}, ids):.2f} in anyshape."
    )
    table("SmolLM2 beside llama.cpp", note, ["Engine", "Prefill", "Decoding", "Perplexity"], rows)
