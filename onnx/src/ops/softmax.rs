//! Softmax, LogSoftmax and Hardmax.

use super::prelude::*;
use super::shape::as_matrix;

pub const OPERATORS: &[Operator] = &[
    one("Hardmax", 1, |g, n| along_axis(g, n, hardmax)),
    one("LogSoftmax", 1, |g, n| along_axis(g, n, log_softmax)),
    one("Softmax", 1, |g, n| along_axis(g, n, softmax)),
];

type Along = fn(&mut Graph, NodeId, usize) -> Result<NodeId>;

fn along_axis(g: &mut Graph, n: &Node, apply: Along) -> Result<NodeId> {
    let (x, is_early) = (n.input(0)?, n.opset < 13);
    along(g, x, n.axis(g, if is_early { 1 } else { -1 }, g.rank(x))?, is_early, apply)
}

/// Applies `apply` along `axis`. With `flattens`, as before opset 13, the axes from `axis` on count
/// as one.
pub fn along(
    g: &mut Graph,
    x: NodeId,
    axis: usize,
    flattens: bool,
    apply: Along,
) -> Result<NodeId> {
    let shape = g.shape(x);
    if !flattens || axis + 1 == shape.len() {
        return apply(g, x, axis);
    }
    let matrix = as_matrix(g, x, axis)?;
    let result = apply(g, matrix, 1)?;
    Ok(g.reshape(result, &shape)?)
}

pub fn softmax(g: &mut Graph, x: NodeId, axis: usize) -> Result<NodeId> {
    Ok(g.along(axis, Op::Softmax, x)?)
}

fn hardmax(g: &mut Graph, x: NodeId, axis: usize) -> Result<NodeId> {
    let best = g.position_of_extreme(Binary::Max, x, axis, false)?;
    let chosen = t(g.positions(x, axis)?).equals(best);
    Ok(g.eval(chosen.cast(g.dtype(x)))?)
}

pub fn log_softmax(g: &mut Graph, x: NodeId, axis: usize) -> Result<NodeId> {
    let wide = g.widen(x)?;
    let (peak, length) = (g.reduce(Binary::Max, wide, &[axis])?, g.shape(x).swap_remove(axis));
    let [zero, one] = [0, 1].map(|number| Expr::Const(Scalar::int(g.dtype(wide), number)));
    // Summed apart from the peak's 1, the small terms keep the peak's own result from being 0.
    let rest = g.compute(&g.shape(peak), |s, i| {
        let total = |of_peak: &Expr, of_others: &dyn Fn(Expr) -> Expr| {
            s.reduce(Binary::Add, &length, |k| {
                let shifted = s.load(wide, replaced(i, axis, k)) - s.load(peak, i);
                let is_peak = Expr::map(Compare::Eq, [shifted.clone(), zero.clone()]);
                Expr::map(Elementwise::Select, [is_peak, of_peak.clone(), of_others(shifted)])
            })
        };
        let ties = total(&one, &|_| zero.clone()) - one.clone();
        ties + total(&zero, &|shifted| Expr::map(Func::Exp, [shifted]))
    })?;
    let (shifted, rest) = (t(wide) - peak, t(rest));
    Ok(g.eval((shifted - rest.map(Func::Log1p)).cast(g.dtype(x)))?)
}
