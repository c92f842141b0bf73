//! Dot-product instructions on 32-bit words that pack one or several numbers, for register tiles
//! and single vectors.

use anyshape_core::named_enum;
use anyshape_targets::Word;

named_enum! {
    /// How an [`crate::Op::Dot`] multiplies the parts of two words, and adds them to a third.
    Dot {
        /// Four `u8` times four `i8`, as [`Word::Bytes`]. It needs VNNI.
        Bytes = "bytes",
        /// Two `i16` times two `i16`, as [`Word::Shorts`].
        Shorts = "shorts",
        /// For each 16-bit half of the word: two `u8` times two `i8`, summed with `i16` saturation,
        /// and then added with wrapping.
        Pairs = "pairs",
    }
}

impl Dot {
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
        }
    }
}

/// `sum` plus the dot product of two words. All three are given as raw bits.
pub(super) fn multiply_add(word: Word, [a, b, sum]: [u32; 3], has_fma: bool) -> u32 {
    let float = |a, b, sum| {
        let [a, b, sum] = [a, b, sum].map(f32::from_bits);
        if has_fma { a.mul_add(b, sum) } else { a * b + sum }.to_bits()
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
    }
}
