//! The tensor operators of the `ai.onnx.ml` domain.

use super::prelude::*;

const ML: &str = "ai.onnx.ml";

pub const OPERATORS: &[Operator] = &[
    one("ArrayFeatureExtractor", 1, extract).domain(ML),
    one("Binarizer", 1, binarize).domain(ML),
];

fn extract(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [mut x, at] = n.inputs()?;
    if g.rank(x) == 1 {
        x = g.unsqueeze(x, &[0])?;
    }
    let at = g.reshape(at, &[g.ty(at).count()])?;
    Ok(g.gather(x, g.axis(-1, g.rank(x))?, at)?)
}

fn binarize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, threshold) = (n.input(0)?, n.float("threshold").unwrap_or(0.0));
    let dtype = g.dtype(x);
    Ok(g.eval(t(x).cast(super::common::float_type(dtype)).gt(threshold).cast(dtype))?)
}
