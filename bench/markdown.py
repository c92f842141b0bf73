"""Prints figures as Markdown."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    """Formats three digits or more. Infinity stands for an error or a wrong answer."""
    if not math.isfinite(value):
        return "fails"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(
    title: str, note: str, head: Sequence[str], rows: Sequence[Sequence[str | float]]
) -> None:
    print(f"### {title}\n\n{note}\n")
    for row in [head, ["---"] + ["---:"] * (len(head) - 1), *rows]:
        cells = (cell if isinstance(cell, str) else number(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
