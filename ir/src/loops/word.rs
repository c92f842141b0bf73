//! Products of 32-bit words, of one number or of several, in register tiles and in single vectors.

use crate::id::named_enum;
use crate::{Cpu, DType};

named_enum! {
    /// What the factors of a [`super::Tile`] hold. The product of two words is the sum of the products
    /// of their parts.
    Word {
        F32 = "f32",
        /// Two `i16`, summed in `i32` with wrapping.
        Shorts = "shorts",
        /// Four `u8` on the left and four `i8` on the right, summed likewise.
        Bytes = "bytes",
        /// The same for any CPU, but the sum of each half's two products saturates as an `i16`.
        Pairs = "pairs",
        /// Two `bf16`, summed in `f32`. Subnormal numbers may count as zero, and how the two are
        /// rounded is up to the CPU.
        Bf16 = "bf16",
    }
}

named_enum! {
    /// How an [`super::Op::Dot`] multiplies the parts of two words, and adds them to a third.
    Dot {
        /// As [`Word::Bytes`] does, where the CPU has that.
        Bytes = "bytes",
        /// As [`Word::Shorts`] does.
        Shorts = "shorts",
        /// Each half by itself: two `u8` times two `i8`, whose sum saturates as an `i16`, and is
        /// added with wrapping.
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
            Self::Bytes => Word::Bytes.multiply_add([a, b, sum], false),
            Self::Shorts => Word::Shorts.multiply_add([a, b, sum], false),
            Self::Pairs => half(0) | half(16),
        }
    }
}

impl Word {
    /// The type of the left operand's buffer.
    pub fn left(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Shorts => DType::I16,
            Self::Bytes | Self::Pairs => DType::U8,
            Self::Bf16 => DType::U16,
        }
    }

    /// The type of the right operand's buffer.
    pub fn right(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::I32 }
    }

    /// The type of the sums.
    pub fn sum(self) -> DType {
        if matches!(self, Self::F32 | Self::Bf16) { DType::F32 } else { DType::I32 }
    }

    /// How many numbers it holds.
    pub fn parts(self) -> i64 {
        4 / self.left().size() as i64
    }

    /// The fastest on `cpu` whose left operand is in a buffer of this type.
    pub fn of(left: DType, cpu: Cpu) -> Option<Self> {
        Self::ALL.iter().copied().find(|word| word.left() == left && word.needs(cpu).is_some())
    }

    /// The least CPU that multiplies it in registers as wide as those of `cpu`, if `cpu` does.
    pub fn needs(self, cpu: Cpu) -> Option<Cpu> {
        let choices: &[Cpu] = match self {
            Self::F32 | Self::Shorts | Self::Pairs => &[cpu.level()],
            Self::Bytes => &[Cpu::V3Vnni, Cpu::V4Vnni],
            Self::Bf16 => &[Cpu::V4Bf16],
        };
        choices.iter().copied().find(|&needed| cpu.includes(needed))
    }

    /// `sum` plus the product of two words, all as bits.
    pub(super) fn multiply_add(self, [a, b, sum]: [u32; 3], has_fma: bool) -> u32 {
        let float = |a, b, sum| {
            let [a, b, sum] = [a, b, sum].map(f32::from_bits);
            if has_fma { a.mul_add(b, sum) } else { a * b + sum }.to_bits()
        };
        let total = |shifts: &[u32], product: fn(u32, u32) -> i32| {
            shifts.iter().fold(sum, |sum, by| sum.wrapping_add_signed(product(a >> by, b >> by)))
        };
        match self {
            Self::F32 => float(a, b, sum),
            Self::Shorts => total(&[0, 16], |a, b| i32::from(a as i16) * i32::from(b as i16)),
            Self::Bytes => total(&[0, 8, 16, 24], |a, b| i32::from(a as u8) * i32::from(b as i8)),
            Self::Pairs => Dot::Shorts.eval([Dot::Pairs.eval([a, b, 0]), 0x1_0001, sum]),
            Self::Bf16 => float(a << 16, b << 16, float(a & !0xffff, b & !0xffff, sum)),
        }
    }
}
