//! Converts between storage-only types (f16, bf16, small floats, sub-byte integers) and the types
//! that kernels compute in.

use anyshape_core::DType::{self, F32, I32, U8, U16};
use anyshape_core::Minifloat;
use anyshape_loops::Val;

use crate::math;

/// The mantissa bits and the exponent bias of an `f32`.
const MANTISSA: i64 = 23;
const BIAS: i64 = 127;

/// The type of an element in a buffer. The loop IR has only the types that it computes in.
pub fn stored(dtype: DType) -> DType {
    match dtype.size() {
        _ if dtype.widened() == dtype => dtype,
        1 => U8,
        _ => U16,
    }
}

/// The value of a stored element.
pub fn widen(bits: Val<'_>, from: DType) -> Val<'_> {
    match Minifloat::of(from) {
        _ if from.widened() == from => bits,
        Some(format) => value(bits.cast(I32), format),
        None if from.is_float() => math::widen(bits, from),
        None => {
            let unused = 8 - from.bits() as i64;
            (bits << unused).bitcast(from.widened()) >> unused
        }
    }
}

/// What is stored for a widened value. Floats round, and integers wrap.
pub fn narrow(x: Val<'_>, to: DType) -> Val<'_> {
    match Minifloat::of(to) {
        _ if to.widened() == to => x,
        Some(format) => code(x, format).cast(U8),
        None if to.is_float() => math::narrow(x, to),
        None => x.bitcast(U8) & ((1 << to.bits()) - 1),
    }
}

/// The difference between the exponent biases, placed as in an `f32`.
fn rebias(format: Minifloat) -> i64 {
    (BIAS - i64::from(format.bias)) << MANTISSA
}

/// Emits [`Minifloat::value`], which decodes a small float to `f32`.
fn value(code: Val<'_>, format: Minifloat) -> Val<'_> {
    let [sign, most, overflow] = [format.sign, format.most, format.overflow].map(i64::from);
    let (mantissa, size) = (i64::from(format.mantissa), code & ((sign - 1) & 0xff));
    let normal = ((size << (MANTISSA - mantissa)) + rebias(format)).bitcast(F32);
    let step = 2f64.powi(format.least_exponent() - format.mantissa);
    let least = if sign == 0 { normal.like(step) } else { size.cast(F32) * step };
    let number = size.lt(1 << mantissa).select(least, normal);
    let is_special = if format.nan == format.sign { code.eq(sign) } else { size.gt(most) };
    let mut special = normal.like(f64::NAN);
    if format.has_infinity() {
        special = size.eq(overflow).select(normal.like(f64::INFINITY), special);
    }
    let magnitude = is_special.select(special, number);
    (code & sign).eq(0).select(magnitude, -magnitude)
}

/// Emits [`Minifloat::code`], which rounds an `f32` to a small float's bits.
fn code(x: Val<'_>, format: Minifloat) -> Val<'_> {
    let [sign, overflow, nan] = [format.sign, format.overflow, format.nan].map(i64::from);
    let (magnitude, dropped) = (x.abs(), MANTISSA - i64::from(format.mantissa));
    let (bits, least) = (magnitude.bitcast(I32), 2f64.powi(format.least_exponent()));
    if sign == 0 {
        let power = ((bits + (1 << (dropped - 1))) >> dropped).min(overflow);
        return x.gt(0.0).select(magnitude.ge(1.5 * least).select(power, 0), nan);
    }
    let even = (bits >> dropped) & 1;
    let normal =
        ((bits - rebias(format) + ((1 << (dropped - 1)) - 1) + even) >> dropped).min(overflow);
    // The last place of this number is the least subnormal, so the addition does the rounding.
    let pivot = magnitude.like(least * 2f64.powi(dropped as i32));
    let subnormal = (magnitude + pivot).bitcast(I32) - pivot.bitcast(I32);
    let size = magnitude.lt(least).select(subnormal, normal);
    let mut has_sign = x.bitcast(I32).lt(0);
    if nan == sign {
        has_sign = has_sign & size.ne(0);
    }
    x.is_nan().select(size.like(nan), has_sign.select(size | sign, size))
}
