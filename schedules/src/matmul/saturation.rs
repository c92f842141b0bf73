//! Makes int8 register tiles of [`Word::Pairs`] exact, by adding back what their `i16` sums lost to
//! saturation.
//!
//! The sum of two adjacent products overflows an `i16` only if their two `u8` activations add up to
//! more than 256. Each block of rows is searched for such pairs once, and the list serves all its
//! strips.
//!
//! [`Word::Pairs`]: anyshape_targets::Word::Pairs

use anyshape_core::DType::I32;
use anyshape_loops::{Buf, Val, Var};
use anyshape_program::PANEL;

use super::Problem;
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

/// The bits of an entry that say where in its row a pair is. Those above number the row in its block.
const PLACE_BITS: i64 = 16;

pub struct SaturationFix {
    depth: i64,
    /// The pairs that were found, row by row, and where each row's begin.
    entries: Buf,
    starts: Buf,
    /// The first row of the block that was searched.
    top: Var,
}

impl SaturationFix {
    pub fn suits(problem: &Problem) -> bool {
        let fits = |depth: i64| depth % 4 == 0 && depth < 1 << PLACE_BITS;
        problem.batch.is_empty() && problem.depth.as_const().is_some_and(fits)
    }

    /// `height` is the most rows in a block.
    pub fn new(scope: &Scope<'_>, problem: &Problem, height: i64) -> Self {
        let (b, depth) = (scope.builder(), problem.depth.as_const().expect("the problem suits"));
        Self {
            depth,
            entries: scope.kernel.scratch(I32, height * depth / 2),
            starts: scope.kernel.scratch(I32, height + 1),
            top: b.var(b.index(-1)),
        }
    }

    /// The two activations from `place` on in a row.
    fn pair<'k>(a: Operand<'k>, row: Val<'k>, place: Val<'k>) -> [Val<'k>; 2] {
        let at = a.offset + row * a.stride + place;
        [at, at + 1].map(|at| at.builder.load(a.buf, at, 1, None).cast(I32))
    }

    /// Lists the pairs that could saturate in these rows of `a`, unless those rows were the last
    /// searched.
    pub fn search<'k>(&self, scope: &Scope<'k>, a: Operand<'k>, [top, bottom]: [Val<'k>; 2]) {
        let (b, lanes) = (scope.builder(), 1u16 << self.depth.trailing_zeros().min(4));
        let (length, vectors) = (i64::from(lanes), self.depth / i64::from(lanes));
        let together = (1..=4).rfind(|count| vectors % count == 0).unwrap_or(1);
        b.when(b.get(self.top).ne(top), || {
            let count = b.var(b.index(0));
            let mark = |row: Val<'k>| b.store(self.starts, row - top, b.get(count).cast(I32), None);
            b.range(top, bottom, |row| {
                mark(row);
                let has_pair = |vector: Val<'k>| {
                    let at = a.offset + row * a.stride + vector * length;
                    let bytes = b.load(a.buf, at, lanes, None);
                    bytes.gt(bytes.butterfly(1) ^ 0xff)
                };
                // Each pair is written and only those that count are kept, so nothing is mispredicted.
                let list = |vector: Val<'k>| {
                    b.range(0, length / 2, |pair| {
                        let place = vector * length + pair * 2;
                        let ([x, y], entry) =
                            (Self::pair(a, row, place), ((row - top) << PLACE_BITS) | place);
                        b.store(self.entries, b.get(count), entry.cast(I32), None);
                        b.set(count, b.get(count) + (x + y).gt(256).cast(place.ty.dtype));
                    });
                };
                b.range(0, vectors / together, |group| {
                    let first = group * together;
                    let found =
                        (1..together).fold(has_pair(first), |any, n| any | has_pair(first + n));
                    b.when(found.any(), || {
                        b.range(first, first + together, |vector| {
                            b.when(has_pair(vector).any(), || list(vector))
                        });
                    });
                });
            });
            mark(bottom);
            b.set(self.top, top);
        });
    }

    /// Corrects `sums`, which hold these rows of the block and these columns of whole panels.
    pub fn apply<'k>(
        &self,
        scope: &Scope<'k>,
        a: Operand<'k>,
        rows: [Val<'k>; 2],
        [left, right]: [Val<'k>; 2],
        sums: Operand<'k>,
    ) {
        let (b, kernel, top) = (scope.builder(), scope.kernel, scope.builder().get(self.top));
        let weights = kernel.input(kernel.graph[kernel.group.head()].args[1]);
        let (weights, lanes) = (weights.expect("packed weights are stored"), kernel.lanes());
        let read = |buf, at| b.load(buf, at, 1, None).cast(top.ty.dtype);
        b.range(read(self.starts, rows[0] - top), read(self.starts, rows[1] - top), |number| {
            let entry = read(self.entries, number);
            let (row, place) = (top + (entry >> PLACE_BITS), entry & ((1 << PLACE_BITS) - 1));
            let [x, y] = Self::pair(a, row, place);
            b.range(0, quotient(right - left + (lanes - 1), b.index(lanes)), |vector| {
                let (col, width) = (left + vector * lanes, kernel.target.lanes);
                let word = quotient(col, b.index(PANEL)) * (self.depth / 4) + (place >> 2);
                let words = b.load(weights, word * PANEL + (col & (PANEL - 1)), width, None);
                let both = (place & 2).eq(0).select(words << 16, words);
                let exact = ((both << 8) >> 24) * x + (both >> 24) * y;
                let lost = exact - exact.max(i64::from(i16::MIN)).min(i64::from(i16::MAX));
                let at = sums.offset + (row - rows[0]) * sums.stride + vector * lanes;
                b.store(sums.buf, at, b.load(sums.buf, at, width, None) + lost, None);
            });
        });
    }
}
