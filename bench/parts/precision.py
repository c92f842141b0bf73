"""MiniLM in lower precisions: what it gains in speed, and loses on real sentences."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bench import inputs
from bench.engines import Bench, Word, execute
from bench.markdown import table

BATCH, CALIBRATION_BATCHES, TEST_BATCHES = 8, 16, 40


def reference_text() -> str:
    return "\n\n".join(topics.values())


def sentences() -> list[str]:
    """Distinct sentences of the Python language reference, which comes with Python."""
    text = " ".join(reference_text().split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;()'-]{30,300}\.(?= )", text)))
    random.Random(0).shuffle(found)
    return found


def batches(parent: Path, count: int) -> list[Path]:
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    texts, folders = sentences(), []
    if len(texts) < count * BATCH:
        raise SystemExit(f"this Python's reference has only {len(texts)} plain sentences")
    for number in range(count):
        encoded = tokenizer.encode_batch(texts[number * BATCH : (number + 1) * BATCH])
        feed = {
            "input_ids": np.array([it.ids for it in encoded]),
            "attention_mask": np.array([it.attention_mask for it in encoded]),
            "token_type_ids": np.array([it.type_ids for it in encoded]),
        }
        folders.append(inputs.write(parent, str(number), feed))
    return folders


def embeddings(bench: Bench, flags: list[Word], calls: list[Path]) -> NDArray[np.float32]:
    """Each sentence's embedding: the mean of its tokens' states, scaled to unit length."""
    pairs = [word for call in calls for word in ("--inputs", call, "--outputs", call / "out")]
    execute(bench.anyshape, "run", bench.model("minilm"), *pairs, *flags)
    sums = []
    for call in calls:
        states = onnx.numpy_helper.to_array(onnx.load_tensor(str(call / "out/output_0.pb")))
        sums.extend((states * inputs.read(call)["attention_mask"][..., None]).sum(1))
    return np.array([row / np.linalg.norm(row) for row in sums], np.float32)


def run(bench: Bench) -> None:
    model = bench.model("minilm")
    calls = batches(bench.scratch / "sentences", CALIBRATION_BATCHES + TEST_BATCHES)
    seen, unseen = calls[:CALIBRATION_BATCHES], calls[CALIBRATION_BATCHES:]
    choices: dict[str, list[Word]] = {
        name: ["--precision", name] for name in ["f32", "int16", "bf16", "int8"]
    }
    for method in ["min-max", "percentile", "entropy"]:
        file = bench.scratch / f"{method}.json"
        execute(
            bench.anyshape, "calibrate", model, "-o", file, "--method", method, "--inputs", *seen
        )
        choices[f"int8, {method}"] = [*choices["int8"], "--calibration", file]
    choices |= {f"{name} weights": ["--weights", name] for name in ["int8", "int4"]}
    choices["int8 with int4 weights"] = [*choices["int8"], *choices["int4 weights"]]

    engines = [bench.ours(model, *flags).named(name) for name, flags in choices.items()]
    times = {name: sum(it.median) for name, it in bench.race(engines, unseen[:3], 0.2).items()}
    exact = embeddings(bench, [], unseen)
    rows: list[list[str | float]] = []
    for name, flags in choices.items():
        cosines = (embeddings(bench, flags, unseen) * exact).sum(1)
        rows.append(
            [name, f"{cosines.mean():.4f}", f"{cosines.min():.4f}", times["f32"] / times[name]]
        )
    table(
        "MiniLM in lower precisions",
        f"Cosines to the f32 embeddings of {len(exact)} sentences, which are not among the "
        f"{len(seen) * BATCH} of the calibration. Times are for batches of {BATCH}.",
        ["Precision", "Mean cosine", "Least cosine", "Speed over f32"],
        rows,
    )
