//! Linear attention: a state matrix for each head, updated token by token.

use super::control::rows;
use super::prelude::*;
use crate::body::{self, Step};

pub const OPERATORS: &[Operator] = &[
    many("LinearAttention", 27, linear_attention),
    many("LinearAttention", 1, linear_attention).domain(MICROSOFT).note("No `state_window`."),
];

/// `[batch, tokens, heads * width]` as `f32[tokens, batch, heads * repeats, width]`, with each head
/// repeated in place. `leading` is the batch and the tokens.
fn by_token(g: &mut Graph, x: NodeId, leading: &[Dim], heads: i64, repeats: i64) -> Result<NodeId> {
    let [batch, tokens, packed] = g.sizes(x)?;
    let fits = batch.equals(&leading[0]) & tokens.equals(&leading[1]);
    g.need(fits & packed.modulo(heads).equals(0), "its operands do not fit its heads")?;
    let (x, width) = (g.cast(x, DType::F32)?, packed.floor_div(heads));
    let shape = |middle: &[Dim]| [leading, middle, std::slice::from_ref(&width)].concat();
    let x = g.reshape(x, &shape(&[heads.into(), Dim::ONE]))?;
    let x = g.broadcast(x, &shape(&[heads.into(), repeats.into()]))?;
    let x = g.reshape(x, &shape(&[Dim::from(heads) * repeats]))?;
    Ok(g.move_axis(x, 1, 0)?)
}

/// The numbers of query heads, key heads and value heads. Each value head has a state.
fn head_counts(g: &Graph, n: &Node) -> Result<[i64; 3]> {
    let (queries, stated) =
        (n.required("q_num_heads", Node::int)?, n.required("kv_num_heads", Node::int)?);
    let heads = n.int("v_num_heads").filter(|&heads| heads != 0).unwrap_or(stated);
    // ONNX Runtime's operator may have fewer key heads than it states, which the keys' width shows.
    let width = |position| -> Result<_> { Ok(g.sizes::<3>(n.input(position)?)?[2].as_const()) };
    let keys = match (width(0)?, width(1)?) {
        (Some(all @ 1..), Some(own)) if n.proto.domain == MICROSOFT => {
            own.saturating_mul(queries) / all
        }
        _ => stated,
    };
    let is_positive = queries > 0 && keys > 0 && heads > 0;
    let is_nested = is_positive && (queries % heads == 0 || heads % queries == 0);
    ensure!(is_nested && heads % keys == 0, "its numbers of heads do not agree");
    Ok([queries, keys, heads])
}

/// Updates the state `[batch, heads, depth, width]` with each token. The operands are `f32[tokens,
/// batch, heads, rows, columns]`: keys and values are rows, and `decay` is a column of factors.
///
/// Returns the last state, each token's output, and each token's state if the node has a third output.
pub fn recur(
    g: &mut Graph,
    n: &Node,
    qkv: [NodeId; 3],
    [decay, beta]: [Option<NodeId>; 2],
    initial: NodeId,
) -> Result<Vec<NodeId>> {
    let ([tokens, .., depth], state) = (g.sizes::<5>(qkv[0])?, g.shape(initial));
    let operands: Vec<NodeId> = qkv.into_iter().chain(decay).chain(beta).collect();
    let mut results = body::counted(g, &tokens, &[initial], &|inner, number, carried| {
        let (token, g) = (rows(inner, &operands, number)?, inner.graph());
        let (mut before, mut update) = (carried[0], t(token[2]));
        if decay.is_some() {
            let decay = g.broadcast(token[3], &state)?;
            before = g.eval(t(before) * decay)?;
        }
        if beta.is_some() {
            update = (update - g.matmul(token[1], before)?) * token[token.len() - 1];
        }
        let column = g.move_axis(token[1], 3, 2)?;
        let after = g.eval(t(before) + t(column) * update)?;
        let stacked = [g.matmul(token[0], after)?].into_iter().chain(n.wants(2).then_some(after));
        Ok(Step { again: None, carried: vec![after], stacked: stacked.collect() })
    })?;
    let scale = match n.float("scale").filter(|&scale| scale != 0.0) {
        Some(scale) => t(scale),
        None => t(1.0) / t(&depth).map(Unary::Sqrt),
    };
    results[1] = g.eval(t(results[1]) * scale)?;
    Ok(results)
}

fn linear_attention(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    if n.flag("state_window") {
        unsupported!("`state_window` is not supported");
    }
    let [query, key, value] = n.inputs()?;
    let (past, decay, beta) = (n.optional(3)?, n.optional(4)?, n.optional(5)?);
    let rule = n.string("update_rule").unwrap_or("gated_delta");
    // ONNX Runtime does not read the inputs that the rule has no use for.
    let is_read = |part: &str| n.proto.domain != MICROSOFT || rule.contains(part);
    let (decay, beta) = (decay.filter(|_| is_read("gated")), beta.filter(|_| is_read("delta")));
    let given = ["linear", "delta", "gated", "gated_delta"]
        [2 * usize::from(decay.is_some()) + usize::from(beta.is_some())];
    ensure!(rule == given, "its rule is `{rule}`, but its inputs are those of `{given}`");
    let [queries, keys, heads] = head_counts(g, n)?;
    let [batch, tokens, _] = g.sizes(query)?;
    let leading = [batch.clone(), tokens.clone()];
    let q = by_token(g, query, &leading, queries, (heads / queries).max(1))?;
    let k = by_token(g, key, &leading, keys, heads / keys)?;
    let v = by_token(g, value, &leading, heads, 1)?;
    let ([.., depth], [.., width]) = (g.sizes::<4>(k)?, g.sizes::<4>(v)?);
    g.need(g.shape(q)[3].equals(&depth), "its queries and keys differ in width")?;
    let shape =
        |rows: &Dim, cols: &Dim| [&tokens, &batch, &heads.into(), rows, cols].map(Dim::clone);
    let decay = decay.map(|decay| -> Result<_> {
        let decay = by_token(g, decay, &leading, heads, 1)?;
        let decay = g.unsqueeze(decay, &[4])?;
        Ok(g.eval(t(decay).map(Func::Exp))?)
    });
    let decay = decay.transpose()?;
    let beta = beta.map(|beta| -> Result<_> {
        let beta = by_token(g, beta, &leading, 1, 1)?;
        let beta = g.move_axis(beta, 3, 2)?;
        let beta = g.unsqueeze(beta, &[4])?;
        Ok(g.broadcast(beta, &shape(&Dim::ONE, &Dim::ONE))?)
    });
    let beta = beta.transpose()?;
    let qkv = [
        g.reshape(q, &shape(&(queries / heads).max(1).into(), &depth))?,
        g.reshape(k, &shape(&Dim::ONE, &depth))?,
        g.reshape(v, &shape(&Dim::ONE, &width))?,
    ];
    let state = shape(&depth, &width)[1..].to_vec();
    let zeros = g.fill(0f32.into(), &state)?;
    let initial = match past {
        Some(past) => {
            let past = g.cast(past, DType::F32)?;
            g.need_shape(past, &state, "its past state has the wrong shape")?;
            past
        }
        None => zeros,
    };

    let results = recur(g, n, qkv, [decay, beta], initial)?;
    let output = g.cast(results[1], g.dtype(query))?;
    let output = g.move_axis(output, 0, 1)?;
    let stored = g.dtype(past.unwrap_or(query));
    let packed = [batch.clone(), tokens.clone(), width * queries.max(heads)];
    let mut outputs = vec![g.reshape(output, &packed)?, g.cast(results[0], stored)?];
    if let Some(&states) = results.get(2) {
        let states = g.move_axis(states, 0, 1)?;
        outputs.push(g.cast(states, stored)?);
    }
    Ok(outputs)
}
