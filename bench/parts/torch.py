"""`torch.compile` with anyshape, beside eager mode and Inductor."""

import json
from statistics import geometric_mean
from typing import Any

from bench.engines import Bench, execute
from bench.markdown import table
from bench.parts.python import with_package


def run(bench: Bench) -> None:
    python, options = with_package(bench), bench.options

    def measure(name: str, backend: str, rounds: int) -> Any:
        # Each model starts with an empty cache, as it would on a new machine.
        cache = f"TORCHINDUCTOR_CACHE_DIR={bench.scratch / 'inductor' / name}"
        peer = [*python, "-m", "bench.torch_peer", name, backend, options.threads, rounds]
        return json.loads(execute("env", cache, *peer)[0].splitlines()[-1])

    calls: list[list[Any]] = []
    starts: list[list[Any]] = []
    for name in options.torch:
        tracing = measure(name, "aot_eager", 0)["first"]
        ours, inductor = (measure(name, it, options.rounds) for it in ("anyshape", "inductor"))
        cached = measure(name, "anyshape", 0)["first"]
        for shape, *times in zip(
            ours["shapes"], ours["eager"], inductor["compiled"], ours["compiled"]
        ):
            label = f"{name} {'x'.join(map(str, shape))}"
            calls.append(
                [label, *(1e3 * it for it in times), times[0] / times[2], times[1] / times[2]]
            )
        share = (ours["first"] - tracing) / (inductor["first"] - tracing)
        starts.append([name, tracing, inductor["first"], ours["first"], cached, share])

    def mean(column: int) -> float:
        """The geometric mean, in which each model counts once."""
        rows = ([it[column] for it in calls if it[0].split()[0] == name] for name in options.torch)
        return geometric_mean(map(geometric_mean, rows))

    table(
        "torch.compile",
        "Median milliseconds per call, with `dynamic=True`. DistilGPT2 generates 8 tokens.",
        [
            "Model and sizes",
            "Eager",
            "Inductor",
            "anyshape",
            "Eager over anyshape",
            "Inductor over anyshape",
        ],
        [*calls, ["Geometric mean", "", "", "", mean(4), mean(5)]],
    )
    table(
        "The first result from torch.compile",
        "Seconds, with empty caches. The last column is anyshape's time beyond `aot_eager` over Inductor's.",
        ["Model", "`aot_eager`", "Inductor", "anyshape", "anyshape, second process", "Share"],
        starts,
    )
