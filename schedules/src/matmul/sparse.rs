//! Skips the products with zeros of a matmul's left operand, in blocks of rows that have few other values.
//!
//! The weights are finite, so such a product adds nothing to a sum. The other terms are added in the usual
//! order, and so the result has the same bits.

use anyshape_core::DType::{F32, I32, I64};
use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_graph::{Op, Physical};
use anyshape_loops::{Buf, Val, Var};
use anyshape_program::PANEL;

use super::Problem;
use super::left::Left;
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;
use crate::totals::Totals;

/// A block is sparse if at most one value in this many is not zero. Each then fetches its weights from the
/// second-level cache, which takes about four times as long as its share of a register tile.
const SPARSITY: i64 = 6;

/// The values that are tested together before any is listed. Every back end has vectors that hold whole groups.
const GROUP: i64 = 4;

/// Lists of the values in a block of rows that are not zero.
pub struct NonZeros {
    depth: i64,
    /// Their places in their rows, and where each summation block of each row begins in that list.
    places: Buf,
    starts: Buf,
    /// The first row of the block that was searched, and whether it is sparse.
    top: Var,
    is_sparse: Var,
}

impl NonZeros {
    /// For blocks of at most `height` rows. `None` if the matmul cannot skip zeros.
    pub fn new(scope: &Scope<'_>, problem: &Problem, left: &Left, height: i64) -> Option<Self> {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let may = matches!(
            kernel.graph[kernel.group.head()].op,
            Op::Physical(Physical::PackedMatMul { skips_zeros: true, .. })
        );
        let is_contiguous = matches!(left, Left::Direct(strides) if strides.col_step == 1);
        let depth = problem.depth.as_const().filter(|_| may && is_contiguous)?;
        let blocks = (depth + PRODUCT_BLOCK - 1) / PRODUCT_BLOCK;
        Some(Self {
            depth,
            places: kernel.scratch(I32, height * depth / SPARSITY + 1),
            starts: kernel.scratch(I32, height * blocks + 1),
            top: b.var(b.index(-1)),
            is_sparse: b.var(b.constant(false)),
        })
    }

    fn blocks(&self) -> i64 {
        (self.depth + PRODUCT_BLOCK - 1) / PRODUCT_BLOCK
    }

    /// Whether these rows of `a` are sparse. If so, it lists them, unless they were the last searched.
    pub fn search<'k>(
        &self,
        scope: &Scope<'k>,
        a: Operand<'k>,
        [top, bottom]: [Val<'k>; 2],
    ) -> Val<'k> {
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        b.when(b.get(self.top).ne(top), || {
            let (count, most) =
                (b.var(b.index(0)), quotient((bottom - top) * self.depth, b.index(SPARSITY)));
            b.range(top, bottom, |row| {
                b.when(b.get(count).le(most), || {
                    let counts = b.var(b.zero(I32).splat(lanes));
                    scope.each_vector(&self.depth.into(), |scope, _| {
                        let values = b.load(
                            a.buf,
                            a.offset + row * a.stride + scope.first(),
                            lanes,
                            scope.mask,
                        );
                        b.set(counts, b.get(counts) + values.ne(0.0).cast(I32));
                    });
                    b.set(
                        count,
                        b.get(count) + b.get(counts).across_lanes(|x, y| x + y).lane(0).cast(I64),
                    );
                });
            });
            b.set(self.is_sparse, b.get(count).le(most));
            b.set(self.top, top);
            b.when(b.get(self.is_sparse), || self.list(scope, a, [top, bottom]));
        });
        b.get(self.is_sparse)
    }

    fn list<'k>(&self, scope: &Scope<'k>, a: Operand<'k>, [top, bottom]: [Val<'k>; 2]) {
        let (b, count) = (scope.builder(), scope.builder().var(scope.builder().index(0)));
        let (flags, groups) = (
            scope.kernel.scratch(I32, PRODUCT_BLOCK),
            scope.kernel.scratch(I64, PRODUCT_BLOCK / GROUP),
        );
        let mark = |number: Val<'k>| b.store(self.starts, number, b.get(count).cast(I32), None);
        b.range(top, bottom, |row| {
            b.range(0, self.blocks(), |block| {
                mark((row - top) * self.blocks() + block);
                let span = [block, block + 1].map(|n| (n * PRODUCT_BLOCK).min(self.depth));
                let start = a.offset + row * a.stride;
                scope.vectors(&self.depth.into(), span, |scope, _| {
                    let bits = b
                        .load(a.buf, start + scope.first(), scope.lanes(), scope.mask)
                        .bitcast(I32)
                        << 1;
                    let pairs = bits | bits.butterfly(1);
                    b.store(
                        flags,
                        scope.first() - span[0],
                        (pairs | pairs.butterfly(2)).ne(0).cast(I32),
                        None,
                    );
                });
                // Each entry is written and only those that count are kept, so nothing is mispredicted.
                let filled = b.var(b.index(0));
                b.range(0, quotient(span[1] - span[0] + (GROUP - 1), b.index(GROUP)), |group| {
                    b.store(groups, b.get(filled), span[0] + group * GROUP, None);
                    b.set(filled, b.get(filled) + b.load(flags, group * GROUP, 1, None).cast(I64));
                });
                b.range(0, b.get(filled), |number| {
                    let first = b.load(groups, number, 1, None);
                    for member in 0..GROUP {
                        let (place, is_whole) = (first + member, self.depth % GROUP == 0);
                        let value = b.load(
                            a.buf,
                            start + if is_whole { place } else { place.min(self.depth - 1) },
                            1,
                            None,
                        );
                        let counts = (value.bitcast(I32) << 1).ne(0)
                            & (place.lt(self.depth) | b.constant(is_whole));
                        b.store(self.places, b.get(count), place.cast(I32), None);
                        b.set(count, b.get(count) + counts.cast(I64));
                    }
                });
            });
        });
        mark((bottom - top) * self.blocks());
    }

    /// Leaves in `sums` the product of one `row` of the block with a range of columns of whole panels.
    pub fn multiply<'k>(
        &self,
        scope: &Scope<'k>,
        (a, row): (Operand<'k>, Val<'k>),
        [left, right]: [Val<'k>; 2],
        sums: Operand<'k>,
        totals: &Totals,
    ) {
        let (b, kernel, lanes) = (scope.builder(), scope.kernel, scope.kernel.lanes());
        let weights = kernel
            .input(kernel.graph[kernel.group.head()].args[1])
            .expect("packed weights are stored");
        let read = |buf, at| b.load(buf, at, 1, None).cast(I64);
        // Two panels at once hide the latency of a multiply-add. The second may be the first again.
        let together = if 2 * PANEL / lanes <= 8 { 2 } else { 1 };
        let last = quotient(right - left - 1, b.index(PANEL));
        totals.each_block(scope, sums, [b.index(1), right - left], |[from, _]| {
            let list =
                (row - b.get(self.top)) * self.blocks() + quotient(from, b.index(PRODUCT_BLOCK));
            b.range(0, quotient(last, b.index(together)) + 1, |group| {
                let panels = (0..together).map(|n| (group * together + n).min(last) * PANEL);
                let cols = Vec::from_iter(panels.flat_map(|panel| {
                    (0..PANEL).step_by(lanes as usize).map(move |col| (panel, col))
                }));
                let own = Vec::from_iter(
                    cols.iter().map(|_| b.var(b.zero(F32).splat(kernel.target.lanes))),
                );
                b.range(read(self.starts, list), read(self.starts, list + 1), |number| {
                    let place = read(self.places, number);
                    let value = b.load(a.buf, a.offset + row * a.stride + place, 1, None);
                    for (&(panel, col), &sum) in cols.iter().zip(&own) {
                        let at = (left + panel) * self.depth + place * PANEL + col;
                        b.set(
                            sum,
                            b.load(weights, at, kernel.target.lanes, None).fma(value, b.get(sum)),
                        );
                    }
                });
                for (&(panel, col), &sum) in cols.iter().zip(&own) {
                    b.store(sums.buf, sums.offset + panel + col, b.get(sum), None);
                }
            });
        });
    }
}
