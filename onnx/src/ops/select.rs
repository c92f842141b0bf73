//! Operators that choose elements by their values, so that sizes can depend on data.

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

/// `x` and the attribute `axis`; without that, `x` as a vector.
fn along_or_flat(g: &mut Graph, n: &Node, x: NodeId) -> Result<(NodeId, usize)> {
    match n.int("axis") {
        Some(axis) => Ok((x, g.axis(axis, g.rank(x))?)),
        None => Ok((g.flat(x)?, 0)),
    }
}

fn compress(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, axis) = along_or_flat(g, n, n.input(0)?)?;
    let mask = g.cast(n.input(1)?, DType::Bool)?;
    let kept = g.true_positions(mask)?;
    Ok(g.gather(x, axis, kept)?)
}

fn non_zero(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let mask = g.cast(n.input(0)?, DType::Bool)?;
    let (count, indices) = g.true_indices(mask)?;
    let rows: Result<Vec<_>, _> = indices.into_iter().map(|row| g.unsqueeze(row, &[0])).collect();
    Ok(match &rows?[..] {
        [] => g.fill(0i64.into(), &[Dim::ZERO, count])?,
        rows => g.concat(rows, 0)?,
    })
}

fn top_k(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let x = n.input(0)?;
    let axis = n.axis(g, -1, g.rank(x))?;
    let k = match n.optional(1)? {
        Some(k) => g.size_from(k, "k")?,
        None => n.required("k", Node::int)?.into(),
    };
    Ok(g.top_k(x, axis, &k, n.int("largest") != Some(0))?.into())
}

fn sort(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    Ok(g.add(Op::Sort { descending: false }, &[x])?)
}

/// The order that sorts the rows of a matrix: a stable sort for each column, from the last.
fn sort_rows(g: &mut Graph, matrix: NodeId) -> Result<NodeId> {
    let [rows, cols] = g.sizes(matrix)?;
    if cols == 1 {
        let keys = g.flat(matrix)?;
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
    let (changes, row) = (g.flat(changes)?, g.iota(&shape[0])?);
    Ok(g.eval(t(changes).gt(0.0) | t(row).equals(0.0))?)
}

pub fn unique(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, axis) = along_or_flat(g, n, n.input(0)?)?;
    let matrix = g.move_axis(x, axis, 0)?;
    let matrix = as_matrix(g, matrix, 1)?;
    let order = sort_rows(g, matrix)?;
    let sorted = g.gather(matrix, 0, order)?;
    let is_start = run_starts(g, sorted)?;
    let starts = g.true_positions(is_start)?;
    let ([length], [count]) = (g.sizes(order)?, g.sizes(starts)?);

    let mut firsts = g.gather(order, 0, starts)?;
    let end = g.dims(&[length])?;
    let bounds = g.concat(&[starts, end], 0)?;
    let ends = g.part(bounds, 0, &Dim::ONE, &count)?;
    let mut counts = g.eval(t(ends) - starts)?;
    let runs = g.cast(is_start, DType::I64)?;
    let runs = g.add(Op::Scan(Binary::Add), &[runs])?;
    let runs = g.eval(t(runs) - 1.0)?;
    let mut inverse = g.put(order, order, runs)?;
    if n.int("sorted") == Some(0) {
        let by_first = sort(g, firsts)?;
        (firsts, counts) = (g.gather(firsts, 0, by_first)?, g.gather(counts, 0, by_first)?);
        let places = sort(g, by_first)?;
        inverse = g.gather(places, 0, inverse)?;
    }
    Ok(vec![g.gather(x, axis, firsts)?, firsts, inverse, counts])
}
