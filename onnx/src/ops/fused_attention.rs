//! The attention operators that ONNX Runtime's tools put in deployed models.

use super::common::divide_evenly;
use super::heads::{self, Bias};
use super::prelude::*;
use super::rotary::rotate;

pub const OPERATORS: &[Operator] = &[
    many("Attention", 1, attention_with_weights)
        .domain(MICROSOFT)
        .note("No rotary embedding or shared buffer."),
    many("GroupQueryAttention", 1, grouped)
        .domain(MICROSOFT)
        .note("No quantised or sliding cache."),
    many("MultiHeadAttention", 1, multi_head).domain(MICROSOFT).note("No shared buffer."),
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
    let (mask, added) = (n.optional(mask)?, n.optional(added)?);
    let (filter, zero) =
        (n.float("mask_filter_value").unwrap_or(-10000.0), Scalar::int(g.dtype(scores), 0));
    let may_be_fully_masked = added.is_some() || mask.is_some() && filter == f64::NEG_INFINITY;
    let mut penalty =
        mask.map(|mask| unpadded(g, &bias, mask)).transpose()?.map(|it| it.select(zero, filter));
    if n.flag("unidirectional") {
        // In ONNX Runtime the last query sees every key, even if there are more keys than queries.
        let [.., queries, keys] = &bias.shape;
        let mut is_seen = bias.key.le(&bias.query + &past);
        if !g.facts().same(keys, &(past + queries)) {
            is_seen = is_seen | bias.query.equals(queries - 1);
        }
        // As in ONNX Runtime, a query whose own keys are all padding falls back on the later ones.
        let never = if may_be_fully_masked { f32::MIN.into() } else { f64::NEG_INFINITY };
        penalty = Some(is_seen.select(penalty.unwrap_or(t(zero)), never));
    }
    penalty.into_iter().chain(added.map(t)).try_for_each(|part| bias.add(g, part))?;
    let scores = bias.apply(g, scores)?;
    let weights = g.add(Op::Softmax, &[scores])?;
    let mut y = heads::weighted_values(g, weights, v)?;
    // NaN in a padded row would reach the real tokens in the next layer.
    if may_be_fully_masked {
        let fully_masked = bias.is_fully_masked(g)?;
        y = g.eval(fully_masked.select(0.0, y))?;
    }
    let y = heads::merge(g, y)?;
    Ok(g.cast(y, g.dtype(q))?)
}

fn length(g: &Graph, heads: Option<NodeId>) -> Result<Dim> {
    heads.map_or(Ok(Dim::ZERO), |x| Ok(g.sizes::<4>(x)?[2].clone()))
}

pub fn attention_with_weights(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    refuse(n, &["do_rotary", "past_present_share_buffer"], &[])?;
    let ([x, w], count) = (n.inputs()?, heads::count(n, "num_heads")?);
    let (product, [_, all]) = (t(g.matmul(x, w)?), g.sizes(w)?);
    let projected = g.eval(n.optional(2)?.map_or(product.clone(), |bias| product + bias))?;
    let sizes = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[q, k, v] => [q, k, v].map(Dim::from),
        [] => [&divide_evenly(g, &all, &3.into())?; 3].map(Dim::clone),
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
        let width = divide_evenly(g, &all, &counts.iter().sum())?;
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

/// The rotary position of each new token. The first of each item is at `start` in its cache.
fn positions(
    g: &mut Graph,
    n: &Node,
    start: NodeId,
    queries: &Dim,
    is_first: Cond,
) -> Result<NodeId> {
    let steps = g.iota(queries)?;
    let Some(given) = n.optional(9)? else {
        let start = t(g.unsqueeze(start, &[1])?);
        return Ok(g.eval(start + steps)?);
    };
    // A first prompt counts on from the very first id, and ignores the others.
    let ([_, length], flat) = (g.sizes(given)?, g.flat(given)?);
    g.need(length.equals(queries) | is_first.clone(), "it needs a position for each query")?;
    let first = t(g.part(flat, 0, &Dim::ZERO, &Dim::ONE)?).cast(DType::I64);
    let is_first = t(g.dim(&is_first.into())?).cast(DType::Bool);
    Ok(g.eval(is_first.select(first + steps, t(given).cast(DType::I64)))?)
}

fn grouped(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    refuse(
        n,
        &["sliding_window_cache", "qk_output", "kv_cache_bit_width"],
        &[(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")],
    )?;
    for name in ["k_quant_type", "v_quant_type"] {
        if n.string(name).is_some_and(|kind| !kind.eq_ignore_ascii_case("none")) {
            unsupported!("`{name}` is not supported");
        }
    }
    let [mut q, mut k, v] = grouped_heads(g, n)?;
    let ([batch, count, queries, _], [_, _, added, _]) = (g.sizes(q)?, g.sizes(k)?);
    // A layer with no keys of its own attends to the cache of another.
    g.need(added.equals(&queries) | added.equals(0), "it needs a key for each query, or none")?;
    g.need_shape(v, &g.shape(k), "its keys and values must have one shape")?;
    let total = g.size_from(n.input(6)?, "total")?;
    g.need(total.ge(&queries), "its total length is less than its number of queries")?;
    let last = g.reshape(n.input(5)?, std::slice::from_ref(&batch))?;
    // A first prompt may be padded on the right, and is then longer than its keys.
    let [start, kept] =
        [&queries, &added].map(|new| g.eval((t(last).cast(DType::I64) + 1.0 - new).max(0.0)));
    let (start, kept) = (start?, kept?);
    if n.flag("do_rotary") {
        let positions = positions(g, n, start, &queries, total.equals(&queries))?;
        let (tables, [_, pairs]) = ([n.input(7)?, n.input(8)?], g.sizes(n.input(7)?)?);
        for (x, length) in [(&mut q, &queries), (&mut k, &added)] {
            let own = g.part(positions, 1, &Dim::ZERO, length)?;
            *x = rotate(g, *x, tables, Some(own), (&pairs, n.flag("rotary_interleaved")))?;
        }
    }
    let capacity = total.max(length(g, n.optional(3)?)?);
    let k = appended(g, n.optional(3)?, k, kept, &capacity)?;
    let v = appended(g, n.optional(4)?, v, kept, &capacity)?;

    let scores = products(g, n, q, k)?;
    let scores = heads::capped(g, n, scores)?;
    let mut bias = Bias::on(g, scores)?;
    let (position, last) =
        (heads::per_item(g, start, &batch)? + &bias.query, heads::per_item(g, last, &batch)?);
    let is_causal = n.int("causal") != Some(0);
    let end = if is_causal { position.min(last) } else { last };
    bias.restrict(g, bias.key.le(&end), f64::NEG_INFINITY)?;
    // Where a query sees no key. NaN there would reach the real tokens in the next layer.
    let mut fully_masked = None;
    if let Some(size) = n.int("local_window_size").filter(|&size| size >= 0).map(Scalar::from) {
        ensure!(is_causal, "a window needs `causal`");
        bias.restrict(g, (&position - &bias.key).lt(size), f64::NEG_INFINITY)?;
        fully_masked = Some((position - end).ge(size));
    }
    if let Some(added) = n.optional(10)? {
        let (mut shape, zero) =
            (g.sizes::<4>(added)?.to_vec(), g.scalar(Scalar::int(g.dtype(added), 0)));
        g.need(shape[3].ge(&total), "its bias is shorter than its total length")?;
        shape[3] = capacity.clone();
        let padded = g.add(Op::Pad { before: vec![Dim::ZERO; 4], shape }, &[added, zero])?;
        bias.add(g, t(padded))?;
        fully_masked = Some(bias.is_fully_masked(g)?);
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
    let y = heads::weighted_values(g, weights, v)?;
    let y = g.eval(fully_masked.map_or(t(y), |fully_masked| fully_masked.select(0.0, y)))?;
    let y = heads::merge(g, y)?;
    Ok(vec![g.cast(y, g.dtype(q))?, k, v])
}
