"""The time until a model is ready for any shape."""

from bench.engines import Bench, execute
from bench.markdown import table


def run(bench: Bench) -> None:
    loads: list[list[str | float]] = []
    answers: list[list[str | float]] = []
    for name in bench.options.raced:
        model, artifact = bench.model(name), bench.scratch / "model.anyshape"
        # The second smallest call, since a peer may fail on the very smallest.
        call = bench.calls(name)[:2][-1:]
        execute(bench.anyshape, "compile", model, "-o", artifact)
        cached = bench.ours(model).named("Warm cache")
        cached.time(call, 0)
        engines = [
            *bench.peers(model),
            bench.ours(model, "--no-cache").named("Whole compile"),
            cached,
            bench.ours(artifact).named("Artifact"),
            bench.ours(artifact, "--share-weights").named("Artifact, shared"),
        ]
        timings = bench.race(engines, call, 0)
        loads.append([name, *(timing.load for timing in timings.values())])
        answers.append([name, *(timing.load + timing.first[0] for timing in timings.values())])
    head = ["Model", *timings]
    table("Loading", "Milliseconds, with the files in the page cache.", head, loads)
    note = "Milliseconds for the load and one small call, which pays for what the load put off."
    table("Time to the first answer", note, head, answers)
