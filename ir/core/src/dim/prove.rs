//! Proves inequalities between dims. It is sound and far from complete.
//!
//! Intervals settle most questions. Otherwise atoms are replaced, one at a time, by the bound
//! that can only make the claim harder: `b * seq + s < batch * seq` becomes true of the greatest
//! `s`, and then of the greatest `b`.

use super::{Atom, Cond, Dim, Facts};

/// Far beyond `i64`, and safe to add to itself.
const INFINITE: i128 = 1 << 120;

/// The most steps of one proof. The proofs that real models need take under twenty.
const FUEL: u32 = 96;

type Range = (i128, i128);

fn product((a, b): Range, (c, d): Range) -> Range {
    let corners = [a.saturating_mul(c), a.saturating_mul(d), b.saturating_mul(c)];
    let last = b.saturating_mul(d);
    widen((corners.into_iter().fold(last, i128::min), corners.into_iter().fold(last, i128::max)))
}

/// Widens an interval's end to infinity once it is too large to compute with exactly.
fn widen((low, high): Range) -> Range {
    const LARGE: i128 = 1 << 64;
    let low = if low < -LARGE { -INFINITE } else { low.min(LARGE) };
    (low, if high > LARGE { INFINITE } else { high.max(-LARGE) })
}

impl Facts {
    /// The least and greatest values that intervals allow. An open end is far beyond `i64`.
    pub fn range(&self, dim: &Dim) -> (i128, i128) {
        if dim.is_undefined() {
            return (-INFINITE, INFINITE);
        }
        dim.terms().iter().fold((dim.offset().into(), dim.offset().into()), |sum, term| {
            let factors = term.factors.iter().map(|atom| self.atom_range(atom));
            let term = factors.fold((term.coefficient.into(), term.coefficient.into()), product);
            widen((sum.0 + term.0, sum.1 + term.1))
        })
    }

    fn atom_range(&self, atom: &Atom) -> Range {
        let both = |a, b, low: fn(i128, i128) -> i128, high: fn(i128, i128) -> i128| {
            let (a, b): (Range, Range) = (self.range(a), self.range(b));
            (low(a.0, b.0), high(a.1, b.1))
        };
        match atom {
            Atom::Sym(sym) => self.symbols.get(sym.get()).map_or((-INFINITE, INFINITE), |symbol| {
                (symbol.min.map_or(-INFINITE, i128::from), symbol.max.map_or(INFINITE, i128::from))
            }),
            Atom::Index(index) => {
                let extent = self.extents.get(index.get());
                widen((0, extent.map_or(INFINITE, |extent| (self.range(extent).1 - 1).max(0))))
            }
            Atom::Div(a, b) => match (self.range(a), self.range(b)) {
                // Where a quotient has a value, its divisor is not 0.
                ((low, high), (least @ 0.., most)) => {
                    let (least, most) = (least.max(1), most.max(1));
                    let over = |x: i128, by| if x.abs() == INFINITE { x } else { x.div_euclid(by) };
                    (over(low, least).min(over(low, most)), over(high, least).max(over(high, most)))
                }
                _ => (-INFINITE, INFINITE),
            },
            Atom::Min(a, b) => both(a, b, i128::min, i128::min),
            Atom::Max(a, b) => both(a, b, i128::max, i128::max),
            Atom::Select(_, a, b) => both(a, b, i128::min, i128::max),
        }
    }

    /// Whether `cond`, as it is written, can be shown to hold.
    pub(super) fn holds(&self, cond: &Cond) -> bool {
        let non_negative = |dim: Dim| Proof { facts: self, fuel: FUEL }.non_negative(&dim, 2);
        self.assumed.contains(cond)
            || match cond {
                Cond::NonNegative(dim) => non_negative(dim.clone()),
                Cond::Zero(dim) => non_negative(dim.clone()) && non_negative(-dim),
                Cond::NonZero(dim) => non_negative(dim - 1) || non_negative(-dim - 1),
                Cond::All(parts) => parts.iter().all(|part| self.is_proved(part)),
                Cond::Any(parts) => {
                    let implies = |known: &Cond| matches!(known, Cond::Any(fewer) if fewer.iter().all(|c| parts.contains(c)));
                    parts.iter().any(|part| self.is_proved(part))
                        || self.assumed.iter().any(implies)
                }
            }
    }
}

struct Proof<'a> {
    facts: &'a Facts,
    fuel: u32,
}

impl Proof<'_> {
    /// Shows `dim >= 0`, with the help of at most `hints` assumptions.
    fn non_negative(&mut self, dim: &Dim, hints: u8) -> bool {
        let (low, high) = self.facts.range(dim);
        if low >= 0 || high < 0 || self.fuel == 0 || dim.is_undefined() {
            return low >= 0;
        }
        self.fuel -= 1;
        self.by_assumption(dim, hints) || self.by_elimination(dim, hints)
    }

    fn by_assumption(&mut self, dim: &Dim, hints: u8) -> bool {
        let facts = self.facts;
        hints > 0
            && facts.assumed.iter().any(|cond| {
                // Subtract a positive multiple that cancels its last term.
                let Cond::NonNegative(known) = cond else { return false };
                let Some(last) = known.terms().last() else { return false };
                let multiple = dim.terms().iter().find_map(|term| term.over(last));
                multiple.map(Dim::from).is_some_and(|multiple| {
                    // A condition on later symbols may not have been checked yet where `dim` is used.
                    (facts.binds_needed(known) <= facts.binds_needed(dim) || known.has_indices())
                        && facts.range(&multiple).0 >= 0
                        && self.non_negative(&(dim - known * multiple), hints - 1)
                })
            })
    }

    fn by_elimination(&mut self, dim: &Dim, hints: u8) -> bool {
        // The range of a sum of symbols is exact, and has been tried.
        if dim.terms().iter().all(|term| matches!(term.factors[..], [Atom::Sym(_)])) {
            return false;
        }
        // An atom is eliminated before the atoms that its bounds may mention: smaller ones, earlier
        // indices, and for an index, those in its extent.
        let size = |atom: &Atom| {
            let mut size = 0;
            atom.visit(&mut |_| size += 1);
            size
        };
        let Some(atom) = dim.atoms().max_by_key(|&atom| (atom.has_indices(), size(atom), atom))
        else {
            return false;
        };
        let with = |value: &Dim| {
            dim.map_atoms(|other| if other == atom { value.clone() } else { other.clone().into() })
        };
        if let Atom::Select(_, a, b) = atom {
            return self.non_negative(&with(a), hints) && self.non_negative(&with(b), hints);
        }
        let Some((slope, rest)) = dim.split(atom) else { return false };
        let with = |value: &Dim| &slope * value + &rest;
        // The slope of a remainder is its divisor, whose sign may be only assumed.
        let own_hints = u8::from(matches!(atom, Atom::Div(_, by) if by.terms().len() > 1));
        let rising = if self.non_negative(&slope, own_hints) {
            true
        } else if self.non_negative(&-&slope, own_hints) {
            false
        } else {
            return false;
        };
        let mut at = |bound: &Dim| self.non_negative(&with(bound), hints);
        match (atom, rising) {
            (Atom::Min(a, b), true) | (Atom::Max(a, b), false) => at(a) && at(b),
            (Atom::Min(a, b), false) | (Atom::Max(a, b), true) => at(a) || at(b),
            (Atom::Index(_), true) => at(&Dim::ZERO),
            (Atom::Index(index), false) => {
                let extent = self.facts.extents.get(index.get());
                extent.is_some_and(|extent| self.non_negative(&with(&(extent - 1)), hints))
            }
            (Atom::Sym(_), _) => {
                let (low, high) = self.facts.atom_range(atom);
                let bound = i64::try_from(if rising { low } else { high });
                bound.is_ok_and(|bound| self.non_negative(&with(&bound.into()), hints))
            }
            (Atom::Div(a, b), _) => {
                // The normal form may have negated both operands, as in a / (m - n).
                let mut forms = [(a.clone(), b.clone()), (-a, -b)].into_iter();
                let Some((a, b)) = &forms.find(|(_, b)| self.non_negative(b, 1)) else {
                    return false;
                };
                // b * (a / b) lies between a - b + 1 and a.
                let bound = if rising { a - b + 1 } else { a.clone() };
                let scaled = match slope.exactly_over(b) {
                    Some(slope) => slope * bound + &rest,
                    // An integer is at least 0 if b times it is above -b.
                    None => &slope * bound + &rest * b + b - 1,
                };
                self.non_negative(&scaled, hints)
                    || rising && self.facts.range(a).0 >= 0 && self.non_negative(&rest, hints)
            }
            (Atom::Select(..), _) => false,
        }
    }
}
