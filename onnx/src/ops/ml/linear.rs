//! Linear classifiers and regressors.

use super::encoders::Listed;
use super::scores::{Transform, best_class, classified, dot_rows, labels, matrix, samples};
use crate::ops::common::vector;
use crate::ops::prelude::*;
use crate::value::Value;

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
pub fn classifier(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let ((mut labels, classes), transform) = (labels(g, n, "classlabels_ints")?, Transform::of(n)?);
    let given = n.floats("intercepts").filter(|intercepts| !intercepts.is_empty());
    let count = given.map_or(classes, <[f32]>::len);
    let scores = scores(g, n, count)?;
    let is_positive = t(scores).gt(0.0);
    let (class, scores) = match (count, classes) {
        (1, 2) => (is_positive, transform.both_classes(g, scores, true)?),
        (1, _) => {
            labels = match labels {
                Listed::Numbers(_) => Listed::Numbers(vector(g, &[0i64, 1])?),
                Listed::Texts(_) => Listed::Texts(vec!["0", "1"]),
            };
            (is_positive, transform.apply(g, scores)?)
        }
        _ => {
            ensure!(classes == count, "it needs a label for each of {count} classes");
            (best_class(g, scores)?, transform.apply(g, scores)?)
        }
    };
    classified(g, &labels, class, scores)
}
