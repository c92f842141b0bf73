//! Experimental operators that ONNX withdrew at opset 10. Old models still have them, and ONNX
//! Runtime still runs them.

use super::activation::{activate, softplus};
use super::common::vector;
use super::movement;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Affine", 1, |g, n| {
        activate(g, n, |n, x| {
            Ok(x * n.float("alpha").unwrap_or(1.0) + n.float("beta").unwrap_or(0.0))
        })
    }),
    one("Crop", 1, crop),
    one("DynamicSlice", 1, |g, n| n.import_as(g, movement::OPERATORS, "Slice")),
    one("ImageScaler", 1, scale_image),
    one("ParametricSoftplus", 1, |g, n| activate(g, n, |n, x| scaled(n, x, softplus))),
    one("Scale", 1, |g, n| activate(g, n, |n, x| Ok(x * n.float("scale").unwrap_or(1.0)))),
    one("ScaledTanh", 1, |g, n| activate(g, n, |n, x| scaled(n, x, |x| x.map(Func::Tanh)))),
];

/// `alpha * function(beta * x)`.
fn scaled(n: &Node, x: Term, function: fn(&Term) -> Term) -> Result<Term> {
    Ok(function(&(x * n.required("beta", Node::float)?)) * n.required("alpha", Node::float)?)
}

fn crop(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let [_, _, height, width] = g.sizes(x)?;
    let &[left @ (0..), top @ (0..), right @ (0..), bottom @ (0..)] =
        n.required("border", Node::ints)?
    else {
        invalid!("`border` needs 4 amounts that are not negative")
    };
    let [rows, cols] = match n.ints("scale").unwrap_or_default() {
        [] => [height - top - bottom, width - left - right],
        &[rows, cols] => [rows, cols].map(Dim::from),
        _ => invalid!("`scale` needs a height and a width"),
    };
    let x = g.part(x, 2, &top.into(), &rows)?;
    Ok(g.part(x, 3, &left.into(), &cols)?)
}

fn scale_image(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let ([_, channels, _, _], dtype) = (g.sizes(x)?, g.dtype(x));
    let mut y = t(g.widen(x)?) * n.float("scale").unwrap_or(1.0);
    if let Some(bias) = n.floats("bias").filter(|bias| !bias.is_empty()) {
        g.need(channels.equals(bias.len()), "it needs a bias for each channel")?;
        let bias = vector(g, bias)?;
        y = y + t(g.unsqueeze(bias, &[1, 2])?).cast(dtype.widened());
    }
    Ok(g.eval(y.cast(dtype))?)
}
