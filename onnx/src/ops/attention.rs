//! The standard attention operators.

use super::heads::{self, Bias};
use super::prelude::*;
use crate::value::Value;

pub const OPERATORS: &[Operator] = &[
    many("Attention", 23, attention).note("`f16` and `bf16` are computed in `f32`."),
    one("FlexAttention", 1, flex).domain("ai.onnx.preview"),
];

/// Casts `scores` to the node's `softmax_precision`, if that is more precise.
fn precise(g: &mut Graph, n: &Node, scores: NodeId) -> Result<NodeId> {
    let double = n.dtype("softmax_precision")? == Some(DType::F64);
    Ok(if double { g.cast(scores, DType::F64)? } else { scores })
}

fn attention(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let [mut q, mut k, mut v] = n.inputs()?;
    let (dtype, packed) = (g.dtype(q), g.rank(q) == 3);
    if packed {
        let (own, shared) = (heads::count(n, "q_num_heads")?, heads::count(n, "kv_num_heads")?);
        (q, k, v) =
            (heads::split(g, q, &own)?, heads::split(g, k, &shared)?, heads::split(g, v, &shared)?);
    }
    let (past, [_, _, new, _]) = ([n.optional(4)?, n.optional(5)?], g.sizes(k)?);
    ensure!(past[0].is_some() == past[1].is_some(), "it needs both past keys and past values");
    let (k, v) = (heads::after(g, past[0], k)?, heads::after(g, past[1], v)?);
    let products = heads::products(g, [q, k], n.float("scale"))?;
    let capped = heads::capped(g, n, products)?;
    let bias = masks(g, n, products, &new)?;
    let scores = bias.apply(g, capped)?;
    let exact = precise(g, n, scores)?;
    let weights = g.add(Op::Softmax, &[exact])?;
    let weights = g.cast(weights, g.dtype(scores))?;
    let (mut y, mut weights) = (t(heads::weighted_values(g, weights, v)?), t(weights));
    // A query that sees no key gives zeros. One that is only causal always sees the first.
    let may_be_fully_masked =
        n.optional(3)?.or(n.optional(6)?).is_some() || n.int("left_window_size") >= Some(0);
    if may_be_fully_masked {
        let fully_masked = bias.is_fully_masked(g)?;
        (y, weights) = (fully_masked.select(0.0, y), fully_masked.select(0.0, weights));
    }
    let y = g.eval(y.cast(dtype))?;
    let stages = [t(products), t(capped), t(scores), weights];
    let mode = n.int("qk_matmul_output_mode").unwrap_or(0);
    let Some(stage) = stages.get(mode as usize) else { invalid!("there is no output mode {mode}") };
    Ok(vec![if packed { heads::merge(g, y)? } else { y }, k, v, g.eval(stage.cast(dtype))?])
}

/// The masks that Attention adds to `scores`, whose last `new` keys do not come from the past.
fn masks(g: &mut Graph, n: &Node, scores: NodeId, new: &Dim) -> Result<Bias> {
    const NEVER: f64 = f64::NEG_INFINITY;
    let mut bias = Bias::on(g, scores)?;
    let ([batch, _, queries, keys], key) = (bias.shape.clone(), bias.key.clone());
    if let Some(mut mask) = n.optional(3)? {
        let (mut shape, dtype) = (g.shape(mask), g.dtype(mask));
        if let Some(last) = shape.last_mut().filter(|_| n.opset >= 24) {
            g.need(last.le(&keys), "its mask covers more keys than there are")?;
            *last = keys.clone();
            let masked = g.scalar(if dtype == DType::Bool {
                false.into()
            } else {
                Scalar::float(dtype, NEVER)
            });
            mask =
                g.add(Op::Pad { before: vec![Dim::ZERO; shape.len()], shape }, &[mask, masked])?;
        }
        if dtype == DType::Bool { bias.restrict(g, t(mask), NEVER)? } else { bias.add(g, t(mask))? }
    }
    let mut position = &bias.query + (keys - new);
    if let Some(lengths) = n.optional(6)? {
        ensure!(n.optional(4)?.is_none(), "it cannot have both past keys and `nonpad_kv_seqlen`");
        let lengths = heads::per_item(g, lengths, &batch)?;
        bias.restrict(g, key.lt(&lengths), NEVER)?;
        position = lengths - queries + &bias.query;
    }
    let reach = |name| n.int(name).filter(|&size| size >= 0).map(Scalar::from);
    if n.flag("is_causal") {
        bias.restrict(g, key.le(&position), NEVER)?;
    } else if let Some(size) = reach("right_window_size") {
        bias.restrict(g, (&key - &position).le(size), NEVER)?;
    }
    if let Some(size) = reach("left_window_size") {
        bias.restrict(g, (position - key).le(size), NEVER)?;
    }
    Ok(bias)
}

/// `x` after the subgraph in the attribute `name`, if there is one.
fn modified(g: &mut Graph, n: &Node, name: &str, x: NodeId) -> Result<NodeId> {
    let Some(graph) = n.attribute(name).and_then(|a| a.g.as_deref()) else { return Ok(x) };
    let results = n.scope.inline(g, graph, vec![Value::Tensor(x)], None)?;
    let [Value::Tensor(y)] = results[..] else { invalid!("`{name}` must give one tensor") };
    g.need_shape(y, &g.shape(x), &format!("`{name}` must keep the shape"))?;
    Ok(y)
}

fn flex(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [q, k, v] = n.inputs()?;
    let products = heads::products(g, [q, k], n.float("scale"))?;
    let wide = g.dtype(products);
    let scores = g.cast(products, n.dtype("softmax_precision")?.unwrap_or(wide))?;
    let scores = modified(g, n, "score_mod", scores)?;
    let weights = g.add(Op::Softmax, &[scores])?;
    let weights = modified(g, n, "prob_mod", weights)?;
    let weights = g.cast(weights, wide)?;
    let y = heads::weighted_values(g, weights, v)?;
    Ok(g.cast(y, g.dtype(q))?)
}
