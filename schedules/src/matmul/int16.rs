//! Rounds the rows of a matmul's left operand to int16, and scales its sums back. See
//! [`anyshape_graph::int16`].
//!
//! A block of rows is rounded once for all its strips, while it is in the first-level cache, so the rounding
//! takes no pass over memory. A pass over the inner axis is one block with its own scales.

use anyshape_core::DType::{F32, F64, I16, I32, I64};
use anyshape_core::Dim;
use anyshape_core::scalar::Binary;
use anyshape_graph::int16::{self, LENGTH, PEAK};
use anyshape_loops::{Buf, Val, Var};

use super::left::Left;
use super::{Passes, Problem};
use crate::max_abs::MaxAbs;
use crate::reduce::Partials;
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

/// Added to a small `f32`, this rounds it and leaves the integer in the low bits.
const ROUNDER: f64 = 12_582_912.0;

/// Between these magnitudes, the squares that matter to a sum neither overflow nor underflow `f32`.
const SAFE_PEAKS: [f64; 2] = [1e-12, 1e16];

pub struct Rounding {
    depth: i64,
    /// The number of blocks in a row, and the length of each.
    blocks: [i64; 2],
    /// The rows that are read or gathered at once.
    unit: i64,
    /// The rounded rows, and the step of each of their blocks.
    rows: Buf,
    steps: Buf,
    /// The first row that they hold.
    top: Var,
    /// The scaled sums of the blocks so far.
    pub totals: Buf,
}

impl Rounding {
    /// For blocks of up to `height` rows, which are read `unit` at a time, and strips of `width`.
    pub fn new(scope: &Scope<'_>, problem: &Problem, [unit, height, width]: [i64; 3]) -> Self {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let depth = problem.depth.as_const().expect("packed weights have fixed sizes");
        let blocks = int16::blocks(depth);
        let held = problem.rows.min(height);
        let (rows, steps) = (
            kernel.scratch(I16, &held * Self::stride(depth)),
            kernel.scratch(F32, held * blocks[0]),
        );
        Self {
            depth,
            blocks,
            unit,
            rows,
            steps,
            top: b.var(b.index(-1)),
            totals: kernel.scratch(F32, height * width),
        }
    }

    /// The extra cache line keeps the rows in different cache sets.
    fn stride(depth: i64) -> i64 {
        (depth + 31) / 32 * 32 + 32
    }

    pub fn passes(&self) -> Passes {
        Passes { count: self.blocks[0].into(), step: self.blocks[1].into(), per_block: 1 }
    }

    /// Rounds these rows, unless they were the last. Gives where row 0 would be, and the step along a row.
    pub fn block<'k>(
        &self,
        scope: &Scope<'k>,
        left: &Left,
        [top, bottom]: [Val<'k>; 2],
    ) -> (Operand<'k>, Val<'k>) {
        let (b, stride) = (scope.builder(), Self::stride(self.depth));
        b.when(b.get(self.top).ne(top), || {
            b.range(0, quotient(bottom - top + (self.unit - 1), b.index(self.unit)), |number| {
                let span = [number, number + 1].map(|n| (top + n * self.unit).min(bottom));
                let (a, a_step) = left.block(scope, b.index(0), span);
                // The scales come first, so that the rows' long chains of dependent steps overlap.
                for is_measured in [false, true] {
                    b.range(span[0], span[1], |row| {
                        b.range(0, self.blocks[0], |block| {
                            let ends =
                                [block, block + 1].map(|n| (n * self.blocks[1]).min(self.depth));
                            let part = Part {
                                a: Operand { offset: a.offset + row * a.stride, ..a },
                                a_step,
                                depth: self.depth.into(),
                                ends,
                            };
                            let at = (row - top) * self.blocks[0] + block;
                            match is_measured {
                                false => b.store(self.steps, at, part.step(scope), None),
                                true => part.round(
                                    scope,
                                    b.load(self.steps, at, 1, None),
                                    (self.rows, (row - top) * stride),
                                ),
                            }
                        });
                    });
                }
            });
            b.set(self.top, top);
        });
        (Operand { buf: self.rows, offset: -top * stride, stride: b.index(stride) }, b.index(1))
    }

    /// Scales the integer `sums` of block number `pass` in these rows and columns, and adds them to the totals
    /// at `held`.
    pub fn add<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem,
        pass: Val<'k>,
        [rows, cols]: [[Val<'k>; 2]; 2],
        (sums, held): (Operand<'k>, Val<'k>),
    ) {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let (of_weights, (scope, block)) =
            (kernel.graph[kernel.group.head()].args[2], scope.at(&self.blocks[0].into(), pass));
        scope.vectors(&problem.cols, cols, |scope, col| {
            let weight_step = scope.value(of_weights, &[block.clone(), col]);
            b.range(rows[0], rows[1], |row| {
                let at = (row - rows[0]) * sums.stride + scope.first() - cols[0];
                let step =
                    b.load(self.steps, (row - b.get(self.top)) * self.blocks[0] + pass, 1, None);
                let own = b.load(sums.buf, sums.offset + at, scope.lanes(), None).cast(F32)
                    * weight_step
                    * step;
                let total = match self.blocks[0] {
                    1 => own,
                    _ => {
                        pass.gt(0).select(b.load(self.totals, held + at, scope.lanes(), None), 0.0)
                            + own
                    }
                };
                b.store(self.totals, held + at, total, None);
            });
        });
    }
}

/// One block of one row.
struct Part<'k> {
    a: Operand<'k>,
    a_step: Val<'k>,
    depth: Dim,
    ends: [Val<'k>; 2],
}

impl<'k> Part<'k> {
    /// Calls `visit` with each vector, which is zero beyond the row's end.
    fn each(&self, scope: &Scope<'k>, visit: impl Fn(&Scope<'k>, Val<'k>)) {
        let b = scope.builder();
        scope.vectors(&self.depth, self.ends, |scope, _| {
            let mut at = self.a.offset + scope.first() * self.a_step;
            if self.a_step.as_const() != Some(1i64.into()) {
                at = b.iota(I64, scope.lanes()) * self.a_step + at;
            }
            visit(scope, b.load(self.a.buf, at, scope.lanes(), scope.mask));
        });
    }

    /// The step. No product is fused with a sum, so that every CPU level gets the same one.
    fn step(&self, scope: &Scope<'k>) -> Val<'k> {
        let b = scope.builder();
        let (peak, squares) = (MaxAbs::new(scope), Partials::new(scope, b.zero(F32)));
        self.each(scope, |scope, x| {
            peak.add(scope, x);
            squares.add(|sum| sum + x * x);
        });
        let (peak, by_length) =
            (peak.value(), b.var(squares.total(Binary::Add).sqrt() * LENGTH.recip()));
        b.when(peak.gt(0.0) & peak.lt(SAFE_PEAKS[0]) | peak.gt(SAFE_PEAKS[1]), || {
            let squares = Partials::new(scope, b.zero(F64));
            self.each(scope, |_, x| squares.add(|sum| sum + x.cast(F64) * x.cast(F64)));
            b.set(by_length, (squares.total(Binary::Add).sqrt() / LENGTH).cast(F32));
        });
        b.get(by_length).at_least(peak * PEAK.recip()).at_least(f64::from(f32::MIN_POSITIVE))
            + peak * 0.0
    }

    /// Writes the rounded values to the row at `start`, in whole vectors.
    fn round(&self, scope: &Scope<'k>, step: Val<'k>, (into, start): (Buf, Val<'k>)) {
        let factor = step.like(1.0) / step;
        self.each(scope, |scope, x| {
            scope.builder().store(
                into,
                start + scope.first(),
                (x * factor + ROUNDER).bitcast(I32).cast(I16),
                None,
            );
        });
    }
}
