"""Each operator alone, at two sizes, beside ONNX Runtime. The worst comes first."""

import math
import re
import shutil
from statistics import geometric_mean

import onnx

from bench import inputs
from bench.engines import Bench, Failed
from bench.markdown import table
from bench.operator_cases import SIZES, Case, every_case
from bench.options import ROOT

SECONDS = 0.05


def microseconds(bench: Bench, case: Case) -> list[list[float]]:
    """anyshape's time at each size, and then ONNX Runtime's. A refusal takes forever."""
    folder = bench.scratch / "operator"
    folders = [inputs.write(folder, size, case.feed(size)) for size in SIZES]
    onnx.save(case.model(), model := folder / "model.onnx")
    times = []
    for engine in [bench.ours(model), bench.peers(model)[0]]:
        try:
            timing = bench.race([engine], folders, SECONDS)[engine.name]
            times.append([ms * 1e3 for ms in timing.median])
        except Failed:
            times.append([math.inf] * len(folders))
    shutil.rmtree(folder)
    return times


def without_a_case(cases: list[Case]) -> list[str]:
    listed = (ROOT / "docs/operators.md").read_text().partition("\n## The operators")[2]
    names = set(re.findall(r"^\| `(?:[a-z.]+\.)?(\w+)` \| \d", listed, re.MULTILINE))
    return sorted(names - {case.operator for case in cases})


def run(bench: Bench) -> None:
    cases, results = every_case(), []
    for case in cases:
        if re.match(bench.options.operators, case.title):
            ours, theirs = microseconds(bench, case)
            ratios = [0 if math.isinf(a) else b / a for a, b in zip(ours, theirs)]
            cells = [cell for column in zip(ours, theirs, ratios) for cell in column]
            results.append((ratios, [case.title, *cells]))
    results.sort(key=lambda result: min(result[0]))
    finite = [ratio for ratios, _ in results for ratio in ratios if 0 < ratio < math.inf]
    head = [f"{size} {it}" for size in SIZES for it in ["anyshape", "ONNX Runtime", "speed-up"]]
    note = (
        f"Median microseconds for a call. The geometric mean of the speed-ups is "
        f"{geometric_mean(finite or [math.nan]):.2f}. No case has {', '.join(without_a_case(cases))}."
    )
    table("Operators", note, ["Operator", *head], [row for _, row in results])
