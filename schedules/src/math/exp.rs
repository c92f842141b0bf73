//! The exponential and the functions made of it. All write `x` as `n * ln(2) + r`.

use std::f64::consts::{LN_2, LOG2_E};

use anyshape_core::DType;
use anyshape_loops::Val;

use super::coefficients::{EXP_F32, EXP_F64, EXP_SHORT_F32};
use super::float::{Format, bits, by_type, from_exponent, polynomial, times_sign};
use super::wide::Wide;

/// `x / ln(2)` rounded, and an integer whose low bits are that plus `offset`.
fn nearest_power(x: Val<'_>, offset: i64) -> (Val<'_>, Val<'_>) {
    let rounder = Format::of(x).rounder() + offset as f64;
    let shifted = x.fma(LOG2_E, rounder);
    (shifted - rounder, bits(shifted))
}

/// `x - n * ln(2)`.
fn remainder<'b>(x: Val<'b>, n: Val<'b>) -> Val<'b> {
    Format::of(x).ln_2.iter().fold(x, |r, &part| n.fma(-part, r))
}

/// `(exp(r) - 1 - r) / r^2` for a reduced argument.
fn curvature(r: Val<'_>) -> Val<'_> {
    polynomial(r, by_type(r, &EXP_F32[..], &EXP_F64))
}

/// `exp(r) - 1` for a reduced argument.
fn expm1_reduced(r: Val<'_>) -> Val<'_> {
    curvature(r).fma(r * r, r)
}

/// `x * 2^n`, for `n` from [`nearest_power`]. Two factors reach both subnormals and infinity.
fn scale<'b>(x: Val<'b>, n: Val<'b>) -> Val<'b> {
    let format = Format::of(x);
    let both = n - (bits(x.like(format.rounder())) - 2 * format.bias);
    let first = both >> 1;
    x * from_exponent(first, x) * from_exponent(both - first, x)
}

/// Limits `x` to a little beyond where `exp(x) / 2` reaches 0 and infinity.
fn clamp(x: Val<'_>) -> Val<'_> {
    x.at_least(by_type(x, -105.0, -750.0)).at_most(by_type(x, 90.0, 711.0))
}

/// `exp(x) * 2^power`.
fn exp_scaled(x: Val<'_>, power: i64) -> Val<'_> {
    let x = clamp(x);
    let (n, exponent) = nearest_power(x, power);
    scale(expm1_reduced(remainder(x, n)) + 1.0, exponent)
}

pub fn exp(x: Val<'_>) -> Val<'_> {
    exp_scaled(x, 0)
}

/// `exp` of a double-double argument. Only the last addition rounds much, so exact results are
/// exact.
pub fn exp_wide(x: Wide<'_>) -> Val<'_> {
    let high = clamp(x.high);
    let low = high.eq(x.high).select(x.low, 0.0);
    let (n, exponent) = nearest_power(high, 0);
    let [first, second] = Format::of(high).ln_2;
    let r = Wide::sum(n.fma(-first, high), n.fma(-second, low));
    let leading = Wide::sum(high.like(1.0), r.high);
    let rest = curvature(r.high).fma(r.high * r.high, r.low.fma(leading.high, leading.low));
    scale(leading.high + rest, exponent)
}

/// `exp(x)` for an `f32` that is not above 0, in 11 instructions with FMA.
///
/// 0 gives exactly 1 and minus infinity exactly 0. No step makes a subnormal result.
pub fn exp_nonpositive(x: Val<'_>) -> Val<'_> {
    // With one rounding, an f32 `ln(2)` is close enough: it costs 4 ULP at the far end.
    let fused = x.builder.has_fma();
    exp_flushed(x, |x, n| if fused { n.fma(-LN_2, x) } else { remainder(x, n) })
}

/// `2 * exp(r)` times `2^(n - 1)`. The first is above 1, so the product is normal or, where the
/// exponent field of the second reaches 0, zero.
fn exp_flushed<'b>(x: Val<'b>, reduce: impl Fn(Val<'b>, Val<'b>) -> Val<'b>) -> Val<'b> {
    let x = x.at_least(-126.0 * LN_2);
    let (n, exponent) = nearest_power(x, 126);
    let r = reduce(x, n);
    polynomial(r, &EXP_SHORT_F32.map(|c| 2.0 * c)).fma(r, 2.0) * from_exponent(exponent, x)
}

/// `(exp(x) - 1) * 2^power`, where `2^power * exp(x)` is well within the normal range.
fn expm1_scaled(x: Val<'_>, power: i32) -> Val<'_> {
    let (n, exponent) = nearest_power(x, Format::of(x).bias + i64::from(power));
    let scale = from_exponent(exponent, x);
    expm1_reduced(remainder(x, n)).fma(scale, scale - 2f64.powi(power))
}

/// Beyond this, `exp(-x)` is lost beside 1 in either type.
const NEGLIGIBLE: f64 = 40.0;

pub fn expm1(x: Val<'_>) -> Val<'_> {
    // Halving keeps `2^n` finite up to the largest finite result.
    let half = expm1_scaled(x.at_least(-NEGLIGIBLE).at_most(by_type(x, 89.0, 710.0)), -1);
    x.abs().lt(1e-18).select(x, half + half)
}

pub fn sigmoid(x: Val<'_>) -> Val<'_> {
    let small = match x.ty.dtype {
        DType::F32 => exp_flushed(-x.abs(), remainder),
        _ => exp(-x.abs()),
    };
    x.lt(0.0).select(small, 1.0) / (small + 1.0)
}

pub fn tanh(x: Val<'_>) -> Val<'_> {
    let size = x.abs();
    let grown = expm1_scaled((size + size).at_most(NEGLIGIBLE), 0);
    times_sign(grown / (grown + 2.0), x)
}

pub fn sinh(x: Val<'_>) -> Val<'_> {
    let size = x.abs();
    let grown = expm1_scaled(size.at_most(NEGLIGIBLE), 0);
    let near = (grown + grown / (grown + 1.0)) * 0.5;
    times_sign(size.lt(NEGLIGIBLE).select(near, exp_scaled(size, -1)), x)
}

pub fn cosh(x: Val<'_>) -> Val<'_> {
    let half = exp_scaled(x.abs(), -1);
    half + x.like(0.25) / half
}
