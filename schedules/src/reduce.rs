//! Reductions, in the order that [`anyshape_ir::sums`] defines, whichever way the vectors lie.
//! A GPU keeps an order of its own.

use anyshape_ir::loops::{Val, Var};
use anyshape_ir::scalar::Binary;
use anyshape_ir::sums::{BLOCK, LANES, is_ordered};
use anyshape_ir::{DType, Dim};

use crate::scope::{Scope, quotient};

/// A reduction this short is unrolled, which turns a window's offsets into constants.
const UNROLLED: i64 = 3;

/// Gives a total with the term at an index added to it.
pub type Step<'s, 'k> = &'s dyn Fn(&Scope<'k>, Dim, Val<'k>) -> Val<'k>;

/// The [`LANES`] partial sums of terms that arrive in vectors.
pub struct Partials<'k> {
    identity: Val<'k>,
    /// The first takes the next vector. They rotate, so that a loop needs no unrolling; the tree
    /// pairs the same ones wherever the rotation stops.
    vectors: Vec<Var>,
}

impl<'k> Partials<'k> {
    pub fn new(scope: &Scope<'k>, identity: Val<'k>) -> Self {
        let identity = identity.splat(scope.kernel.target.lanes);
        let vectors = (0..LANES / scope.kernel.lanes()).map(|_| scope.builder().var(identity));
        Self { identity, vectors: vectors.collect() }
    }

    /// `step` adds the next vector of terms to its partial sums.
    pub fn add(&self, step: impl FnOnce(Val<'k>) -> Val<'k>) {
        let b = self.identity.builder;
        let mut vectors: Vec<_> = self.vectors.iter().map(|&var| b.get(var)).collect();
        vectors[0] = step(vectors[0]);
        vectors.rotate_left(1);
        self.vectors.iter().zip(vectors).for_each(|(&var, vector)| b.set(var, vector));
    }

    pub fn total(&self, op: Binary) -> Val<'k> {
        let vectors = self.vectors.iter().map(|&var| self.identity.builder.get(var));
        tree(op, vectors.collect()).across_lanes(|x, y| x.binary(op, y)).lane(0)
    }
}

/// Joins partial sums, of which there is at least one.
fn tree(op: Binary, mut partials: Vec<Val<'_>>) -> Val<'_> {
    for position in (1..partials.len()).rev() {
        let partner = position - (1 << position.ilog2());
        partials[partner] = partials[partner].binary(op, partials[position]);
    }
    partials[0]
}

impl<'k> Scope<'k> {
    /// Reduces over `extent`, with the vectors along it if they are free and `innermost` says so.
    pub fn reduce(
        &self,
        op: Binary,
        extent: &Dim,
        dtype: DType,
        innermost: bool,
        step: Step<'_, 'k>,
    ) -> Val<'k> {
        let identity = self.identity(op, dtype);
        match extent.as_const() {
            Some(count @ 1..=UNROLLED) if self.keeps_order(op, dtype) => {
                tree(op, (0..count).map(|k| step(self, k.into(), identity)).collect())
            }
            Some(count @ ..=UNROLLED) => {
                (0..count).fold(identity, |total, k| step(self, k.into(), total))
            }
            _ if self.axis.is_none() && innermost && self.facts.proves(&extent.ge(0)) => {
                self.reduce_in_vectors(op, extent, dtype, step)
            }
            _ => self.reduce_each_lane(op, extent, dtype, step),
        }
    }

    /// Reduces to a scalar, with the vectors along `extent`.
    pub fn reduce_in_vectors(
        &self,
        op: Binary,
        extent: &Dim,
        dtype: DType,
        step: Step<'_, 'k>,
    ) -> Val<'k> {
        let (b, identity) = (self.builder(), self.identity(op, dtype));
        if !self.keeps_order(op, dtype) {
            let total = b.var(identity.splat(self.kernel.target.lanes));
            self.each_vector(extent, |inner, k| {
                let before = b.get(total);
                b.set(total, inner.or_else(step(inner, k, before), before));
            });
            return self.across(b.get(total), |x, y| x.binary(op, y)).lane(0);
        }
        self.in_blocks(op, dtype, (extent, self.int(extent)), |span, _| {
            let partials = Partials::new(self, identity);
            self.vectors(extent, span, |inner, k| {
                partials.add(|before| inner.or_else(step(inner, k, before), before));
            });
            partials.total(op)
        })
    }

    /// A reduction for each lane, a term at a time.
    fn reduce_each_lane(
        &self,
        op: Binary,
        extent: &Dim,
        dtype: DType,
        step: Step<'_, 'k>,
    ) -> Val<'k> {
        let (b, count) = (self.builder(), self.int(extent));
        // Where the extent differs between lanes, each lane stops at its own.
        let is_ragged = count.ty.lanes > 1;
        let longest = match is_ragged {
            true => self.or_else(count, b.index(0)).across_lanes(Val::max).lane(0),
            false => count,
        };
        let add = |k: Val<'k>, total: Val<'k>| {
            let ((mut inner, index), running) = (self.at(extent, k), k.lt(count));
            if !is_ragged {
                return step(&inner, index, total);
            }
            inner.mask = Some(self.mask.map_or(running, |mask| mask & running));
            running.select(step(&inner, index, total), total)
        };
        if !self.keeps_order(op, dtype) {
            let total = b.var(self.identity(op, dtype).splat(self.lanes()));
            b.range(0, longest, |k| b.set(total, add(k, b.get(total))));
            return b.get(total);
        }
        self.in_blocks(op, dtype, (extent, longest), |[start, end], most| {
            self.in_turn(op, dtype, (end - start, most), |k, total| add(start + k, total))
        })
    }

    fn identity(&self, op: Binary, dtype: DType) -> Val<'k> {
        self.builder().constant(op.identity(dtype).expect("the graph was verified"))
    }

    fn keeps_order(&self, op: Binary, dtype: DType) -> bool {
        is_ordered(op, dtype) && !self.builder().is_gpu()
    }

    /// Reduces `count` terms of `extent`. `block` reduces a span of them, whose greatest length it gets.
    fn in_blocks(
        &self,
        op: Binary,
        dtype: DType,
        (extent, count): (&Dim, Val<'k>),
        block: impl Fn([Val<'k>; 2], i128) -> Val<'k>,
    ) -> Val<'k> {
        let (b, most) = (self.builder(), self.facts.range(extent).1);
        if dtype == DType::F64 || most <= BLOCK.into() {
            return block([b.index(0), count], most);
        }
        let blocks = quotient(count + (BLOCK - 1), b.index(BLOCK));
        let add = |number: Val<'k>, total: Val<'k>| {
            let span = [number * BLOCK, (number * BLOCK + BLOCK).min(count)];
            total.binary(op, block(span, BLOCK.into()).cast(DType::F64))
        };
        self.in_turn(op, DType::F64, (blocks, most / i128::from(BLOCK) + 1), add).cast(dtype)
    }

    /// Deals `count` terms, which is at most `most`, to partial sums in scratch, and joins those.
    fn in_turn(
        &self,
        op: Binary,
        dtype: DType,
        (count, most): (Val<'k>, i128),
        add: impl FnOnce(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let (b, lanes) = (self.builder(), self.lanes());
        let identity = self.identity(op, dtype).splat(lanes);
        let partials = self.kernel.scratch(dtype, LANES * i64::from(lanes));
        let get = |at: Val<'k>| b.load(partials, at * i64::from(lanes), lanes, None);
        let set = |at: Val<'k>, sum: Val<'k>| {
            b.store(partials, at * i64::from(lanes), sum.splat(lanes), None)
        };
        set(b.index(0), identity);
        b.range(0, count, |k| {
            let is_first = if most <= LANES.into() { b.constant(true) } else { k.lt(LANES) };
            let at = k & (LANES - 1);
            let before = is_first.select(identity, get(at));
            set(at, add(k, before));
        });
        // As `tree` does.
        let used = count.min(LANES);
        b.range(1, used, |back| {
            let position = used - back;
            let top_bit = (1..LANES.ilog2()).fold(b.index(1), |bit, power| {
                position.ge(1 << power).select(b.index(1 << power), bit)
            });
            set(position - top_bit, get(position - top_bit).binary(op, get(position)));
        });
        get(b.index(0))
    }
}
