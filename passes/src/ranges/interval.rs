//! Interval arithmetic on the values of elementwise functions.

use anyshape_core::scalar::{Binary, Compare, Func, Unary};
use anyshape_core::{DType, Scalar};
use anyshape_graph::Elementwise;

/// The least and the greatest value that an element can have. Both are NaN if it can be NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// Any float at all.
    pub const ANY: Self = Self { low: f64::NAN, high: f64::NAN };

    pub fn point(value: f64) -> Self {
        Self { low: value, high: value }
    }

    /// From `-most` to `most`, which may be NaN. An infinite bound on a sum means that it may be NaN too.
    pub fn within(most: f64) -> Self {
        if most.is_finite() { Self { low: -most, high: most } } else { Self::ANY }
    }

    /// Every value of `dtype`.
    pub fn of_type(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self { low: 0.0, high: 1.0 },
            _ if dtype.is_float() => Self::ANY,
            _ => Self::around([f64::MIN, f64::MAX].map(|end| Scalar::float(dtype, end).to_f64())),
        }
    }

    /// The least interval that holds `values`.
    pub fn around(values: impl IntoIterator<Item = f64>) -> Self {
        values.into_iter().map(Self::point).reduce(Self::hull).unwrap_or(Self::point(0.0))
    }

    pub fn hull(self, other: Self) -> Self {
        match self.may_be_nan() || other.may_be_nan() {
            true => Self::ANY,
            false => Self { low: self.low.min(other.low), high: self.high.max(other.high) },
        }
    }

    pub fn may_be_nan(self) -> bool {
        self.low.is_nan() || self.high.is_nan()
    }

    pub fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite()
    }

    /// The greatest magnitude, or NaN.
    pub fn peak(self) -> f64 {
        if self.may_be_nan() { f64::NAN } else { self.low.abs().max(self.high.abs()) }
    }

    fn holds(self, value: f64) -> bool {
        self.low <= value && value <= self.high
    }

    /// The interval after rounding to `dtype`. Rounding is monotonic, and an integer may wrap.
    pub fn rounded(self, dtype: DType) -> Self {
        let whole = Self::of_type(dtype);
        match dtype.is_float() {
            true => {
                Self::around([self.low, self.high].map(|end| Scalar::float(dtype, end).to_f64()))
            }
            // An `f64` cannot tell larger integers apart.
            false if whole.holds(self.low) && whole.holds(self.high) && self.peak() < 9e15 => {
                Self { low: self.low.trunc(), high: self.high.trunc() }
            }
            false => whole,
        }
    }

    /// The values of `function` on `args`, whose result has the type `dtype`.
    pub fn apply(function: Elementwise, args: &[Self], dtype: DType) -> Self {
        let (x, y) = (args[0], args[args.len().min(2) - 1]);
        let corners = |op: fn(f64, f64) -> f64| {
            Self::around([
                op(x.low, y.low),
                op(x.low, y.high),
                op(x.high, y.low),
                op(x.high, y.high),
            ])
        };
        let rising = |op: &dyn Fn(f64) -> f64| Self::around([op(x.low), op(x.high)]);
        let flag = |always: bool, never: bool| Self { low: always.into(), high: (!never).into() };
        let is_same = x.low == x.high && x == y;
        let is_apart = x.high < y.low || y.high < x.low;
        let exact = match function {
            Elementwise::Select if x.low == x.high => {
                return args[if x.low == 1.0 { 1 } else { 2 }];
            }
            Elementwise::Select => return y.hull(args[2]),
            _ if x.may_be_nan() || y.may_be_nan() => Self::ANY,
            Elementwise::Cast(DType::Bool) => flag(!x.holds(0.0), x.peak() == 0.0),
            Elementwise::Cast(_) => x,
            Elementwise::Compare(Compare::Eq) => flag(is_same, is_apart),
            Elementwise::Compare(Compare::Ne) => flag(is_apart, is_same),
            Elementwise::Compare(Compare::Lt) => flag(x.high < y.low, x.low >= y.high),
            Elementwise::Compare(Compare::Le) => flag(x.high <= y.low, x.low > y.high),
            Elementwise::Unary(Unary::Neg) => rising(&|x| -x),
            Elementwise::Unary(Unary::Not) if dtype == DType::Bool => rising(&|x| 1.0 - x),
            Elementwise::Unary(Unary::Abs) if x.holds(0.0) => Self { low: 0.0, high: x.peak() },
            Elementwise::Unary(Unary::Abs) => rising(&f64::abs),
            Elementwise::Unary(Unary::Sqrt) => rising(&f64::sqrt),
            Elementwise::Unary(Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::Round) => {
                Self { low: x.low.floor(), high: x.high.ceil() }
            }
            Elementwise::Binary(Binary::Add) => corners(|x, y| x + y),
            Elementwise::Binary(Binary::Sub) => corners(|x, y| x - y),
            Elementwise::Binary(Binary::Mul)
                if x.holds(0.0) && !y.is_finite() || y.holds(0.0) && !x.is_finite() =>
            {
                Self::ANY
            }
            Elementwise::Binary(Binary::Mul) => corners(|x, y| x * y),
            Elementwise::Binary(Binary::Div) if !y.holds(0.0) => corners(|x, y| x / y),
            Elementwise::Binary(Binary::Min) => corners(f64::min),
            Elementwise::Binary(Binary::Max) => corners(f64::max),
            Elementwise::Binary(Binary::And) if dtype == DType::Bool => corners(f64::min),
            Elementwise::Binary(Binary::Or) if dtype == DType::Bool => corners(f64::max),
            Elementwise::Binary(Binary::Xor) if dtype == DType::Bool => flag(is_apart, is_same),
            Elementwise::Func(Func::Sin | Func::Cos) if x.is_finite() => Self::within(1.0),
            Elementwise::Func(Func::Gelu) if x.is_finite() => {
                Self { low: -0.2, high: x.high.max(0.0) * 1.001 }
            }
            Elementwise::Func(
                func @ (Func::Exp
                | Func::Expm1
                | Func::Log
                | Func::Log1p
                | Func::Erf
                | Func::Sigmoid
                | Func::Tanh
                | Func::Atan),
            ) => {
                // The kernels' elementary functions are a few units in the last place off.
                let ends = rising(&|x| func.eval(x));
                Self::around(
                    [ends.low, ends.high].into_iter().flat_map(|end| [end * 0.9999, end * 1.0001]),
                )
            }
            _ => Self::ANY,
        };
        exact.rounded(dtype)
    }
}
