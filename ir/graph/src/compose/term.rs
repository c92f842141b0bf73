//! Elementwise formulas over tensors, written with Rust's operators.
//!
//! `g.eval(t(x) * 0.5 + bias)` adds one node for each operation, with NumPy's broadcasting.

use std::rc::Rc;

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Dim, Scalar};

use crate::{Elementwise, Graph, NodeId, Result};

/// A formula whose nodes are yet to be added.
#[derive(Clone)]
pub enum Term {
    /// A tensor.
    Node(NodeId),
    /// A constant with a type of its own.
    Scalar(Scalar),
    /// A number that takes the type of the other operand.
    Number(f64),
    /// A symbolic size that takes the type of the other operand.
    Size(Dim),
    /// A function of other formulas.
    Map(Elementwise, Rc<[Term]>),
}

/// Starts a formula.
pub fn t(x: impl Into<Term>) -> Term {
    x.into()
}

macro_rules! conversions {
    ($($variant:ident $from:ty),*) => {$(
        impl From<$from> for Term {
            fn from(x: $from) -> Self {
                Self::$variant(x.to_owned())
            }
        }
    )*};
}

conversions!(Node NodeId, Scalar Scalar, Number f64, Size Dim, Size &Dim);

impl From<&Term> for Term {
    fn from(term: &Term) -> Self {
        term.clone()
    }
}

impl Term {
    /// Applies a unary function.
    pub fn map(&self, function: impl Into<Elementwise>) -> Term {
        Term::Map(function.into(), [self.clone()].into())
    }

    /// Applies a binary function to this term and `other`.
    pub fn with(&self, function: impl Into<Elementwise>, other: impl Into<Term>) -> Term {
        Term::Map(function.into(), [self.clone(), other.into()].into())
    }

    /// Casts this term to `dtype`.
    pub fn cast(&self, dtype: DType) -> Term {
        self.map(Elementwise::Cast(dtype))
    }

    /// `then` where this is true, else `otherwise`.
    pub fn select(&self, then: impl Into<Term>, otherwise: impl Into<Term>) -> Term {
        Term::Map(Elementwise::Select, [self.clone(), then.into(), otherwise.into()].into())
    }

    /// The elementwise minimum.
    pub fn min(&self, other: impl Into<Term>) -> Term {
        self.with(Binary::Min, other)
    }

    /// The elementwise maximum.
    pub fn max(&self, other: impl Into<Term>) -> Term {
        self.with(Binary::Max, other)
    }

    /// `self == other`.
    pub fn equals(&self, other: impl Into<Term>) -> Term {
        self.with(Compare::Eq, other)
    }

    /// `self != other`.
    pub fn differs(&self, other: impl Into<Term>) -> Term {
        self.with(Compare::Ne, other)
    }

    /// `self < other`.
    pub fn lt(&self, other: impl Into<Term>) -> Term {
        self.with(Compare::Lt, other)
    }

    /// `self <= other`.
    pub fn le(&self, other: impl Into<Term>) -> Term {
        self.with(Compare::Le, other)
    }

    /// `self > other`.
    pub fn gt(&self, other: impl Into<Term>) -> Term {
        other.into().lt(self)
    }

    /// `self >= other`.
    pub fn ge(&self, other: impl Into<Term>) -> Term {
        other.into().le(self)
    }

    /// Adds this formula's nodes to `g`. A number with no tensor as its other operand has the type
    /// `context`.
    pub fn add_to(&self, g: &mut Graph, context: DType) -> Result<NodeId> {
        Ok(match self {
            Term::Node(id) => *id,
            Term::Scalar(value) => g.scalar(*value),
            Term::Number(value) => g.scalar(Scalar::float(context, *value)),
            Term::Size(size) => {
                let size = g.dim(size)?;
                g.cast(size, context)?
            }
            Term::Map(function, operands) => {
                let mut args = vec![NodeId::new(0); operands.len()];
                let (mut dtype, first) = (context, usize::from(*function == Elementwise::Select));
                for untyped in [false, true] {
                    for (position, operand) in operands.iter().enumerate() {
                        if matches!(operand, Term::Number(_) | Term::Size(_)) == untyped {
                            args[position] = operand.add_to(g, dtype)?;
                            dtype = if position < first { dtype } else { g.dtype(args[position]) };
                        }
                    }
                }
                g.map(*function, &args)?
            }
        })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Term>> std::ops::$name<T> for Term {
            type Output = Term;

            fn $method(self, other: T) -> Term {
                self.with(Binary::$op, other)
            }
        }

        impl<T: Into<Term>> std::ops::$name<T> for &Term {
            type Output = Term;

            fn $method(self, other: T) -> Term {
                self.with(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

impl std::ops::Neg for Term {
    type Output = Term;

    fn neg(self) -> Term {
        self.map(Unary::Neg)
    }
}

impl std::ops::Not for Term {
    type Output = Term;

    fn not(self) -> Term {
        self.map(Unary::Not)
    }
}
