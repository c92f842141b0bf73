"""Fifteen more architectures beside the peers, as a table and a chart."""

import sys

from bench import inputs, plot
from bench.engines import Bench
from bench.parts.race import PEERS, SECONDS, compare


def run(bench: Bench) -> None:
    calls = {}
    for name in bench.options.zoo:
        model, folders = bench.model(name), bench.calls(name)
        timings = bench.race([bench.ours(model), *bench.peers(model)], folders, SECONDS)
        for n, folder in enumerate(folders):
            calls[f"{name} {inputs.label(folder)}"] = {
                engine: it.median[n] for engine, it in timings.items()
            }
    compare("The zoo", calls, ["anyshape"])
    leads = {
        call: min(times[peer] for peer in PEERS) / times["anyshape"]
        for call, times in calls.items()
    }
    file = bench.options.plot.with_name("zoo.svg")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(plot.ratios(leads, "Speed-up over the faster peer"))
    print(f"drew {file}", file=sys.stderr)
