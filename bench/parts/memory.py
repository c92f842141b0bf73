"""Peak resident memory, and what is kept after one very large call."""

import json

from bench import inputs
from bench.engines import Bench, execute
from bench.markdown import table

MB = 1e6


def run(bench: Bench) -> None:
    model = bench.model("bert")
    small, usual, large = inputs.write_sentences(bench.scratch, [(1, 16), (1, 128), (16, 512)])
    weights = sum(file.stat().st_size for file in model.parent.glob("model.onnx*"))
    cached = bench.ours(model).named("anyshape, warm cache")
    cached.time([small], 0)
    compiling = bench.ours(model, "--no-cache").named("anyshape, whole compile")
    timings = bench.race([compiling, cached, *bench.peers(model)], [usual], 0)
    table(
        "Peak memory",
        f"BERT at 1x128, whose weights are {weights / MB:.0f} MB. The peers include Python.",
        ["Engine", "Peak resident, MB", "Over the weights"],
        [[name, t.peak_bytes / MB, t.peak_bytes / weights] for name, t in timings.items()],
    )
    program, threads = bench.options.program("workspace"), bench.options.threads
    stages = json.loads(execute(program, model, small, large, "--threads", threads)[0])
    titles = ["One call at 1x16", "One at 16x512", f"{stages[-1]['calls']} more at 1x16"]
    table(
        "After a very large call",
        "BERT. The workspace is what `Model::stats` reports.",
        ["After", "Workspace, MB", "Resident, MB"],
        [[t, s["workspace"] / MB, s["resident"] / MB] for t, s in zip(titles, stages)],
    )
