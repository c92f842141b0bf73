//! Division of dims, in normal form.

use super::{Atom, Cond, Dim, Term};

/// `a / b` rounded down. `None` for a zero divisor or overflow.
pub(super) fn floor(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

/// The greatest common divisor, or 1 where that does not fit.
pub(super) fn gcd(a: i64, b: i64) -> i64 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a.try_into().unwrap_or(1)
}

impl Term {
    /// The quotient, if it is exact.
    pub(super) fn over(&self, divisor: &Term) -> Option<Term> {
        let has_factors = divisor.factors.iter().all(|factor| self.factors.contains(factor));
        if !has_factors || self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        let mut factors = self.factors.clone();
        if !divisor.factors.is_empty() {
            let mut rest = factors.to_vec();
            for factor in divisor.factors.iter() {
                rest.remove(rest.iter().position(|other| other == factor)?);
            }
            factors = rest.into();
        }
        Some(Term { factors, coefficient: self.coefficient / divisor.coefficient })
    }

    /// The largest term that divides both.
    pub(super) fn common(&self, other: &Term) -> Term {
        let (mut rest, mut factors) = (other.factors.to_vec(), self.factors.to_vec());
        factors.retain(|factor| {
            rest.iter().position(|other| other == factor).map(|at| rest.remove(at)).is_some()
        });
        Term { factors: factors.into(), coefficient: gcd(self.coefficient, other.coefficient) }
    }
}

impl Cond {
    /// The condition under which this one is undefined: a divisor is 0, and the other parts do not
    /// decide the result.
    pub fn divides_by_zero(&self) -> Cond {
        match self {
            Cond::Zero(dim) | Cond::NonZero(dim) | Cond::NonNegative(dim) => dim.divides_by_zero(),
            Cond::All(parts) | Cond::Any(parts) => {
                let undefined = Cond::any(parts.iter().map(Cond::divides_by_zero));
                if undefined == Cond::FALSE {
                    return undefined;
                }
                let plain = parts.iter().filter(|it| it.divides_by_zero() == Cond::FALSE).cloned();
                undefined
                    & if let Cond::All(_) = self { Cond::all(plain) } else { !Cond::any(plain) }
            }
        }
    }
}

impl Dim {
    /// The condition under which a divisor in this dim is 0. Proofs assume that none is, so they
    /// hold only where this is false.
    pub fn divides_by_zero(&self) -> Cond {
        if !self.mentions(|atom| matches!(atom, Atom::Div(_, by) if by.as_const().is_none())) {
            return Cond::FALSE;
        }
        Cond::any(self.atoms().map(|atom| match atom {
            Atom::Div(a, b) => a.divides_by_zero() | b.divides_by_zero() | b.equals(0),
            Atom::Min(a, b) | Atom::Max(a, b) => a.divides_by_zero() | b.divides_by_zero(),
            Atom::Select(cond, a, b) => {
                cond.divides_by_zero()
                    | cond.clone() & a.divides_by_zero()
                    | !cond.clone() & b.divides_by_zero()
            }
            Atom::Sym(_) | Atom::Index(_) => Cond::FALSE,
        }))
    }

    /// The quotient, rounded down. It is undefined where the divisor is 0, and may be simplified
    /// to something that has a value there: guard a divisor that can be 0.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        if self.is_undefined() || divisor.is_undefined() || divisor == 0 {
            return Dim::UNDEFINED;
        }
        if let Some((a, b)) = self.as_const().zip(divisor.as_const()) {
            return floor(a, b).into();
        }
        if divisor == 1 {
            return self.clone();
        }
        if divisor.leading().coefficient < 0 {
            return (-self).floor_div(-divisor);
        }
        let (whole, rest) = self.multiples_of(&divisor);
        whole
            + match divisor.as_const() {
                _ if rest == 0 => Dim::ZERO,
                Some(divisor) => rest.over_constant(divisor),
                None => rest.over_variable(&divisor),
            }
    }

    /// The quotient, rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match divisor.as_const() {
            Some(n @ 1..) if self.as_const().is_none() => (self + (n - 1)).floor_div(n),
            _ => -(-self).floor_div(divisor),
        }
    }

    /// The quotient, rounded towards zero.
    pub fn trunc_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        let same_sign = Cond::all([self.ge(0), divisor.ge(0)]) | (self.le(0) & divisor.le(0));
        Dim::select(same_sign, self.floor_div(&divisor), -(-self).floor_div(&divisor))
    }

    /// The remainder with the divisor's sign.
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * divisor
    }

    /// The greatest term, by degree and then by factors. Products keep this order.
    fn leading(&self) -> Term {
        let greatest = self.terms().iter().max_by_key(|term| (term.factors.len(), &term.factors));
        greatest.cloned().unwrap_or_else(|| Term::constant(self.offset()))
    }

    /// `(whole, rest)` with `self == whole * divisor + rest`, and `rest` no longer than `self`.
    pub(super) fn multiples_of(&self, divisor: &Dim) -> (Dim, Dim) {
        if let ([single], false) = (&divisor.all_terms()[..], self.is_undefined()) {
            let (mut whole, mut rest) = (Vec::new(), Vec::new());
            for term in self.all_terms().iter() {
                match term.over(single) {
                    Some(quotient) => whole.push(quotient),
                    None => rest.push(term.clone()),
                }
            }
            return (Dim::from_terms(whole), Dim::from_sorted(rest));
        }
        if let Some(quotient) = self.exactly_over(divisor) {
            return (quotient, Dim::ZERO);
        }
        let (lead, length) = (divisor.leading(), divisor.all_terms().len());
        let (mut whole, mut rest) = (Dim::ZERO, self.clone());
        for multiple in self.all_terms().iter().filter_map(|term| term.over(&lead)) {
            let smaller = &rest - divisor * multiple.clone();
            if !smaller.is_undefined()
                && smaller.all_terms().len() + length == rest.all_terms().len()
            {
                (whole, rest) = (whole + multiple, smaller);
            }
        }
        (whole, rest)
    }

    /// Polynomial long division. `None` if it leaves a remainder.
    pub fn exactly_over(&self, divisor: &Dim) -> Option<Dim> {
        let lead = divisor.leading();
        if divisor.all_terms().len() == 1 && !self.is_undefined() {
            return self
                .all_terms()
                .iter()
                .map(|term| term.over(&lead))
                .collect::<Option<_>>()
                .map(Dim::from_terms);
        }
        let (mut whole, mut rest) = (Dim::ZERO, self.clone());
        while rest != 0 {
            if rest.is_undefined() {
                return None;
            }
            let step = Dim::from(rest.leading().over(&lead)?);
            (rest, whole) = (rest - &step * divisor, whole + step);
        }
        Some(whole)
    }

    /// Divides by a positive constant that divides no term.
    fn over_constant(&self, divisor: i64) -> Dim {
        let (whole, offset) = (self.offset().div_euclid(divisor), self.offset() % divisor);
        let offset = offset.rem_euclid(divisor);
        let variable = Dim::from_sorted(self.terms().to_vec());
        let shared = self.terms().iter().fold(divisor, |all, term| gcd(all, term.coefficient));
        let nested = self.terms().iter().find_map(|term| match &term.factors[..] {
            [atom @ Atom::Div(inner, by)] if term.coefficient == 1 => {
                // The merged divisor needs room to be added to the dividend.
                let fits = |by: &i64| by.checked_mul(divisor).is_some_and(|both| both < 1 << 60);
                Some((Dim::from(atom.clone()), inner, by.as_const().filter(fits)?))
            }
            _ => None,
        });
        let quotient = if variable == 0 {
            Dim::ZERO
        } else if shared > 1 {
            (variable.floor_div(shared) + offset / shared).floor_div(divisor / shared)
        } else if let Some((atom, inner, by)) = nested.filter(|_| self.terms().len() == 1) {
            // (a/c + k) / d is (a + k*c) / (c*d): a chain of strided layers stays one division.
            ((variable - atom + offset) * by + inner).floor_div(Dim::from(by) * divisor)
        } else {
            Atom::Div(variable + offset, divisor.into()).into()
        };
        quotient + whole
    }

    fn over_variable(&self, divisor: &Dim) -> Dim {
        let terms = [self.all_terms(), divisor.all_terms()].concat();
        let shared = Dim::from(terms.iter().fold(terms[0].clone(), |all, term| all.common(term)));
        match self.exactly_over(&shared).zip(divisor.exactly_over(&shared)) {
            Some((a, b)) if shared != 1 => a.floor_div(b),
            _ => Atom::Div(self.clone(), divisor.clone()).into(),
        }
    }
}
