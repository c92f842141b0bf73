//! The attention operators that ONNX Runtime's tools put in encoders and in beam-search decoders.

use super::common::divide_evenly;
use super::heads::{self, Bias};
use super::kv_cache::{self, length};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        many("Attention", 1, attention_with_weights).note(
            "No rotary embedding, shared buffer or mask of rank 4, as on ONNX Runtime's CPU.",
        ),
        many("DecoderMaskedMultiHeadAttention", 1, |g, n| multi_head(g, n, &DECODER_MASKED)),
        many("MultiHeadAttention", 1, |g, n| multi_head(g, n, &MULTI_HEAD)),
    ],
);

/// The positions of an operator's optional inputs.
struct Layout {
    projection_bias: usize,
    mask: usize,
    attention_bias: usize,
    /// The past keys, which the past values and the length of the past follow.
    past: usize,
}

const MULTI_HEAD: Layout = Layout { projection_bias: 3, mask: 4, attention_bias: 5, past: 6 };
const DECODER_MASKED: Layout = Layout { projection_bias: 10, mask: 3, attention_bias: 4, past: 5 };

/// The position of `cache_indirection` in both operators.
const BEAM_SOURCES: usize = 9;

/// Where a mask of rank 1 lets a query see a key. It begins with each item's end. With twice as many
/// entries, the items' starts follow. With `3 * batch + 2`, offsets follow that only a GPU reads.
fn within_ends(g: &mut Graph, bias: &Bias, mask: NodeId) -> Result<Term> {
    let (batch, [count]) = (&bias.shape[0], g.sizes(mask)?);
    let has_starts = g.facts().simplify_cond(&(count.equals(batch * 2) & count.differs(batch)));
    let fits = count.equals(batch) | has_starts.clone() | count.equals(batch * 3 + 2);
    g.need(fits, "a mask of rank 1 needs batch, 2 * batch or 3 * batch + 2 entries")?;
    let ends = g.part(mask, 0, &Dim::ZERO, batch)?;
    let is_before_end = bias.key.lt(heads::per_item(g, ends, batch)?);
    if has_starts == Cond::FALSE {
        return Ok(is_before_end);
    }
    let zero = Expr::Const(Scalar::int(g.dtype(mask), 0));
    let starts = g.compute(std::slice::from_ref(batch), |s, i| {
        Expr::choose(has_starts, s.load(mask, [batch + &i[0]]), zero)
    })?;
    Ok(is_before_end & bias.key.ge(heads::per_item(g, starts, batch)?))
}

/// Where a padding mask lets a query see a key.
fn unpadded(g: &mut Graph, bias: &Bias, mask: NodeId) -> Result<Term> {
    Ok(match &g.shape(mask)[..] {
        [_] => within_ends(g, bias, mask)?,
        [_, _] => t(g.unsqueeze(mask, &[1, 2])?).gt(0.0),
        [_, _, _] => t(g.unsqueeze(mask, &[1])?).gt(0.0),
        other => unsupported!("a mask of rank {} is not supported", other.len()),
    })
}

/// Attends with the mask and bias at these positions. The first `past` keys precede the queries.
/// Returns the result and the masked scores.
fn attend(
    g: &mut Graph,
    n: &Node,
    [q, k, v]: [NodeId; 3],
    [mask, added]: [usize; 2],
    past: Dim,
) -> Result<[NodeId; 2]> {
    let scores = heads::products(g, [q, k], heads::stated_scale(n))?;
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
        let never =
            if may_be_fully_masked || n.wants(3) { f32::MIN.into() } else { f64::NEG_INFINITY };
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
    Ok([g.cast(y, g.dtype(q))?, g.cast(scores, g.dtype(q))?])
}

pub fn attention_with_weights(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    if let Some(name) = ["do_rotary", "past_present_share_buffer"].iter().find(|it| n.flag(it)) {
        unsupported!("`{name}` is not supported");
    }
    let ([x, w], count) = (n.inputs()?, heads::count(n, "num_heads")?);
    let (product, [_, all]) = (t(g.matmul(x, w)?), g.sizes(w)?);
    let projected = g.eval(n.optional(2)?.map_or(product.clone(), |bias| product + bias))?;
    let sizes = match n.ints("qkv_hidden_sizes").unwrap_or_default() {
        &[q, k, v] => [q, k, v].map(Dim::from),
        [] => [&divide_evenly(g, &all, &3.into())?; 3].map(Dim::clone),
        _ => invalid!("`qkv_hidden_sizes` needs 3 sizes"),
    };
    let [q, k, v] = heads::split_qkv(g, projected, sizes)?.map(|x| heads::split(g, x, &count));
    let both = n.optional(4)?;
    let [past_k, past_v] = [0i64, 1].map(|which| {
        let which = g.scalar(which.into());
        both.map(|both| g.gather(both, 0, which)).transpose()
    });
    let (past_k, past_v) = (past_k?, past_v?);
    let (k, v) = (heads::after(g, past_k, k?)?, heads::after(g, past_v, v?)?);
    let [y, _] = attend(g, n, [q?, k, v], [3, 5], length(g, past_k)?)?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    let present = [g.unsqueeze(k, &[0])?, g.unsqueeze(v, &[0])?];
    Ok(vec![y, g.concat(&present, 0)?])
}

/// The queries, keys and values of MultiHeadAttention as heads, with the bias at `position` added.
fn projected_heads(g: &mut Graph, n: &Node, position: usize) -> Result<Vec<NodeId>> {
    let count = heads::count(n, "num_heads")?;
    // An operand of rank 5 is `[batch, length, heads, parts, width]`, and stands for those after it.
    let mut parts = Vec::new();
    if g.rank(n.input(0)?) == 3 && n.optional(1)?.is_none() {
        let [_, _, all] = g.sizes(n.input(0)?)?;
        let third = divide_evenly(g, &all, &3.into())?;
        parts.extend(heads::split_qkv(g, n.input(0)?, [&third; 3].map(Dim::clone))?);
    }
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
        if let Some(bias) = n.optional(position)? {
            let biased = t(*x) + g.part(bias, 0, &start, &hidden)?;
            *x = g.eval(biased)?;
        }
        (*x, start) = (heads::split(g, *x, &count)?, start + hidden);
    }
    Ok(parts)
}

fn multi_head(g: &mut Graph, n: &Node, layout: &Layout) -> Result<Vec<NodeId>> {
    let parts = projected_heads(g, n, layout.projection_bias)?;
    let past = [n.optional(layout.past)?, n.optional(layout.past + 1)?];
    ensure!(past[0].is_some() == past[1].is_some(), "it needs both past keys and past values");
    // With a stated length, the past is a buffer of which only that much is filled.
    let filled = n.optional(layout.past + 2)?.filter(|_| past[0].is_some());
    let held = match filled {
        Some(filled) => g.size_from(filled, "past")?,
        None => length(g, past[0])?,
    };
    let [keys, values] = [0, 1].map(|which| -> Result<_> {
        let new = parts[1 + which];
        let Some(buffer) = filled.and(past[which]) else {
            let present = heads::after(g, past[which], new)?;
            return Ok([present, present]);
        };
        let present = kv_cache::overwritten(g, buffer, new, &held)?;
        let seen = g.part(present, 2, &Dim::ZERO, &(&held + length(g, Some(new))?))?;
        let sources = n.optional(BEAM_SOURCES)?;
        Ok([
            sources.map_or(Ok(seen), |sources| kv_cache::by_beam(g, seen, sources, &held))?,
            present,
        ])
    });
    let ([k, present_k], [v, present_v]) = (keys?, values?);
    if n.optional(BEAM_SOURCES)?.is_some() && past[0].is_some() && filled.is_none() {
        invalid!("`cache_indirection` needs `past_sequence_length`");
    }
    let [y, scores] = attend(g, n, [parts[0], k, v], [layout.mask, layout.attention_bias], held)?;
    Ok(vec![y, present_k, present_v, scores])
}
