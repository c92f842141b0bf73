"""First calls at shapes that the engine has not seen."""

from bench import inputs
from bench.engines import Bench
from bench.markdown import table


def run(bench: Bench) -> None:
    model, folders = bench.model("minilm"), inputs.traffic(bench.scratch / "traffic")
    timings = bench.race([bench.ours(model), *bench.peers(model)], folders, 0)
    table(
        "Shapes never seen before",
        f"MiniLM at {len(folders)} shapes, none of which repeats. Milliseconds for all of them.",
        ["Engine", "First calls", "Later calls", "First calls over anyshape's"],
        [
            [name, sum(t.first), sum(t.median), sum(t.first) / sum(timings["anyshape"].first)]
            for name, t in timings.items()
        ],
    )
