//! The largest magnitude among vectors of `f32`, for the run-time checks that guard a fast path.

use anyshape_core::DType::{F32, I32};
use anyshape_loops::{Builder, Val, Var};

use crate::scope::Scope;

/// A running maximum of magnitudes. They are compared as integers, which is one instruction and
/// puts NaN above infinity.
#[derive(Clone, Copy)]
pub struct MaxAbs<'k> {
    builder: &'k Builder,
    lanes: Var,
}

impl<'k> MaxAbs<'k> {
    /// A maximum that starts at zero.
    pub fn new(scope: &Scope<'k>) -> Self {
        let builder = scope.builder();
        Self { builder, lanes: builder.var(builder.zero(I32).splat(scope.kernel.target.lanes)) }
    }

    /// Includes the active lanes of `value`.
    pub fn add(self, scope: &Scope<'k>, value: Val<'k>) {
        let bits = value.bitcast(I32) & i64::from(i32::MAX);
        let bits = scope.mask.map_or(bits, |mask| mask.select(bits, 0));
        self.builder.set(self.lanes, self.builder.get(self.lanes).max(bits));
    }

    /// The bits of the maximum, in every lane.
    pub fn bits(self) -> Val<'k> {
        self.builder.get(self.lanes).across_lanes(Val::max)
    }

    /// The maximum, which is NaN if any value was.
    pub fn value(self) -> Val<'k> {
        self.bits().bitcast(F32).lane(0)
    }

    /// Whether the maximum is at least the float that has these `bits`.
    pub fn reaches(self, bits: Val<'k>) -> Val<'k> {
        self.builder.get(self.lanes).ge(bits).any()
    }
}
