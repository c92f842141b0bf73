//! The elementwise methods and operators, written once for [`Value`] and [`Expr`].

use std::ops;

use anyshape_core::scalar::{Binary, Compare, Func, Unary};

use super::functions::Function;
use super::operand::Argument;
use super::{Expr, Graph, Operand, Value};
use crate::DType;

impl Value {
    #[track_caller]
    fn call<const N: usize>(&self, function: Function, operands: [Argument; N]) -> Value {
        self.graph.elementwise(function, &operands)
    }
}

impl Graph {
    #[track_caller]
    pub(super) fn elementwise(&self, function: Function, operands: &[Argument]) -> Value {
        self.build(|g| {
            let typed: Result<Vec<_>, _> = operands.iter().map(|x| g.typed(x)).collect();
            let result = function.apply(&typed?, g.float);
            let formula = result.and_then(|result| result.cast(result.dtype(g.float)));
            g.add_formula(&formula.map_err(|problem| g.error(problem))?)
        })
    }
}

/// Defines the elementwise methods of `$type`. `$operand` is what it can be combined with, and
/// `$convert` prepares such an operand for its `call`.
macro_rules! elementwise {
    ($type:ident, $operand:path, $convert:path) => {
        impl $type {
            elementwise! { @one $convert:
                /// The absolute value.
                abs = Function::Unary(Unary::Abs);
                /// -1, 0 or 1, or NaN for NaN.
                sign = Function::Sign;
                /// The nearest whole number that is not greater.
                floor = Function::Unary(Unary::Floor);
                /// The nearest whole number that is not less.
                ceil = Function::Unary(Unary::Ceil);
                /// The nearest whole number towards zero.
                trunc = Function::Unary(Unary::Trunc);
                /// The nearest whole number. A tie goes to the even one.
                round = Function::Unary(Unary::Round);
                /// The square.
                square = Function::Square;
                /// The square root.
                sqrt = Function::Float(Unary::Sqrt.into());
                /// `e` to this power.
                exp = Function::Float(Func::Exp.into());
                /// `exp(x) - 1`, accurate near 0.
                expm1 = Function::Float(Func::Expm1.into());
                /// The natural logarithm.
                log = Function::Float(Func::Log.into());
                /// `log(1 + x)`, accurate near 0.
                log1p = Function::Float(Func::Log1p.into());
                /// `log(x) / log(2)`, which may be just off a whole number at a power of 2.
                log2 = Function::Log(2.0);
                /// `log(x) / log(10)`, which may be just off a whole number at a power of 10.
                log10 = Function::Log(10.0);
                /// The sine.
                sin = Function::Float(Func::Sin.into());
                /// The cosine.
                cos = Function::Float(Func::Cos.into());
                /// The tangent.
                tan = Function::Float(Func::Tan.into());
                /// The inverse sine.
                arcsin = Function::Float(Func::Asin.into());
                /// The inverse cosine.
                arccos = Function::Float(Func::Acos.into());
                /// The inverse tangent.
                arctan = Function::Float(Func::Atan.into());
                /// The hyperbolic sine.
                sinh = Function::Float(Func::Sinh.into());
                /// The hyperbolic cosine.
                cosh = Function::Float(Func::Cosh.into());
                /// The hyperbolic tangent.
                tanh = Function::Float(Func::Tanh.into());
                /// The inverse hyperbolic sine.
                arcsinh = Function::Float(Func::Asinh.into());
                /// The inverse hyperbolic cosine.
                arccosh = Function::Float(Func::Acosh.into());
                /// The inverse hyperbolic tangent.
                arctanh = Function::Float(Func::Atanh.into());
                /// The error function.
                erf = Function::Float(Func::Erf.into());
                /// `1 / (1 + exp(-x))`.
                sigmoid = Function::Float(Func::Sigmoid.into());
                /// `x * (1 + erf(x / sqrt(2))) / 2`.
                gelu = Function::Float(Func::Gelu.into());
                /// Whether it is NaN.
                isnan = Function::IsNan;
                /// Whether it is infinite.
                isinf = Function::IsInf;
                /// Whether it is neither NaN nor infinite.
                isfinite = Function::IsFinite;
                /// Whether it is zero or false.
                logical_not = Function::Logical(Unary::Not.into());
            }

            elementwise! { @two $operand, $convert:
                /// The greater, or NaN if either is.
                maximum = Function::Binary(Binary::Max);
                /// The lesser, or NaN if either is.
                minimum = Function::Binary(Binary::Min);
                /// This to the power `other`. A negative power of an integer is truncated.
                pow = Function::Power;
                /// The quotient, rounded down. Dividing an integer by zero fails the call.
                floor_divide = Function::FloorDivide;
                /// `self == other`.
                eq = Function::Compare(Compare::Eq);
                /// `self != other`.
                ne = Function::Compare(Compare::Ne);
                /// `self < other`.
                lt = Function::Compare(Compare::Lt);
                /// `self <= other`.
                le = Function::Compare(Compare::Le);
                /// `self > other`.
                gt = Function::Reversed(Compare::Lt);
                /// `self >= other`.
                ge = Function::Reversed(Compare::Le);
                /// Whether neither is zero or false.
                logical_and = Function::Logical(Binary::And.into());
                /// Whether at least one is not zero or false.
                logical_or = Function::Logical(Binary::Or.into());
                /// Whether exactly one is zero or false.
                logical_xor = Function::Logical(Binary::Xor.into());
            }

            /// NumPy's `where`: `then` where this is true, else `otherwise`. Both are evaluated.
            #[track_caller]
            pub fn select(&self, then: impl $operand, otherwise: impl $operand) -> Self {
                self.call(Function::Select, [$convert(self), $convert(then), $convert(otherwise)])
            }

            /// The nearest value from `least` to `most`.
            #[track_caller]
            pub fn clip(&self, least: impl $operand, most: impl $operand) -> Self {
                self.maximum(least).minimum(most)
            }

            /// This, or 0 if it is negative.
            #[track_caller]
            pub fn relu(&self) -> Self {
                self.maximum(0)
            }

            /// This in another type. A float becomes an integer by truncation, and saturates.
            #[track_caller]
            pub fn astype(&self, dtype: DType) -> Self {
                self.call(Function::Cast(dtype), [$convert(self)])
            }
        }

        elementwise! { @operators $type, $operand, $convert:
            Add add = Function::Binary(Binary::Add);
            Sub sub = Function::Binary(Binary::Sub);
            Mul mul = Function::Binary(Binary::Mul);
            Div div = Function::Float(Binary::Div.into());
            Rem rem = Function::Remainder;
            BitAnd bitand = Function::Binary(Binary::And);
            BitOr bitor = Function::Binary(Binary::Or);
            BitXor bitxor = Function::Binary(Binary::Xor);
            Shl shl = Function::Binary(Binary::Shl);
            Shr shr = Function::Binary(Binary::Shr);
        }
        elementwise!(@prefix $type, $convert, Neg neg: $type, &$type);
        elementwise!(@prefix $type, $convert, Not not: $type, &$type);
    };
    (@one $convert:path: $($(#[$doc:meta])* $name:ident = $function:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.call($function, [$convert(self)])
        }
    )*};
    (@two $operand:path, $convert:path: $($(#[$doc:meta])* $name:ident = $function:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl $operand) -> Self {
            self.call($function, [$convert(self), $convert(other)])
        }
    )*};
    (@operators $type:ty, $operand:path, $convert:path: $($name:ident $method:ident = $function:expr;)*) => {$(
        elementwise!(@infix $type, $operand, $convert, $name $method $function, $type, &$type);
    )*};
    (@infix $type:ty, $operand:path, $convert:path, $name:ident $method:ident $function:expr, $($own:ty),*) => {$(
        impl<T: $operand> ops::$name<T> for $own {
            type Output = $type;

            #[track_caller]
            fn $method(self, other: T) -> $type {
                self.call($function, [$convert(self.clone()), $convert(other)])
            }
        }

        // One type of each kind, so that a literal on the left needs no suffix.
        elementwise!(@number $type, $convert, $name $method $function, $own, i32, f64);
    )*};
    (@number $type:ty, $convert:path, $name:ident $method:ident $function:expr, $own:ty, $($number:ty),*) => {$(
        impl ops::$name<$own> for $number {
            type Output = $type;

            #[track_caller]
            fn $method(self, other: $own) -> $type {
                other.call($function, [$convert(self), $convert(other.clone())])
            }
        }
    )*};
    (@prefix $type:ty, $convert:path, $name:ident $method:ident: $($own:ty),*) => {$(
        impl ops::$name for $own {
            type Output = $type;

            #[track_caller]
            fn $method(self) -> $type {
                self.call(Function::Unary(Unary::$name), [$convert(self.clone())])
            }
        }
    )*};
}

elementwise!(Value, Operand, Argument::of);
elementwise!(Expr, Into<Expr>, Into::<Expr>::into);
