"""Time per call of models that were quantised to int8 or int4, beside the peers."""

from bench.engines import Bench
from bench.parts.race import beside_peers, compare


def run(bench: Bench) -> None:
    # Engines round differently once values are quantised, so their outputs differ by more.
    if calls := beside_peers(bench, bench.options.quantised, tolerance=0.1):
        compare("Quantised models", calls, ["anyshape"])
