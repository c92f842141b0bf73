//! Index arithmetic that separates loop-invariant terms, for a loop along one axis such as a
//! matmul's inner axis.
//!
//! A dim's normal form mixes the terms that the loop changes with those that it does not. Summed
//! separately, the changing terms are shared by all of a thread's rows, and the invariant ones are
//! hoisted out of the loop.

use anyshape_core::dim::{Atom, Term};
use anyshape_core::{Cond, DType, Dim};
use anyshape_loops::Val;

use crate::scope::Scope;

pub struct LoopIndex<'a, 'k> {
    scope: &'a Scope<'k>,
    /// The place along the loop's axis.
    place: &'a Dim,
}

impl<'a, 'k> LoopIndex<'a, 'k> {
    pub fn new(scope: &'a Scope<'k>, place: &'a Dim) -> Self {
        Self { scope, place }
    }

    /// The value of `dim`, like [`Scope::int`], with the invariant terms summed separately.
    pub fn int(&self, dim: &Dim) -> Val<'k> {
        let moves = |term: &Dim| {
            term.mentions(|atom| matches!(atom, Atom::Index(index) if self.place.has_index(*index)))
        };
        let moving: Dim =
            dim.terms().iter().map(|term| Dim::from(Term::clone(term))).filter(moves).sum();
        self.scope.int(&(dim - &moving)) + self.scope.int(&moving)
    }

    /// The value of `cond`, like [`Scope::flag`]. One unsigned comparison tests both ends of a
    /// range.
    pub fn flag(&self, cond: &Cond) -> Val<'k> {
        let mut rest =
            if let Cond::All(parts) = cond { parts.to_vec() } else { vec![cond.clone()] };
        let mut all = self.scope.builder().constant(true);
        while let Some(part) = rest.pop() {
            let Cond::NonNegative(from_start) = &part else {
                all = all & self.scope.flag(&part);
                continue;
            };
            let length = |other: &Cond| match other {
                Cond::NonNegative(to_end) => {
                    Some(from_start + to_end + 1).filter(|it| !it.has_indices())
                }
                _ => None,
            };
            all = all
                & match rest.iter().enumerate().find_map(|(n, other)| Some((n, length(other)?))) {
                    Some((other, length)) => {
                        rest.swap_remove(other);
                        let [at, end] = [self.int(from_start), self.scope.int(&length.max(0))];
                        at.bitcast(DType::U64).lt(end.bitcast(DType::U64))
                    }
                    None => self.int(from_start).ge(0),
                };
        }
        all
    }
}
