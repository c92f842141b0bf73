//! Rounds vectors to int16, as [`anyshape_graph::int16`] defines.

use anyshape_core::DType::{F32, F64, I16, I32, I64};
use anyshape_core::Dim;
use anyshape_core::scalar::Binary;
use anyshape_graph::int16::{LENGTH, PEAK};
use anyshape_loops::{Buf, Val};

use crate::max_abs::MaxAbs;
use crate::reduce::Partials;
use crate::scope::Scope;
use crate::tiles::Operand;

/// Added to a small `f32`, this rounds it and leaves the integer in the low bits.
const ROUNDER: f64 = 12_582_912.0;

/// Between these magnitudes, the squares that matter to a sum neither overflow nor underflow `f32`.
const SAFE_PEAKS: [f64; 2] = [1e-12, 1e16];

/// An `i32` whose low 16 bits are `x` rounded to the nearest integer.
pub fn low_bits(x: Val<'_>) -> Val<'_> {
    (x + ROUNDER).bitcast(I32)
}

/// The step of values whose largest magnitude is `peak`, and whose sums need at least the step `least`. It
/// is NaN unless they are finite.
pub fn step<'k>(least: Val<'k>, peak: Val<'k>) -> Val<'k> {
    least.at_least(peak * PEAK.recip()).at_least(f64::from(f32::MIN_POSITIVE)) + peak * 0.0
}

/// One block of one row.
pub struct Part<'k> {
    pub a: Operand<'k>,
    pub a_step: Val<'k>,
    pub depth: Dim,
    pub ends: [Val<'k>; 2],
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
    pub fn step(&self, scope: &Scope<'k>) -> Val<'k> {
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
        step(b.get(by_length), peak)
    }

    /// Writes the rounded values to the row at `start`, in whole vectors.
    pub fn round(&self, scope: &Scope<'k>, step: Val<'k>, (into, start): (Buf, Val<'k>)) {
        let factor = step.like(1.0) / step;
        self.each(scope, |scope, x| {
            scope.builder().store(
                into,
                start + scope.first(),
                low_bits(x * factor).cast(I16),
                None,
            );
        });
    }
}
