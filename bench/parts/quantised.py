"""Time per call of models that were quantised to int8 or int4, beside the peers."""

from bench import inputs
from bench.engines import Bench
from bench.parts.race import SECONDS, compare


def run(bench: Bench) -> None:
    calls: dict[str, dict[str, float]] = {}
    for name in bench.options.quantised:
        model, folders = bench.model(name), bench.calls(name)
        # Engines round differently once values are quantised, so their outputs differ by more.
        timings = bench.race([bench.ours(model), *bench.peers(model)], folders, SECONDS, 0.1)
        for n, folder in enumerate(folders):
            title = f"{name.replace('_', ' ')} {inputs.label(folder)}"
            calls[title] = {engine: timing.median[n] for engine, timing in timings.items()}
    if calls:
        compare("Quantised models", calls, ["anyshape"])
