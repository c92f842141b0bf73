"""Time per call with `--precision int16`, beside the peers in f32, since neither has int16."""

from bench.engines import Bench
from bench.parts.race import beside_peers, compare


def run(bench: Bench) -> None:
    if calls := beside_peers(bench, bench.options.bf16, "--precision", "int16"):
        compare("int16, beside the peers in f32", calls, ["anyshape"])
