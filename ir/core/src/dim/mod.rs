//! Symbolic integers: sizes, and the indices that run over them.
//!
//! A [`Dim`] is a polynomial in normal form, so sums and products that are equal compare equal.
//! `a % b` is kept as `a - b * (a / b)`. An index that one reshape splits and another joins then
//! cancels by plain algebra. What needs to know about ranges is in [`Facts`].

mod cond;
mod divide;
mod facts;
mod print;
mod prove;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

pub use cond::Cond;
pub use facts::{Facts, Symbol};
pub use print::{Named, Names};

use crate::id;

id!(
    /// A size that is known only at run time. In a graph its id is stable, and [`Facts::position`] says
    /// when it is bound. In a program the ids are the positions.
    Sym
);
id!(
    /// A variable that runs from 0 up to an extent.
    Index
);

/// An integer expression. Arithmetic that leaves `i64` gives a value that fails to evaluate.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Repr {
    Const(i64),
    /// Sorted by factors, with no zero coefficient and at least one factor somewhere.
    Sum(Arc<[Term]>),
    Undefined,
}

/// A coefficient times a product of atoms.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    /// Sorted, and repeated for powers. Empty for the constant term.
    pub factors: Arc<[Atom]>,
    /// Never zero.
    pub coefficient: i64,
}

/// An indivisible factor of a polynomial term.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Atom {
    /// A run-time size.
    Sym(Sym),
    /// A loop variable.
    Index(Index),
    /// The quotient, rounded down. Undefined for a divisor of 0.
    Div(Dim, Dim),
    /// The minimum of two dims.
    Min(Dim, Dim),
    /// The maximum of two dims.
    Max(Dim, Dim),
    /// The first if the condition holds, else the second.
    Select(Cond, Dim, Dim),
}

// `Dim` itself has no order: `Ord::min` would shadow `Dim::min` and compare syntax.
impl Ord for Atom {
    fn cmp(&self, other: &Self) -> Ordering {
        type Key<'a> = (u8, usize, Option<&'a Cond>, Option<(&'a Repr, &'a Repr)>);
        fn key(atom: &Atom) -> Key<'_> {
            match atom {
                Atom::Sym(sym) => (0, sym.get(), None, None),
                Atom::Index(index) => (1, index.get(), None, None),
                Atom::Div(a, b) => (2, 0, None, Some((&a.0, &b.0))),
                Atom::Min(a, b) => (3, 0, None, Some((&a.0, &b.0))),
                Atom::Max(a, b) => (4, 0, None, Some((&a.0, &b.0))),
                Atom::Select(cond, a, b) => (5, 0, Some(cond), Some((&a.0, &b.0))),
            }
        }
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Atom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The values of the variables, by number.
#[derive(Clone, Copy, Default)]
pub struct Env<'a> {
    /// Indexed by [`Sym`].
    pub syms: &'a [i64],
    /// Indexed by [`Index`].
    pub indices: &'a [i64],
}

impl<'a> Env<'a> {
    /// Values for the symbols alone.
    pub fn new(syms: &'a [i64]) -> Self {
        Self { syms, indices: &[] }
    }
}

impl Atom {
    /// Calls `visit` on this atom and on every atom within it.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        visit(self);
        if let Atom::Select(cond, ..) = self {
            cond.visit(visit);
        }
        if let Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) | Atom::Select(_, a, b) = self {
            a.visit(visit);
            b.visit(visit);
        }
    }

    /// Whether this atom is an index or depends on one.
    pub fn has_indices(&self) -> bool {
        let mut found = false;
        self.visit(&mut |inner| found |= matches!(inner, Atom::Index(_)));
        found
    }

    /// Rebuilds the atom with `map` applied to its operands.
    fn map_parts(&self, map: &mut dyn FnMut(&Dim) -> Dim) -> Dim {
        match self {
            Atom::Sym(_) | Atom::Index(_) => self.clone().into(),
            Atom::Div(a, b) => map(a).floor_div(map(b)),
            Atom::Min(a, b) => map(a).min(map(b)),
            Atom::Max(a, b) => map(a).max(map(b)),
            Atom::Select(cond, a, b) => Dim::select(cond.map(map), map(a), map(b)),
        }
    }

    fn eval(&self, env: Env<'_>) -> Option<i64> {
        match self {
            Atom::Sym(sym) => env.syms.get(sym.get()).copied(),
            Atom::Index(index) => env.indices.get(index.get()).copied(),
            Atom::Div(a, b) => divide::floor(a.eval(env)?, b.eval(env)?),
            Atom::Min(a, b) => Some(a.eval(env)?.min(b.eval(env)?)),
            Atom::Max(a, b) => Some(a.eval(env)?.max(b.eval(env)?)),
            Atom::Select(cond, a, b) => if cond.eval(env)? { a } else { b }.eval(env),
        }
    }
}

impl Dim {
    /// 0.
    pub const ZERO: Self = Self(Repr::Const(0));
    /// 1.
    pub const ONE: Self = Self(Repr::Const(1));
    const UNDEFINED: Self = Self(Repr::Undefined);

    /// Beyond this many terms a product is undefined, so that no input can exhaust memory.
    const MAX_TERMS: usize = 4096;

    fn from_terms(mut terms: Vec<Term>) -> Self {
        // The sort merges runs, so the sum of two dims takes linear time.
        terms.sort_by(|a, b| a.factors.cmp(&b.factors));
        let mut overflows = false;
        terms.dedup_by(|term, last| {
            let is_like = last.factors == term.factors;
            if is_like {
                let (total, wraps) = last.coefficient.overflowing_add(term.coefficient);
                (last.coefficient, overflows) = (total, overflows | wraps);
            }
            is_like
        });
        terms.retain(|term| term.coefficient != 0);
        if overflows { Self::UNDEFINED } else { Self::from_sorted(terms) }
    }

    /// From terms that are in normal form already.
    fn from_sorted(terms: Vec<Term>) -> Self {
        match terms.as_slice() {
            [] => Self::ZERO,
            [only] if only.factors.is_empty() => only.coefficient.into(),
            _ => Self(Repr::Sum(terms.into())),
        }
    }

    /// The terms that have factors.
    pub fn terms(&self) -> &[Term] {
        match &self.0 {
            Repr::Sum(terms) => &terms[usize::from(terms[0].factors.is_empty())..],
            _ => &[],
        }
    }

    /// The term without factors.
    pub fn offset(&self) -> i64 {
        match &self.0 {
            Repr::Const(value) => *value,
            Repr::Sum(terms) if terms[0].factors.is_empty() => terms[0].coefficient,
            _ => 0,
        }
    }

    /// The terms, with the constant one unless it is 0.
    fn all_terms(&self) -> Cow<'_, [Term]> {
        match &self.0 {
            Repr::Sum(terms) => Cow::Borrowed(terms),
            Repr::Const(0) | Repr::Undefined => Cow::Borrowed(&[]),
            Repr::Const(value) => vec![Term::constant(*value)].into(),
        }
    }

    /// Whether constructing this dim overflowed or divided by zero.
    pub fn is_undefined(&self) -> bool {
        self.0 == Repr::Undefined
    }

    /// The value, if it has no variables.
    pub fn as_const(&self) -> Option<i64> {
        if let Repr::Const(value) = self.0 { Some(value) } else { None }
    }

    /// The atom, if this dim is exactly one atom.
    pub fn as_atom(&self) -> Option<&Atom> {
        match (self.terms(), self.offset()) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// The symbol, if this dim is exactly one symbol.
    pub fn as_sym(&self) -> Option<Sym> {
        if let Atom::Sym(sym) = self.as_atom()? { Some(*sym) } else { None }
    }

    /// The index, if this dim is exactly one index.
    pub fn as_index(&self) -> Option<Index> {
        if let Atom::Index(index) = self.as_atom()? { Some(*index) } else { None }
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms().iter().flat_map(|term| term.factors.iter())
    }

    /// Calls `visit` on every atom, at any depth.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        self.atoms().for_each(|atom| atom.visit(visit));
    }

    /// Whether `test` holds for some atom, at any depth.
    pub fn mentions(&self, test: impl Fn(&Atom) -> bool) -> bool {
        let mut found = false;
        self.visit(&mut |atom| found |= test(atom));
        found
    }

    /// Whether this dim depends on `index`.
    pub fn has_index(&self, index: Index) -> bool {
        self.mentions(|atom| *atom == Atom::Index(index))
    }

    /// Whether this dim depends on any index.
    pub fn has_indices(&self) -> bool {
        self.atoms().any(Atom::has_indices)
    }

    /// The size of the expression, in atoms.
    pub fn size(&self) -> usize {
        let mut size = 0;
        self.visit(&mut |_| size += 1);
        size
    }

    /// One more than the greatest id of its symbols: the length of a table that can evaluate it.
    pub fn syms_needed(&self) -> usize {
        let mut count = 0;
        self.visit(&mut |atom| {
            if let Atom::Sym(sym) = atom {
                count = count.max(sym.get() + 1);
            }
        });
        count
    }

    /// The value. `None` on overflow, division by zero or an unbound variable.
    pub fn eval(&self, env: Env<'_>) -> Option<i64> {
        if self.is_undefined() {
            return None;
        }
        let total = self.terms().iter().try_fold(i128::from(self.offset()), |sum, term| {
            let product = term.factors.iter().try_fold(i128::from(term.coefficient), |p, atom| {
                p.checked_mul(atom.eval(env)?.into())
            });
            sum.checked_add(product?)
        });
        total?.try_into().ok()
    }

    /// The polynomial with each of its own atoms replaced.
    fn map_atoms(&self, mut map: impl FnMut(&Atom) -> Dim) -> Dim {
        if let Some(atom) = self.as_atom() {
            return map(atom);
        }
        let mapped: Vec<Dim> = self.atoms().map(map).collect();
        if self.atoms().zip(&mapped).all(|(atom, dim)| dim.as_atom() == Some(atom)) {
            return self.clone();
        }
        let mut mapped = mapped.into_iter();
        let product = |term: &Term| {
            mapped.by_ref().take(term.factors.len()).product::<Dim>() * term.coefficient
        };
        self.terms().iter().map(product).chain([self.offset().into()]).sum()
    }

    /// Replaces atoms at any depth, all at once, where `replace` gives a value.
    pub fn substitute(&self, replace: &dyn Fn(&Atom) -> Option<Dim>) -> Dim {
        self.map_atoms(|atom| {
            replace(atom).unwrap_or_else(|| atom.map_parts(&mut |part| part.substitute(replace)))
        })
    }

    /// Replaces index `n` with `values[n]`, for each that is given.
    pub fn at(&self, values: &[Dim]) -> Dim {
        self.substitute(&|atom| match atom {
            Atom::Index(index) => values.get(index.get()).cloned(),
            _ => None,
        })
    }

    /// Replaces one index.
    pub fn with(&self, index: Index, value: &Dim) -> Dim {
        self.substitute(&|atom| (*atom == Atom::Index(index)).then(|| value.clone()))
    }

    /// `(slope, rest)` with `self == slope * atom + rest`, if no term has `atom` twice.
    /// Either may still hold `atom` within other atoms.
    fn split(&self, atom: &Atom) -> Option<(Dim, Dim)> {
        let (mut slope, rest): (Vec<_>, Vec<_>) =
            self.all_terms().iter().cloned().partition(|term| term.factors.contains(atom));
        for term in &mut slope {
            let before = term.factors.len();
            term.factors = term.factors.iter().filter(|factor| *factor != atom).cloned().collect();
            if before - term.factors.len() > 1 {
                return None;
            }
        }
        (!self.is_undefined()).then(|| (Self::from_terms(slope), Self::from_sorted(rest)))
    }

    /// `(slope, rest)` with `self == slope * index + rest`, where neither depends on `index`.
    pub fn linear_in(&self, index: Index) -> Option<(Dim, Dim)> {
        let (slope, rest) = self.split(&Atom::Index(index))?;
        (!slope.has_index(index) && !rest.has_index(index)).then_some((slope, rest))
    }

    /// The minimum of this dim and `other`.
    pub fn min(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Ordering::Less, i64::MAX, Atom::Min)
    }

    /// The maximum of this dim and `other`.
    pub fn max(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Ordering::Greater, i64::MIN, Atom::Max)
    }

    fn extreme(&self, other: Dim, wins: Ordering, loser: i64, make: fn(Dim, Dim) -> Atom) -> Dim {
        if self.is_undefined() || other.is_undefined() {
            Self::UNDEFINED
        } else if self.terms() == other.terms() {
            if self.offset().cmp(&other.offset()) == wins { self.clone() } else { other }
        } else if *self == loser {
            other
        } else if other == loser {
            self.clone()
        } else if self.0 > other.0 {
            make(self.clone(), other).into()
        } else {
            make(other, self.clone()).into()
        }
    }

    /// `then` if `cond` holds, else `otherwise`. Only that one is evaluated.
    pub fn select(cond: Cond, then: impl Into<Dim>, otherwise: impl Into<Dim>) -> Dim {
        let (then, otherwise) = (then.into(), otherwise.into());
        match (cond.as_const(), cond) {
            (Some(true), _) => then,
            (Some(false), _) => otherwise,
            _ if then == otherwise => then,
            // Where the two are equal it does not matter which is taken.
            (_, cond) if cond == then.equals(&otherwise) => otherwise,
            (_, Cond::NonZero(dim)) => Self::select(Cond::Zero(dim), otherwise, then),
            (_, cond) => Atom::Select(cond, then, otherwise).into(),
        }
    }

    /// Applies `min(a, b) + max(a + c, b + c) == a + b + c` to its terms. So the two parts of an axis
    /// that is cut at a clamped position add up to the axis again.
    pub fn with_clamps_cancelled(&self) -> Dim {
        let cancel = |low: &Term, high: &Term| match (&low.factors[..], &high.factors[..]) {
            ([Atom::Min(a, b)], [Atom::Max(p, q)]) if low.coefficient == high.coefficient => {
                let (p, _) = [(p, q), (q, p)].into_iter().find(|&(p, q)| p - q == a - b)?;
                Some(self - low.clone() - high.clone() + (b + p) * low.coefficient)
            }
            _ => None,
        };
        let terms = self.terms();
        let mut minima = terms.iter().filter(|term| matches!(term.factors[..], [Atom::Min(..)]));
        let cancelled = minima.find_map(|low| terms.iter().find_map(|high| cancel(low, high)));
        match cancelled {
            Some(dim) if !dim.is_undefined() && dim.size() < self.size() => {
                dim.with_clamps_cancelled()
            }
            _ => self.clone(),
        }
    }

    /// This operand of a min or a max with the constant `limit`, without a clamp of its own that
    /// `limit` makes needless: `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`.
    fn without_inner_clamp(&self, limit: &Dim, is_min: bool) -> Dim {
        let needless = || {
            let [Term { factors, coefficient: 1 }] = self.terms() else { return None };
            let (([Atom::Min(x, inner)], true) | ([Atom::Max(x, inner)], false)) =
                (&factors[..], is_min)
            else {
                return None;
            };
            let (inner, limit) = (inner.as_const()?.checked_add(self.offset())?, limit.as_const()?);
            let is_covered = if is_min { inner >= limit } else { inner <= limit };
            Some(x + self.offset()).filter(|shifted| is_covered && !shifted.is_undefined())
        };
        needless().unwrap_or_else(|| self.clone())
    }

    /// `self + other * factor`.
    fn plus_times(&self, other: &Dim, factor: i64) -> Dim {
        let scaled = |term: &Term| {
            Some(Term {
                factors: term.factors.clone(),
                coefficient: term.coefficient.checked_mul(factor)?,
            })
        };
        match (&self.0, &other.0) {
            (Repr::Undefined, _) | (_, Repr::Undefined) => Self::UNDEFINED,
            (&Repr::Const(a), &Repr::Const(b)) => {
                i64::try_from(i128::from(a) + i128::from(b) * i128::from(factor)).ok().into()
            }
            (Repr::Const(0), _) if factor == 1 => other.clone(),
            (_, Repr::Const(0)) => self.clone(),
            _ => {
                let mut terms = Vec::with_capacity(self.terms().len() + other.terms().len() + 2);
                for (dim, is_scaled) in [(self, false), (other, true)] {
                    let constant = (dim.offset() != 0).then(|| Term::constant(dim.offset()));
                    for term in constant.iter().chain(dim.terms()) {
                        let Some(term) =
                            (if is_scaled { scaled(term) } else { Some(term.clone()) })
                        else {
                            return Self::UNDEFINED;
                        };
                        terms.push(term);
                    }
                }
                Self::from_terms(terms)
            }
        }
    }

    fn plus(&self, other: &Dim) -> Dim {
        self.plus_times(other, 1)
    }

    fn minus(&self, other: &Dim) -> Dim {
        self.plus_times(other, -1)
    }

    fn times(&self, other: &Dim) -> Dim {
        match (&self.0, &other.0) {
            (Repr::Undefined, _) | (_, Repr::Undefined) => Self::UNDEFINED,
            (&Repr::Const(factor), _) => Self::ZERO.plus_times(other, factor),
            (_, &Repr::Const(factor)) => Self::ZERO.plus_times(self, factor),
            _ if self.terms().len() * other.terms().len() > Self::MAX_TERMS => Self::UNDEFINED,
            _ => {
                let (left, right) = (self.all_terms(), other.all_terms());
                let products = left.iter().flat_map(|a| right.iter().map(move |b| a.times(b)));
                products.collect::<Option<_>>().map_or(Self::UNDEFINED, Self::from_terms)
            }
        }
    }
}

impl Term {
    fn constant(coefficient: i64) -> Self {
        Self { factors: Arc::default(), coefficient }
    }

    fn times(&self, other: &Term) -> Option<Term> {
        let factors = match (&self.factors, &other.factors) {
            (none, all) | (all, none) if none.is_empty() => all.clone(),
            (a, b) => {
                let mut both = [&a[..], &b[..]].concat();
                both.sort();
                both.into()
            }
        };
        Some(Term { factors, coefficient: self.coefficient.checked_mul(other.coefficient)? })
    }
}

macro_rules! conversions {
    ($($from:ty => |$x:ident| $dim:expr,)*) => {$(
        impl From<$from> for Dim {
            fn from($x: $from) -> Dim {
                $dim
            }
        }
    )*};
}

conversions! {
    i64 => |value| Dim(Repr::Const(value)),
    i32 => |value| i64::from(value).into(),
    usize => |value| i64::try_from(value).ok().into(),
    Option<i64> => |value| value.map_or(Dim::UNDEFINED, Dim::from),
    &Dim => |dim| dim.clone(),
    Sym => |sym| Atom::Sym(sym).into(),
    Index => |index| Atom::Index(index).into(),
    Atom => |atom| Dim(Repr::Sum([Term { factors: [atom].into(), coefficient: 1 }].into())),
    Term => |term| Dim::from_terms(vec![term]),
    Cond => |cond| Dim::select(cond, 1, 0),
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.0 == Repr::Const(*other)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $apply:ident,)*) => {$(
        impl<T: Into<Dim>> std::ops::$name<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$apply(&other.into())
            }
        }

        impl<T: Into<Dim>> std::ops::$name<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$apply(&other.into())
            }
        }
    )*};
}

operators! { Add add plus, Sub sub minus, Mul mul times, }

impl std::ops::Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self.times(&Dim::from(-1))
    }
}

impl std::ops::Neg for Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        -&self
    }
}

impl<T: Into<Dim>> std::iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(dims: I) -> Dim {
        let mut terms = Vec::new();
        for dim in dims.map(Into::into) {
            if dim.is_undefined() {
                return dim;
            }
            terms.extend_from_slice(&dim.all_terms());
        }
        Dim::from_terms(terms)
    }
}

impl<T: Into<Dim>> std::iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(dims: I) -> Dim {
        dims.fold(Dim::ONE, |product, dim| product * dim)
    }
}

/// The row-major position of `index` in `shape`.
pub fn flatten(index: &[Dim], shape: &[Dim]) -> Dim {
    index.iter().zip(shape).fold(Dim::ZERO, |position, (i, size)| position * size + i)
}

/// The index at a row-major `position`, which must lie within `shape`.
pub fn unflatten(position: &Dim, shape: &[Dim]) -> Vec<Dim> {
    let mut index = vec![Dim::ZERO; shape.len()];
    let (mut stride, mut quotient) = (Dim::ONE, position.clone());
    // The outermost axis that is not 1 needs no remainder, which saves a division.
    let outermost = shape.iter().position(|size| *size != 1);
    for (axis, size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
        stride = stride * size;
        // Nothing lies within an empty shape, so any index will do.
        let last = Some(axis) == outermost || *size == 0;
        let next = if last { Dim::ZERO } else { position.floor_div(&stride) };
        index[axis] = quotient - &next * size;
        quotient = next;
        if last {
            break;
        }
    }
    index
}
