"""Fifteen more architectures beside the peers, as a table and a chart."""

import sys

from bench import plot
from bench.engines import Bench
from bench.parts.race import PEERS, beside_peers, compare


def run(bench: Bench) -> None:
    calls = beside_peers(bench, bench.options.zoo)
    compare("The zoo", calls, ["anyshape"])
    leads = {
        call: min(times[peer] for peer in PEERS) / times["anyshape"]
        for call, times in calls.items()
    }
    file = bench.options.plot.with_name("zoo.svg")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(plot.ratios(leads, "Speed-up over the faster peer"))
    print(f"drew {file}", file=sys.stderr)
