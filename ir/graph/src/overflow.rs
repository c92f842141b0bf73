//! Tells arithmetic on shapes from arithmetic that is meant to wrap, such as a hash of a position.
//!
//! A dim is an integer of any size, so it can stand only for a value that does not wrap. Sizes have
//! no useful upper bound, so the question is settled by the largest that tensors have in practice.

use anyshape_core::dim::Atom;
use anyshape_core::{DType, Dim, Facts};

/// The assumed upper bounds on sizes.
struct Reach {
    /// The bound on one size or index.
    single: f64,
    /// The bound on a product of different sizes, such as the element count of a tensor.
    product: f64,
    /// The factor by which that bound grows for each repeated size, as in the `seq * seq` of
    /// attention scores.
    repeat: f64,
}

/// Whether a `dtype` may wrap where it computes `value`.
pub fn may_wrap(value: &Dim, dtype: DType, facts: &Facts) -> bool {
    let [single, product, repeat, most] = match dtype {
        // `i32` results are also guarded, since sizes beyond these bounds do occur.
        DType::I32 => [24, 24, 12, 31],
        _ => [31, 40, 12, 63],
    }
    .map(|bits| 2f64.powi(bits));
    Reach { single, product, repeat }.magnitude(value, facts) >= most
}

impl Reach {
    fn magnitude(&self, dim: &Dim, facts: &Facts) -> f64 {
        let terms = dim.terms().iter().map(|term| {
            let (mut within, mut beyond) = (1.0, term.coefficient.unsigned_abs() as f64);
            for factor in term.factors.iter().map(|atom| self.of_atom(atom, facts)) {
                within *= factor.min(self.single);
                beyond *= (factor / self.single).max(1.0);
            }
            let repeats = term.factors.windows(2).filter(|pair| pair[0] == pair[1]).count();
            beyond * f64::min(within, self.product * self.repeat.powi(repeats as i32))
        });
        let estimate = terms.sum::<f64>() + dim.offset().unsigned_abs() as f64;
        let (low, high) = facts.range(dim);
        estimate.min(low.unsigned_abs().max(high.unsigned_abs()) as f64)
    }

    fn of_atom(&self, atom: &Atom, facts: &Facts) -> f64 {
        let of = |dim: &Dim| self.magnitude(dim, facts);
        let of_variable = |variable: Dim| match facts.range(&variable) {
            (0.., high) => self.single.min(high as f64),
            // A symbol that may be negative is not a size, but an arbitrary integer from data.
            (low, high) => low.unsigned_abs().max(high.unsigned_abs()) as f64,
        };
        match atom {
            Atom::Sym(sym) => of_variable((*sym).into()),
            Atom::Index(index) => of_variable((*index).into()),
            Atom::Div(a, b) => of(a) / facts.range(b).0.max(1) as f64 + 1.0,
            Atom::Min(a, b) if facts.range(a).0 >= 0 && facts.range(b).0 >= 0 => of(a).min(of(b)),
            Atom::Min(a, b) | Atom::Max(a, b) | Atom::Select(_, a, b) => of(a).max(of(b)),
        }
    }
}
