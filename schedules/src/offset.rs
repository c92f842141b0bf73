//! Lowers symbolic indices to instructions, and emits the loads and stores at them.

use anyshape_core::dim::{Atom, Term};
use anyshape_core::{Cond, DType, Dim};
use anyshape_loops::{Buf, Nest, Val};

use crate::Processor;
use crate::scope::{Scope, quotient};

/// How far ahead each stream of a reduction is prefetched.
const PREFETCH_BYTES: i64 = 128;

/// The elements of `f32` in a page, within which the hardware prefetches.
const PAGE_ELEMENTS: i128 = 1024;

/// How the lanes' offsets relate.
enum Offsets<'k> {
    Same(Val<'k>),
    Consecutive(Val<'k>),
    /// Consecutive if the flag is set, else all the same: an axis that may be broadcast.
    Either(Val<'k>, Val<'k>),
    Scattered(Val<'k>),
}

/// Groups the terms of `dim` by their indices: `i*n + 2*i + 3` gives `[([], 3), ([i], n + 2)]`.
fn by_indices(dim: &Dim) -> Vec<(Vec<Atom>, Dim)> {
    let mut sums: Vec<(Vec<Atom>, Dim)> = vec![(Vec::new(), dim.offset().into())];
    for Term { factors, coefficient } in dim.terms() {
        let (moving, factors): (Vec<_>, Vec<_>) =
            factors.iter().cloned().partition(Atom::has_indices);
        let size = Dim::from(Term { factors: factors.into(), coefficient: *coefficient });
        match sums.iter_mut().find(|(known, _)| *known == moving) {
            Some((_, sum)) => *sum = &*sum + size,
            None => sums.push((moving, size)),
        }
    }
    sums
}

impl<'k> Scope<'k> {
    /// Whether `dim` may differ between lanes.
    fn varies(&self, dim: &Dim) -> bool {
        dim.mentions(|atom| matches!(atom, Atom::Index(i) if self.values[i.get()].ty.lanes > 1))
    }

    /// The value of `dim`: an `i64` scalar, or a vector if it differs between lanes.
    pub fn int(&self, dim: &Dim) -> Val<'k> {
        // On a CPU the constant is added last, so that neighbouring accesses share a register.
        let is_displaced = dim.has_indices() && !self.builder().is_gpu();
        let displacement = if is_displaced { dim.offset() } else { 0 };
        let mut sums = by_indices(dim);
        sums[0].1 = &sums[0].1 - displacement;
        // A dim that overflowed has no terms. It goes to the plan whole, and fails there.
        if dim.is_undefined() {
            sums[0].1 = dim.clone();
        }
        // Outer indices are added first, so that the builder can hoist their sum.
        sums.sort_by_cached_key(|(moving, _)| {
            let mut innermost = None;
            moving.iter().for_each(|atom| {
                atom.visit(&mut |inner| {
                    if let Atom::Index(index) = inner {
                        innermost = innermost.max(Some(*index));
                    }
                });
            });
            innermost
        });
        let products = sums.iter().map(|(moving, size)| {
            moving.iter().fold(self.kernel.size(size), |product, atom| product * self.atom(atom))
        });
        let (scalars, vectors): (Vec<_>, Vec<_>) = products.partition(|term| term.ty.lanes == 1);
        let total =
            |terms: Vec<Val<'k>>| terms.into_iter().fold(self.builder().index(0), |a, b| a + b);
        total(vectors) + (total(scalars) + displacement)
    }

    fn atom(&self, atom: &Atom) -> Val<'k> {
        match atom {
            Atom::Sym(sym) => self.kernel.size(&(*sym).into()),
            Atom::Index(index) => {
                self.kernel.indices_read.borrow_mut().insert(*index);
                self.values[index.get()]
            }
            Atom::Min(a, b) => self.int(a).min(self.int(b)),
            Atom::Max(a, b) => self.int(a).max(self.int(b)),
            Atom::Select(cond, a, b) => self.flag(cond).select(self.int(a), self.int(b)),
            Atom::Div(a, b) => {
                let (x, y) = (self.int(a), self.int(b));
                let shifts = b.as_const().is_some_and(|b| b > 0 && b.count_ones() == 1);
                let each_vector = self.axis.is_some_and(|axis| a.has_index(axis.block));
                self.count_irregular(!shifts && (each_vector || x.ty.lanes.max(y.ty.lanes) > 1));
                if shifts || self.facts.proves(&(a.ge(0) & b.ge(0))) {
                    return quotient(x, y);
                }
                let truncated = x / y;
                let left = x - truncated * y;
                truncated - (left.ne(0) & (left ^ y).lt(0)).cast(DType::I64)
            }
        }
    }

    pub fn count_irregular(&self, irregular: bool) {
        self.kernel.irregular.update(|count| count + usize::from(irregular));
    }

    /// Whether `cond` holds: a scalar, or a mask if it differs between lanes.
    pub fn flag(&self, cond: &Cond) -> Val<'k> {
        let b = self.builder();
        match cond {
            Cond::Zero(dim) => self.int(dim).eq(0),
            Cond::NonZero(dim) => self.int(dim).ne(0),
            // A bound that moves by one for each lane gives a mask with no vector of indices.
            Cond::NonNegative(dim) => match self.along_lanes(dim) {
                // Nor does it need a mask if it lies between two vectors.
                Some((step, first)) if step == 1 && first.modulo(self.kernel.lanes()) == 0 => {
                    self.int(&first).ge(0)
                }
                Some((step, first))
                    if step == -1 && (&first + 1).modulo(self.kernel.lanes()) == 0 =>
                {
                    self.int(&first).ge(0)
                }
                Some((step, first)) if step == 1 => !b.first_lanes(-self.int(&first), self.lanes()),
                Some((step, first)) if step == -1 => {
                    b.first_lanes(self.int(&first) + 1, self.lanes())
                }
                Some((step, first)) if step == 0 => self.int(&first).ge(0),
                _ => self.int(dim).ge(0),
            },
            Cond::All(parts) => {
                parts.iter().fold(b.constant(true), |all, part| all & self.flag(part))
            }
            Cond::Any(parts) => {
                parts.iter().fold(b.constant(false), |any, part| any | self.flag(part))
            }
        }
    }

    /// `(step, first)` such that `dim` is `first + lane * step`.
    fn along_lanes(&self, dim: &Dim) -> Option<(Dim, Dim)> {
        let Some(axis) = self.axis.filter(|_| self.varies(dim)) else {
            return Some((Dim::ZERO, dim.clone()));
        };
        let whole = Dim::from(axis.block) * self.kernel.lanes() + axis.lane;
        let dim = dim.with(axis.whole, &whole);
        let linear = |dim: &Dim| {
            dim.linear_in(axis.lane)
                .filter(|(step, first)| !self.varies(step) && !self.varies(first))
        };
        linear(&dim).or_else(|| linear(&self.facts.simplify(&dim)))
    }

    /// Whether `dim` is provably a multiple of `factor`, whatever its indices are.
    pub fn is_multiple(&self, dim: &Dim, factor: i64) -> bool {
        let divides = |size: &Dim| self.facts.proves(&size.modulo(factor).equals(0));
        let by_one_factor = |term: &Term| {
            term.coefficient % factor == 0
                || term
                    .factors
                    .iter()
                    .any(|atom| divides(&(Dim::from(atom.clone()) * term.coefficient)))
        };
        by_indices(dim).iter().all(|(_, size)| {
            divides(size) || size.offset() % factor == 0 && size.terms().iter().all(by_one_factor)
        })
    }

    fn offsets(&self, offset: &Dim) -> Offsets<'k> {
        let offset = self.facts.simplify(offset);
        // A GPU moves only aligned vectors whole.
        let fits =
            |first: &Dim| !self.builder().is_gpu() || self.is_multiple(first, self.kernel.lanes());
        match self.along_lanes(&offset) {
            Some((step, first)) if step == 0 => Offsets::Same(self.int(&first)),
            Some((step, first)) if step == 1 && fits(&first) => {
                Offsets::Consecutive(self.int(&first))
            }
            Some((step, first)) if self.facts.range(&step) == (0, 1) && fits(&first) => {
                Offsets::Either(self.int(&step).ne(0), self.int(&first))
            }
            linear => {
                let step = linear.as_ref().and_then(|(step, _)| step.as_const());
                let is_cpu = matches!(self.kernel.target.processor, Processor::Cpu(_));
                self.count_irregular(!(is_cpu && step.is_some_and(Nest::is_short_step)));
                let iota = self.builder().iota(DType::I64, self.lanes());
                Offsets::Scattered(match linear {
                    Some((step, first)) => self.int(&step) * iota + self.int(&first),
                    None => self.int(&offset),
                })
            }
        }
    }

    /// Whether each term of the enclosing reduction may read a page of its own, as a sum over an
    /// image's planes does. The next vectors of that page are then read only a whole reduction later.
    fn is_own_stream(&self, offset: &Dim) -> bool {
        let step = self.streams.and_then(|index| offset.linear_in(index));
        step.is_some_and(|(step, _)| self.facts.range(&step).1 >= PAGE_ELEMENTS)
    }

    /// The elements of `buf` at `offset`: a scalar if all lanes read the same.
    pub fn load(&self, buf: Buf, offset: &Dim) -> Val<'k> {
        let b = self.builder();
        let read = |at, lanes, mask| {
            let Some(guard) = self.guard else { return b.load(buf, at, lanes, mask) };
            let result = b.var(b.zero(b.element_type(buf)).splat(lanes));
            b.when(guard, || b.set(result, b.load(buf, at, lanes, mask)));
            b.get(result)
        };
        let vector = |at| read(at, self.lanes(), self.mask);
        match self.offsets(offset) {
            Offsets::Same(at) => read(at, 1, None),
            Offsets::Consecutive(at) => {
                if self.is_own_stream(offset) {
                    b.prefetch(buf, at + PREFETCH_BYTES / b.element_type(buf).size() as i64);
                }
                vector(at)
            }
            Offsets::Scattered(at) => vector(at),
            Offsets::Either(consecutive, at) => {
                let zero = b.zero(b.element_type(buf));
                let result = b.var(zero.splat(self.lanes()));
                b.branch(
                    consecutive,
                    || b.set(result, vector(at)),
                    || b.set(result, read(at, 1, None)),
                );
                b.get(result)
            }
        }
    }

    /// Writes `value` at `offset`, which differs between the lanes that run.
    pub fn store(&self, buf: Buf, offset: &Dim, value: Val<'k>) {
        let b = self.builder();
        self.under_guard(|| match self.offsets(offset) {
            Offsets::Same(at) => b.store(buf, at, value.lane(0), None),
            // With a step of 0 only the first lane runs.
            Offsets::Consecutive(at) | Offsets::Either(_, at) | Offsets::Scattered(at) => {
                b.store(buf, at, value.splat(self.lanes()), self.mask);
            }
        });
    }
}
