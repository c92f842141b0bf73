//! Arithmetic on the values of a nest under construction, with constants folded.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Scalar};

use crate::{Builder, Op, Type, Value};

/// A value under construction. Arithmetic widens a scalar to meet a vector.
#[derive(Clone, Copy)]
pub struct Val<'b> {
    /// The builder that owns the value.
    pub builder: &'b Builder,
    /// The value's id in the nest.
    pub id: Value,
    /// The value's type.
    pub ty: Type,
}

/// A [`Val`], or a Rust number that takes the type of the other operand.
pub trait Operand<'b> {
    /// The operand as a value, of `dtype` if it is a number.
    fn to_val(self, builder: &'b Builder, dtype: DType) -> Val<'b>;
}

impl<'b> Operand<'b> for Val<'b> {
    fn to_val(self, _: &'b Builder, _: DType) -> Val<'b> {
        self
    }
}

impl<'b> Operand<'b> for i64 {
    fn to_val(self, builder: &'b Builder, dtype: DType) -> Val<'b> {
        builder.constant(Scalar::int(dtype, self.into()))
    }
}

impl<'b> Operand<'b> for f64 {
    fn to_val(self, builder: &'b Builder, dtype: DType) -> Val<'b> {
        builder.constant(Scalar::float(dtype, self))
    }
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident = $apply:ident($op:expr);)*) => {$(
        $(#[$doc])*
        pub fn $name(self, other: impl Operand<'b>) -> Self {
            self.$apply($op, other)
        }
    )*};
}

impl<'b> Val<'b> {
    /// The constant in every lane, if that is known.
    pub fn as_const(self) -> Option<Scalar> {
        if let Op::Const(value) = self.definition()? { Some(value) } else { None }
    }

    pub(super) fn definition(self) -> Option<Op> {
        self.builder.definition(self.id)
    }

    fn typed(self, dtype: DType, op: Op) -> Self {
        self.builder.op(Type { dtype, ..self.ty }, op)
    }

    fn filled(self, value: Scalar) -> Self {
        self.typed(value.dtype(), Op::Const(value))
    }

    /// `number` with this value's type and lanes.
    pub fn like(self, number: impl Operand<'b>) -> Self {
        number.to_val(self.builder, self.ty.dtype).splat(self.ty.lanes)
    }

    fn meet(self, other: impl Operand<'b>) -> (Self, Self) {
        let other = other.to_val(self.builder, self.ty.dtype);
        let lanes = self.ty.lanes.max(other.ty.lanes);
        (self.splat(lanes), other.splat(lanes))
    }

    /// A scalar in every one of `lanes`. A vector of that width stays as it is.
    pub fn splat(self, lanes: u16) -> Self {
        if self.ty.lanes == lanes {
            return self;
        }
        let op = self.as_const().map_or(Op::Splat(self.id), Op::Const);
        self.builder.op(Type { lanes, ..self.ty }, op)
    }

    /// One lane. A scalar is the same in all.
    pub fn lane(self, lane: u16) -> Self {
        if self.ty.lanes == 1 {
            return self;
        }
        self.builder.op(Type::scalar(self.ty.dtype), Op::Extract(self.id, lane))
    }

    /// Lane `i` takes lane `i ^ distance`.
    pub fn butterfly(self, distance: u16) -> Self {
        self.typed(self.ty.dtype, Op::Butterfly(self.id, distance))
    }

    /// Combines the lanes pairwise, leaving the result in every lane.
    pub fn across_lanes(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        (0..self.ty.lanes.ilog2()).rev().fold(self, |x, level| combine(x, x.butterfly(1 << level)))
    }

    /// Whether any lane of a mask is set.
    pub fn any(self) -> Self {
        match self.as_const() {
            Some(value) => self.builder.constant(value),
            None if self.ty.lanes == 1 => self,
            None => self.builder.op(Type::scalar(DType::Bool), Op::Any(self.id)),
        }
    }

    /// Applies a [`Unary`].
    pub fn unary(self, op: Unary) -> Self {
        match self.as_const() {
            Some(value) => self.filled(value.unary(op)),
            None => self.typed(self.ty.dtype, Op::Unary(op, self.id)),
        }
    }

    /// The absolute value.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// Applies a [`Binary`], other than `rem` to floats.
    pub fn binary(self, op: Binary, other: impl Operand<'b>) -> Self {
        let (a, b) = self.meet(other);
        let dtype = a.ty.dtype;
        if let Some((x, y)) = a.as_const().zip(b.as_const()) {
            return a.filled(x.binary(op, y).unwrap_or(Scalar::int(dtype, 0)));
        }
        let is = |x: Self, n| !dtype.is_float() && x.as_const() == Some(Scalar::int(dtype, n));
        match op {
            Binary::Min if dtype.is_float() => (a.lt(b) | a.is_nan()).select(a, b),
            Binary::Max if dtype.is_float() => (a.gt(b) | a.is_nan()).select(a, b),
            Binary::Add | Binary::Sub | Binary::Or | Binary::Shl | Binary::Shr if is(b, 0) => a,
            Binary::Add | Binary::Or if is(a, 0) => b,
            Binary::Mul | Binary::Div if is(b, 1) => a,
            Binary::Mul | Binary::And if is(a, 0) => a,
            Binary::Mul if is(a, 1) || is(b, 0) => b,
            Binary::And if is(a, -1) || is(b, 0) => b,
            Binary::And if is(b, -1) => a,
            Binary::Or if is(a, -1) => a,
            _ => a.typed(dtype, Op::Binary(op, a.id, b.id)),
        }
    }

    /// Applies a [`Compare`].
    pub fn compare(self, op: Compare, other: impl Operand<'b>) -> Self {
        let (a, b) = self.meet(other);
        match a.as_const().zip(b.as_const()) {
            Some((x, y)) => a.filled(x.compare(op, y).into()),
            None => a.typed(DType::Bool, Op::Compare(op, a.id, b.id)),
        }
    }

    fn compare_reversed(self, op: Compare, other: impl Operand<'b>) -> Self {
        let (a, b) = self.meet(other);
        b.compare(op, a)
    }

    methods! {
        /// The smaller, or NaN if either is.
        min = binary(Binary::Min);
        /// The larger, or NaN if either is.
        max = binary(Binary::Max);
        /// `self == other`.
        eq = compare(Compare::Eq);
        /// `self != other`.
        ne = compare(Compare::Ne);
        /// `self < other`.
        lt = compare(Compare::Lt);
        /// `self <= other`.
        le = compare(Compare::Le);
        /// `self > other`.
        gt = compare_reversed(Compare::Lt);
        /// `self >= other`.
        ge = compare_reversed(Compare::Le);
    }

    /// Clamps `self` from below to `bound`, in one instruction. A NaN `self` stays NaN.
    pub fn at_least(self, bound: impl Operand<'b>) -> Self {
        let (x, bound) = self.meet(bound);
        x.lt(bound).select(bound, x)
    }

    /// Clamps `self` from above to `bound`, in one instruction. A NaN `self` stays NaN.
    pub fn at_most(self, bound: impl Operand<'b>) -> Self {
        let (x, bound) = self.meet(bound);
        x.gt(bound).select(bound, x)
    }

    /// Whether a float is NaN.
    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// `then` where this bool is set, else `otherwise`.
    pub fn select(self, then: Self, otherwise: impl Operand<'b>) -> Self {
        let (a, b) = then.splat(then.ty.lanes.max(self.ty.lanes)).meet(otherwise);
        match self.as_const().map(Scalar::is_true) {
            Some(false) => b,
            None if a.id != b.id => {
                a.typed(a.ty.dtype, Op::Select(self.splat(a.ty.lanes).id, a.id, b.id))
            }
            _ => a,
        }
    }

    /// `self * factor + addend`, with one rounding if the target can.
    pub fn fma(self, factor: impl Operand<'b>, addend: impl Operand<'b>) -> Self {
        if !self.builder.has_fma() || !self.ty.dtype.is_float() {
            return self * factor + addend;
        }
        let (a, b) = self.meet(factor);
        let (a, c) = a.meet(addend);
        a.typed(a.ty.dtype, Op::Fma(a.id, b.splat(a.ty.lanes).id, c.id))
    }

    /// See [`Op::Dot`].
    pub fn dot(self, kind: crate::Dot, factor: impl Operand<'b>, sum: Self) -> Self {
        let (a, b) = self.meet(factor);
        a.typed(DType::I32, Op::Dot(kind, a.id, b.id, sum.id))
    }

    /// Converts as [`Scalar::cast`] does.
    pub fn cast(self, dtype: DType) -> Self {
        match self.as_const() {
            _ if dtype == self.ty.dtype => self,
            Some(value) => self.filled(value.cast(dtype)),
            None => self.typed(dtype, Op::Cast(self.id)),
        }
    }

    /// The same bits as another type of the same size.
    pub fn bitcast(self, dtype: DType) -> Self {
        match self.as_const() {
            _ if dtype == self.ty.dtype => self,
            Some(value) => self.filled(Scalar::from_bits(dtype, value.bits())),
            None => self.typed(dtype, Op::Bitcast(self.id)),
        }
    }

    /// See [`Op::Half`]. `None` if the builder's target has no such instruction for these lanes.
    pub fn converted_half(self) -> Option<Self> {
        let to = if self.ty.dtype == DType::F32 { DType::U16 } else { DType::F32 };
        (self.builder.f16_lanes == Some(self.ty.lanes)).then(|| self.typed(to, Op::Half(self.id)))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident,)*) => {$(
        impl<'b, T: Operand<'b>> std::ops::$name<T> for Val<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And,
    BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr,
}

impl std::ops::Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl std::ops::Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
