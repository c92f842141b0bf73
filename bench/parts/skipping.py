"""Work that is not done: padding, products with zeros, and separate calls for short requests."""

import re
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench import inputs
from bench.engines import Bench, Engine, Word, execute, input_flags
from bench.markdown import table
from bench.parts.callers import serve
from bench.parts.precision import reference_text, sentences
from bench.parts.race import PEERS

MINILM, T5 = "Xenova/all-MiniLM-L6-v2", "google-t5/t5-small"
SKIP = ["--skip-padding", "attention_mask"]
BATCH, BATCHES, CALLERS = 32, 4, 32


def encode(parent: Path, source: str, batches: list[list[str]]) -> list[Path]:
    tokenizer = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    folders = []
    for number, texts in enumerate(batches):
        encoded = tokenizer.encode_batch(texts)
        feed = {
            "input_ids": np.array([it.ids for it in encoded]),
            "attention_mask": np.array([it.attention_mask for it in encoded]),
        }
        if source == MINILM:
            feed["token_type_ids"] = np.zeros_like(feed["input_ids"])
        folders.append(inputs.write(parent, str(number), feed))
    return folders


def paragraphs() -> list[str]:
    """Paragraphs of prose from the Python language reference, in their own order."""
    found = (" ".join(part.split()) for part in reference_text().split("\n\n"))
    return [text for text in found if re.fullmatch(r"[A-Z].{30,}[.:]", text)]


def padding(bench: Bench) -> None:
    model, texts, rows = bench.model("minilm"), paragraphs()[: BATCH * BATCHES], []
    for order, ordered in [("As they come", texts), ("Sorted by length", sorted(texts, key=len))]:
        batches = [ordered[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        folders = encode(bench.scratch / order, MINILM, batches)
        masks = [inputs.read(folder)["attention_mask"] for folder in folders]
        real = sum(int(mask.sum()) for mask in masks) / sum(mask.size for mask in masks)
        timings = bench.race([bench.ours(model, *SKIP), *bench.peers(model)], folders, 0.1)
        *peers, ours = (sum(timings[name].median) for name in [*PEERS, "anyshape"])
        row: list[str | float] = [order, f"{real:.0%}", *peers, ours, min(peers) / ours]
        rows.append(row)
    note = f"Milliseconds for {BATCHES} batches of {BATCH} paragraphs, with `{' '.join(SKIP)}`."
    table(
        "MiniLM on padded batches",
        note,
        ["Order", "Real tokens", *PEERS, "anyshape", "Speed-up"],
        rows,
    )
    shapes = [(1, 16), (1, 128), (8, 64)]
    feeds = [
        inputs.sentences(*shape) | {"attention_mask": np.ones(shape, np.int64)} for shape in shapes
    ]
    folders = [
        inputs.write(bench.scratch / "full", f"{n}x{length}", feed)
        for (n, length), feed in zip(shapes, feeds)
    ]
    timings = bench.race(
        [bench.ours(model), bench.ours(model, *SKIP).named("packed")], folders, 0.5
    )
    table(
        "Batches with no padding",
        "Milliseconds per call of MiniLM.",
        ["Call", "Plain", "Packed", "Packed over plain"],
        [
            [inputs.label(it), a, b, f"{b / a:.3f}"]
            for it, a, b in zip(folders, *(t.median for t in timings.values()))
        ],
    )


def zeros(bench: Bench) -> None:
    model, dense = bench.model("t5_encoder"), bench.scratch / "dense.onnx"
    # With a floor just above zero in place of each ReLU, nothing can be skipped.
    copy = onnx.load(model)
    copy.graph.initializer.append(
        onnx.numpy_helper.from_array(np.array(1e-20, np.float32), "floor")
    )
    for node in copy.graph.node:
        if node.op_type == "Relu":
            node.op_type = "Max"
            node.input.append("floor")
    onnx.save(copy, dense)
    texts = sorted(paragraphs(), key=len)
    folders = encode(
        bench.scratch / "t5", T5, [[texts[len(texts) // 4]], [texts[-40]], texts[-24:-20]]
    )
    timings = bench.race([bench.ours(model), bench.ours(dense).named("dense")], folders, 0.3)
    shapes = ("x".join(map(str, inputs.read(folder)["input_ids"].shape)) for folder in folders)
    times = zip(shapes, timings["dense"].median, timings["anyshape"].median)
    rows: list[list[str | float]] = [
        [shape, whole, ours, whole / ours] for shape, whole, ours in times
    ]
    head = ["Call", "Every product", "Zeros skipped", "Speed-up"]
    table("T5-small's encoder", "Milliseconds per call, on real text.", head, rows)


def last_row(bench: Bench) -> None:
    model = bench.model("smollm2_sliced")
    call = next(it for it in bench.calls("smollm2_sliced") if inputs.label(it).endswith("+0"))
    listing, _ = execute(bench.anyshape, "explain", model)
    # The last layer's three feed-forward matmuls and its output projection come before the head.
    last = re.findall(r"packed_matmul f32(\[.*?\])", listing)[-5:]
    timings = bench.race([bench.ours(model), *bench.peers(model)], [call], 0.3)
    note = f"Milliseconds for {inputs.label(call)}. The last matmuls give {', '.join(last)}."
    times: list[str | float] = [it.median[0] for it in timings.values()]
    table("SmolLM2 with all its logits, and a Slice of the last row", note, [*timings], [times])


def batcher(bench: Bench) -> None:
    model, options = bench.model("minilm"), bench.options
    folders = encode(bench.scratch / "short", MINILM, [[text] for text in sentences()[:96]])
    flags: list[Word] = [*input_flags(folders), "--callers", CALLERS, "--seconds", 3]
    ours: list[Word] = [options.program("callers"), model, "--threads", options.threads]
    engines = [
        Engine("anyshape, with a batcher", [*ours, "--batch-by", "attention_mask"]),
        Engine("anyshape", [*ours]),
        bench.peers(model)[0],
        bench.peers(model, 1)[0].named("ONNX Runtime, one thread for each call"),
    ]
    rounds = [[serve(engine, flags) for engine in engines] for _ in range(options.rounds)]
    table(
        "Short requests",
        f"{CALLERS} threads send MiniLM one sentence at a time. Each row is the round with the most calls.",
        ["Engine", "Calls per second", "Median, ms", "99th percentile, ms"],
        [[engine.name, *max(results)] for engine, results in zip(engines, zip(*rounds))],
    )


def run(bench: Bench) -> None:
    padding(bench)
    zeros(bench)
    last_row(bench)
    batcher(bench)
