//! The layout of `f32` and `f64`, and the small steps that the functions share.

use anyshape_core::DType;
use anyshape_loops::Val;

use super::coefficients::{LN_2_F32, LN_2_F64};

/// What differs between the two float types.
#[derive(Clone, Copy)]
pub struct Format {
    /// The signed integer of the same size.
    pub int: DType,
    /// The stored bits of the significand.
    pub digits: i64,
    /// The exponent field of 1.
    pub bias: i64,
    /// `ln(2)` as a sum whose first part can be multiplied by an exponent exactly.
    pub ln_2: [f64; 2],
}

impl Format {
    pub fn of(x: Val<'_>) -> Self {
        let single = Self { int: DType::I32, digits: 23, bias: 127, ln_2: LN_2_F32 };
        by_type(x, single, Self { int: DType::I64, digits: 52, bias: 1023, ln_2: LN_2_F64 })
    }

    /// Adding this rounds a small float to an integer, which is left in the low bits.
    pub fn rounder(self) -> f64 {
        (3i64 << (self.digits - 1)) as f64
    }
}

/// `single` if `x` is an `f32`, and `double` if it is an `f64`.
pub fn by_type<T>(x: Val<'_>, single: T, double: T) -> T {
    match x.ty.dtype {
        DType::F32 => single,
        DType::F64 => double,
        other => unreachable!("float math on {other}"),
    }
}

/// `f` of `x`, worked out in `f64`.
pub fn in_f64<'b>(x: Val<'b>, f: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    f(x.cast(DType::F64)).cast(x.ty.dtype)
}

/// The representation of a float, as a signed integer.
pub fn bits(x: Val<'_>) -> Val<'_> {
    x.bitcast(Format::of(x).int)
}

/// The float whose exponent field is the low bits of `field`, with a significand of 1.
pub fn from_exponent<'b>(field: Val<'b>, like: Val<'b>) -> Val<'b> {
    (field << Format::of(like).digits).bitcast(like.ty.dtype)
}

/// `x`, negated where the sign bit of `sign` is set.
pub fn times_sign<'b>(x: Val<'b>, sign: Val<'b>) -> Val<'b> {
    (bits(x) ^ (bits(sign) & bits(sign.like(-0.0)))).bitcast(x.ty.dtype)
}

/// Horner's rule. The constant term comes first.
pub fn polynomial<'b>(x: Val<'b>, coefficients: &[f64]) -> Val<'b> {
    let (&last, rest) = coefficients.split_last().expect("a polynomial has a term");
    rest.iter().rev().fold(x.like(last), |sum, &coefficient| sum.fma(x, coefficient))
}
