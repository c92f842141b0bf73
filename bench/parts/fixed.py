"""What it costs to leave the sizes symbolic."""

import json
from pathlib import Path
from statistics import geometric_mean

from bench import inputs
from bench.engines import Bench, execute
from bench.markdown import table


def fixing(shapes: dict[str, list[object]], folder: Path) -> list[str]:
    """The flags that fix each named size of `shapes` to its value in a call."""
    sizes = {
        name: size
        for port, array in inputs.read(folder).items()
        for name, size in zip(shapes[port], array.shape)
        if isinstance(name, str) and name.isidentifier()
    }
    return [word for name, size in sizes.items() for word in ("--dim", f"{name}={size}")]


def run(bench: Bench) -> None:
    rows: list[list[str | float]] = []
    ratios = []
    for name in bench.options.raced:
        model = bench.model(name)
        ports = json.loads(execute(bench.anyshape, "check", model, "--json")[0])["inputs"]
        shapes = {port["name"]: port["shape"] for port in ports}
        for folder in bench.calls(name):
            # Neither is cached, so that both have their weights in the same kind of memory.
            engines = [
                bench.ours(model, "--no-cache"),
                bench.ours(model, "--no-cache", *fixing(shapes, folder)).named("fixed"),
            ]
            generic, fixed = (t.median[0] for t in bench.race(engines, [folder], 0.3).values())
            ratios.append(generic / fixed)
            rows.append([f"{name} {inputs.label(folder)}", generic, fixed, ratios[-1]])
    table(
        "Generic kernels against fixed sizes",
        "Median milliseconds per call. `--dim` fixes every size of the inputs.",
        ["Call", "Generic", "Fixed", "Generic over fixed"],
        [*rows, ["Geometric mean", "", "", geometric_mean(ratios)]],
    )
