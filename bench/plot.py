"""Draws lines and bars on logarithmic axes, as SVG."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 640, 400
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 15, 350
COLOURS = ["#d55e00", "#0072b2", "#009e73"]


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{words}</text>'


def opening(height: int) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]


def draw(xs: Sequence[int], lines: Mapping[str, Sequence[float]], across: str, up: str) -> str:
    values = [y for ys in lines.values() for y in ys if math.isfinite(y)]
    steps = [digit * 10.0**power for power in range(-4, 7) for digit in [1, 2, 5]]
    low = max(step for step in steps if step <= min(values))
    high = min(step for step in steps if step > max(values))

    def column(x: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(x / xs[0], xs[-1] / xs[0])

    def row(y: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(y / low, high / low)

    parts = [
        *opening(HEIGHT),
        text((LEFT + RIGHT) / 2, HEIGHT - 10, across),
        text(-(TOP + BOTTOM) / 2, 18, up, more=' transform="rotate(-90)"'),
    ]
    for x in (x for x in xs if x.bit_count() == 1):
        parts.append(f'<path d="M{column(x):.0f} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(text(column(x), BOTTOM + 18, str(x)))
    for y in (step for step in steps if low <= step <= high):
        parts.append(f'<path d="M{LEFT} {row(y):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, row(y) + 4, f"{y:g}", "end"))
    for place, ((name, ys), colour) in enumerate(zip(lines.items(), COLOURS, strict=True)):
        points = (f"{column(x):.1f},{row(y):.1f}" for x, y in zip(xs, ys) if math.isfinite(y))
        style = f'fill="none" stroke="{colour}" stroke-width="2"'
        parts.append(f'<polyline points="{" ".join(points)}" {style}/>')
        parts.append(text(LEFT + 12, TOP + 22 + 18 * place, name, "start", f' fill="{colour}"'))
    return "\n".join([*parts, "</svg>\n"])


def ratios(values: Mapping[str, float], across: str) -> str:
    """Draws a bar from 1 to each ratio, the greatest first."""
    left, step = 210, 17
    bottom = TOP + step * len(values)
    low, high = min(0.5, *values.values()), max(4, *values.values()) * 1.2

    def column(x: float) -> float:
        return left + (RIGHT - left) * math.log(x / low, high / low)

    parts = [*opening(bottom + 45), text((left + RIGHT) / 2, bottom + 36, across)]
    for x in (x for x in [0.25, 0.5, 1, 2, 4, 8] if low <= x <= high):
        parts.append(
            f'<path d="M{column(x):.0f} {TOP}V{bottom}" stroke="{"#333" if x == 1 else "#ddd"}"/>'
        )
        parts.append(text(column(x), bottom + 16, f"{x:g}"))
    for place, (name, value) in enumerate(sorted(values.items(), key=lambda item: -item[1])):
        y, colour = TOP + step * (place + 0.5), COLOURS[value >= 1]
        parts.append(
            f'<path d="M{column(1):.0f} {y:.0f}H{column(value):.0f}" stroke="{colour}" stroke-width="12"/>'
        )
        parts.append(text(left - 8, y + 4, name, "end"))
        parts.append(text(column(max(value, 1)) + 5, y + 4, f"{value:.2f}", "start"))
    return "\n".join([*parts, "</svg>\n"])
