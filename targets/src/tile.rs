//! Register tiles: the matmul microkernels that a CPU has, by operand type and shape.

use anyshape_core::{DType, named_enum};

named_enum! {
    /// The operand type of a register tile: what each 32-bit word holds. The product of two words
    /// is the dot product of their parts.
    Word {
        F32 = "f32",
        /// Two `i16`, summed in `i32` with wrapping.
        Shorts = "shorts",
        /// Four `u8` on the left and four `i8` on the right, summed likewise.
        Bytes = "bytes",
        /// As `Bytes`, for a CPU without VNNI: the sum of each two adjacent products saturates as
        /// an `i16`.
        Pairs = "pairs",
        /// Two `bf16`, summed in `f32`. Subnormal numbers may count as zero, and how the two are
        /// rounded is up to the CPU.
        Bf16 = "bf16",
        /// As `Bytes`, for a CPU that multiplies only `i8` by `i8`: 128 is first subtracted from each
        /// `u8`.
        Centered = "centered",
        /// Two `bf16`, summed in `f32` as Arm does: the two products are added, and then their total.
        /// Each step rounds to odd, and subnormal numbers count as zero.
        OddBf16 = "odd_bf16",
    }
}

impl Word {
    /// The type of the left operand's buffer.
    pub fn left(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Shorts => DType::I16,
            Self::Bytes | Self::Pairs | Self::Centered => DType::U8,
            Self::Bf16 | Self::OddBf16 => DType::U16,
        }
    }

    /// The type of the right operand's buffer.
    pub fn right(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::I32 }
    }

    /// The accumulator type.
    pub fn sum(self) -> DType {
        if matches!(self.left(), DType::F32 | DType::U16) { DType::F32 } else { DType::I32 }
    }

    /// How many numbers a word holds.
    pub fn parts(self) -> i64 {
        4 / self.left().size() as i64
    }
}

/// The size of the block of accumulators that a register tile keeps in vector registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    /// The most rows.
    pub rows: u16,
    /// The columns, a multiple of the CPU's vector lanes.
    pub cols: u16,
}

impl std::fmt::Display for TileShape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.rows, self.cols)
    }
}
