//! Emits reductions. On a CPU they keep the order that [`anyshape_core::sums`] defines, whichever
//! axis is vectorised. A GPU has an order of its own.

use anyshape_core::scalar::Binary;
use anyshape_core::sums::{BLOCK, LANES, is_ordered};
use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val, Var};

use crate::scope::{Scope, quotient};

/// A reduction this short is unrolled, which turns a window's offsets into constants.
const UNROLLED: i64 = 3;

/// An innermost sum in each lane is unrolled up to this length, so that its partial sums stay in
/// registers.
const UNROLLED_SUM: i64 = 8;

/// The hardware's prefetcher follows this many streams.
const PREFETCHED_STREAMS: i128 = 16;

/// The terms that a GPU's thread adds to one sum of `f32`.
const CHUNK_TURNS: i64 = 32;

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
        Self::in_vectors(scope, identity, LANES / scope.kernel.lanes())
    }

    /// As many partial results as fill `count` vectors.
    fn in_vectors(scope: &Scope<'k>, identity: Val<'k>, count: i64) -> Self {
        let identity = identity.splat(scope.kernel.target.lanes);
        let vectors = (0..count).map(|_| scope.builder().var(identity));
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

/// The partial sums of terms that arrive one at a time. They lie in scratch, so that one copy of the
/// loop serves them all.
struct ScratchPartials<'k> {
    op: Binary,
    identity: Val<'k>,
    partials: Buf,
    count: Val<'k>,
    /// How many partial sums there are: the first of these that covers the count, or else the last.
    choices: Vec<i64>,
}

impl<'k> ScratchPartials<'k> {
    /// For `count` terms, which is at most `most`. A short sum takes one of the `fewer` partial sums.
    fn new(
        scope: &Scope<'k>,
        op: Binary,
        dtype: DType,
        (count, most): (Val<'k>, i128),
        fewer: &[i64],
    ) -> Self {
        let (lanes, all) = (scope.lanes(), most.clamp(1, LANES.into()) as i64);
        Self {
            op,
            identity: scope.identity(op, dtype).splat(lanes),
            partials: scope.kernel.scratch(dtype, all * i64::from(lanes)),
            count,
            choices: fewer.iter().copied().filter(|&few| few < all).chain([all]).collect(),
        }
    }

    fn get(&self, number: Val<'k>) -> Val<'k> {
        let lanes = self.identity.ty.lanes;
        number.builder.load(self.partials, number * i64::from(lanes), lanes, None)
    }

    fn set(&self, number: Val<'k>, sum: Val<'k>) {
        let lanes = self.identity.ty.lanes;
        number.builder.store(self.partials, number * i64::from(lanes), sum.splat(lanes), None);
    }

    /// Runs `body` with the numbers of the partial sums that are used.
    fn with_used(&self, choices: &[i64], body: &dyn Fn(Vec<Val<'k>>)) {
        let b = self.count.builder;
        let first = || body((0..choices[0]).map(|number| b.index(number)).collect());
        match &choices[1..] {
            [] => first(),
            more => b.branch(self.count.le(choices[0]), first, || self.with_used(more, body)),
        }
    }

    fn clear(&self) {
        self.with_used(&self.choices, &|used| {
            used.into_iter().for_each(|number| self.set(number, self.identity))
        });
    }

    /// `step` adds the term at `position` to its partial sum.
    fn add(&self, position: Val<'k>, step: impl FnOnce(Val<'k>) -> Val<'k>) {
        let number = position & (LANES - 1);
        self.set(number, step(self.get(number)));
    }

    fn total(&self) -> Val<'k> {
        let b = self.count.builder;
        let total = b.var(self.identity);
        self.with_used(&self.choices, &|used| {
            b.set(total, tree(self.op, used.into_iter().map(|number| self.get(number)).collect()))
        });
        b.get(total)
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
    /// Reduces over `extent`. It vectorises along `extent` if the scope has no vector axis and this
    /// is the `innermost` reduction.
    pub fn reduce(
        &self,
        op: Binary,
        extent: &Dim,
        dtype: DType,
        innermost: bool,
        step: Step<'_, 'k>,
    ) -> Val<'k> {
        // Where data decides how long nested loops run, no estimate tells the runtime how often to check.
        if !innermost && self.is_unbounded(extent) {
            self.builder().poll();
        }
        let identity = self.identity(op, dtype);
        let unrolled = if innermost && self.axis.is_some() { UNROLLED_SUM } else { UNROLLED };
        match extent.as_const() {
            Some(count @ 1..) if count <= unrolled && self.keeps_order(op, dtype) => {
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
            let at_once = self.kernel.lanes() * self.team.map_or(1, |team| team.size);
            // An extreme of floats takes several cycles, so a CPU keeps a few in flight.
            let is_slow = dtype.is_float() && !b.is_gpu();
            let count = if is_slow && self.facts.range(extent).1 > 128 { 4 } else { 1 };
            let own = self.in_chunks(op, dtype, (extent, self.int(extent)), at_once, |span| {
                let partials = Partials::in_vectors(self, identity, count);
                self.vectors(extent, span, |inner, k| {
                    partials.add(|before| inner.or_else(step(inner, k, before), before));
                });
                partials.total(op)
            });
            return self.across(own, |x, y| x.binary(op, y));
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
        self.count_irregular(is_ragged);
        let longest = match is_ragged {
            true => self.or_else(count, b.index(0)).across_lanes(Val::max).lane(0),
            false => count,
        };
        let add = |k: Val<'k>, total: Val<'k>| {
            let ((mut inner, index), running) = (self.at(extent, k), k.lt(count));
            if !is_ragged {
                let has_many = !b.is_gpu() && self.facts.range(extent).1 > PREFETCHED_STREAMS;
                inner.streams = index.as_index().filter(|_| has_many);
                return step(&inner, index, total);
            }
            inner.mask = Some(self.mask.map_or(running, |mask| mask & running));
            running.select(step(&inner, index, total), total)
        };
        if !self.keeps_order(op, dtype) {
            return self.in_chunks(op, dtype, (extent, longest), 1, |[start, end]| {
                let total = b.var(self.identity(op, dtype).splat(self.lanes()));
                b.range(start, end, |k| {
                    if self.is_unbounded(extent) {
                        b.poll_every(256, k);
                    }
                    b.set(total, add(k, b.get(total)));
                });
                b.get(total)
            });
        }
        self.in_blocks(op, dtype, (extent, longest), |[start, end], most| {
            let dealt = ScratchPartials::new(self, op, dtype, (end - start, most), &[1, 4]);
            dealt.clear();
            b.range(start, end, |k| dealt.add(k, |total| add(k, total)));
            dealt.total()
        })
    }

    /// Whether data decides `extent`, and it may be long.
    fn is_unbounded(&self, extent: &Dim) -> bool {
        extent.has_indices() && self.facts.range(extent).1 > 1 << 12
    }

    fn identity(&self, op: Binary, dtype: DType) -> Val<'k> {
        self.builder().constant(op.identity(dtype).expect("the graph was verified"))
    }

    fn keeps_order(&self, op: Binary, dtype: DType) -> bool {
        is_ordered(op, dtype) && !self.builder().is_gpu()
    }

    /// Reduces `count` terms of `extent` in no set order. `chunk` reduces a span of them, `at_once` at
    /// a time. A sum of `f32` takes short spans and adds their totals in `f64`, to stay accurate.
    fn in_chunks(
        &self,
        op: Binary,
        dtype: DType,
        (extent, count): (&Dim, Val<'k>),
        at_once: i64,
        chunk: impl FnOnce([Val<'k>; 2]) -> Val<'k>,
    ) -> Val<'k> {
        let (b, length) = (self.builder(), CHUNK_TURNS * at_once);
        if (op, dtype) != (Binary::Add, DType::F32) || self.facts.range(extent).1 <= length.into() {
            return chunk([b.index(0), count]);
        }
        let total = b.var(b.zero(DType::F64).splat(self.lanes()));
        b.range(0, quotient(count + (length - 1), b.index(length)), |number| {
            let own = chunk([number * length, (number * length + length).min(count)]);
            b.set(total, b.get(total) + own.cast(DType::F64));
        });
        b.get(total).cast(dtype)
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
        let totals =
            ScratchPartials::new(self, op, DType::F64, (blocks, most / i128::from(BLOCK) + 1), &[]);
        // The total of a single block needs no trip through `f64`.
        let (total, is_long) =
            (b.var(self.identity(op, dtype).splat(self.lanes())), count.gt(BLOCK));
        b.when(is_long, || totals.clear());
        b.range(0, blocks, |number| {
            if self.is_unbounded(extent) {
                b.when(is_long, || b.poll());
            }
            let own = block([number * BLOCK, (number * BLOCK + BLOCK).min(count)], BLOCK.into());
            b.set(total, own);
            b.when(is_long, || totals.add(number, |sum| sum.binary(op, own.cast(DType::F64))));
        });
        b.when(is_long, || b.set(total, totals.total().cast(dtype)));
        b.get(total)
    }
}
