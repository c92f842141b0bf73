//! The builder's symbolic sizes and indices, and conditions on them.

use std::ops;

use anyshape_core::{self as ir, Cond};

use super::state::ScopeId;

/// An integer that may be known only in a call: a size, or an index within a `compute`.
///
/// `/` and `%` round down, as Python's `//` and `%` do.
#[derive(Clone, Debug)]
pub struct Dim {
    pub(super) inner: ir::Dim,
    /// The scopes that define its symbols. It is valid while all of them are open.
    pub(super) scopes: Vec<ScopeId>,
}

/// A condition on [`Dim`]s. Join them with `&`, `|` and `!`.
#[derive(Clone, Debug)]
pub struct Condition {
    pub(super) inner: Cond,
    scopes: Vec<ScopeId>,
}

fn union(ours: &[ScopeId], theirs: &[ScopeId]) -> Vec<ScopeId> {
    ours.iter().chain(theirs.iter().filter(|scope| !ours.contains(scope))).copied().collect()
}

macro_rules! pairwise {
    ($result:ident: $($(#[$doc:meta])* $name:ident = $inner:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, other: impl Into<Dim>) -> $result {
            let Dim { inner, scopes } = other.into();
            $result { inner: self.inner.$inner(inner), scopes: union(&self.scopes, &scopes) }
        }
    )*};
}

impl Dim {
    pub(super) fn of_scope(scope: ScopeId, inner: ir::Dim) -> Self {
        Self { scopes: inner.as_const().is_none().then_some(scope).into_iter().collect(), inner }
    }

    /// The value, if it is the same in every call.
    pub fn as_fixed(&self) -> Option<i64> {
        self.inner.as_const()
    }

    pairwise! { Dim:
        /// The smaller.
        min = min;
        /// The larger.
        max = max;
        /// The quotient, rounded up.
        div_ceil = ceil_div;
    }

    pairwise! { Condition:
        /// `self == other`.
        eq = equals;
        /// `self != other`.
        ne = differs;
        /// `self < other`.
        lt = lt;
        /// `self <= other`.
        le = le;
        /// `self > other`.
        gt = gt;
        /// `self >= other`.
        ge = ge;
        /// `0 <= self < other`: whether this is an index into an axis of that size.
        within = within;
    }
}

impl Condition {
    /// 1 if it holds, else 0.
    pub(super) fn as_dim(&self) -> Dim {
        Dim { inner: self.inner.clone().into(), scopes: self.scopes.clone() }
    }
}

macro_rules! integers {
    ($($from:ty),*) => {$(
        impl From<$from> for Dim {
            fn from(value: $from) -> Self {
                Self { inner: i64::try_from(value).ok().into(), scopes: Vec::new() }
            }
        }
    )*};
}

integers!(i32, i64, isize, usize);

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident $inner:path,)*) => {$(
        impl<T: Into<Dim>> ops::$name<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                let Dim { inner, scopes } = other.into();
                Dim { inner: $inner(&self.inner, inner), scopes: union(&self.scopes, &scopes) }
            }
        }

        impl<T: Into<Dim>> ops::$name<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                (&self).$method(other)
            }
        }

        arithmetic!(@ $name $method Dim);
        arithmetic!(@ $name $method &Dim);
    )*};
    (@ $name:ident $method:ident $right:ty) => {
        impl ops::$name<$right> for i32 {
            type Output = Dim;

            fn $method(self, other: $right) -> Dim {
                Dim::from(self).$method(other)
            }
        }
    };
}

arithmetic! {
    Add add ops::Add::add,
    Sub sub ops::Sub::sub,
    Mul mul ops::Mul::mul,
    Div div ir::Dim::floor_div,
    Rem rem ir::Dim::modulo,
}

impl ops::Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self * -1
    }
}

impl ops::Neg for Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        -&self
    }
}

impl ops::BitAnd for Condition {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self { inner: self.inner & other.inner, scopes: union(&self.scopes, &other.scopes) }
    }
}

impl ops::BitOr for Condition {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        !(!self & !other)
    }
}

impl ops::Not for Condition {
    type Output = Self;

    fn not(self) -> Self {
        Self { inner: !self.inner, ..self }
    }
}
