"""Programs written with the builder, beside NumPy and SciPy."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import onnx
import scipy
from numpy.typing import NDArray

from bench import inputs
from bench.engines import Bench, Failed, execute
from bench.inputs import Feed, normal
from bench.markdown import table

Array = NDArray[Any]
Call = Callable[[], Array]
SECONDS = 0.3
# The error allowed, relative to the largest magnitude in the answer.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Case:
    feed: Feed
    # Ways to write it with NumPy or SciPy, of which the fastest counts.
    peers: dict[str, Call]


def distances(n: int, m: int, d: int) -> Case:
    x, y = normal(n, d), normal(m, d) + 1
    wide = x.astype(np.float64), y.astype(np.float64)

    def by_differences() -> Array:
        differences = x[:, None] - y
        return np.asarray(np.sqrt(np.einsum("ijk,ijk->ij", differences, differences)))

    peers = {"einsum": by_differences, "cdist": lambda: scipy.spatial.distance.cdist(*wide)}
    return Case({"x": x, "y": y}, peers)


def stencil(h: int, w: int) -> Case:
    u = normal(h, w)

    def by_slices() -> Array:
        inner = u[1:-1, 1:-1]
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return inner + 0.1 * (around - 4 * inner)

    return Case({"u": u}, {"slices": by_slices})


def masked_mean(n: int, m: int) -> Case:
    x, mask = normal(n, m), normal(m, n).reshape(n, m) > -0.5
    peers: dict[str, Call] = {
        "where": lambda: np.where(mask, x, 0).sum(1) / mask.sum(1, dtype=np.float32),
        "mean": lambda: x.mean(1, where=mask),
    }
    return Case({"x": x, "mask": mask}, peers)


def quantile(n: int, m: int) -> Case:
    x = normal(n, m)
    return Case({"x": x}, {"quantile": lambda: np.quantile(x, 0.9, axis=1)})


def sparse(n: int, each: int, columns: int) -> Case:
    a = scipy.sparse.random_array((n, n), density=each / n, format="csr", dtype=np.float32, rng=n)
    x = normal(n, columns)
    indices, indptr = a.indices.astype(np.int32), a.indptr.astype(np.int32)
    feed = {"data": a.data, "indices": indices, "indptr": indptr, "x": x}
    return Case(feed, {"csr_array": lambda: a @ x})


PROGRAMS: list[tuple[Callable[..., Case], Sequence[tuple[int, ...]]]] = [
    (distances, [(100, 130, 3), (500, 700, 32), (1000, 1000, 128)]),
    (stencil, [(100, 130), (700, 1000), (3000, 3000)]),
    (masked_mean, [(100, 130), (1000, 700), (3000, 3000)]),
    (quantile, [(100, 130), (1000, 700), (100, 30000)]),
    (sparse, [(1000, 10, 16), (10000, 20, 64), (50000, 30, 100)]),
]


def median_ms(call: Call) -> float:
    """Times a call in the way that `anyshape bench` does."""
    times: list[float] = []
    while len(times) < 8 or sum(times[3:]) < SECONDS:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return statistics.median(times[3:]) * 1e3


def check(bench: Bench, model: Path, folder: Path, case: Case) -> None:
    execute(bench.anyshape, "run", model, "--inputs", folder, "--outputs", folder)
    ours = onnx.numpy_helper.to_array(onnx.load_tensor(str(folder / "output_0.pb")))
    for name, peer in case.peers.items():
        theirs = peer()
        bound = TOLERANCE * np.abs(theirs).max()
        if ours.shape != theirs.shape or not (np.abs(ours - theirs) <= bound).all():
            raise Failed(f"{model.stem} at {inputs.label(folder)} differs from {name}")


def run(bench: Bench) -> None:
    execute(bench.options.program("programs"), bench.scratch)
    rows: list[list[str | float]] = []
    ratios = []
    for program, shapes in PROGRAMS:
        name = program.__name__
        model = bench.scratch / f"{name}.any"
        for shape in shapes:
            label, case = "x".join(map(str, shape)), program(*shape)
            folder = inputs.write(bench.scratch / name, label, case.feed)
            check(bench, model, folder, case)
            rounds = range(bench.options.rounds)
            times = [(median_ms(call), peer) for _ in rounds for peer, call in case.peers.items()]
            theirs, peer = min(times)
            ours = bench.race([bench.ours(model)], [folder], SECONDS)["anyshape"].median[0]
            ratios.append(theirs / ours)
            rows.append([f"{name} {label}", ours * 1e3, theirs * 1e3, peer, ratios[-1]])
    table(
        "Programs written with the builder",
        f"Each is compiled once, and runs on {bench.options.threads} threads. NumPy "
        f"{version('numpy')} and SciPy {version('scipy')} use one for these. The geometric mean of "
        f"the ratios is {statistics.geometric_mean(ratios):.2f}.",
        ["Program", "anyshape, µs", "Peer, µs", "The fastest peer", "Ratio"],
        rows,
    )
