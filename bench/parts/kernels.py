"""The tutorial's hand-written matmuls, beside the compiler's own template."""

import json
import runpy
import sys
import timeit
from functools import partial
from typing import Any

import numpy as np

from bench.engines import Bench, execute
from bench.markdown import table
from bench.options import ROOT
from bench.parts.python import with_package

SIZES = [(256, 256, 256), (512, 768, 3072), (1000, 1000, 1000)]
KERNELS = ["naive", "vectorised", "tiled"]


def run(bench: Bench) -> None:
    program = [*with_package(bench), "-m", "bench.parts.kernels"]
    rates = json.loads(execute(*program, bench.options.threads, bench.options.rounds)[0])
    table(
        "Hand-written matmuls",
        "GFLOP/s with symbolic sizes, and both operands as inputs.",
        ["m x k x n", *KERNELS, "Template", "`tiled` over the template"],
        [
            ["x".join(map(str, size)), *it, it[-2] / it[-1]]
            for size, it in zip(SIZES, rates, strict=True)
        ],
    )


def measure(threads: int, rounds: int) -> list[list[float]]:
    anyshape: Any = __import__("anyshape")
    example = runpy.run_path(str(ROOT / "examples/matmul_kernel.py"))
    options = {"threads": threads, "backend": "llvm", "shapes": {"a": ("m", "k"), "b": ("k", "n")}}
    functions = [
        anyshape.jit(lambda a, b, it=it: it(a, b), **options)
        for it in [*map(example.get, KERNELS), np.matmul]
    ]
    rates = []
    for m, k, n in SIZES:
        a, b = (
            np.random.default_rng(0).integers(-3, 4, it).astype(np.float32)
            for it in [(m, k), (k, n)]
        )
        calls = [partial(it.compile(a, b), a, b) for it in functions]
        if any((it()["output"] != calls[-1]()["output"]).any() for it in calls):
            sys.exit("a kernel gives a wrong answer")
        counts = [1, 2, 20, 20]
        times = [
            [min(timeit.repeat(it, number=1, repeat=count)) for it, count in zip(calls, counts)]
            for _ in range(rounds)
        ]
        rates.append([2e-9 * m * k * n / min(it) for it in zip(*times)])
    return rates


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
