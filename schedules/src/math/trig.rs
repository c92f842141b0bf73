//! The circular functions and their inverses.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, SQRT_2};

use anyshape_core::DType::{F64, I32, I64, U64};
use anyshape_loops::Val;

use super::coefficients::{ATAN_F64, HALF_PI, TWO_OVER_PI};
use super::float::{Format, bits, by_type, polynomial, times_sign};

/// Up to here, a count of quarter turns times a part of [`HALF_PI`] is exact.
const MODERATE: f64 = 1e6;

/// `|x|` as a count of quarter turns, and the sine and cosine of what is left.
struct Angle<'b> {
    quarters: Val<'b>,
    sin: Val<'b>,
    cos: Val<'b>,
}

impl<'b> Angle<'b> {
    fn of(x: Val<'b>) -> Self {
        let (quarters, r) = reduce(x.abs().cast(F64));
        let r = r.cast(x.ty.dtype);
        let z = r * r;
        // The Taylor series from the term of degree `first` on, divided by that power.
        let series = |first: u32| {
            let term = |k: u32| {
                let factorial: f64 = (1..=first + 2 * k).map(f64::from).product();
                (if k.is_multiple_of(2) { -1.0 } else { 1.0 }) / factorial
            };
            polynomial(z, &(0..by_type(x, 5, 8)).map(term).collect::<Vec<_>>())
        };
        Self { quarters, sin: series(3).fma(z * r, r), cos: series(2).fma(z, 1.0) }
    }

    /// The sine, after `extra` more quarter turns.
    fn sin_after(&self, extra: i64) -> Val<'b> {
        let quarters = self.quarters + extra;
        let value = (quarters & 1).eq(0).select(self.sin, self.cos);
        (quarters & 2).eq(0).select(value, -value)
    }
}

/// The nearest count of quarter turns, modulo 4, and the angle that is left.
fn reduce(x: Val<'_>) -> (Val<'_>, Val<'_>) {
    let b = x.builder;
    let rounder = Format::of(x).rounder();
    let shifted = x.fma(FRAC_2_PI, rounder);
    let n = shifted - rounder;
    let quarters = b.var(bits(shifted).cast(I32));
    let angle = b.var(HALF_PI.iter().fold(x, |r, &part| n.fma(-part, r)));
    let huge = x.gt(MODERATE) & x.lt(f64::INFINITY);
    // Read from a variable, the argument keeps the builder from hoisting the slow path.
    let argument = b.var(x);
    b.when(huge.any(), || {
        let (count, r) = reduce_huge(b.get(argument));
        b.set(quarters, huge.select(count, b.get(quarters)));
        b.set(angle, huge.select(r, b.get(angle)));
    });
    (b.get(quarters), b.get(angle))
}

/// Payne and Hanek's reduction: multiplies the significand by the 192 bits of `2 / pi` that
/// matter at its exponent. Earlier bits only add whole turns.
fn reduce_huge<'b>(x: Val<'b>) -> (Val<'b>, Val<'b>) {
    let raw = x.bitcast(U64);
    let significand = (raw & ((1 << 52) - 1)) | (1i64 << 52);
    // The bit of the table that, times the significand's last bit, is worth 2 quarter turns.
    let start = (raw >> 52) - (1075 - 62);
    let (index, shift) = (start >> 6, start & 63);
    let word = |offset: usize| {
        let choices = TWO_OVER_PI[offset..][..TWO_OVER_PI.len() - 3].iter().zip(0i64..);
        choices
            .fold(raw.like(0), |rest, (&word, i)| index.eq(i).select(raw.like(word as i64), rest))
    };
    let [w0, w1, w2] = [0, 1, 2].map(|i| (word(i) << shift) | (word(i + 1) >> 1 >> (shift ^ 63)));
    let partial = significand * w1;
    let low = partial + high_product(significand, w2);
    let high = significand * w0 + high_product(significand, w1) + low.lt(partial).cast(U64);
    // Both words are read as signed, so that a small angle is not a difference of large numbers.
    let coarse = ((high << 2).bitcast(I64) >> 2) + (low >> 63).bitcast(I64);
    let fraction = low.bitcast(I64).cast(F64).fma(2f64.powi(-64), coarse.cast(F64));
    (((high + (1i64 << 61)) >> 62).cast(I32), fraction * (FRAC_PI_2 * 2f64.powi(-62)))
}

/// The upper half of the product of two `u64`s.
fn high_product<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    const LOW: i64 = 0xffff_ffff;
    let (a1, a0, b1, b0) = (a >> 32, a & LOW, b >> 32, b & LOW);
    let middle = a1 * b0 + ((a0 * b0) >> 32);
    a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & LOW)) >> 32)
}

pub fn sin(x: Val<'_>) -> Val<'_> {
    times_sign(Angle::of(x).sin_after(0), x)
}

pub fn cos(x: Val<'_>) -> Val<'_> {
    Angle::of(x).sin_after(1)
}

pub fn tan(x: Val<'_>) -> Val<'_> {
    let angle = Angle::of(x);
    times_sign(angle.sin_after(0) / angle.sin_after(1), x)
}

/// The arctangent, for `f64` only, like [`asin`] and [`acos`].
pub fn atan(x: Val<'_>) -> Val<'_> {
    let size = x.abs();
    // Turns back by the nearest multiple of an eighth of a turn.
    let (near, far) = (size.lt(SQRT_2 - 1.0), size.gt(SQRT_2 + 1.0));
    let pick = |low, middle, high| near.select(low, far.select(high, middle));
    let t = pick(size, size - 1.0, x.like(-1.0)) / pick(x.like(1.0), size + 1.0, size);
    let z = t * t;
    let turned = pick(x.like(0.0), x.like(FRAC_PI_4), x.like(FRAC_PI_2));
    times_sign(turned + polynomial(z, &ATAN_F64).fma(z * t, t), x)
}

pub fn asin(x: Val<'_>) -> Val<'_> {
    atan(x / ((x.like(1.0) - x) * (x + 1.0)).sqrt())
}

pub fn acos(x: Val<'_>) -> Val<'_> {
    atan(((x.like(1.0) - x) / (x + 1.0)).sqrt()) * 2.0
}
