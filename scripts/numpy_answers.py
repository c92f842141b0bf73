"""Writes NumPy's answer to each expression that the builder's tests name.

Run it from the repository's root after changing tests/tests/end_to_end/numpy.rs.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CASES = Path("tests/tests/end_to_end/numpy.rs")
ANSWERS = Path("tests/fixtures/numpy.txt")
SIZES = [(3, 4), (2, 5)]
TYPES = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def inputs(n: int, m: int) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(n)
    odd = random.integers(-8, 9, (n, m)) / 2
    odd[0, :3] = [np.nan, np.inf, -0.0]
    return {
        "x": (random.integers(-32, 33, (n, m)) / 8).astype(np.float32),
        "v": (random.integers(1, 17, m) / 4).astype(np.float32),
        "cube": random.integers(-9, 10, (2, n, m)).astype(np.float64),
        "odd": odd,
        "k": random.integers(-7, 8, (n, m)).astype(np.int32),
        "u": random.integers(0, 256, m).astype(np.uint8),
        "at": random.integers(-n, n, 3),
        "mask": random.integers(0, 2, (n, m)).astype(np.bool_),
    }


def type_name(dtype: np.dtype[Any]) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def line(name: str, value: object) -> str:
    array = np.asarray(value)
    elements = array.astype(np.uint8) if array.dtype.kind == "b" else array
    words = [" ".join(map(str, items)) for items in (array.shape, elements.flat)]
    return "\t".join([name, type_name(array.dtype), *words]).rstrip(" ")


def assigned(array: NDArray[Any], index: Any, values: Any, add: bool = False) -> NDArray[Any]:
    copy = array.copy()
    if add:
        np.add.at(copy, index, values)
    else:
        copy[index] = values
    return copy


def promotions() -> str:
    rows = (" ".join(type_name(np.result_type(a, b)) for b in TYPES) for a in TYPES)
    return "\n".join(rows)


def main() -> None:
    expressions = re.findall(r'^\s+"(.+?)" =>', CASES.read_text(), re.MULTILINE)
    sections = [promotions()]
    for n, m in SIZES:
        given = inputs(n, m)
        names = {**vars(np), **given, "n": n, "m": m, "assigned": assigned}
        with np.errstate(all="ignore"):
            answers = {text: eval(text, names) for text in expressions}
        sections.append("\n".join(line(*pair) for pair in (given | answers).items()))
    ANSWERS.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
