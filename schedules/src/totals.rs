//! Adds up the blocks of a long matrix product, in the order that [`anyshape_core::sums`] defines.

use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val};

use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

/// Scratch for the totals of the blocks so far, laid out as the sums of one block are.
#[derive(Clone)]
pub struct Totals {
    terms: Dim,
    /// `None` if there is never a second block.
    buf: Option<Buf>,
}

impl Totals {
    /// Totals for `size` dot products of `terms` terms each.
    pub fn new(scope: &Scope<'_>, terms: &Dim, size: impl Into<Dim>) -> Self {
        let fits = |blocks: i64| scope.facts.proves(&terms.le(blocks * PRODUCT_BLOCK));
        // The sum of two `f32` rounds to the same bits with and without `f64` between.
        let dtype = if fits(2) { DType::F32 } else { DType::F64 };
        Self { terms: terms.clone(), buf: (!fits(1)).then(|| scope.kernel.scratch(dtype, size)) }
    }

    /// Whether there may be several blocks.
    pub fn is_needed(&self) -> bool {
        self.buf.is_some()
    }

    /// Calls `multiply` for each block's span of terms, which must leave that block's sums in
    /// `sums`. Afterwards `sums` holds the totals. With no terms there is one empty block.
    pub fn each_block<'k>(
        &self,
        scope: &Scope<'k>,
        sums: Operand<'k>,
        shape: [Val<'k>; 2],
        multiply: impl FnOnce([Val<'k>; 2]),
    ) {
        let (b, terms) = (scope.builder(), scope.int(&self.terms));
        if !self.is_needed() {
            return multiply([b.index(0), terms]);
        }
        b.range(0, scope.int(&self.terms.ceil_div(PRODUCT_BLOCK).max(1)), |number| {
            multiply([number, number + 1].map(|number| (number * PRODUCT_BLOCK).min(terms)));
            self.add(scope, number, sums, shape);
        });
    }

    /// Adds the `sums` of block `number`, in whole vectors. After the last they are the whole sums.
    pub fn add<'k>(
        &self,
        scope: &Scope<'k>,
        number: Val<'k>,
        sums: Operand<'k>,
        [rows, cols]: [Val<'k>; 2],
    ) {
        let Some(totals) = self.buf else { return };
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        let (terms, width) = (scope.int(&self.terms), i64::from(lanes));
        let add_into = |into: Buf| {
            b.range(0, rows, |row| {
                b.range(0, quotient(cols + (width - 1), b.index(width)), |vector| {
                    let at = sums.offset + row * sums.stride + vector * width;
                    let own = b.load(sums.buf, at, lanes, None).cast(b.element_type(totals));
                    let total = number.gt(0).select(b.load(totals, at, lanes, None), 0.0) + own;
                    b.store(into, at, total.cast(b.element_type(into)), None);
                });
            });
        };
        b.branch(
            ((number + 1) * PRODUCT_BLOCK).lt(terms),
            || add_into(totals),
            || b.when(number.gt(0), || add_into(sums.buf)),
        );
    }
}
