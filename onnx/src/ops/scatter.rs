//! Operators that write at indices that come from data.

use anyshape_core::Class;

use super::gather::{CHECKED, tuples};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Scatter", 9, scatter_elements).note(CHECKED),
    one("ScatterElements", 11, scatter_elements).note(CHECKED),
    one("ScatterND", 11, scatter_nd).note(CHECKED),
    one("TensorScatter", 24, tensor_scatter).note(CHECKED),
];

fn scatter_elements(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, at, updates] = n.inputs()?;
    let (axis, at) = (n.axis(g, 0, g.rank(x))?, g.indices(at)?);
    g.fit_beside(x, axis, at)?;
    g.need_shape(updates, &g.shape(at), "it needs one update for each index")?;
    let (at, slice) = without_repeats(g, x, axis, at)?;
    let (shape, count) = (g.shape(at), g.ty(at).count());
    let mut columns = Vec::new();
    for other in 0..shape.len() {
        let column = if other == axis { at } else { g.positions(at, other)? };
        let column = g.broadcast(column, &shape)?;
        columns.push(g.reshape(column, &[count.clone(), Dim::ONE])?);
    }
    let (at, updates) =
        (g.concat(&columns, 1)?, g.reshape(updates, &[&[count], &slice[..]].concat())?);
    combine(g, n, x, at, updates)
}

/// Drops the trailing axes along which the indices `at` only repeat and cover all of `x`, and gives
/// their sizes. A graph network's `scatter_add` then moves whole rows.
fn without_repeats(
    g: &mut Graph,
    x: NodeId,
    axis: usize,
    at: NodeId,
) -> Result<(NodeId, Vec<Dim>)> {
    let (Op::Broadcast(shape), &[source]) = (g[at].op.clone(), &g[at].args[..]) else {
        return Ok((at, Vec::new()));
    };
    let (whole, from) = (g.shape(x), g.shape(source));
    let from = [vec![Dim::ONE; shape.len() - from.len()], from].concat();
    // Indices that are repeated no times are not checked.
    let repeats =
        |&k: &usize| from[k] == 1 && shape[k] == whole[k] && g.facts().proves(&shape[k].ge(1));
    let kept = shape.len() - (axis + 1..shape.len()).rev().take_while(repeats).count();
    let source = g.reshape(source, &from[..kept])?;
    Ok((g.broadcast(source, &shape[..kept])?, shape[kept..].to_vec()))
}

fn scatter_nd(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, at, updates] = n.inputs()?;
    let at = g.indices(at)?;
    // The ranks tell the length of an index, even where that size is a symbol.
    let implied = (g.rank(x) + g.rank(at)).saturating_sub(g.rank(updates) + 1);
    let Some(last) = g.shape(at).pop() else { invalid!("its indices need an axis") };
    g.need(last.equals(implied), "it needs one slice for each index")?;
    let (outer, length) = tuples(g, n, at)?;
    let shape = g.shape(x);
    let Some(slice) = shape.get(length..) else { invalid!("its indices address too many axes") };
    g.need_shape(updates, &[&outer, slice].concat(), "it needs one slice for each index")?;
    let count: Dim = outer.iter().product();
    let at = g.reshape(at, &[count.clone(), length.into()])?;
    let updates = g.reshape(updates, &[&[count], slice].concat())?;
    combine(g, n, x, at, updates)
}

fn combine(g: &mut Graph, n: &Node, x: NodeId, at: NodeId, updates: NodeId) -> Result<NodeId> {
    let op = match (n.string("reduction").unwrap_or("none"), g.dtype(x) == DType::Bool) {
        ("none", _) => None,
        ("add" | "max", true) => Some(Binary::Or),
        ("mul" | "min", true) => Some(Binary::And),
        ("add", _) => Some(Binary::Add),
        ("mul", _) => Some(Binary::Mul),
        ("max", _) => Some(Binary::Max),
        ("min", _) => Some(Binary::Min),
        ("mean", false) => return mean(g, x, at, updates),
        (other, _) => invalid!("there is no reduction `{other}` for {}", g.dtype(x)),
    };
    Ok(g.add(Op::Scatter(op), &[x, at, updates])?)
}

/// Sums in the widest type. Integers round down.
fn mean(g: &mut Graph, x: NodeId, at: NodeId, updates: NodeId) -> Result<NodeId> {
    let dtype = g.dtype(x);
    let wide = match dtype.class() {
        Class::Float => DType::F64,
        Class::Unsigned => DType::U64,
        _ => DType::I64,
    };
    let add = Op::Scatter(Some(Binary::Add));
    let [data, updates] = [g.cast(x, wide)?, g.cast(updates, wide)?];
    let total = t(g.add(add.clone(), &[data, at, updates])?);
    let [once, each] = [data, updates].map(|like| g.fill(Scalar::int(wide, 1), &g.shape(like)));
    let count = g.add(add, &[once?, at, each?])?;
    let mut mean = &total / count;
    if wide == DType::I64 {
        mean = mean - total.with(Binary::Rem, count).lt(0.0).cast(wide);
    }
    Ok(g.eval(mean.cast(dtype))?)
}

fn tensor_scatter(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [cache, update] = n.inputs()?;
    let axis = n.axis(g, -2, g.rank(cache))?;
    ensure!(axis > 0 && g.rank(update) == g.rank(cache), "it needs a batch axis and equal ranks");
    let (shape, length) = (g.shape(cache), g.shape(update).swap_remove(axis));
    let capacity = &shape[axis];
    g.need_shape(update, &replaced(&shape, axis, length.clone()), "its other axes must agree")?;
    g.need(length.le(capacity), "its update is longer than its cache")?;
    let starts = match n.optional(2)? {
        Some(starts) => g.indices(starts)?,
        None => g.fill(0i64.into(), &shape[..1])?,
    };
    let starts = g.reshape(starts, &shape[..1])?;
    let (starts, limit) = match n.string("mode").unwrap_or("linear") {
        "linear" => (starts, capacity - &length + 1),
        "circular" => (g.eval(t(starts).with(Binary::Rem, capacity.max(1)))?, capacity.clone()),
        other => invalid!("there is no mode `{other}`"),
    };
    Ok(g.compute(&shape, |s, i| {
        s.lookup(s.load(starts, &i[..1]), &limit, false, |start| {
            let offset = &i[axis] - start;
            let written = |at: Dim, otherwise| {
                Expr::choose(at.within(&length), s.load(update, replaced(i, axis, at)), otherwise)
            };
            written(offset.clone(), written(offset + capacity, s.load(cache, i)))
        })
    })?)
}
