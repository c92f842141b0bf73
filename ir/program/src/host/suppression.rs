//! Greedy non-maximum suppression. Its time follows the boxes whose scores pass the threshold.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyshape_core::{Tensor, TensorError};

use super::{HostOperator, Result, operators};
use crate::Attributes;

pub const OPERATORS: &[HostOperator] = operators! {
    suppress: "f32[batch, n, 4], f32[batch, classes, n], i64[], f32[], f32[] -> i64[kept, 3]",
};

/// Loops test this many elements before they branch, which lets them use vectors.
const RUN: usize = 32;

/// The coordinates of one corner of a box, and then of the opposite one.
type Corners = [f32; 4];

/// The image, class and number of each box that is kept, in order of falling score within a class.
///
/// The arguments are boxes, scores, the most boxes of one class, the greatest intersection over union
/// that two may have, and a value that each score must exceed. If that is NaN, any number does.
fn suppress(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    let [boxes, scores, limit, tolerance, floor] = args else {
        return Err("it needs five tensors".into());
    };
    let &[batch, classes, count] = scores.shape() else { return Err("it needs scores".into()) };
    let is_scalar = |x: &&Tensor| x.len() == 1;
    if boxes.shape() != [batch, count, 4] || ![limit, tolerance, floor].iter().all(is_scalar) {
        return Err("its boxes, scores and thresholds do not agree".into());
    }
    let run = || -> Result<Tensor, TensorError> {
        let limit = usize::try_from(limit.as_slice::<i64>()?[0]).unwrap_or(0);
        let (tolerance, floor) = (tolerance.as_slice()?[0], floor.as_slice()?[0]);
        let (boxes, mut rows) = (boxes.as_slice()?.as_chunks().0, Vec::new());
        for (list, scores) in scores.as_slice()?.chunks(count.max(1)).enumerate() {
            let (image, class, mut kept) = (list / classes, list % classes, Kept::default());
            let mut candidates = candidates(scores, floor);
            // The caller reports a cancellation.
            while kept.areas.len() < limit
                && (!candidates.len().is_multiple_of(256) || crate::run::proceed().is_ok())
                && let Some((_, Reverse(number))) = candidates.pop()
            {
                if kept.admit(boxes[image * count + number], tolerance) {
                    rows.push([image, class, number].map(|it| it as i64));
                }
            }
        }
        Tensor::new(&[rows.len(), 3], rows.as_flattened())
    };
    Ok(vec![run().map_err(|error| error.to_string())?])
}

/// The numbers of the scores that exceed `floor`. The greatest pops first, and of equals the first.
fn candidates(scores: &[f32], floor: f32) -> BinaryHeap<(i32, Reverse<usize>)> {
    let passes = |score: f32| (score > floor) | (floor.is_nan() & !score.is_nan());
    let key = |score: f32| (score.abs().to_bits() as i32) * if score < 0.0 { -1 } else { 1 };
    let mut found = Vec::new();
    for (start, run) in (0..).step_by(RUN).zip(scores.chunks(RUN)) {
        if run.iter().fold(false, |any, &score| any | passes(score)) {
            let passing = (start..).zip(run).filter(|&(_, &score)| passes(score));
            found.extend(passing.map(|(number, &score)| (key(score), Reverse(number))));
        }
    }
    found.into()
}

/// The boxes that have been kept.
#[derive(Default)]
struct Kept {
    /// The low sides on both axes, and then the high sides.
    sides: [Vec<f32>; 4],
    areas: Vec<f32>,
}

impl Kept {
    /// Adds the box, unless it overlaps another by more than `tolerance`.
    fn admit(&mut self, [a, b, c, d]: Corners, tolerance: f32) -> bool {
        // A box with a NaN has a NaN area, and so overlaps none.
        let (sides, area) =
            ([a.min(c), b.min(d), a.max(c), b.max(d)], (c - a).abs() * (d - b).abs());
        let common = |axis: usize, low: f32, high: f32| {
            let low = if low > sides[axis] { low } else { sides[axis] };
            let high = if high < sides[axis + 2] { high } else { sides[axis + 2] };
            if high > low { high - low } else { 0.0 }
        };
        let is_covered = (0..self.areas.len()).step_by(RUN).any(|start| {
            let run = start..self.areas.len().min(start + RUN);
            let [top, left, bottom, right] = self.sides.each_ref().map(|all| &all[run.clone()]);
            self.areas[run].iter().enumerate().fold(false, |any, (n, other)| {
                let shared = common(0, top[n], bottom[n]) * common(1, left[n], right[n]);
                any | (shared / (other + area - shared) > tolerance)
            })
        });
        if !is_covered {
            self.sides.iter_mut().zip(sides).for_each(|(all, side)| all.push(side));
            self.areas.push(area);
        }
        !is_covered
    }
}
