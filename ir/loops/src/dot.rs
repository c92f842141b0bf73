//! Dot-product instructions on 32-bit words that pack one or several numbers, for register tiles
//! and single vectors.

use anyshape_core::named_enum;
use anyshape_targets::{CpuSpec, Word};

named_enum! {
    /// How an [`crate::Op::Dot`] multiplies the parts of two words, and adds them to a third.
    Dot {
        /// Four `u8` times four `i8`, as [`Word::Bytes`]. It needs VNNI or I8MM.
        Bytes = "bytes",
        /// Two `i16` times two `i16`, as [`Word::Shorts`].
        Shorts = "shorts",
        /// For each 16-bit half of the word: two `u8` times two `i8`, summed with `i16` saturation,
        /// and then added with wrapping.
        Pairs = "pairs",
        /// Four `i8` times four `i8`.
        Signed = "signed",
    }
}

impl Dot {
    /// Whether `cpu` computes this for vectors of `lanes` words.
    pub fn is_on(self, cpu: &CpuSpec, lanes: u16) -> bool {
        (4..=cpu.lanes).contains(&lanes)
            && match self {
                Self::Bytes => lanes == cpu.lanes && cpu.multiplies(Word::Bytes),
                Self::Shorts | Self::Pairs => !cpu.dots_signed_bytes,
                Self::Signed => cpu.dots_signed_bytes,
            }
    }

    pub(super) fn eval(self, [a, b, sum]: [u32; 3]) -> u32 {
        let half = |by: u32| {
            let product = |by: u32| i32::from((a >> by) as u8) * i32::from((b >> by) as i8);
            let pair = (product(by) + product(by + 8)).clamp(i16::MIN.into(), i16::MAX.into());
            u32::from(((sum >> by) as u16).wrapping_add(pair as u16)) << by
        };
        match self {
            Self::Bytes => multiply_add(Word::Bytes, [a, b, sum], false),
            Self::Shorts => multiply_add(Word::Shorts, [a, b, sum], false),
            Self::Pairs => half(0) | half(16),
            Self::Signed => multiply_add(Word::Centered, [a ^ 0x8080_8080, b, sum], false),
        }
    }
}

/// `sum` plus the dot product of two words. All three are given as raw bits.
pub(super) fn multiply_add(word: Word, [a, b, sum]: [u32; 3], has_fma: bool) -> u32 {
    let float = |a, b, sum| {
        let [a, b, sum] = [a, b, sum].map(f32::from_bits);
        if has_fma { libm::fmaf(a, b, sum) } else { a * b + sum }.to_bits()
    };
    let total = |shifts: &[u32], product: fn(u32, u32) -> i32| {
        shifts.iter().fold(sum, |sum, by| sum.wrapping_add_signed(product(a >> by, b >> by)))
    };
    match word {
        Word::F32 => float(a, b, sum),
        Word::Shorts => total(&[0, 16], |a, b| i32::from(a as i16) * i32::from(b as i16)),
        Word::Bytes => total(&[0, 8, 16, 24], |a, b| i32::from(a as u8) * i32::from(b as i8)),
        Word::Pairs => Dot::Shorts.eval([Dot::Pairs.eval([a, b, 0]), 0x1_0001, sum]),
        Word::Bf16 => float(a << 16, b << 16, float(a & !0xffff, b & !0xffff, sum)),
        Word::Centered => {
            total(&[0, 8, 16, 24], |a, b| (i32::from(a as u8) - 128) * i32::from(b as i8))
        }
        Word::OddBf16 => {
            let value = |bits: u32| round_to_odd(f32::from_bits(bits).into(), -0.0);
            let product = |a, b| round_to_odd(value(a) * value(b), -0.0);
            let pair = round_to_odd(product(a << 16, b << 16), product(a & !0xffff, b & !0xffff));
            (round_to_odd(value(sum), pair) as f32).to_bits()
        }
    }
}

/// `x + y` rounded to an `f32` as Arm's `bfdot` does: it is truncated, and its last bit is set if that lost
/// anything. A subnormal result is zero, and one that overflows is infinite.
fn round_to_odd(x: f64, y: f64) -> f64 {
    let sum = x + y;
    // Knuth's TwoSum gives exactly what the addition lost.
    let part = sum - x;
    let lost = (x - (sum - part)) + (y - part);
    let mut bits = sum.to_bits();
    if sum.is_finite() && lost != 0.0 {
        bits = (bits - u64::from((lost < 0.0) != (sum < 0.0))) | 1;
    }
    let last_bit = 1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS);
    let sticky = if bits & (last_bit - 1) == 0 { 0 } else { last_bit };
    let rounded = f64::from_bits(bits & !(last_bit - 1) | sticky);
    match rounded.abs() {
        size if size < f32::MIN_POSITIVE.into() => 0f64.copysign(sum),
        size if size > f32::MAX.into() => f64::INFINITY.copysign(sum),
        _ => rounded,
    }
}
