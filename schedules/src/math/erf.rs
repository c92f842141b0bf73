//! The error function and GELU.
//!
//! In `f32`, a Gaussian tail is the fourth power of a polynomial. Its fourth root is gentle enough
//! for a low degree, and two squarings cost far less than an exponential or a division.

use std::f64::consts::FRAC_1_SQRT_2;

use anyshape_core::DType;
use anyshape_loops::Val;

use super::coefficients::{
    ERF_END, ERF_F32, ERF_F64, ERF_SPLIT, ERFC_CENTRE, ERFC_F32, ERFC_F64, GELU_F32,
};
use super::exp::exp_wide;
use super::float::{by_type, polynomial, times_sign};
use super::wide::Wide;

fn fourth_power(x: Val<'_>) -> Val<'_> {
    (x * x) * (x * x)
}

/// `1 - erf(x)` for an `f64` that is not negative.
fn erfc(x: Val<'_>) -> Val<'_> {
    // The result is 0 from here on.
    let x = x.at_most(28.0);
    let divisor = x + ERFC_CENTRE;
    polynomial((x - ERFC_CENTRE) / divisor, &ERFC_F64) / divisor * exp_wide(Wide::product(-x, x))
}

pub fn erf(x: Val<'_>) -> Val<'_> {
    let size = x.abs();
    let near = x * polynomial(x * x, by_type(x, &ERF_F32[..], &ERF_F64));
    let tail = match x.ty.dtype {
        DType::F32 => fourth_power(polynomial(size.at_most(ERF_END) - ERF_SPLIT, &ERFC_F32)),
        _ => erfc(size),
    };
    size.lt(ERF_SPLIT).select(near, times_sign(x.like(1.0) - tail, x))
}

pub fn gelu(x: Val<'_>) -> Val<'_> {
    let tail = match x.ty.dtype {
        DType::F32 => fourth_power(polynomial(x.abs(), &GELU_F32).at_least(0.0)),
        _ => erfc(x.abs() * FRAC_1_SQRT_2) * 0.5,
    };
    x * x.lt(0.0).select(tail, x.like(1.0) - tail)
}
