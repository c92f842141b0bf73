//! Running sums and products.

use super::prelude::*;
use crate::body::{self, Step};

pub const OPERATORS: &[Operator] = &[
    one("CumProd", 26, |g, n| running(g, n, Binary::Mul, 1)),
    one("CumSum", 11, |g, n| running(g, n, Binary::Add, 0)),
    one("LogCumSumExp", 29, log_cum_sum_exp),
];

fn running(g: &mut Graph, n: &Node, op: Binary, neutral: i128) -> Result<NodeId> {
    let [mut x, axis] = n.inputs()?;
    let axis = g.only(axis)?;
    let axis = g.axis(n.known_ints(g, axis)?[0], g.rank(x))?;
    if n.flag("reverse") {
        x = g.reverse(x, axis)?;
    }
    if n.flag("exclusive") {
        let before = (0..g.rank(x)).map(|other| i64::from(other == axis).into()).collect();
        let neutral = g.scalar(Scalar::int(g.dtype(x), neutral));
        x = g.add(Op::Pad { before, shape: g.shape(x) }, &[x, neutral])?;
    }
    let result = g.along(axis, Op::Scan(op), x)?;
    if n.flag("reverse") { Ok(g.reverse(result, axis)?) } else { Ok(result) }
}

/// No one shift suits every prefix, so this joins spans pairwise, doubling them in each pass.
fn log_cum_sum_exp(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let axis = n.axis(g, 0, g.rank(x))?;
    let length = g.shape(x).swap_remove(axis);
    let initial = [g.widen(x)?, g.scalar(1i64.into())];
    let results = body::counted(g, &(&length - 1), &initial, &|inner, _, carried| {
        let (g, totals, span) = (inner.graph(), carried[0], carried[1]);
        let all = g.iota(&length)?;
        let back = g.eval((t(all) - span).max(0.0))?;
        let earlier = g.gather(totals, axis, back)?;
        let peak = t(totals).max(earlier);
        let rest = (-(t(totals) - earlier).map(Unary::Abs)).map(Func::Exp).map(Func::Log1p);
        let joined = peak.map(Unary::Abs).equals(f64::INFINITY).select(&peak, &peak + rest);
        let next = t(g.positions(totals, axis)?).ge(span).select(joined, totals);
        let carried = vec![g.eval(next)?, g.eval(t(span) * 2.0)?];
        Ok(Step { again: Some(g.eval(t(carried[1]).lt(&length))?), carried, stacked: vec![] })
    });
    Ok(g.cast(results?[0], g.dtype(x))?)
}
