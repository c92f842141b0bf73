"""Fits the polynomials of the vector math, and prints them as a Rust module.

Needs numpy and mpmath. From the repository's root:

    python3 scripts/fit_math.py | rustfmt > schedules/src/math/coefficients.rs
"""

import math
from collections.abc import Callable, Iterable

import mpmath  # type: ignore[import-untyped]
import numpy as np

Function = Callable[[float], float]

# From here on, the tails are under half a unit in the last place of 1.
GELU_END = 5.5
ERF_END = 4.0
# Where erf changes from its odd polynomial to its tail.
ERF_SPLIT = 0.875
# Maps [0, inf) to [-1, 1) by (x - c) / (x + c).
ERFC_CENTRE = 4.0


def minimax(f: Function, weight: Function, low: float, high: float, terms: int) -> list[float]:
    """The f32 polynomial with the least largest weighted error, by Lawson's iteration.

    Coefficients are rounded from the lowest up, and the rest are fitted again each time.
    """
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(1000) + 0.5) / 1000)) / 2
    scale = np.array([weight(point) for point in x])
    target = np.array([f(point) for point in x]) * scale
    basis = np.vander(x, terms, increasing=True) * scale[:, None]
    found: list[float] = []
    for _ in range(terms):
        emphasis = np.ones_like(x)
        for _ in range(200):
            root = np.sqrt(emphasis)
            fit = np.linalg.lstsq(basis * root[:, None], target * root)[0]
            emphasis *= np.abs(basis @ fit - target) + 1e-30
            emphasis /= emphasis.sum()
        found.append(float(np.float32(fit[0])))
        target, basis = target - found[-1] * basis[:, 0], basis[:, 1:]
    return found


def chebyshev(f: Function, low: float, high: float, terms: int) -> list[float]:
    """The f64 polynomial that meets `f` at the Chebyshev points."""
    return [float(c) for c in reversed(mpmath.chebyfit(f, [low, high], terms))]


def normal_tail(x: float) -> float:
    """The chance that a standard normal variable exceeds `x`."""
    return math.erfc(x / math.sqrt(2)) / 2


def scaled_erfc(t: float) -> float:
    """`(x + c) * exp(x^2) * erfc(x)`, which is nearly flat, at `t = (x - c) / (x + c)`."""
    x = ERFC_CENTRE * (1 + t) / (1 - t)
    value: float = (x + ERFC_CENTRE) * mpmath.exp(x * x) * mpmath.erfc(x)
    return value


def split(value: float, bits: int, parts: int) -> list[float]:
    """Floats that add up to `value`. All but the last have at most `bits` significant bits."""
    found = []
    for _ in range(parts - 1):
        with mpmath.workprec(bits):
            found.append(float(+value))
        value -= found[-1]
    return [*found, float(value)]


def show(doc: str, name: str, kind: str, values: Iterable[object]) -> None:
    """Prints one array."""
    items = [str(value) for value in values]
    print(f"\n/// {doc}\npub const {name}: [{kind}; {len(items)}] = [{', '.join(items)}];")


def main() -> None:
    """Prints the module."""
    mpmath.mp.prec = 200
    print("//! Written by `scripts/fit_math.py`. Polynomials start with the constant term.")
    print("\n#![allow(clippy::approx_constant)]\n")
    limits = {
        "ERF_END": ERF_END,
        "ERF_SPLIT": ERF_SPLIT,
        "ERFC_CENTRE": ERFC_CENTRE,
    }
    for name, value in limits.items():
        print(f"pub const {name}: f64 = {value};")

    def polynomial(doc: str, name: str, values: list[float]) -> None:
        show(doc, name, "f64", values)

    half = math.log(2) / 2 * 1.001
    polynomial(
        "`(exp(r) - 1) / r` for `|r| <= ln(2) / 2`.",
        "EXP_SHORT_F32",
        minimax(lambda r: math.expm1(r) / r, lambda r: abs(r) / math.exp(r), -half, half, 5),
    )
    doc = "`(exp(r) - 1 - r) / r^2` for `|r| <= ln(2) / 2`."
    polynomial(
        doc,
        "EXP_F32",
        minimax(lambda r: (math.expm1(r) - r) / r**2, abs, -half, half, 5),
    )
    polynomial(
        doc,
        "EXP_F64",
        chebyshev(lambda r: (mpmath.expm1(r) - r) / r**2, -half, half, 12),
    )
    polynomial(
        "The fourth root of the normal distribution's upper tail. It is negative from 5.7 on.",
        "GELU_F32",
        minimax(
            lambda x: normal_tail(x) ** 0.25,
            lambda x: max(normal_tail(x), 1e-8) ** 0.75 * max(1, x),
            0,
            GELU_END,
            9,
        ),
    )
    doc = "`erf(x) / x` in `x^2`, up to `ERF_SPLIT`."
    polynomial(
        doc,
        "ERF_F32",
        minimax(lambda z: math.erf(z**0.5) / z**0.5, lambda _: 1, 0, ERF_SPLIT**2, 6),
    )
    polynomial(
        doc,
        "ERF_F64",
        chebyshev(lambda z: mpmath.erf(z**0.5) / z**0.5, 0, ERF_SPLIT**2, 12),
    )
    polynomial(
        "`erfc(x)^(1/4)` in `x - ERF_SPLIT`, up to `ERF_END`.",
        "ERFC_F32",
        minimax(
            lambda d: math.erfc(d + ERF_SPLIT) ** 0.25,
            lambda d: max(math.erfc(d + ERF_SPLIT), 1e-6) ** 0.75,
            0,
            ERF_END - ERF_SPLIT,
            8,
        ),
    )
    polynomial(
        "`(x + c) * exp(x^2) * erfc(x)` in `(x - c) / (x + c)`, for `c = ERFC_CENTRE` and x to 28.",
        "ERFC_F64",
        chebyshev(scaled_erfc, -1, 0.75, 24),
    )
    polynomial(
        "`(atan(x) - x) / x^3` in `x^2`, up to `tan(pi / 8)`.",
        "ATAN_F64",
        chebyshev(lambda z: (mpmath.atan(z**0.5) / z**0.5 - 1) / z, 0, 0.1716, 11),
    )
    doc = "`ln(2)` in parts. The first times an exponent is exact."
    show(doc, "LN_2_F32", "f64", split(mpmath.log(2), 15, 2))
    show(doc, "LN_2_F64", "f64", split(mpmath.log(2), 41, 2))
    doc = "`pi / 2` in parts. All but the last have 33 bits."
    show(doc, "HALF_PI", "f64", split(mpmath.pi / 2, 33, 4))
    with mpmath.workprec(1400):
        words = [int(2 / mpmath.pi * 2 ** (64 * i)) % 2**64 for i in range(20)]
    doc = "The bits of `2 / pi`. The first word is its integer part."
    show(doc, "TWO_OVER_PI", "u64", (f"{word:#018x}" for word in words))


if __name__ == "__main__":
    main()
