//! Converts between `f32` and `f16` or `bf16`, which the loop IR holds as `u16`. Without a conversion
//! instruction, a CPU uses integer arithmetic that gives the same bits.

use anyshape_core::DType::{self, BF16, F16, F32, I32, U16};
use anyshape_loops::{Factors, Val};

/// The difference between the exponent biases of `f32` and `f16`, placed as in an `f32`.
const REBIAS: i64 = (127 - 15) << 23;

/// The `f32` equal to the `f16` or `bf16` that `bits` holds.
pub fn widen(bits: Val<'_>, from: DType) -> Val<'_> {
    if let Some(half) = Factors::half(from).filter(|_| bits.builder.is_gpu()) {
        return bits.widen(half);
    }
    if let Some(value) = (from == F16).then(|| bits.cast(U16).converted_half()).flatten() {
        return value;
    }
    let bits = bits.cast(I32);
    match from {
        BF16 => (bits << 16).bitcast(F32),
        F16 => {
            let size = bits & 0x7fff;
            let normal = (size << 13) + size.lt(0x7c00).select(size.like(REBIAS), 2 * REBIAS);
            let normal = size.gt(0x7c00).select(normal | 0x40_0000, normal);
            let subnormal = (size.cast(F32) * 2f64.powi(-24)).bitcast(I32);
            (size.lt(0x400).select(subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(F32)
        }
        other => unreachable!("{other} is not a half type"),
    }
}

/// The bits of the `f16` or `bf16` nearest to an `f32`, with ties to even.
pub fn narrow(x: Val<'_>, to: DType) -> Val<'_> {
    if let Some(half) = Factors::half(to).filter(|_| x.builder.is_gpu()) {
        return x.narrow(half);
    }
    if let Some(bits) = (to == F16).then(|| x.converted_half()).flatten() {
        return bits;
    }
    let bits = x.bitcast(I32);
    let rounded = match to {
        BF16 => x.is_nan().select((bits >> 16) | 0x40, shift_rounding(bits, 16)),
        F16 => {
            let size = x.abs();
            let normal = shift_rounding(size.bitcast(I32) - REBIAS, 13).min(0x7c00);
            // The last place of 0.5 is the smallest `f16`, so this addition does the rounding.
            let subnormal = (size + 0.5).bitcast(I32) - size.like(0.5).bitcast(I32);
            let number = size.lt(2f64.powi(-14)).select(subnormal, normal);
            x.is_nan().select(((bits >> 13) & 0x3ff) | 0x7e00, number) | ((bits >> 16) & 0x8000)
        }
        other => unreachable!("{other} is not a half type"),
    };
    rounded.cast(U16)
}

/// `x >> count`, rounded to nearest with ties to even.
fn shift_rounding(x: Val<'_>, count: i64) -> Val<'_> {
    (x + ((1 << (count - 1)) - 1) + ((x >> count) & 1)) >> count
}
