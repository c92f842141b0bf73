//! Operators that choose elements by their values, so that sizes can depend on data.

use super::gather::take_along;
use super::prelude::*;
use super::reduce::sum;
use super::shape::as_matrix;
use crate::body::{self, Step};

pub const OPERATORS: &[Operator] = &[
    one("Compress", 9, compress),
    one("NonZero", 9, non_zero),
    many("TopK", 1, top_k).note("NaN is the greatest."),
    many("Unique", 11, unique).note("All NaNs count as one value, the greatest."),
];

fn flat(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    Ok(g.reshape(x, &[g.ty(x).count()])?)
}

/// `into` with `values[k]` written at `at[k]`, for vectors.
fn put(g: &mut Graph, into: NodeId, at: NodeId, values: NodeId) -> Result<NodeId> {
    let at = g.unsqueeze(at, &[1])?;
    Ok(g.add(Op::Scatter(None), &[into, at, values])?)
}

/// The positions at which a vector of bools is true. Their number is a new symbol.
pub fn true_positions(g: &mut Graph, mask: NodeId) -> Result<NodeId> {
    let [length] = g.sizes(mask)?;
    let ones = g.cast(mask, DType::I64)?;
    let total = g.reduce(Binary::Add, ones, &[0])?;
    let count = g.size_from(total, "count")?;
    g.require(count.ge(0))?;
    // What is not kept goes to a spare slot at the end.
    let so_far = g.add(Op::Scan(Binary::Add), &[ones])?;
    let slots = g.eval(t(mask).select(t(so_far) - 1.0, &count))?;
    let (room, all) = (g.fill(0i64.into(), &[&count + 1])?, g.iota(&length)?);
    let placed = put(g, room, slots, all)?;
    g.part(placed, 0, &Dim::ZERO, &count)
}

/// `x` and the attribute `axis`; without that, `x` as a vector.
fn along_or_flat(g: &mut Graph, n: &Node, x: NodeId) -> Result<(NodeId, usize)> {
    match n.int("axis") {
        Some(axis) => Ok((x, g.axis(axis, g.rank(x))?)),
        None => Ok((flat(g, x)?, 0)),
    }
}

fn compress(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, axis) = along_or_flat(g, n, n.input(0)?)?;
    let mask = g.cast(n.input(1)?, DType::Bool)?;
    let kept = true_positions(g, mask)?;
    Ok(g.gather(x, axis, kept)?)
}

fn non_zero(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let (shape, mask) = (g.shape(x), g.cast(x, DType::Bool)?);
    let mask = flat(g, mask)?;
    let found = true_positions(g, mask)?;
    let [count] = g.sizes(found)?;
    let (mut rest, mut rows) = (t(g.unsqueeze(found, &[0])?), Vec::new());
    for size in shape.iter().skip(1).rev() {
        rows.push(g.eval(rest.with(Binary::Rem, size.max(1)))?);
        rest = t(g.eval(rest / size.max(1))?);
    }
    rows.push(g.eval(rest)?);
    rows.reverse();
    if shape.is_empty() { g.fill(0i64.into(), &[Dim::ZERO, count]) } else { g.concat(&rows, 0) }
}

fn top_k(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let x = n.input(0)?;
    let axis = n.axis(g, -1, g.rank(x))?;
    let k = match n.optional(1)? {
        Some(k) => g.size_from(k, "k")?,
        None => n.required("k", Node::int)?.into(),
    };
    g.need(k.ge(0) & k.le(&g.shape(x)[axis]), "`k` is negative or larger than the axis")?;
    let order = g.along(axis, Op::Sort { descending: n.int("largest") != Some(0) }, x)?;
    let best = g.part(order, axis, &Dim::ZERO, &k)?;
    Ok(vec![take_along(g, x, axis, best)?, best])
}

fn sort(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    Ok(g.add(Op::Sort { descending: false }, &[x])?)
}

/// The order that sorts the rows of a matrix: a stable sort for each column, from the last.
fn sort_rows(g: &mut Graph, matrix: NodeId) -> Result<NodeId> {
    let [rows, cols] = g.sizes(matrix)?;
    if cols == 1 {
        let keys = flat(g, matrix)?;
        return sort(g, keys);
    }
    let unsorted = g.iota(&rows)?;
    let results = body::counted(g, &cols, &[unsorted], &|inner, number, order| {
        let (matrix, g) = (inner.capture(matrix)?, inner.graph());
        let column = g.eval(t(&cols - 1) - number)?;
        let keys = g.gather(matrix, 1, column)?;
        let keys = g.gather(keys, 0, order[0])?;
        let moves = sort(g, keys)?;
        Ok(Step { again: None, carried: vec![g.gather(order[0], 0, moves)?], stacked: vec![] })
    });
    Ok(results?[0])
}

/// For each row of a matrix, whether it is the first or differs from the one before.
fn run_starts(g: &mut Graph, matrix: NodeId) -> Result<NodeId> {
    let shape = g.sizes::<2>(matrix)?;
    let before = g.compute(&shape, |s, i| s.load(matrix, [(&i[0] - 1).max(0), i[1].clone()]))?;
    let a_number = t(matrix).equals(matrix) | t(before).equals(before);
    let changes = sum(g, (t(matrix).differs(before) & a_number).cast(DType::I64), &[1])?;
    let (changes, row) = (flat(g, changes)?, g.iota(&shape[0])?);
    g.eval(t(changes).gt(0.0) | t(row).equals(0.0))
}

fn unique(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, axis) = along_or_flat(g, n, n.input(0)?)?;
    let matrix = g.move_axis(x, axis, 0)?;
    let matrix = as_matrix(g, matrix, 1)?;
    let order = sort_rows(g, matrix)?;
    let sorted = g.gather(matrix, 0, order)?;
    let is_start = run_starts(g, sorted)?;
    let starts = true_positions(g, is_start)?;
    let ([length], [count]) = (g.sizes(order)?, g.sizes(starts)?);

    let mut firsts = g.gather(order, 0, starts)?;
    let end = g.dims(&[length])?;
    let bounds = g.concat(&[starts, end], 0)?;
    let ends = g.part(bounds, 0, &Dim::ONE, &count)?;
    let mut counts = g.eval(t(ends) - starts)?;
    let runs = g.cast(is_start, DType::I64)?;
    let runs = g.add(Op::Scan(Binary::Add), &[runs])?;
    let runs = g.eval(t(runs) - 1.0)?;
    let mut inverse = put(g, order, order, runs)?;
    if n.int("sorted") == Some(0) {
        let by_first = sort(g, firsts)?;
        (firsts, counts) = (g.gather(firsts, 0, by_first)?, g.gather(counts, 0, by_first)?);
        let places = sort(g, by_first)?;
        inverse = g.gather(places, 0, inverse)?;
    }
    Ok(vec![g.gather(x, axis, firsts)?, firsts, inverse, counts])
}
