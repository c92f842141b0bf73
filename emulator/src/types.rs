//! PTX's scalar types. A register holds 64 bits, of which an instruction reads those of its type.

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Predicate,
    /// The `.b` types count as unsigned.
    Int {
        bits: u32,
        signed: bool,
    },
    F16,
    BF16,
    TF32,
    F32,
    F64,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::F16,
            "bf16" => Self::BF16,
            "tf32" => Self::TF32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => {
                let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok();
                let bits = bits.filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
                Self::Int { bits, signed: name.starts_with('s') }
            }
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Int { bits, .. } => bits,
            Self::F16 | Self::BF16 => 16,
            Self::TF32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::Predicate | Self::Int { .. })
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Int { signed: true, .. })
    }

    /// A function that extends this type's bits to 64, with the sign if it has one.
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy {
        let mask = u64::MAX >> (64 - self.bits());
        let sign = u64::from(self.is_signed()) << (self.bits() - 1);
        move |x| ((x & mask) ^ sign).wrapping_sub(sign)
    }

    /// The value of an integer.
    pub fn integer(self, x: u64) -> i128 {
        let x = self.extender()(x);
        if self.is_signed() { i128::from(x as i64) } else { i128::from(x) }
    }

    /// The value of a number, which is exact except for a 64-bit integer.
    #[inline]
    pub fn value(self, x: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(x as u16).to_f64(),
            Self::BF16 => f32::from_bits((x as u32) << 16).into(),
            Self::TF32 => f32::from_bits(x as u32 & !0x1fff).into(),
            Self::F32 => f32::from_bits(x as u32).into(),
            Self::F64 => f64::from_bits(x),
            Self::Int { .. } | Self::Predicate => self.integer(x) as f64,
        }
    }

    /// The bits of the nearest float, with ties to even.
    #[inline]
    pub fn nearest(self, x: f64) -> u64 {
        match self {
            Self::F16 => f16::from_f32(rounded_to_odd(x)).to_bits().into(),
            Self::BF16 => bf16::from_f32(rounded_to_odd(x)).to_bits().into(),
            Self::F64 => x.to_bits(),
            _ => (x as f32).to_bits().into(),
        }
    }
}

/// Rounds so that a second rounding, to fewer digits, gives what a single one would.
fn rounded_to_odd(x: f64) -> f32 {
    let near = x as f32;
    if f64::from(near) == x || x.is_nan() {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > x.abs())) | 1)
}
