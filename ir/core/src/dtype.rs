//! Element types.

use half::{bf16, f16};

use crate::named_enum;

named_enum! {
    /// The type of a tensor's elements.
    ///
    /// Those from `F8E4M3FN` on can be cast, compared and moved, and have no arithmetic. Each
    /// element takes one byte, of which it uses the low bits.
    #[non_exhaustive]
    DType {
        /// One byte, 0 or 1.
        Bool = "bool",
        I8 = "i8",
        I16 = "i16",
        I32 = "i32",
        I64 = "i64",
        U8 = "u8",
        U16 = "u16",
        U32 = "u32",
        U64 = "u64",
        F16 = "f16",
        BF16 = "bf16",
        F32 = "f32",
        F64 = "f64",
        F8E4M3FN = "f8e4m3fn",
        F8E4M3FNUZ = "f8e4m3fnuz",
        F8E5M2 = "f8e5m2",
        F8E5M2FNUZ = "f8e5m2fnuz",
        F8E8M0 = "f8e8m0",
        F4E2M1 = "f4e2m1",
        I4 = "i4",
        U4 = "u4",
        I2 = "i2",
        U2 = "u2",
    }
}

/// How an element's bits are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// False or true.
    Bool,
    /// Two's complement.
    Signed,
    /// Plain binary.
    Unsigned,
    /// Floating point.
    Float,
}

impl DType {
    /// The size of an element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// The number of significant bits in an element.
    #[doc(hidden)]
    pub fn bits(self) -> usize {
        match self {
            Self::I2 | Self::U2 => 2,
            Self::I4 | Self::U4 | Self::F4E2M1 => 4,
            _ => 8 * self.size(),
        }
    }

    /// Whether this type is `f16` or `bf16`.
    #[doc(hidden)]
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a storage-only type of 8 bits or fewer, such as float8 or int4, which has no
    /// arithmetic.
    #[doc(hidden)]
    pub fn is_narrow(self) -> bool {
        self.size() == 1 && self.widened() != self
    }

    /// This type's number in ONNX, which the C interfaces use too.
    #[doc(hidden)]
    pub fn onnx_number(self) -> i32 {
        match self {
            Self::F32 => 1,
            Self::U8 => 2,
            Self::I8 => 3,
            Self::U16 => 4,
            Self::I16 => 5,
            Self::I32 => 6,
            Self::I64 => 7,
            Self::Bool => 9,
            Self::F16 => 10,
            Self::F64 => 11,
            Self::U32 => 12,
            Self::U64 => 13,
            Self::BF16 => 16,
            Self::F8E4M3FN => 17,
            Self::F8E4M3FNUZ => 18,
            Self::F8E5M2 => 19,
            Self::F8E5M2FNUZ => 20,
            Self::U4 => 21,
            Self::I4 => 22,
            Self::F4E2M1 => 23,
            Self::F8E8M0 => 24,
            Self::U2 => 25,
            Self::I2 => 26,
        }
    }

    #[doc(hidden)]
    pub fn from_onnx_number(number: i64) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| i64::from(dtype.onnx_number()) == number)
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_int(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    #[doc(hidden)]
    pub fn class(self) -> Class {
        match self.widened() {
            Self::Bool => Class::Bool,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => Class::Signed,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => Class::Unsigned,
            _ => Class::Float,
        }
    }

    /// The type that kernels compute in. f16, bf16 and the narrow types are storage formats only.
    #[doc(hidden)]
    pub fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 | Self::F8E8M0 | Self::F4E2M1 => Self::F32,
            Self::F8E4M3FN | Self::F8E4M3FNUZ | Self::F8E5M2 | Self::F8E5M2FNUZ => Self::F32,
            Self::I4 | Self::I2 => Self::I8,
            Self::U4 | Self::U2 => Self::U8,
            other => other,
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors hold: `bool`, the sized integers, `f32`, `f64` and `half`'s two types.
pub trait Element: sealed::Sealed + bytemuck::NoUninit + bytemuck::CheckedBitPattern {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16,
    u32 => U32, u64 => U64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
