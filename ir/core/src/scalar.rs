//! Scalar values and the operations on them. This defines the semantics for both interpreters.

use std::fmt;

use half::{bf16, f16};

use crate::{Class, DType, Element, Minifloat, named_enum};

named_enum! {
    /// An exact operation on one value, which every back end has an instruction for.
    Unary {
        /// Integers wrap.
        Neg = "neg",
        /// Integers wrap.
        Abs = "abs",
        /// Logical for bools, bitwise for integers.
        Not = "not",
        Sqrt = "sqrt",
        Floor = "floor",
        Ceil = "ceil",
        Trunc = "trunc",
        /// To nearest, ties to even.
        Round = "round",
    }
}

named_enum! {
    /// An exact operation on two values of one type. Integers wrap.
    Binary {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers truncate. A zero divisor is an error in a graph and gives 0 in a loop nest.
        Div = "div",
        /// Takes the dividend's sign. Integer zero divisors are treated as for `div`.
        Rem = "rem",
        /// NaN if either is NaN.
        Min = "min",
        /// NaN if either is NaN.
        Max = "max",
        And = "and",
        Or = "or",
        Xor = "xor",
        /// The count is taken modulo the type's width.
        Shl = "shl",
        /// Arithmetic for signed types. The count is taken modulo the type's width.
        Shr = "shr",
    }
}

named_enum! {
    /// A comparison. With a NaN, only `ne` holds.
    Compare {
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
    }
}

named_enum! {
    /// A function of one float, which kernels approximate.
    Func {
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log1p = "log1p",
        Erf = "erf",
        Sigmoid = "sigmoid",
        /// `x * (1 + erf(x / sqrt(2))) / 2`.
        Gelu = "gelu",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
    }
}

impl Unary {
    /// Whether the operation is defined for `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_narrow() => false,
            Self::Neg | Self::Abs => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            Self::Sqrt | Self::Floor | Self::Ceil | Self::Trunc | Self::Round => dtype.is_float(),
        }
    }
}

impl Binary {
    /// Whether the operation is defined for `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_narrow() => false,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Min | Self::Max => {
                dtype != DType::Bool
            }
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Shl | Self::Shr => dtype.is_int(),
        }
    }

    /// What reducing no elements gives, for the operations that can reduce.
    pub fn identity(self, dtype: DType) -> Option<Scalar> {
        match self {
            Self::Add | Self::Or | Self::Xor => Some(Scalar::int(dtype, 0)),
            Self::Mul => Some(Scalar::int(dtype, 1)),
            Self::And => Some(Scalar::int(dtype, -1)),
            Self::Min => Some(Scalar::float(dtype, f64::INFINITY)),
            Self::Max => Some(Scalar::float(dtype, f64::NEG_INFINITY)),
            Self::Sub | Self::Div | Self::Rem | Self::Shl | Self::Shr => None,
        }
    }
}

impl Func {
    /// The function's value, to about one unit in the last place of an `f64`.
    pub fn eval(self, x: f64) -> f64 {
        match self {
            Self::Exp => libm::exp(x),
            Self::Expm1 => libm::expm1(x),
            Self::Log => libm::log(x),
            Self::Log1p => libm::log1p(x),
            Self::Erf => libm::erf(x),
            Self::Sigmoid if x < 0.0 => libm::exp(x) / (1.0 + libm::exp(x)),
            Self::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
            Self::Gelu => 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
            Self::Sin => libm::sin(x),
            Self::Cos => libm::cos(x),
            Self::Tan => libm::tan(x),
            Self::Asin => libm::asin(x),
            Self::Acos => libm::acos(x),
            Self::Atan => libm::atan(x),
            Self::Sinh => libm::sinh(x),
            Self::Cosh => libm::cosh(x),
            Self::Tanh => libm::tanh(x),
            Self::Asinh => libm::asinh(x),
            Self::Acosh if x < 1.0 => f64::NAN,
            Self::Acosh => libm::acosh(x),
            Self::Atanh => libm::atanh(x),
        }
    }
}

/// One value of any element type. Scalars compare and hash by their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The value whose representation is the low bits of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        let bits = bits & (u64::MAX >> (64 - dtype.bits()));
        Self { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// The value that little-endian `bytes` start with.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        Self::from_bits(dtype, u64::from_le_bytes(word))
    }

    /// Writes the value at the start of `bytes`.
    pub fn write(self, bytes: &mut [u8]) {
        let size = self.dtype.size();
        bytes[..size].copy_from_slice(&self.bits.to_le_bytes()[..size]);
    }

    /// `value` as `dtype`: wrapped for integers, rounded for floats.
    pub fn int(dtype: DType, value: i128) -> Self {
        match dtype.class() {
            Class::Bool => Self::from(value != 0),
            Class::Signed | Class::Unsigned => Self::from_bits(dtype, value as u64),
            Class::Float if dtype == DType::F64 => Self::from(value as f64),
            Class::Float => Self::float(dtype, f64::from(value as f32)),
        }
    }

    /// `value` as `dtype`. Integers truncate and saturate, and take NaN as 0.
    /// Narrower floats round through `f32`.
    pub fn float(dtype: DType, value: f64) -> Self {
        let width = dtype.bits();
        let clamped = |low: i128, end: i128| Self::int(dtype, (value as i128).clamp(low, end - 1));
        match (dtype.class(), dtype) {
            (Class::Bool, _) => Self::from(value != 0.0),
            (Class::Signed, _) => clamped(-1 << (width - 1), 1 << (width - 1)),
            (Class::Unsigned, _) => clamped(0, 1 << width),
            (_, DType::F16) => Self::from(f16::from_f32(value as f32)),
            (_, DType::BF16) => Self::from(bf16::from_f32(value as f32)),
            (_, DType::F32) => Self::from(value as f32),
            _ if let Some(format) = Minifloat::of(dtype) => {
                Self::from_bits(dtype, format.code(value as f32).into())
            }
            _ => Self::from(value),
        }
    }

    /// The value's type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The representation, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 => f64::from(f32::from_bits(self.bits as u32)),
            DType::F64 => f64::from_bits(self.bits),
            _ if let Some(format) = Minifloat::of(self.dtype) => format.value(self.bits as u8),
            _ => self.to_int() as f64,
        }
    }

    /// The value of an integer or bool, or a float truncated.
    pub fn to_int(self) -> i128 {
        let unused = 64 - self.dtype.bits();
        match self.dtype.class() {
            Class::Bool | Class::Unsigned => i128::from(self.bits),
            Class::Signed => i128::from((self.bits << unused) as i64 >> unused),
            Class::Float => self.to_f64() as i128,
        }
    }

    /// Whether the value differs from zero.
    pub fn is_true(self) -> bool {
        self.to_f64() != 0.0
    }

    /// The value converted as by [`Scalar::int`] or [`Scalar::float`].
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype.is_float() {
            Self::float(dtype, self.to_f64())
        } else {
            Self::int(dtype, self.to_int())
        }
    }

    /// Applies `op`, which must accept this type.
    pub fn unary(self, op: Unary) -> Self {
        let (dtype, float) = (self.dtype, self.dtype.is_float());
        let sign = 1 << (8 * dtype.size() - 1);
        match op {
            Unary::Neg if float => Self::from_bits(dtype, self.bits ^ sign),
            Unary::Abs if float => Self::from_bits(dtype, self.bits & !sign),
            Unary::Neg => Self::int(dtype, -self.to_int()),
            Unary::Abs => Self::int(dtype, self.to_int().abs()),
            Unary::Not if dtype == DType::Bool => Self::from(self.bits == 0),
            Unary::Not => Self::from_bits(dtype, !self.bits),
            Unary::Sqrt => Self::float(dtype, self.to_f64().sqrt()),
            Unary::Floor => Self::float(dtype, self.to_f64().floor()),
            Unary::Ceil => Self::float(dtype, self.to_f64().ceil()),
            Unary::Trunc => Self::float(dtype, self.to_f64().trunc()),
            Unary::Round => Self::float(dtype, self.to_f64().round_ties_even()),
        }
    }

    /// Applies `op`, which must accept this type. `None` is an integer division by zero.
    pub fn binary(self, op: Binary, other: Self) -> Option<Self> {
        let dtype = self.dtype;
        if dtype.is_float() {
            // An f64 has over twice the digits of the narrower floats, so rounding twice is exact.
            let (a, b) = (self.to_f64(), other.to_f64());
            let value = match op {
                Binary::Add => a + b,
                Binary::Sub => a - b,
                Binary::Mul => a * b,
                Binary::Div => a / b,
                Binary::Rem => a % b,
                Binary::Min if a < b || a.is_nan() => a,
                Binary::Max if a > b || a.is_nan() => a,
                Binary::Min | Binary::Max => b,
                _ => unreachable!("`{op}` does not accept floats"),
            };
            return Some(Self::float(dtype, value));
        }
        let (a, b) = (self.to_int(), other.to_int());
        let count = b.rem_euclid(8 * dtype.size() as i128);
        let value = match op {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div => a.checked_div(b)?,
            Binary::Rem => a.checked_rem(b)?,
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::Shl => a << count,
            Binary::Shr => a >> count,
        };
        Some(Self::int(dtype, value))
    }

    /// Compares two values of one type.
    pub fn compare(self, op: Compare, other: Self) -> bool {
        use std::cmp::Ordering::{Equal, Less};
        let order = if self.dtype.is_float() {
            self.to_f64().partial_cmp(&other.to_f64())
        } else {
            Some(self.to_int().cmp(&other.to_int()))
        };
        match op {
            Compare::Eq => order == Some(Equal),
            Compare::Ne => order != Some(Equal),
            Compare::Lt => order == Some(Less),
            Compare::Le => matches!(order, Some(Less | Equal)),
        }
    }

    /// Raises to a power of the same type. Integers wrap, and a negative power of one truncates
    /// towards zero, so it is 0 unless the base is 1 or -1.
    pub fn pow(self, exponent: Self) -> Self {
        if self.dtype.is_float() {
            return Self::float(self.dtype, libm::pow(self.to_f64(), exponent.to_f64()));
        }
        let (base, power) = (self.to_int(), exponent.to_int());
        if power < 0 && base.abs() != 1 {
            return Self::int(self.dtype, 0);
        }
        let (mut result, mut square) = (1u64, base as u64);
        for bit in 0..64 {
            if power >> bit & 1 == 1 {
                result = result.wrapping_mul(square);
            }
            square = square.wrapping_mul(square);
        }
        Self::from_bits(self.dtype, result)
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        Self::read(T::DTYPE, bytemuck::bytes_of(&value))
    }
}

/// The shortest text that reads back as the same value.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype.class() {
            Class::Bool => write!(f, "{}", self.is_true()),
            Class::Signed | Class::Unsigned => write!(f, "{}", self.to_int()),
            Class::Float if self.to_f64().is_nan() => f.write_str("nan"),
            Class::Float if self.dtype == DType::F64 => write!(f, "{:?}", self.to_f64()),
            Class::Float => write!(f, "{:?}", self.to_f64() as f32),
        }
    }
}
