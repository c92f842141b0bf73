"""Time per call with `--precision bf16`, beside OpenVINO when that is asked for bf16 too."""

from statistics import geometric_mean

from bench import inputs
from bench.engines import Bench
from bench.markdown import table
from bench.parts.race import SECONDS


def run(bench: Bench) -> None:
    rows: list[list[str | float]] = []
    speed_ups = []
    for name in bench.options.bf16:
        model, folders = bench.model(name), bench.calls(name)
        engines = [bench.peer("OpenVINO", "openvino-bf16", model)]
        engines.append(bench.ours(model, "--precision", "bf16"))
        theirs, ours = (it.median for it in bench.race(engines, folders, SECONDS).values())
        for folder, their_time, our_time in zip(folders, theirs, ours):
            speed_ups.append(their_time / our_time)
            rows.append([f"{name} {inputs.label(folder)}", their_time, our_time, speed_ups[-1]])
    if rows:
        rows += [["Geometric mean", "", "", geometric_mean(speed_ups)]]
        rows += [["Worst", "", "", min(speed_ups)]]
        note = "Median milliseconds per call. Both engines are asked for bf16."
        table("bf16", note, ["Call", "OpenVINO", "anyshape", "Speed-up"], rows)
