//! The attention operators that ONNX Runtime's tools put in deployed models.

use super::conv::share;
use super::heads::{self, Bias};
use super::prelude::*;
use super::rotary::rotate;

pub const OPERATORS: &[Operator] = &[
    many("Attention", 1, projecting)
        .domain("com.microsoft")
        .note("No rotary embedding or shared buffer."),
    many("GroupQueryAttention", 1, grouped)
        .domain("com.microsoft")
        .note("No quantised or sliding cache."),
    many("MultiHeadAttention", 1, multi_head).domain("com.microsoft").note("No shared buffer."),
];

/// Refuses a node that sets any of these flags, or has any of these operands.
fn refuse(n: &Node, flags: &[&str], operands: &[(usize, &str)]) -> Result<()> {
    let set = flags.iter().find(|flag| n.flag(flag));
    let given = operands.iter().find(|(position, _)| !matches!(n.optional(*position), Ok(None)));
    if let Some(name) = set.or(given.map(|(_, name)| name)) {
        unsupported!("`{name}` is not supported");
    }
    Ok(())
}

/// A scale of 0 stands for the default.
fn products(g: &mut Graph, n: &Node, q: NodeId, k: NodeId) -> Result<NodeId> {
    heads::products(g, [q, k], n.float("scale").filter(|&scale| scale != 0.0))
}

/// Cuts the last of three axes into parts of these sizes.
fn cut(g: &mut Graph, x: NodeId, sizes: [Dim; 3]) -> Result<[NodeId; 3]> {
    let [_, _, all] = g.sizes(x)?;
    g.need(all.equals(sizes.iter().sum::<Dim>()), "its queries, keys and values do not add up")?;
    let [q, k, v] = [0, 1, 2].map(|part| g.part(x, 2, &sizes[..part].iter().sum(), &sizes[part]));
    Ok([q?, k?, v?])
}

/// Where a padding mask lets a query see a key. It is lengths, ends and then starts, or flags.
fn unpadded(g: &mut Graph, bias: &Bias, mask: NodeId) -> Result<Term> {
    let batch = &bias.shape[0];
    Ok(match &g.shape(mask)[..] {
        [count] if *count != *batch && g.facts().same(count, &(batch * 2)) => {
            let (ends, starts) =
                (g.part(mask, 0, &Dim::ZERO, batch)?, g.part(mask, 0, batch, batch)?);
            bias.key.lt(heads::per_item(g, ends, batch)?)
                & bias.key.ge(heads::per_item(g, starts, batch)?)
        }
        [_] => bias.key.lt(heads::per_item(g, mask, batch)?),
        [_, _] => t(g.unsqueeze(mask, &[1, 2])?).gt(0.0),
        [_, _, _] => t(g.unsqueeze(mask, &[1])?).gt(0.0),
        other => unsupported!("a mask of rank {} is not supported", other.len()),
    })
}

/// Attends with the mask and bias at these positions. The first `past` keys precede the queries.
fn attend(
    g: &mut Graph,
    n: &Node,
    [q, k, v]: [NodeId; 3],
    [mask, added]: [usize; 2],
    past: Dim,
) -> Result<NodeId> {
    let scores = products(g, n, q, k)?;
    let mut bias = Bias::on(g, scores)?;
    if let Some(mask) = n.optional(mask)? {
        let allowed = unpadded(g, &bias, mask)?;
        bias.restrict(g, allowed, n.float("mask_filter_value").unwrap_or(-10000.0))?;
    }
    if let Some(added) = n.optional(added)? {
        bias.add(g, t(added))?;
    }
    if n.flag("unidirectional") {
        // A lone query sees every key, wherever they came from.
        let lone = Dim::from(bias.shape[2].equals(1)) * &bias.shape[3];
        bias.restrict(g, bias.key.le(&bias.query + (past + lone)), f64::NEG_INFINITY)?;
    }
    let scores = bias.apply(g, scores)?;
    let weights = g.add(Op::Softmax, &[scores])?;
    let y = heads::weigh(g, weights, v)?;
    let y = heads::merge(g, y)?;
    Ok(g.cast(y, g.dtype(q))?)
}

fn length(g: &Graph, heads: Option<NodeId>) -> Result<Dim> {
    heads.map_or(Ok(Dim::ZERO), |x| Ok(g.sizes::<4>(x)?[2].clone()))
}

pub fn projecting(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    refuse(n, &["do_rotary", "past_present_share_buffer"], &[])?;
    let ([x, w], count) = (n.inputs()?, heads::count(n, "num_heads")?);
    let (product, [_, all]) = (t(g.matmul(x, w)?), g.sizes(w)?);
    let projected = g.eval(n.optional(2)?.map_or(product.clone(), |bias| product + bias))?;
    let sizes = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[q, k, v] => [q, k, v].map(Dim::from),
        [] => [&share(g, &all, &3.into())?; 3].map(Dim::clone),
        _ => invalid!("`qkv_hidden_sizes` needs 3 sizes"),
    };
    let [q, k, v] = cut(g, projected, sizes)?.map(|x| heads::split(g, x, &count));
    let both = n.optional(4)?;
    let [past_k, past_v] = [0i64, 1].map(|which| {
        let which = g.scalar(which.into());
        both.map(|both| g.gather(both, 0, which)).transpose()
    });
    let (past_k, past_v) = (past_k?, past_v?);
    let (k, v) = (heads::after(g, past_k, k?)?, heads::after(g, past_v, v?)?);
    let y = attend(g, n, [q?, k, v], [3, 5], length(g, past_k)?)?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    let present = [g.unsqueeze(k, &[0])?, g.unsqueeze(v, &[0])?];
    Ok(vec![y, g.concat(&present, 0)?])
}

fn multi_head(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    refuse(n, &[], &[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    let count = heads::count(n, "num_heads")?;
    // An operand of rank 5 is `[batch, length, heads, parts, width]`, and stands for those after it.
    let mut parts = Vec::new();
    while parts.len() < 3 {
        let x = n.input(parts.len())?;
        match &g.shape(x)[..] {
            [batch, length, own, _, width] => {
                for part in 0..3 - parts.len() {
                    let part = g.part(x, 3, &part.into(), &Dim::ONE)?;
                    parts.push(g.reshape(part, &[batch.clone(), length.clone(), own * width])?);
                }
            }
            _ => parts.push(x),
        }
    }
    let mut start = Dim::ZERO;
    // Keys and values that are heads already have had their bias.
    for x in parts.iter_mut().take_while(|x| g.rank(**x) == 3).collect::<Vec<_>>() {
        let [_, _, hidden] = g.sizes(*x)?;
        if let Some(bias) = n.optional(3)? {
            let biased = t(*x) + g.part(bias, 0, &start, &hidden)?;
            *x = g.eval(biased)?;
        }
        (*x, start) = (heads::split(g, *x, &count)?, start + hidden);
    }
    let (k, v) =
        (heads::after(g, n.optional(6)?, parts[1])?, heads::after(g, n.optional(7)?, parts[2])?);
    if n.wants(3) {
        unsupported!("the output `qk` is not supported");
    }
    Ok(vec![attend(g, n, [parts[0], k, v], [4, 5], length(g, n.optional(6)?)?)?, k, v])
}

/// A cache of `capacity` positions: for each item, `start` of those in `past`, then `new`, then zeros.
fn appended(
    g: &mut Graph,
    past: Option<NodeId>,
    new: NodeId,
    start: NodeId,
    capacity: &Dim,
) -> Result<NodeId> {
    let ([batch, count, added, width], zero) = (g.sizes(new)?, Scalar::int(g.dtype(new), 0));
    let held = length(g, past)?;
    let past = past.unwrap_or(new);
    let shape = [batch.clone(), count.clone(), g.shape(past).swap_remove(2), width.clone()];
    g.need_shape(past, &shape, "its cache does not fit its heads")?;
    // A start beyond the past, or one that leaves no room, is reported as an index out of range.
    let starts = held.min(capacity - &added) + 1;
    Ok(g.compute(&[batch, count, capacity.clone(), width], |s, i| {
        s.lookup(s.load(start, &i[..1]), &starts, false, |start| {
            let at = &i[2] - &start;
            let fresh = s.load(new, [i[0].clone(), i[1].clone(), at.clone(), i[3].clone()]);
            Expr::choose(
                at.lt(0),
                s.load(past, i),
                Expr::choose(at.lt(&added), fresh, Expr::Const(zero)),
            )
        })
    })?)
}

/// The queries, keys and values of GroupQueryAttention as heads, with their norms applied.
fn grouped_heads(g: &mut Graph, n: &Node) -> Result<[NodeId; 3]> {
    let (own, shared) = (heads::count(n, "num_heads")?, heads::count(n, "kv_num_heads")?);
    let counts = [own, shared.clone(), shared];
    let mut parts = if n.optional(1)?.is_some() {
        n.inputs()?
    } else {
        let [_, _, all] = g.sizes(n.input(0)?)?;
        let width = share(g, &all, &counts.iter().sum())?;
        cut(g, n.input(0)?, counts.each_ref().map(|count| count * &width))?
    };
    for (x, count) in parts.iter_mut().zip(&counts) {
        *x = heads::split(g, *x, count)?;
    }
    for (position, name) in ["q_norm_epsilon", "k_norm_epsilon"].into_iter().enumerate() {
        if let Some(gain) = n.optional(14 + position)? {
            let epsilon = n.float(name).or(n.float("qk_norm_epsilon")).unwrap_or(1e-6);
            parts[position] =
                super::fused::normalised(g, parts[position], (false, epsilon), gain, None)?;
        }
    }
    Ok(parts)
}

fn grouped(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    refuse(
        n,
        &["sliding_window_cache", "qk_output"],
        &[(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")],
    )?;
    let [mut q, mut k, v] = grouped_heads(g, n)?;
    let [batch, count, queries, _] = g.sizes(q)?;
    let last = g.reshape(n.input(5)?, std::slice::from_ref(&batch))?;
    // A first prompt may be padded on the right, and is then longer than its keys.
    let start = g.eval((t(last).cast(DType::I64) + 1.0 - &queries).max(0.0))?;
    if n.flag("do_rotary") {
        let counted = t(g.unsqueeze(start, &[1])?) + g.iota(&queries)?;
        let positions = n.optional(9)?.map_or_else(|| g.eval(counted), Ok)?;
        let (tables, [_, pairs]) = ([n.input(7)?, n.input(8)?], g.sizes(n.input(7)?)?);
        for x in [&mut q, &mut k] {
            *x = rotate(g, *x, tables, Some(positions), (&pairs, n.flag("rotary_interleaved")))?;
        }
    }
    let total = g.size_from(n.input(6)?, "total")?;
    g.need(total.ge(&queries), "its total length is less than its number of queries")?;
    let capacity = total.max(length(g, n.optional(3)?)?);
    let k = appended(g, n.optional(3)?, k, start, &capacity)?;
    let v = appended(g, n.optional(4)?, v, start, &capacity)?;

    let scores = products(g, n, q, k)?;
    let scores = heads::capped(g, n, scores)?;
    let mut bias = Bias::on(g, scores)?;
    let position = heads::per_item(g, start, &batch)? + &bias.query;
    let end = if n.int("causal") == Some(0) {
        heads::per_item(g, last, &batch)?
    } else {
        position.clone()
    };
    bias.restrict(g, bias.key.le(end), f64::NEG_INFINITY)?;
    if let Some(size) = n.int("local_window_size").filter(|&size| size > 0) {
        bias.restrict(g, (position - &bias.key).lt(Scalar::from(size)), f64::NEG_INFINITY)?;
    }
    if let Some(added) = n.optional(10)? {
        let (mut shape, zero) =
            (g.sizes::<4>(added)?.to_vec(), g.scalar(Scalar::int(g.dtype(added), 0)));
        shape[3] = capacity.clone();
        let padded = g.add(Op::Pad { before: vec![Dim::ZERO; 4], shape }, &[added, zero])?;
        bias.add(g, t(padded))?;
    }
    let mut scores = bias.apply(g, scores)?;
    // A sink is one more score, which has no value.
    if n.optional(11)?.is_some() || n.int("smooth_softmax") > Some(0) {
        let sink = n.optional(11)?.map_or(t(0.0), t).cast(g.dtype(scores));
        let sink = g.eval(sink)?;
        let sink = g.broadcast(sink, &[batch, queries, Dim::ONE, count])?;
        let sink = g.move_axis(sink, 3, 1)?;
        scores = g.concat(&[scores, sink], 3)?;
    }
    let weights = g.add(Op::Softmax, &[scores])?;
    let weights = g.part(weights, 3, &Dim::ZERO, &capacity)?;
    let y = heads::weigh(g, weights, v)?;
    let y = heads::merge(g, y)?;
    Ok(vec![g.cast(y, g.dtype(q))?, k, v])
}
