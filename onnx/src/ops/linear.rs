//! Matrix products.

use super::elementwise::real;
use super::gather::indices;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Gemm", 7, gemm),
    one("GroupedMatMul", 29, grouped).note("A group out of range is an error."),
    one("MatMul", 1, |g, n| Ok(g.matmul(n.input(0)?, n.input(1)?)?)),
];

/// Swaps the last two axes if `wanted` and there are two.
fn flipped(g: &mut Graph, x: NodeId, wanted: bool) -> Result<NodeId> {
    let rank = g.rank(x);
    if wanted && rank >= 2 { g.move_axis(x, rank - 1, rank - 2) } else { Ok(x) }
}

fn gemm(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [a, b] = n.inputs()?;
    g.sizes::<2>(b)?;
    let (a, b) = (flipped(g, a, n.flag("transA"))?, flipped(g, b, n.flag("transB"))?);
    let (product, dtype) = (g.matmul(a, b)?, g.dtype(a));
    let [alpha, beta] = ["alpha", "beta"].map(|name| n.float(name).unwrap_or(1.0));
    let whole = alpha.fract() == 0.0 && beta.fract() == 0.0;
    let wide = if whole { dtype } else { real(dtype).widened() };
    let scaled = |x, by| if by == 1.0 { t(x).cast(wide) } else { t(x).cast(wide) * by };
    let mut result = scaled(product, alpha);
    if let Some(bias) = n.optional(2)?.filter(|_| beta != 0.0) {
        let bias = g.eval(scaled(bias, beta))?;
        result = result + g.broadcast(bias, &g.shape(product))?;
    }
    g.eval(result.cast(dtype))
}

fn grouped(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, weights, chosen] = n.inputs()?;
    let (weights, chosen) = (flipped(g, weights, n.flag("transB"))?, indices(g, chosen)?);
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
