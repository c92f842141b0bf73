"""MiniLM's time against the length of its input."""

import sys

from bench import inputs, plot
from bench.engines import Bench
from bench.markdown import table

# Powers of two, their neighbours and odd lengths between, where padding or tiles would show.
LENGTHS = [1, 2, 3, 4, 6, 8, 11, 16, 17, 23, 32, 33, 47, 64, 65, 91, 128, 129, 157, 199]
LENGTHS += [256, 257, 331, 419, 512]
TABULATED = [1, 8, 33, 129, 512]


def run(bench: Bench) -> None:
    model = bench.model("minilm")
    folders = inputs.write_sentences(bench.scratch / "lengths", ((1, n) for n in LENGTHS))
    timings = bench.race([bench.ours(model), *bench.peers(model)], folders, 0.15)
    lines = {name: timing.median for name, timing in timings.items()}
    file = bench.options.plot
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(plot.draw(LENGTHS, lines, "Tokens", "MiniLM, ms per call"))
    print(f"drew {file}", file=sys.stderr)
    table(
        "Time against length",
        f"![MiniLM's time against sequence length]({file.name})",
        ["Tokens", *(f"{name}, ms" for name in lines)],
        [[str(n), *(line[LENGTHS.index(n)] for line in lines.values())] for n in TABULATED],
    )
