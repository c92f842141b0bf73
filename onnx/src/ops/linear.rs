//! Matrix products, distances, determinants and inverses.

use super::blocks;
use super::common::{float_type, squared_distances};
use super::prelude::*;
use crate::body::{self, Step};

pub const OPERATORS: &[Operator] = &[
    one("CDist", 1, distances).domain(MICROSOFT),
    one("Det", 11, determinant),
    one("Einsum", 12, |g, n| Ok(g.einsum(n.required("equation", Node::string)?, &n.variadic()?)?)),
    one("Gemm", 7, gemm),
    one("GroupedMatMul", 29, grouped).note("A group out of range is an error."),
    one("Inverse", 1, inverse).domain(MICROSOFT).note("A singular matrix gives infinities or NaN."),
    one("MatMul", 1, |g, n| blocks::matmul(g, n.input(0)?, n.input(1)?)),
];

/// Swaps the last two axes if `wanted` and there are two.
pub fn transposed_if(g: &mut Graph, x: NodeId, wanted: bool) -> Result<NodeId> {
    let rank = g.rank(x);
    if wanted && rank >= 2 { Ok(g.move_axis(x, rank - 1, rank - 2)?) } else { Ok(x) }
}

pub fn gemm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [a, b] = n.inputs()?;
    g.sizes::<2>(b)?;
    let (a, b) = (transposed_if(g, a, n.flag("transA"))?, transposed_if(g, b, n.flag("transB"))?);
    let (product, dtype) = (blocks::matmul(g, a, b)?, g.dtype(a));
    let [alpha, beta] = ["alpha", "beta"].map(|name| n.float(name).unwrap_or(1.0));
    let whole = alpha.fract() == 0.0 && beta.fract() == 0.0;
    let wide = if whole { dtype } else { float_type(dtype).widened() };
    let scaled = |x, by| if by == 1.0 { t(x).cast(wide) } else { t(x).cast(wide) * by };
    let mut result = scaled(product, alpha);
    if let Some(bias) = n.optional(2)?.filter(|_| beta != 0.0) {
        let bias = g.eval(scaled(bias, beta))?;
        result = result + g.broadcast(bias, &g.shape(product))?;
    }
    Ok(g.eval(result.cast(dtype))?)
}

fn grouped(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, weights, chosen] = n.inputs()?;
    let (weights, chosen) = (transposed_if(g, weights, n.flag("transB"))?, g.indices(chosen)?);
    let ([rows, depth], [groups, inner, cols]) = (g.sizes(x)?, g.sizes(weights)?);
    let [tokens, selections] = g.sizes(chosen)?;
    g.need(depth.equals(inner) & rows.equals(tokens), "its operands' sizes do not agree")?;
    let bias = n.optional(3)?;
    if let Some(bias) = bias {
        let [count, length] = g.sizes(bias)?;
        g.need(count.equals(&groups) & length.equals(&cols), "it needs a bias for each group")?;
    }
    let (dtype, wide) = (g.dtype(x), g.dtype(x).widened());
    Ok(g.compute(&[rows, selections, cols], |s, i| {
        s.lookup(s.load(chosen, &i[..2]), &groups, false, |group| {
            let total = s.reduce(Binary::Add, &depth, |k| {
                let weight = s.load(weights, [group.clone(), k.clone(), i[2].clone()]);
                s.load(x, [i[0].clone(), k]).cast(wide) * weight.cast(wide)
            });
            let bias = bias.map(|bias| s.load(bias, [group, i[2].clone()]).cast(wide));
            bias.into_iter().fold(total, |total, bias| total + bias).cast(dtype)
        })
    })?)
}

fn distances(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let squares = t(squared_distances(g, n.input(0)?, n.input(1)?)?);
    Ok(g.eval(match n.string("metric").unwrap_or("sqeuclidean") {
        "sqeuclidean" => squares,
        "euclidean" => squares.map(Unary::Sqrt),
        other => unsupported!("the metric `{other}` is not supported"),
    })?)
}

/// Matrices after step `k` of partial pivoting has swapped row `best` into row `k`.
struct Pivoted {
    matrix: NodeId,
    /// The number of each row.
    row: Term,
    k: NodeId,
    best: NodeId,
    /// Row `k`, column `k`, and the element where they cross.
    top: NodeId,
    column: NodeId,
    pivot: Term,
}

impl Pivoted {
    fn new(g: &mut Graph, matrix: NodeId, number: NodeId) -> Result<Self> {
        let (rows, cols) = (g.rank(matrix) - 2, g.rank(matrix) - 1);
        let (row, k) = (t(g.positions(matrix, rows)?), g.unsqueeze(number, &[0])?);
        let column = g.gather(matrix, cols, k)?;
        let candidates = g.eval(row.ge(k).select(t(column).map(Unary::Abs), -1.0))?;
        let best = g.position_of_extreme(Binary::Max, candidates, rows, false)?;
        let order = g.eval(row.equals(k).select(best, row.equals(best).select(k, &row)))?;
        let order = g.broadcast(order, &g.shape(matrix))?;
        let matrix = g.take_along(matrix, rows, order)?;
        let (top, column) = (g.gather(matrix, rows, k)?, g.gather(matrix, cols, k)?);
        let pivot = t(g.gather(top, cols, k)?);
        Ok(Self { matrix, row, k, best, top, column, pivot })
    }
}

/// Gauss-Jordan elimination with partial pivoting, on all the matrices at once.
fn inverse(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = g.widen(n.input(0)?)?;
    let (shape, dtype) = (g.shape(x), g.dtype(x));
    let [.., size, other] = &shape[..] else { invalid!("it needs at least two axes") };
    g.need(size.equals(other) & dtype.is_float().into(), "it needs square matrices of floats")?;
    let last = shape.len() - 1;
    let identity =
        g.compute(&shape, |_, i| Expr::Dim(i[last].equals(&i[last - 1]).into()).cast(dtype))?;
    let augmented = g.concat(&[x, identity], last)?;
    let results = body::counted(g, size, &[augmented], &|inner, number, carried| {
        let g = inner.graph();
        let Pivoted { matrix, row, k, top, column, pivot, .. } =
            Pivoted::new(g, carried[0], number)?;
        let top = t(top) / pivot;
        let cleared = row.equals(k).select(&top, t(matrix) - t(column) * &top);
        Ok(Step { again: None, carried: vec![g.eval(cleared)?], stacked: Vec::new() })
    })?;
    let inverse = g.part(results[0], last, size, size)?;
    Ok(g.cast(inverse, g.dtype(n.input(0)?))?)
}

/// Gaussian elimination with partial pivoting, on all the matrices at once.
fn determinant(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let shape = g.shape(x);
    let [batch @ .., size, other] = &shape[..] else { invalid!("it needs at least two axes") };
    g.need(size.equals(other), "its matrices must be square")?;
    let wide = g.widen(x)?;
    let product =
        g.fill(Scalar::int(g.dtype(wide), 1), &[batch, &[Dim::ONE, Dim::ONE]].concat())?;
    let results = body::counted(g, size, &[wide, product], &|inner, number, carried| {
        let (g, matrix) = (inner.graph(), carried[0]);
        let Pivoted { matrix, row, k, best, top, column, pivot } = Pivoted::new(g, matrix, number)?;
        let cleared = t(matrix) - t(column) / &pivot * top;
        let matrix = g.eval((row.gt(k) & pivot.differs(0.0)).select(cleared, matrix))?;
        let product = g.eval(t(best).equals(k).select(&pivot, -pivot.clone()) * carried[1])?;
        Ok(Step { again: None, carried: vec![matrix, product], stacked: Vec::new() })
    });
    let product = g.reshape(results?[1], batch)?;
    Ok(g.cast(product, g.dtype(x))?)
}
