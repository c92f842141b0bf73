//! Rounds the rows of a matmul's left operand to int16, and scales its sums back. See
//! [`anyshape_graph::int16`].
//!
//! A block of rows is rounded once for all its strips, while it is in the first-level cache, so the rounding
//! takes no pass over memory. A pass over the inner axis is one block with its own scales.

use anyshape_core::DType::{F32, I16};
use anyshape_core::Dim;
use anyshape_graph::int16;
use anyshape_loops::{Buf, Val, Var};

use super::left::Left;
use super::{Passes, Problem};
use crate::int16::Part;
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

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
    totals: Buf,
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
    /// at `held`. After the last block it runs the epilogue on those.
    pub fn add<'k>(
        &self,
        scope: &Scope<'k>,
        (problem, batch): (&Problem, &[Dim]),
        (pass, is_last): (Val<'k>, Val<'k>),
        [rows, cols]: [[Val<'k>; 2]; 2],
        (sums, held): (Operand<'k>, Val<'k>),
    ) {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let (of_weights, (scope, block)) =
            (kernel.graph[kernel.group.head()].args[2], scope.at(&self.blocks[0].into(), pass));
        let at = |scope: &Scope<'k>, row: Val<'k>| {
            (row - rows[0]) * sums.stride + scope.first() - cols[0]
        };
        let total = |scope: &Scope<'k>, row: Val<'k>, col: &Dim| {
            let step = b.load(self.steps, (row - b.get(self.top)) * self.blocks[0] + pass, 1, None);
            let sum = b.load(sums.buf, sums.offset + at(scope, row), scope.lanes(), None);
            let own = sum.cast(F32) * scope.value(of_weights, &[block.clone(), col.clone()]) * step;
            match self.blocks[0] {
                1 => own,
                _ => {
                    pass.gt(0).select(
                        b.load(self.totals, held + at(scope, row), scope.lanes(), None),
                        0.0,
                    ) + own
                }
            }
        };
        let keep = || {
            b.range(rows[0], rows[1], |row| {
                scope.vectors(&problem.cols, cols, |scope, col| {
                    b.store(self.totals, held + at(scope, row), total(scope, row, &col), None)
                });
            });
        };
        b.branch(
            is_last | b.constant(self.blocks[0] == 1),
            || problem.finish_with(&scope, batch, [rows, cols], &total),
            keep,
        );
    }
}
