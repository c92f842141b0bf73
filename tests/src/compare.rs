//! Compares outputs with expected values, element by element, within a fixed relative tolerance.

use anyshape::{DType, Tensor};

use crate::reference::Reference;

/// Describes the first element of `ours` that differs from `expected`, if there is one.
///
/// Integers, NaN and infinities must match exactly. The error of any other float is relative to its
/// own magnitude, or to its tensor's median magnitude if that is larger, which allows for sums that
/// cancel. So a tensor of small values is checked as closely as any, and an outlier hides nothing.
pub fn difference(ours: &[Tensor], expected: &[Tensor]) -> Option<String> {
    first_mismatch(ours, expected, |sorted| sorted.get(sorted.len() / 2).copied().unwrap_or(0.0))
}

impl Reference<'_> {
    /// Like [`difference`] from the interpreter's outputs, for graphs that may magnify rounding.
    ///
    /// Outputs that fail that comparison still pass if the reference's trials show that rounding
    /// explains every element, and no error exceeds the tolerance of the largest magnitude, or of 1.
    pub fn strict_difference(&mut self, ours: &[Tensor]) -> Option<String> {
        difference(ours, &self.expected)?;
        let largest = |sorted: &[f64]| sorted.last().map_or(1.0, |last| last.max(1.0));
        first_mismatch(ours, &self.expected, largest).or_else(|| self.difference(ours))
    }
}

/// The relative tolerance, and the spacing of the subnormal numbers, which is always allowed.
fn tolerance(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F64 => (1e-12, f64::from_bits(1)),
        DType::F32 => (2e-5, f32::from_bits(1).into()),
        DType::F16 => (2e-3, 2f64.powi(-24)),
        _ => (1.6e-2, 2f64.powi(-133)),
    }
}

/// `scale` gets a tensor's finite, non-zero magnitudes in ascending order, and returns the least
/// magnitude that an error is measured against.
fn first_mismatch(
    ours: &[Tensor],
    expected: &[Tensor],
    scale: impl Fn(&[f64]) -> f64,
) -> Option<String> {
    assert_eq!(ours.len(), expected.len());
    ours.iter().zip(expected).enumerate().find_map(|(output, (ours, expected))| {
        if (ours.dtype(), ours.shape()) != (expected.dtype(), expected.shape()) {
            return Some(format!("output {output} is {ours}, not {expected}"));
        }
        let magnitudes = expected.scalars().map(|x| x.to_f64().abs());
        let mut magnitudes: Vec<f64> = magnitudes.filter(|x| x.is_finite() && *x > 0.0).collect();
        magnitudes.sort_unstable_by(f64::total_cmp);
        let (scale, (relative, spacing)) = (scale(&magnitudes), tolerance(ours.dtype()));
        let is_close = |a: f64, b: f64| match b.is_finite() {
            true => (a - b).abs() <= spacing.max(relative * b.abs().max(scale)),
            false => a == b || a.is_nan() && b.is_nan(),
        };
        let at = ours.scalars().zip(expected.scalars()).position(|(a, b)| {
            a != b && !(a.dtype().is_float() && is_close(a.to_f64(), b.to_f64()))
        })?;
        let (shape, a, b) = (ours.shape(), ours.get(at), expected.get(at));
        Some(format!("element {at} of output {output}, of shape {shape:?}, is {a}, not {b}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::Rounding;

    fn vector(values: &[f32]) -> [Tensor; 1] {
        [Tensor::new(&[values.len()], values).unwrap()]
    }

    #[test]
    fn small_values_are_checked_alone_and_beside_an_outlier() {
        let differs = |ours, expected| difference(&vector(ours), &vector(expected)).is_some();
        assert!(!differs(&[1.000001e-9, 2e-9], &[1e-9, 2e-9]));
        assert!(differs(&[0.0, 0.0], &[1e-9, 2e-9]));
        assert!(differs(&[1.0, 2.5, 1e9], &[1.0, 2.0, 1e9]));
        assert!(differs(&[1.0, 3e38], &[1.0, f32::INFINITY]));
    }

    #[test]
    fn only_rounding_excuses_a_larger_relative_error() {
        let graph = crate::parse("%x: f32[n] = input x\n%y = softmax %x\noutput y = %y");
        let inputs = vector(&[0.0, -20.0, -20.0]);
        let mut reference = Reference::new(&graph, &inputs, Rounding::Ours).unwrap();
        assert_eq!(reference.strict_difference(&reference.expected.clone()), None);
        assert!(reference.strict_difference(&vector(&[1.0, 0.0, 0.0])).is_some());
    }
}
