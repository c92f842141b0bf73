"""The time until a model is ready for any shape."""

from bench.engines import Bench, execute
from bench.markdown import table


def run(bench: Bench) -> None:
    loads: list[list[str | float]] = []
    answers: list[list[str | float]] = []
    for name in [*bench.options.raced, *bench.options.zoo]:
        model, artifact = bench.model(name), bench.scratch / "model.anyshape"
        # The second smallest call, since a peer may fail on the very smallest.
        call = bench.calls(name)[:2][-1:]
        execute(bench.anyshape, "compile", model, "-o", artifact)
        cached = bench.ours(model).named("Warm cache")
        cached.time(call, 0)
        engines = [
            *bench.peers(model),
            bench.ours(model, "--no-cache").named("Nothing cached"),
            cached,
            bench.ours(artifact).named("Artifact"),
            bench.ours(artifact, "--share-weights").named("Artifact, shared"),
        ]
        timings = bench.race(engines, call, 0)
        loads.append([name, *(timing.load for timing in timings.values())])
        rounds = [[it.until_answer(call[0]) for it in engines] for _ in range(bench.options.rounds)]
        answers.append([name, *map(min, zip(*rounds))])
    head = ["Model", *timings]
    table("Loading", "Milliseconds, with the files in the page cache.", head, loads)
    note = "Milliseconds from the start of the process to its first result. The peers start Python."
    table("Time to the first answer", note, head, answers)
