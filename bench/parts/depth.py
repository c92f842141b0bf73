"""Compile time against the number of layers."""

import re
import sys

from bench import inputs
from bench.engines import Bench, execute
from bench.markdown import table
from bench.transformer import HEADS, WIDTH


def run(bench: Bench) -> None:
    model = bench.scratch / "encoder.onnx"
    call = inputs.write(bench.scratch, "encoder", {"x": inputs.normal(1, 8, WIDTH)})
    rows: list[list[str | float]] = []
    for layers in [12, 30, 60, 120]:
        # In another process, since our own peak memory would count as that of later children.
        execute(sys.executable, "-m", "bench.transformer", layers, model)
        load = bench.race([bench.ours(model, "--no-cache")], [call], 0)["anyshape"].load
        kernels, _ = execute(bench.anyshape, "explain", model)
        fused = len(re.findall(r"^#\d+ attention\b", kernels, re.MULTILINE))
        rows.append([str(layers), load, load / layers, str(fused)])
    table(
        "Compile time against depth",
        f"Generated encoders of width {WIDTH} with {HEADS} heads, from plain ONNX operators.",
        ["Layers", "Whole compile, ms", "For each layer, ms", "Fused attentions"],
        rows,
    )
