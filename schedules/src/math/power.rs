//! Powers and the float remainder.

use anyshape_core::DType::{self, F32, F64, I64};
use anyshape_core::scalar::Unary;
use anyshape_core::{Class, Scalar};
use anyshape_loops::Val;

use super::exp::{exp, exp_wide};
use super::float::{bits, from_exponent, times_sign};
use super::log::{log, log_wide};
use super::wide::Wide;

fn same_lanes<'b>(a: Val<'b>, b: Val<'b>) -> (Val<'b>, Val<'b>) {
    let lanes = a.ty.lanes.max(b.ty.lanes);
    (a.splat(lanes), b.splat(lanes))
}

/// `base` to the power `exponent`, of the same type, with the special cases of [`Scalar::pow`].
pub fn pow<'b>(base: Val<'b>, exponent: Val<'b>) -> Val<'b> {
    let (base, exponent) = same_lanes(base, exponent);
    match exponent.as_const().map(Scalar::to_f64) {
        Some(1.0) => base,
        Some(2.0) => base * base,
        Some(3.0) if base.ty.dtype == F32 => {
            let wide = base.cast(F64);
            (wide * wide * wide).cast(F32)
        }
        _ if base.ty.dtype.is_float() => float_pow(base, exponent),
        _ => integer_pow(base, exponent),
    }
}

fn float_pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    // Any larger power of a base other than 1 is 0 or infinite, and the product below stays finite.
    let bounded = y.at_least(-1e20).at_most(1e20);
    let size = match x.ty.dtype {
        F32 => exp(log(x.abs().cast(F64)) * bounded.cast(F64)).cast(F32),
        _ => exp_wide(log_wide(x.abs()) * Wide::from(bounded)),
    };
    let is_whole = |y: Val<'b>| y.unary(Unary::Trunc).eq(y);
    let signed = (is_whole(y) & !is_whole(y * 0.5)).select(times_sign(size, x), size);
    let complex = x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !is_whole(y);
    (x.eq(1.0) | y.eq(0.0)).select(x.like(1.0), complex.select(x.like(f64::NAN), signed))
}

fn integer_pow<'b>(base: Val<'b>, exponent: Val<'b>) -> Val<'b> {
    let (b, dtype) = (base.builder, base.ty.dtype);
    let (result, square) = (b.var(base.like(1)), b.var(base));
    let width = 8 * dtype.size() as i64;
    let used = |constant: Scalar| i64::from(64 - constant.bits().leading_zeros());
    b.range(0, exponent.as_const().map_or(width, used), |bit| {
        let (so_far, factor) = (b.get(result), b.get(square));
        b.set(result, ((exponent >> bit.cast(dtype)) & 1).eq(0).select(so_far, so_far * factor));
        b.set(square, factor * factor);
    });
    match dtype.class() {
        Class::Signed => (exponent.ge(0) | base.abs().eq(1)).select(b.get(result), 0),
        _ => b.get(result),
    }
}

/// The remainder of a float division that truncates, as C's `fmod`. It is exact.
pub fn rem<'b>(dividend: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    /// The bits that can be shifted in above a significand without reaching the sign.
    const STEP: i64 = 10;
    let (builder, dtype) = (dividend.builder, dividend.ty.dtype);
    let (a, b) = same_lanes(dividend.cast(F64), divisor.cast(F64));
    let parts = |x: Val<'b>| {
        let exponent = (bits(x.abs()) >> 52).max(1);
        (bits(x.abs()) - ((exponent - 1) << 52), exponent)
    };
    let ((a_digits, a_exponent), (b_digits, b_exponent)) = (parts(a), parts(b));
    let defined = a.abs().lt(f64::INFINITY) & b.abs().gt(0.0);
    let gap = defined.select((a_exponent - b_exponent).max(0), 0);
    // Long division of the significands, until the lane with the widest gap is done.
    let left = builder.var(a_digits % b_digits);
    let widest = gap.cast(DType::I32).across_lanes(Val::max).lane(0).cast(I64);
    builder.range(0, (widest + (STEP - 1)) / STEP, |step| {
        let shift = (gap - step * STEP).max(0).min(STEP);
        builder.set(left, (builder.get(left) << shift) % b_digits);
    });
    let size = builder.get(left).cast(F64) * f64::EPSILON * from_exponent(b_exponent, b);
    defined.select(a.abs().lt(b.abs()).select(a, times_sign(size, a)), f64::NAN).cast(dtype)
}
