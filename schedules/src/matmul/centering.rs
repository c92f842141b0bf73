//! Makes int8 register tiles of [`Word::Centered`] exact.
//!
//! Such a tile gives the sums of `(a - 128) * b`. For a row of zeros that is what every row lacks, so a task
//! multiplies one such row by its strip, and subtracts the result before the epilogue.
//!
//! [`Word::Centered`]: anyshape_targets::Word::Centered

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val};
use anyshape_targets::TileShape;

use super::Problem;
use super::right::Strip;
use crate::scope::{Scope, quotient};
use crate::tiles::{Operand, Product};

pub struct Centering {
    /// A row of zeros, as long as a pass.
    zeros: Buf,
    /// Its products with the strip, over the passes so far.
    offsets: Buf,
}

impl Centering {
    /// For passes of up to `step` terms, which is a multiple of 16, and strips of `width` columns.
    pub fn new(scope: &Scope<'_>, step: &Dim, width: i64) -> Self {
        let (b, zeros) = (scope.builder(), scope.kernel.scratch(DType::U8, step.clone()));
        b.range(0, quotient(scope.int(step), b.index(16)), |number| {
            b.store(zeros, number * 16, b.zero(DType::U8).splat(16), None);
        });
        Self { zeros, offsets: scope.kernel.scratch(DType::I32, width) }
    }

    /// Multiplies the zeros by one pass of a strip, whose packed columns are `panels`.
    pub fn add_pass<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem,
        shape: TileShape,
        &Strip { rows, cols, .. }: &Strip<'_, 'k>,
        panels: Operand<'k>,
    ) {
        let b = scope.builder();
        let one_row = |buf| Operand { buf, offset: b.index(0), stride: b.index(0) };
        let product = Product {
            rows: b.index(1),
            cols: cols[1] - cols[0],
            depth: rows[1] - rows[0],
            accumulate: rows[0].gt(0),
            a: one_row(self.zeros),
            a_step: b.index(1),
            b: panels,
            c: one_row(self.offsets),
            ahead: None,
        };
        product.multiply_tile_row(scope, shape, &problem.cols);
    }

    /// Runs the epilogue on the corrected `sums` of these rows and columns.
    pub fn finish<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem,
        batch: &[Dim],
        [rows, cols]: [[Val<'k>; 2]; 2],
        sums: Operand<'k>,
    ) {
        problem.finish_with(scope, batch, [rows, cols], &|scope, row, _| {
            let col = scope.first() - cols[0];
            let load = |buf, at| scope.builder().load(buf, at, scope.lanes(), None);
            load(sums.buf, sums.offset + (row - rows[0]) * sums.stride + col)
                - load(self.offsets, col)
        });
    }
}
