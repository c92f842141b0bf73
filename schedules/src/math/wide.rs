//! Double-double arithmetic: numbers of about 100 bits, as the sum of two `f64`s.

use std::ops::{Add, Mul};

use anyshape_loops::Val;

/// `high + low`, where `low` is about the rounding error of `high`.
#[derive(Clone, Copy)]
pub struct Wide<'b> {
    pub high: Val<'b>,
    pub low: Val<'b>,
}

impl<'b> Wide<'b> {
    /// `a + b` exactly (Knuth's two-sum).
    pub fn sum(a: Val<'b>, b: Val<'b>) -> Self {
        let high = a + b;
        let from_b = high - a;
        Self { high, low: (a - (high - from_b)) + (b - from_b) }
    }

    /// `a * b` exactly, if neither is near overflow. Without FMA this is Dekker's product.
    pub fn product(a: Val<'b>, b: Val<'b>) -> Self {
        let high = a * b;
        if a.builder.has_fma() {
            return Self { high, low: a.fma(b, -high) };
        }
        let halves = |x: Val<'b>| {
            let spread = x * f64::from((1 << 27) + 1);
            let top = spread - (spread - x);
            (top, x - top)
        };
        let ((a1, a0), (b1, b0)) = (halves(a), halves(b));
        Self { high, low: a1 * b1 - high + a1 * b0 + a0 * b1 + a0 * b0 }
    }
}

impl<'b> From<Val<'b>> for Wide<'b> {
    fn from(high: Val<'b>) -> Self {
        Self { high, low: high.like(0.0) }
    }
}

impl Add for Wide<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let sum = Self::sum(self.high, other.high);
        Self { high: sum.high, low: sum.low + (self.low + other.low) }
    }
}

impl Mul for Wide<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let Self { high, low } = Self::product(self.high, other.high);
        Self { high, low: self.high.fma(other.low, self.low.fma(other.high, low)) }
    }
}
