//! The logarithm and the functions made of it.
//!
//! With `x = 2^n * (1 + f)` and `s = f / (2 + f)`, `log(x)` is `n * ln(2) + 2 * atanh(s)`.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use anyshape_core::DType;
use anyshape_loops::Val;

use super::float::{Format, bits, by_type, polynomial, times_sign};
use super::wide::Wide;

/// `n` and `f` for a positive finite `x`, with `1 + f` within a factor of `sqrt(2)` of 1.
fn decompose(x: Val<'_>) -> (Val<'_>, Val<'_>) {
    let Format { digits, .. } = Format::of(x);
    let subnormal = x.lt(by_type(x, f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE));
    let normal = bits(subnormal.select(x * (1i64 << digits) as f64, x));
    let n = (normal - bits(x.like(FRAC_1_SQRT_2))) >> digits;
    let f = (normal - (n << digits)).bitcast(x.ty.dtype) - 1.0;
    (n.cast(DType::I32).cast(x.ty.dtype) - subnormal.select(x.like(digits), 0.0), f)
}

/// Terms `first..end` of the series of `2 * atanh(s) / s` in `z = s^2`, divided by `z^first`.
fn series(z: Val<'_>, first: u32, end: u32) -> Val<'_> {
    polynomial(z, &(first..end).map(|k| 2.0 / f64::from(2 * k + 1)).collect::<Vec<_>>())
}

/// `regular` where `x` is positive and finite, else the logarithm of `x`.
fn with_edges<'b>(x: Val<'b>, regular: Val<'b>) -> Val<'b> {
    let low = x.eq(0.0).select(x.like(f64::NEG_INFINITY), f64::NAN);
    x.gt(0.0).select(x.eq(f64::INFINITY).select(x, regular), low)
}

/// `log(x) + extra`, for an `extra` near the rounding error.
fn log_plus<'b>(x: Val<'b>, extra: Val<'b>) -> Val<'b> {
    let [first, second] = Format::of(x).ln_2;
    let (n, f) = decompose(x);
    let s = f / (f + 2.0);
    let z = s * s;
    // `2 * s` is `f - s * f`, and `f` is exact.
    let correction = series(z, 1, by_type(x, 5, 11)).fma(z, -f).fma(s, n.fma(second, extra));
    with_edges(x, n.fma(first, f + correction))
}

pub fn log(x: Val<'_>) -> Val<'_> {
    log_plus(x, x.like(0.0))
}

pub fn log1p(x: Val<'_>) -> Val<'_> {
    let sum = x + 1.0;
    sum.eq(1.0).select(x, log_plus(sum, (x - (sum - 1.0)) / sum))
}

/// The logarithm of an `f64` to about 64 bits. The low part means nothing unless the high is finite.
pub fn log_wide(x: Val<'_>) -> Wide<'_> {
    let [first, second] = Format::of(x).ln_2;
    let (n, f) = decompose(x);
    let divisor = Wide::sum(f, x.like(2.0));
    let high = f / divisor.high;
    let back = Wide::from(high) * divisor;
    let s = Wide { high, low: (f - back.high - back.low) / divisor.high };
    let z = s * s;
    // 2/3 rounds down, by a third of its last place.
    let two_thirds = Wide { high: x.like(2.0 / 3.0), low: x.like(f64::EPSILON / 6.0) };
    let tail = two_thirds + (z.high * series(z.high, 2, 13)).into();
    let sum = s * (z * tail + x.like(2.0).into()) + Wide { high: n * first, low: n * second };
    let sum = Wide::sum(sum.high, sum.low);
    Wide { high: with_edges(x, sum.high), low: sum.low }
}

/// `log1p(near)`, or `log(2 * x)` where `x` is so large that its square might overflow.
fn log1p_or_doubled<'b>(near: Val<'b>, x: Val<'b>) -> Val<'b> {
    let large = x.gt(1e18);
    log1p(large.select(x, near)) + large.select(x.like(LN_2), 0.0)
}

pub fn asinh(x: Val<'_>) -> Val<'_> {
    let (size, square) = (x.abs(), x * x);
    times_sign(log1p_or_doubled(size + square / ((square + 1.0).sqrt() + 1.0), size), x)
}

pub fn acosh(x: Val<'_>) -> Val<'_> {
    let excess = x - 1.0;
    let near = excess + excess.fma(excess, excess + excess).sqrt();
    x.ge(1.0).select(log1p_or_doubled(near, x), f64::NAN)
}

pub fn atanh(x: Val<'_>) -> Val<'_> {
    let size = x.abs();
    times_sign(log1p((size + size) / (x.like(1.0) - size)) * 0.5, x)
}
