//! Losses.

use super::prelude::*;
use super::reduce::sum;
use super::softmax::log_softmax;

pub const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", 12, |g, n| likelihood(g, n, n.input(0)?)),
    many("SoftmaxCrossEntropyLoss", 12, cross_entropy),
];

fn cross_entropy(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let scores = n.input(0)?;
    let wide = g.widen(scores)?;
    let logs = log_softmax(g, wide, g.axis(1, g.rank(scores))?)?;
    Ok(vec![likelihood(g, n, logs)?, g.cast(logs, g.dtype(scores))?])
}

fn likelihood(g: &mut Graph, n: &Node, logs: NodeId) -> Result<NodeId> {
    let (logs, mut shape) = (g.widen(logs)?, g.shape(logs));
    let classes = shape.remove(g.axis(1, shape.len())?);
    let labels = g.indices(n.input(1)?)?;
    g.need_shape(labels, &shape, "it needs one label for each row")?;
    let ignored = match n.int("ignore_index") {
        Some(index) => t(labels).equals(Scalar::from(index)),
        None => t(g.fill(false.into(), &shape)?),
    };
    let labels = g.eval(ignored.select(0.0, labels))?;
    let column = g.unsqueeze(labels, &[1])?;
    let picked = g.take_along(logs, 1, column)?;
    let picked = g.squeeze(picked, &[1])?;
    let weight = match n.optional(2)? {
        Some(weights) => {
            let weights = g.reshape(weights, &[classes])?;
            t(g.gather(weights, 0, labels)?).cast(g.dtype(logs))
        }
        None => t(Scalar::int(g.dtype(logs), 1)),
    };
    let (loss, dtype) = (ignored.select(0.0, -t(picked) * &weight), g.dtype(n.input(0)?));
    let all: Vec<usize> = (0..shape.len()).collect();
    let total = match n.string("reduction").unwrap_or("mean") {
        "none" => return Ok(g.eval(loss.cast(dtype))?),
        "sum" => t(sum(g, loss, &all)?),
        "mean" => t(sum(g, loss, &all)?) / sum(g, ignored.select(0.0, weight), &all)?,
        other => invalid!("there is no reduction `{other}`"),
    };
    let total = g.eval(total.cast(dtype))?;
    Ok(g.only(total)?)
}
