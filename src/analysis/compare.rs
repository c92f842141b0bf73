//! Measures how far a value is from a reference, and judges that against thresholds.

use anyshape_core::Scalar;
use serde::Serialize;

use super::usage;
use crate::{AnyValue, Result, Tensor};

/// How far a value is from its reference. An error is infinite where the two differ in shape or in
/// anything but finite numbers.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The largest absolute error, as a share of the reference's largest finite magnitude. It is
    /// infinite if any integer differs.
    pub error: f64,
    /// The length of the difference over that of the reference. For integers, the share that differ.
    pub l2_error: f64,
    /// The element with the largest absolute error.
    pub absolute: Worst,
    /// The element with the largest error relative to its own reference, among those where that is
    /// not 0.
    pub relative: Worst,
    /// The cosine of the angle between the two, as vectors.
    pub cosine: f64,
    /// How the two differ in type, shape, keys or strings, if they do.
    pub mismatch: Option<String>,
    /// Whether the reference has NaN and no finite value, so that agreeing with it shows nothing.
    pub is_all_nan: bool,
}

/// The element at which an error is largest.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Worst {
    /// The size of the error.
    pub error: f64,
    /// The element's index. In a sequence or a map, its position among all the numbers.
    pub at: Vec<usize>,
    /// The element's value.
    pub actual: f64,
    /// The reference's value.
    pub expected: f64,
}

/// How two sets of scores agree, where each row along the last axis has a score for every class.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Agreement {
    /// How many rows were compared.
    pub rows: usize,
    /// The share of rows whose best class is the reference's.
    pub top1: f64,
    /// The share of rows whose five best classes include the reference's best.
    pub top5: f64,
    /// The mean Kullback-Leibler divergence from the reference, in nats.
    pub kl: f64,
}

/// What a comparison must meet. A threshold that is `None` is not applied.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thresholds {
    /// The most for [`Comparison::error`].
    pub tolerance: Option<f64>,
    /// The most for [`Comparison::l2_error`].
    pub max_l2_error: Option<f64>,
    /// The most for [`Comparison::absolute`].
    pub max_abs_error: Option<f64>,
    /// The most for [`Comparison::relative`].
    pub max_rel_error: Option<f64>,
    /// The least for [`Comparison::cosine`].
    pub min_cosine: Option<f64>,
    /// The least for [`Agreement::top1`].
    pub min_top1: Option<f64>,
    /// The least for [`Agreement::top5`].
    pub min_top5: Option<f64>,
    /// The most for [`Agreement::kl`].
    pub max_kl: Option<f64>,
}

/// Compares two tensors, which must be on the host.
pub fn compare(actual: &Tensor, expected: &Tensor) -> Comparison {
    compare_values(&actual.clone().into(), &expected.clone().into())
}

/// Compares two values of any kind. The order of a map's keys does not matter.
pub fn compare_values(actual: &AnyValue, expected: &AnyValue) -> Comparison {
    let (ours, theirs) = (Flat::of(actual), Flat::of(expected));
    let is_all_nan = theirs.numbers().any(|x| x.to_f64().is_nan())
        && !theirs.numbers().any(|x| x.to_f64().is_finite());
    if let Some((a, b)) = ours.structure.iter().zip(&theirs.structure).find(|(a, b)| a != b) {
        let worst = Worst { error: f64::INFINITY, ..Worst::default() };
        return Comparison {
            error: f64::INFINITY,
            l2_error: f64::INFINITY,
            absolute: worst.clone(),
            relative: worst,
            cosine: 0.0,
            mismatch: Some(format!("it has {a} in place of {b}")),
            is_all_nan,
        };
    }
    let finite = |flat: &Flat| {
        let magnitudes = flat.numbers().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
        magnitudes.fold(f64::MIN_POSITIVE, f64::max)
    };
    // The sums are of scaled values, so that no square overflows.
    let (scale, own_scale) = (finite(&theirs), finite(&ours));
    let (mut worst, mut sums) = (<[(usize, Worst); 2]>::default(), [0.0; 4]);
    let (mut count, mut unequal_integers) = (0, 0);
    for (position, (a, b)) in ours.numbers().zip(theirs.numbers()).enumerate() {
        let (x, y) = (a.to_f64(), b.to_f64());
        let are_finite = x.is_finite() && y.is_finite();
        let apart = match a.dtype().is_float() {
            false => a.to_int().abs_diff(b.to_int()) as f64,
            true if are_finite => (x - y).abs(),
            true if x == y || x.is_nan() && y.is_nan() => 0.0,
            true => f64::INFINITY,
        };
        count += 1;
        unequal_integers += usize::from(!a.dtype().is_float() && apart > 0.0);
        let relative = if !are_finite {
            apart
        } else if y == 0.0 {
            0.0
        } else {
            apart / y.abs()
        };
        for (worst, error) in worst.iter_mut().zip([apart, relative]) {
            if position == 0 || error > worst.1.error {
                *worst = (position, Worst { error, at: Vec::new(), actual: x, expected: y });
            }
        }
        if are_finite {
            let (x, y, apart) = (x / own_scale, y / scale, apart / scale);
            let terms = [x * y, x * x, y * y, apart * apart];
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
    let shape = expected.shape().map_or(vec![count], <[usize]>::to_vec);
    let [absolute, relative] = worst.map(|(at, worst)| Worst { at: index_of(at, &shape), ..worst });
    let [dot, own, length, apart] = sums;
    let (l2_error, cosine) = match absolute.error {
        0.0 => (0.0, 1.0),
        f64::INFINITY => (f64::INFINITY, 0.0),
        _ if own * length == 0.0 => ((apart / length).sqrt(), 0.0),
        _ => ((apart / length).sqrt(), (dot / (own * length).sqrt()).clamp(-1.0, 1.0)),
    };
    let (error, l2_error) = match unequal_integers {
        0 => (absolute.error / scale, l2_error),
        unequal => (f64::INFINITY, unequal as f64 / count as f64),
    };
    Comparison { error, l2_error, absolute, relative, cosine, mismatch: None, is_all_nan }
}

/// The index of the element at a row-major position. It is empty if there is no such element.
fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let digit = |&size: &usize| {
        let digit = position.checked_rem(size)?;
        position /= size;
        Some(digit)
    };
    let mut index: Vec<usize> =
        shape.iter().rev().map(digit).collect::<Option<_>>().unwrap_or_default();
    index.reverse();
    index
}

/// A value, split into what must match exactly and its numbers.
#[derive(Default)]
pub(super) struct Flat {
    /// Its types, shapes, lengths, keys and strings. A length comes before what it counts.
    structure: Vec<String>,
    tensors: Vec<Tensor>,
}

impl Flat {
    pub fn of(value: &AnyValue) -> Self {
        let mut flat = Self::default();
        flat.add(value);
        flat
    }

    fn add(&mut self, value: &AnyValue) {
        match value {
            AnyValue::Tensor(tensor) => {
                self.structure.push(format!("{}{:?}", tensor.dtype(), tensor.shape()));
                self.tensors.push(tensor.clone());
            }
            AnyValue::Strings(all) => {
                self.structure.push(format!("string{:?}", all.shape()));
                self.structure.extend(all.as_slice().iter().map(|text| format!("{text:?}")));
            }
            AnyValue::Sequence(items) => {
                self.structure.push(format!("a sequence of {}", items.len()));
                items.iter().for_each(|item| self.add(item));
            }
            AnyValue::Map { keys, values } => {
                let texts = |vector: &AnyValue| match vector {
                    AnyValue::Tensor(all) => all.scalars().map(|key| key.to_string()).collect(),
                    other => Self::of(other).structure.split_off(1),
                };
                let mut keys: Vec<(String, usize)> = texts(keys).into_iter().zip(0..).collect();
                keys.sort();
                self.structure.push(format!("a map of {}", keys.len()));
                for (key, position) in keys {
                    self.structure.push(format!("the key {key}"));
                    match &**values {
                        AnyValue::Tensor(all) => {
                            self.add(&Tensor::scalar(all.get(position)).into())
                        }
                        strings => self.structure.push(texts(strings).swap_remove(position)),
                    }
                }
            }
            AnyValue::None => self.structure.push("no value".into()),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = Scalar> + '_ {
        self.tensors.iter().flat_map(Tensor::scalars)
    }
}

impl Comparison {
    /// The worse of each figure of the two.
    pub fn worst(self, other: Self) -> Self {
        let larger = |a: Worst, b: Worst| if b.error > a.error { b } else { a };
        Self {
            error: self.error.max(other.error),
            l2_error: self.l2_error.max(other.l2_error),
            absolute: larger(self.absolute, other.absolute),
            relative: larger(self.relative, other.relative),
            cosine: self.cosine.min(other.cosine),
            mismatch: self.mismatch.or(other.mismatch),
            is_all_nan: self.is_all_nan || other.is_all_nan,
        }
    }
}

impl std::fmt::Display for Worst {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { error, at, actual, expected } = self;
        if *error == 0.0 {
            return write!(f, "0");
        }
        write!(f, "{error:.1e} at {at:?} ({} for {})", shown(*actual), shown(*expected))
    }
}

/// A number in its shortest form, with no more digits than an `f32` has if it is one.
pub(super) fn shown(x: f64) -> String {
    if f64::from(x as f32) == x { format!("{:?}", x as f32) } else { format!("{x:?}") }
}

impl Agreement {
    /// Adds the rows of one call, which have the same shape. Scores are logits, unless every row of
    /// the reference is a probability distribution. A row with NaN agrees with nothing.
    pub fn add(&mut self, actual: &Tensor, expected: &Tensor) {
        let classes = expected.shape().last().copied().unwrap_or(1).max(1);
        let row = |x: &Tensor, row: usize| -> Vec<f64> {
            (row * classes..(row + 1) * classes).map(|at| x.get(at).to_f64()).collect()
        };
        let is_distribution = |row: Vec<f64>| {
            row.iter().all(|&p| p >= 0.0) && (row.iter().sum::<f64>() - 1.0).abs() < 1e-2
        };
        let rows = 0..expected.len() / classes;
        let are_logits = !rows.clone().all(|number| is_distribution(row(expected, number)));
        let mut totals = [self.top1, self.top5, self.kl].map(|mean| mean * self.rows as f64);
        // The counts are whole, so that complete agreement is exactly 1.
        (totals[0], totals[1]) = (totals[0].round(), totals[1].round());
        for number in rows {
            let (ours, theirs) = (row(actual, number), row(expected, number));
            // Of equal scores, the first is the better, as in ArgMax.
            let best =
                (0..classes).fold(0, |best, n| if theirs[n] > theirs[best] { n } else { best });
            let beats = |&n: &usize| ours[n] > ours[best] || ours[n] == ours[best] && n < best;
            let has_nan = ours.iter().chain(&theirs).any(|x| x.is_nan());
            let rank = if has_nan { usize::MAX } else { (0..classes).filter(beats).count() };
            let [q, p] = [ours, theirs].map(|row| log_probabilities(row, are_logits));
            let terms =
                p.iter().zip(q).filter(|(p, _)| p.exp() != 0.0).map(|(p, q)| p.exp() * (p - q));
            let kl = Some(terms.sum::<f64>()).filter(|kl| !kl.is_nan());
            totals[0] += f64::from(rank < 1);
            totals[1] += f64::from(rank < 5);
            totals[2] += kl.map_or(f64::INFINITY, |kl| kl.max(0.0));
            self.rows += 1;
        }
        [self.top1, self.top5, self.kl] = totals.map(|total| total / self.rows.max(1) as f64);
    }
}

fn log_probabilities(row: Vec<f64>, are_logits: bool) -> Vec<f64> {
    // A probability too small for an `f32` was rounded to 0, which must not make the divergence infinite.
    let log = |p: f64| if p == 0.0 { f64::from(f32::from_bits(1)).ln() } else { p.ln() };
    let logits: Vec<f64> = if are_logits { row } else { row.into_iter().map(log).collect() };
    let peak = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total = logits.iter().map(|x| (x - peak).exp()).sum::<f64>().ln();
    logits.into_iter().map(|x| x - peak - total).collect()
}

impl Thresholds {
    /// The thresholds with these values, each given by the name of its field.
    pub fn named<'n>(values: impl IntoIterator<Item = (&'n str, f64)>) -> Result<Self> {
        let mut all = Self::default();
        for (name, value) in values {
            let (field, most) = match name {
                "tolerance" => (&mut all.tolerance, f64::MAX),
                "max_l2_error" => (&mut all.max_l2_error, f64::MAX),
                "max_abs_error" => (&mut all.max_abs_error, f64::MAX),
                "max_rel_error" => (&mut all.max_rel_error, f64::MAX),
                "min_cosine" => (&mut all.min_cosine, 1.0),
                "min_top1" => (&mut all.min_top1, 1.0),
                "min_top5" => (&mut all.min_top5, 1.0),
                "max_kl" => (&mut all.max_kl, f64::MAX),
                _ => return Err(usage(format!("there is no threshold `{name}`"))),
            };
            if !(0.0..=most).contains(&value) {
                let end = if most == 1.0 { "to 1" } else { "up" };
                return Err(usage(format!("`{name}` is a number from 0 {end}, not {value}")));
            }
            *field = Some(value);
        }
        Ok(all)
    }

    /// Each way in which `found` fails, as a sentence without its subject. A mismatch always fails.
    pub fn violations(&self, found: &Comparison) -> Vec<String> {
        if let Some(mismatch) = &found.mismatch {
            return vec![mismatch.clone()];
        }
        let all = [
            at_most("the error", found.error, self.tolerance),
            at_most("the L2 error", found.l2_error, self.max_l2_error),
            at_most("the absolute error", found.absolute.error, self.max_abs_error),
            at_most("the relative error", found.relative.error, self.max_rel_error),
            at_least("the cosine", found.cosine, self.min_cosine),
        ];
        all.into_iter().flatten().collect()
    }

    /// As [`Thresholds::violations`], for the agreement of scores.
    pub fn disagreements(&self, found: &Agreement) -> Vec<String> {
        let all = [
            at_least("top-1 agreement", found.top1, self.min_top1),
            at_least("top-5 agreement", found.top5, self.min_top5),
            at_most("the KL divergence", found.kl, self.max_kl),
        ];
        all.into_iter().flatten().collect()
    }

    /// Whether any threshold is on the agreement of scores.
    pub fn judge_scores(&self) -> bool {
        self.min_top1.or(self.min_top5).or(self.max_kl).is_some()
    }
}

fn at_most(what: &str, found: f64, most: Option<f64>) -> Option<String> {
    let most = most.filter(|most| found.is_nan() || found > *most)?;
    Some(format!("{what} is {found:.1e}, and {most:e} is allowed"))
}

fn at_least(what: &str, found: f64, least: Option<f64>) -> Option<String> {
    let least = least.filter(|least| found.is_nan() || found < *least)?;
    Some(format!("{what} is {found:.6}, and {least} is needed"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Strings;

    fn matrix(columns: usize, values: &[f32]) -> Tensor {
        Tensor::new(&[values.len() / columns, columns], values).unwrap()
    }

    #[test]
    fn each_error_has_its_own_place() {
        let found =
            compare(&matrix(2, &[0.5, 1.5, 102.0, 4.0]), &matrix(2, &[0.0, 1.0, 100.0, 4.0]));
        assert_eq!((found.absolute.error, &found.absolute.at[..]), (2.0, &[1, 0][..]));
        assert_eq!((found.relative.error, &found.relative.at[..]), (0.5, &[0, 1][..]));
        assert_eq!(found.error, 0.02);
        assert!((found.l2_error - (4.5f64 / 10017.0).sqrt()).abs() < 1e-12);
        let cosine = compare(&matrix(2, &[3.0, 4.0]), &matrix(2, &[4.0, 3.0])).cosine;
        assert!((cosine - 0.96).abs() < 1e-12);
    }

    #[test]
    fn no_threshold_accepts_a_stray_nan_or_another_shape() {
        let lax = [
            Thresholds { tolerance: Some(1e30), ..Default::default() },
            Thresholds { max_abs_error: Some(1e30), ..Default::default() },
            Thresholds { max_rel_error: Some(1e30), ..Default::default() },
            Thresholds { min_cosine: Some(1e-9), ..Default::default() },
        ];
        let expected = matrix(2, &[0.0, f32::INFINITY]);
        for thresholds in lax {
            let passes = |actual| thresholds.violations(&compare(&actual, &expected)).is_empty();
            assert!(passes(expected.clone()));
            assert!(!passes(matrix(2, &[f32::NAN, f32::INFINITY])));
            assert!(!passes(matrix(2, &[0.0, 3e38])));
            assert!(!passes(matrix(1, &[0.0, f32::INFINITY])));
        }
    }

    #[test]
    fn integers_that_one_float_holds_still_differ() {
        let [a, b] = [0, 1].map(|n| Tensor::new(&[2], &[(1i64 << 60) + n, 0]).unwrap());
        let found = compare(&a, &b);
        assert_eq!((found.error, found.absolute.error, found.l2_error), (f64::INFINITY, 1.0, 0.5));
    }

    #[test]
    fn maps_are_compared_by_key() {
        let map = |keys: [&str; 2], values: [f32; 2]| AnyValue::Map {
            keys: Box::new(Strings::new(&[2], keys).unwrap().into()),
            values: Box::new(Tensor::new(&[2], &values).unwrap().into()),
        };
        let expected = map(["a", "b"], [1.0, 2.0]);
        assert_eq!(compare_values(&map(["b", "a"], [2.0, 1.0]), &expected).error, 0.0);
        assert_eq!(compare_values(&map(["b", "a"], [1.0, 2.0]), &expected).error, 0.5);
        assert!(compare_values(&map(["a", "c"], [1.0, 2.0]), &expected).mismatch.is_some());
    }

    #[test]
    fn agreement_is_pooled_over_calls() {
        let (mut found, expected) = (Agreement::default(), matrix(6, &[9., 1., 2., 3., 4., 5.]));
        for first in [9.0, 1.5, 0.0, f32::NAN] {
            found.add(&matrix(6, &[first, 1., 2., 3., 4., 5.]), &expected);
        }
        assert_eq!((found.rows, found.top1, found.top5, found.kl), (4, 0.25, 0.5, f64::INFINITY));
    }

    #[test]
    fn logits_and_probabilities_give_one_divergence() {
        let wanted = 0.75 * 1.5f64.ln() + 0.25 * 0.5f64.ln();
        for (actual, expected) in [([0.5, 0.5], [0.75, 0.25]), ([7.0, 7.0], [3f32.ln(), 0.0])] {
            let mut found = Agreement::default();
            found.add(&matrix(2, &actual), &matrix(2, &expected));
            assert!((found.kl - wanted).abs() < 1e-6, "{found:?}");
        }
    }
}
