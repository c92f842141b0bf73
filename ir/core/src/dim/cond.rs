//! Conditions on symbolic sizes: comparisons, conjunctions and disjunctions in normal form.

use std::cmp::Ordering;

use super::divide::gcd;
use super::{Atom, Dim, Env, Repr};

/// A condition in normal form. Build one with [`Dim::equals`], [`Dim::le`] and the other
/// comparisons.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Cond {
    /// The dim is 0.
    Zero(Dim),
    /// The dim is not 0.
    NonZero(Dim),
    /// The dim is at least 0.
    NonNegative(Dim),
    /// The conjunction of the parts.
    All(Vec<Cond>),
    /// The disjunction of the parts.
    Any(Vec<Cond>),
}

impl Ord for Cond {
    fn cmp(&self, other: &Self) -> Ordering {
        fn key(cond: &Cond) -> (u8, Option<&Repr>, &[Cond]) {
            match cond {
                Cond::Zero(dim) => (0, Some(&dim.0), &[]),
                Cond::NonZero(dim) => (1, Some(&dim.0), &[]),
                Cond::NonNegative(dim) => (2, Some(&dim.0), &[]),
                Cond::All(parts) => (3, None, parts),
                Cond::Any(parts) => (4, None, parts),
            }
        }
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Cond {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Dim {
    /// `self == other`.
    pub fn equals(&self, other: impl Into<Dim>) -> Cond {
        let other = other.into();
        match self.as_const().zip(other.as_const()) {
            Some((a, b)) => (a == b).into(),
            None => Cond::zero(self - other),
        }
    }

    /// `self != other`.
    pub fn differs(&self, other: impl Into<Dim>) -> Cond {
        !self.equals(other)
    }

    /// `self <= other`.
    pub fn le(&self, other: impl Into<Dim>) -> Cond {
        let other = other.into();
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => (a <= b).into(),
            (Some(i64::MIN), _) | (_, Some(i64::MAX)) => Cond::TRUE,
            _ => Cond::non_negative(other - self),
        }
    }

    /// `self < other`.
    pub fn lt(&self, other: impl Into<Dim>) -> Cond {
        !other.into().le(self)
    }

    /// `self >= other`.
    pub fn ge(&self, other: impl Into<Dim>) -> Cond {
        other.into().le(self)
    }

    /// `self > other`.
    pub fn gt(&self, other: impl Into<Dim>) -> Cond {
        !self.le(other)
    }

    /// `0 <= self < extent`.
    pub fn within(&self, extent: impl Into<Dim>) -> Cond {
        self.ge(0) & self.lt(extent)
    }

    fn content(&self) -> i64 {
        self.terms().iter().fold(0, |all, term| gcd(all, term.coefficient))
    }

    /// `test` applied to both values of a dim that chooses between two constants. This is how
    /// a bool that went through integer arithmetic becomes a condition again.
    fn by_cases(&self, test: fn(Dim) -> Cond) -> Option<Cond> {
        let [term] = self.terms() else { return None };
        let [Atom::Select(cond, a, b)] = &term.factors[..] else { return None };
        let case = |x: &Dim| test(Dim::from(x.as_const()) * term.coefficient + self.offset());
        Some(match (case(a).as_const()?, case(b).as_const()?) {
            (true, false) => cond.clone(),
            (false, true) => !cond.clone(),
            (both, _) => both.into(),
        })
    }
}

impl Cond {
    /// Always holds.
    pub const TRUE: Self = Self::All(Vec::new());
    /// Never holds.
    pub const FALSE: Self = Self::Any(Vec::new());

    fn zero(dim: Dim) -> Self {
        let Some(last) = dim.terms().last() else {
            return dim.as_const().map_or(Self::Zero(dim), |value| (value == 0).into());
        };
        let divisor = dim.content() * last.coefficient.signum();
        if dim.offset().wrapping_rem(divisor) != 0 {
            return Self::FALSE;
        }
        dim.by_cases(Self::zero).unwrap_or_else(|| Self::Zero(dim.floor_div(divisor)))
    }

    pub(super) fn non_negative(dim: Dim) -> Self {
        if dim.terms().is_empty() {
            return dim.as_const().map_or(Self::NonNegative(dim), |value| (value >= 0).into());
        }
        let reduced = || Self::NonNegative(dim.floor_div(dim.content()));
        dim.by_cases(Self::non_negative).unwrap_or_else(reduced)
    }

    /// The conjunction of `parts`.
    pub fn all(parts: impl IntoIterator<Item = Cond>) -> Self {
        Self::join(true, parts)
    }

    /// The disjunction of `parts`.
    pub fn any(parts: impl IntoIterator<Item = Cond>) -> Self {
        Self::join(false, parts)
    }

    fn join(all: bool, parts: impl IntoIterator<Item = Cond>) -> Self {
        let mut flat = Vec::new();
        for part in parts {
            match (part, all) {
                (Self::All(inner), true) | (Self::Any(inner), false) => flat.extend(inner),
                (part, _) if part.as_const() == Some(!all) => return part,
                (part, _) => flat.push(part),
            }
        }
        flat.sort();
        flat.dedup();
        match flat.len() {
            1 => flat.remove(0),
            _ if all => Self::All(flat),
            _ => Self::Any(flat),
        }
    }

    /// The answer, if it does not depend on any variable.
    pub fn as_const(&self) -> Option<bool> {
        match self {
            Self::All(parts) if parts.is_empty() => Some(true),
            Self::Any(parts) if parts.is_empty() => Some(false),
            _ => None,
        }
    }

    /// Evaluates the condition. `None` if the answer depends on a dim that is undefined.
    pub fn eval(&self, env: Env<'_>) -> Option<bool> {
        // Normal form reorders the parts, so a part that decides the result wins over an undefined
        // one.
        let decided_by = |parts: &[Cond], decisive: bool| {
            let mut answers = parts.iter().map(|part| part.eval(env));
            if answers.clone().any(|answer| answer == Some(decisive)) {
                return Some(decisive);
            }
            answers.all(|answer| answer.is_some()).then_some(!decisive)
        };
        match self {
            Self::Zero(dim) => Some(dim.eval(env)? == 0),
            Self::NonZero(dim) => Some(dim.eval(env)? != 0),
            Self::NonNegative(dim) => Some(dim.eval(env)? >= 0),
            Self::All(parts) => decided_by(parts, false),
            Self::Any(parts) => decided_by(parts, true),
        }
    }

    /// Rebuilds the condition with `map` applied to each of its dims.
    pub fn map(&self, map: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        match self {
            Self::Zero(dim) => Self::zero(map(dim)),
            Self::NonZero(dim) => !Self::zero(map(dim)),
            Self::NonNegative(dim) => Self::non_negative(map(dim)),
            Self::All(parts) => Self::all(parts.iter().map(|part| part.map(map))),
            Self::Any(parts) => Self::any(parts.iter().map(|part| part.map(map))),
        }
    }

    /// Calls `visit` on every atom, at any depth.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        match self {
            Self::Zero(dim) | Self::NonZero(dim) | Self::NonNegative(dim) => dim.visit(visit),
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.visit(visit)),
        }
    }

    /// One more than the greatest id of its symbols: the length of a table that can evaluate it.
    pub fn syms_needed(&self) -> usize {
        Dim::from(self.clone()).syms_needed()
    }
}

impl From<bool> for Cond {
    fn from(holds: bool) -> Self {
        if holds { Self::TRUE } else { Self::FALSE }
    }
}

impl std::ops::Not for Cond {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Zero(dim) => Self::NonZero(dim),
            Self::NonZero(dim) => Self::Zero(dim),
            Self::NonNegative(dim) => Self::non_negative(Dim::from(-1) - dim),
            Self::All(parts) => Self::any(parts.into_iter().map(Self::not)),
            Self::Any(parts) => Self::all(parts.into_iter().map(Self::not)),
        }
    }
}

impl std::ops::BitAnd for Cond {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self::all([self, other])
    }
}

impl std::ops::BitOr for Cond {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::any([self, other])
    }
}
