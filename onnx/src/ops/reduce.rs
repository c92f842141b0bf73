//! Reductions.

use super::common::float_type;
use super::prelude::*;

const FIRST_NAN: &str = "NaN wins, as in NumPy.";

pub const OPERATORS: &[Operator] = &[
    one("ArgMax", 1, |g, n| arg_extreme(g, n, Binary::Max)).note(FIRST_NAN),
    one("ArgMin", 1, |g, n| arg_extreme(g, n, Binary::Min)).note(FIRST_NAN),
    one("ReduceL1", 1, |g, n| reduction(g, n, |g, x, axes| sum(g, t(x).map(Unary::Abs), axes))),
    one("ReduceL2", 1, |g, n| reduction(g, n, l2)),
    one("ReduceLogSum", 1, |g, n| reduction(g, n, log_sum)),
    one("ReduceLogSumExp", 1, |g, n| reduction(g, n, log_sum_exp)),
    one("ReduceMax", 1, |g, n| {
        reduction(g, n, |g, x, axes| Ok(g.extreme(Binary::Max, x, axes)?))
    }),
    one("ReduceMean", 1, |g, n| reduction(g, n, mean))
        .note("The mean of nothing is 0, as in ONNX Runtime."),
    one("ReduceMin", 1, |g, n| {
        reduction(g, n, |g, x, axes| Ok(g.extreme(Binary::Min, x, axes)?))
    }),
    one("ReduceProd", 1, |g, n| {
        reduction(g, n, |g, x, axes| Ok(g.reduce(Binary::Mul, x, axes)?))
    }),
    one("ReduceSum", 1, |g, n| reduction(g, n, |g, x, axes| Ok(g.reduce(Binary::Add, x, axes)?))),
    one("ReduceSumSquare", 1, |g, n| reduction(g, n, sum_of_squares)),
];

type Reduction = fn(&mut Graph, NodeId, &[usize]) -> Result<NodeId>;

fn reduction(g: &mut Graph, n: &Node, reduce: Reduction) -> Result<NodeId> {
    let x = n.input(0)?;
    let mut axes = Vec::new();
    for axis in n.ints_or_input(g, "axes", 1)?.unwrap_or_default() {
        axes.push(g.axis(axis, g.rank(x))?);
    }
    axes.sort_unstable();
    axes.dedup();
    if axes.is_empty() && !n.flag("noop_with_empty_axes") {
        axes.extend(0..g.rank(x));
    }
    let result = reduce(g, x, &axes)?;
    let result = g.cast(result, g.dtype(x))?;
    if n.int("keepdims") == Some(0) { Ok(g.squeeze(result, &axes)?) } else { Ok(result) }
}

/// The sum of a formula over `axes`, which remain with size 1.
pub fn sum(g: &mut Graph, term: Term, axes: &[usize]) -> Result<NodeId> {
    let x = g.eval(term)?;
    Ok(g.reduce(Binary::Add, x, axes)?)
}

fn to_real(g: &Graph, x: NodeId) -> Term {
    t(x).cast(float_type(g.dtype(x)).widened())
}

fn sum_of_squares(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let x = g.widen(x)?;
    sum(g, t(x) * x, axes)
}

fn l2(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let x = to_real(g, x);
    let total = sum(g, &x * &x, axes)?;
    Ok(g.eval(t(total).map(Unary::Sqrt))?)
}

fn log_sum(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let total = sum(g, to_real(g, x), axes)?;
    Ok(g.eval(t(total).map(Func::Log))?)
}

fn log_sum_exp(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let x = g.eval(to_real(g, x))?;
    let peak = t(g.reduce(Binary::Max, x, axes)?);
    // Shifting by an infinity would give NaN.
    let shift = peak.map(Unary::Abs).lt(f64::INFINITY).select(&peak, 0.0);
    let total = sum(g, (t(x) - &shift).map(Func::Exp), axes)?;
    Ok(g.eval(t(total).map(Func::Log) + shift)?)
}

fn mean(g: &mut Graph, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let x = g.cast(x, float_type(g.dtype(x)))?;
    let (mean, is_empty) = (g.mean(x, axes)?, is_empty_along(g, x, axes));
    or_zero(g, mean, is_empty)
}

fn is_empty_along(g: &Graph, x: NodeId, axes: &[usize]) -> Cond {
    let shape = g.shape(x);
    g.facts().simplify_cond(&Cond::any(axes.iter().map(|&axis| shape[axis].equals(0))))
}

fn or_zero(g: &mut Graph, mean: NodeId, is_empty: Cond) -> Result<NodeId> {
    if is_empty == Cond::FALSE {
        return Ok(mean);
    }
    let is_empty = t(g.dim(&is_empty.into())?).cast(DType::Bool);
    Ok(g.eval(is_empty.select(0.0, mean))?)
}

/// Replaces ReduceMean's `select(empty, 0, mean)` within `x` by the mean, so that the rewrites can match
/// a norm. `x` is an operand of an elementwise operator, whose other operand has `count` elements. The
/// 0 is never seen if an empty axis makes `count` 0. `depth` is how many maps are looked through.
pub fn with_plain_means(g: &mut Graph, x: NodeId, count: &Dim, depth: u32) -> Result<NodeId> {
    let (op @ Op::Map(_), 1..) = (&g[x].op, depth) else { return Ok(x) };
    let (op, args) = (op.clone(), g[x].args.clone());
    if let [_, _, mean] = args[..]
        && let Op::Mean(axes) = g[mean].op.clone()
    {
        let source = g[mean].args[0];
        let is_unobservable = |&axis: &usize| {
            let is_empty = is_empty_along(g, source, &[axis]);
            is_empty == Cond::FALSE || g.facts().assuming(&is_empty).same(count, &Dim::ZERO)
        };
        let is_empty = is_empty_along(g, source, &axes);
        if axes.iter().all(is_unobservable) && or_zero(g, mean, is_empty)? == x {
            return Ok(mean);
        }
    }
    let plain = args.iter().map(|&arg| with_plain_means(g, arg, count, depth - 1));
    let plain = plain.collect::<Result<Vec<_>>>()?;
    Ok(if plain == args { x } else { g.add(op, &plain)? })
}

fn arg_extreme(g: &mut Graph, n: &Node, op: Binary) -> Result<NodeId> {
    let x = n.input(0)?;
    let axis = n.axis(g, 0, g.rank(x))?;
    g.need(g.shape(x)[axis].ge(1), "its axis is empty")?;
    let found = g.position_of_extreme(op, x, axis, n.flag("select_last_index"))?;
    if n.int("keepdims") == Some(0) { Ok(g.squeeze(found, &[axis])?) } else { Ok(found) }
}
