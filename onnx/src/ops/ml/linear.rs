//! Linear classifiers and regressors.

use super::scores::{Transform, best_class, dot_rows, label_of, labels, matrix, samples};
use crate::ops::common::vector;
use crate::ops::prelude::*;

/// The `targets` raw scores of each sample.
fn scores(g: &mut Graph, n: &Node, targets: usize) -> Result<NodeId> {
    let (x, weights) = (samples(g, n, DType::F32)?, matrix(g, n, "coefficients", targets)?);
    let products = dot_rows(g, x, weights)?;
    let intercepts = n.floats("intercepts").unwrap_or_default();
    if intercepts.is_empty() {
        return Ok(products);
    }
    ensure!(intercepts.len() == targets, "it needs {targets} intercepts");
    let sum = t(products) + vector(g, intercepts)?;
    Ok(g.eval(sum)?)
}

pub fn regressor(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let scores = scores(g, n, n.int("targets").unwrap_or(1).max(0) as usize)?;
    Transform::of(n)?.apply(g, scores)
}

/// `multi_class` records how the model was trained, and does not change its scores.
pub fn classifier(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (labels, transform) =
        (labels(n, "classlabels_ints", "classlabels_strings")?, Transform::of(n)?);
    let given = n.floats("intercepts").filter(|intercepts| !intercepts.is_empty());
    let count = given.map_or(labels.len(), <[f32]>::len);
    let scores = scores(g, n, count)?;
    let is_positive = t(scores).gt(0.0);
    Ok(match (count, labels.len()) {
        (1, 2) => {
            vec![label_of(g, &labels, is_positive)?, transform.both_classes(g, scores, true)?]
        }
        (1, _) => vec![label_of(g, &[0, 1], is_positive)?, transform.apply(g, scores)?],
        _ => {
            ensure!(labels.len() == count, "it needs a label for each of {count} classes");
            let class = best_class(g, scores)?;
            vec![label_of(g, &labels, class)?, transform.apply(g, scores)?]
        }
    })
}
