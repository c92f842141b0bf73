"""What is checked: each model, how far it may be from the CPU, and its calls."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from . import networks
from .text import Text

Sizes = dict[str, int]


class Case(NamedTuple):
    kind: str
    # An element type, or tf32.
    precision: str
    # A bound on the norm of the difference over that of the CPU's result.
    tolerance: float
    # Small enough for the simulator.
    small: list[Sizes]
    large: list[Sizes]
    # Also run by PyTorch.
    timed: list[Sizes]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.precision}"

    @property
    def dtype(self) -> str:
        return "f32" if self.precision == "tf32" else self.precision

    def text(self) -> str:
        make = Text(self.dtype)
        if self.kind == "matmul":
            a, b = make.node("input a", "m", "k"), make.node("input w", "k", "n")
            return make.finish(make.node(f"matmul {a}, {b}", "m", "n"))
        if self.kind == "bert":
            ids = make.node("input ids", "batch", "seq", dtype="i64")
            return make.finish(networks.bert(make, ids))
        if self.kind == "resnet":
            image = make.node("input image", "batch", 3, "rows", "cols")
            return make.finish(networks.resnet(make, image))
        return Path(__file__).with_name("operators.any").read_text()


def calls(names: str, *values: tuple[int, ...]) -> list[Sizes]:
    return [{name: each[n] for n, name in enumerate(names.split())} for each in values]


def matmul(precision: str, tolerance: float) -> Case:
    small = calls("m k n", (0, 8, 8), (3, 0, 5), (1, 1, 1), (16, 520, 72), (65, 257, 63))
    large = calls("m k n", (17, 4096, 136), (1025, 1032, 2056), (1000, 999, 1001))
    timed = calls("m k n", (1, 4096, 4096), (128, 3072, 768), (4096, 4096, 4096))
    return Case("matmul", precision, tolerance, small, large, timed)


def bert(precision: str, tolerance: float) -> Case:
    small, large = calls("batch seq", (1, 2)), calls("batch seq", (3, 33), (1, 129))
    timed = calls("batch seq", (1, 128), (1, 512), (8, 256))
    return Case("bert", precision, tolerance, small, large, timed)


def resnet(precision: str, tolerance: float) -> Case:
    names = "batch rows cols"
    small, large = calls(names, (1, 9, 7)), calls(names, (2, 97, 131))
    timed = calls(names, (1, 224, 224), (16, 224, 224))
    return Case("resnet", precision, tolerance, small, large, timed)


OPERATORS = Case(
    "operators",
    "f32",
    1e-5,
    calls("rows cols", (0, 5), (1, 1), (17, 33), (2, 1028)),
    calls("rows cols", (2050, 256), (3, 100_001), (16_400, 31)),
    [],
)

# One product in a half type is off by at most its last place. A network adds up such errors.
CASES = [
    OPERATORS,
    *map(matmul, ["f32", "tf32", "f16", "bf16"], [1e-5, 1e-3, 1e-3, 8e-3]),
    *map(bert, ["f32", "f16"], [1e-4, 1e-2]),
    *map(resnet, ["f32", "f16"], [1e-4, 1e-2]),
]
