//! GroupQueryAttention and SparseAttention: ONNX Runtime's decoder attention, with its cache, norms and
//! rotary embedding.

use super::common::divide_evenly;
use super::heads::{self, Bias};
use super::kv_cache::{self, Format};
use super::prelude::*;
use super::rotary::rotate;

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        many("GroupQueryAttention", 1, |g, n| grouped(g, n, None)).note(
            "A quantised cache has integers of 8 or 4 bits. A sliding cache gives no scores.",
        ),
        many("SparseAttention", 1, sparse).note("It costs as much as dense attention."),
    ],
);

/// The queries, keys and values of GroupQueryAttention as heads, with their norms applied.
fn grouped_heads(g: &mut Graph, n: &Node) -> Result<[NodeId; 3]> {
    let (own, shared) = (heads::count(n, "num_heads")?, heads::count(n, "kv_num_heads")?);
    let counts = [own, shared.clone(), shared];
    let mut parts = if n.optional(1)?.is_some() {
        n.inputs()?
    } else {
        let [_, _, all] = g.sizes(n.input(0)?)?;
        let width = divide_evenly(g, &all, &counts.iter().sum())?;
        heads::split_qkv(g, n.input(0)?, counts.each_ref().map(|count| count * &width))?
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

/// Where a call's tokens lie in the sequence of each item. The tensors are `i64[batch]`.
struct Span {
    /// The position of the first query.
    start: NodeId,
    /// The positions of the past that stay in the cache.
    kept: NodeId,
    /// The position of the last key.
    last: NodeId,
    /// At least the length of every sequence.
    total: Dim,
    /// Whether this is a first prompt, which has no past.
    is_first: Cond,
}

impl Span {
    fn of(g: &mut Graph, n: &Node, [q, k]: [NodeId; 2]) -> Result<Self> {
        let ([batch, _, queries, _], [_, _, added, _]) = (g.sizes(q)?, g.sizes(k)?);
        // A layer with no keys of its own attends to the cache of another.
        g.need(added.equals(&queries) | added.equals(0), "it needs a key for each query, or none")?;
        let total = g.size_from(n.input(6)?, "total")?;
        if !n.flag("sliding_window_cache") {
            g.need(total.ge(&queries), "its total length is less than its number of queries")?;
        }
        let last = g.reshape(n.input(5)?, std::slice::from_ref(&batch))?;
        let length = t(last).cast(DType::I64) + 1.0;
        let Some(counts) = n.optional(16)? else {
            // A first prompt may be padded on the right, and is then longer than its keys.
            let [start, kept] = [&queries, &added].map(|new| g.eval((&length - new).max(0.0)));
            return Ok(Self {
                start: start?,
                kept: kept?,
                last,
                is_first: total.equals(&queries),
                total,
            });
        };
        ensure!(n.int("causal") != Some(0), "`query_seqlens` needs `causal`");
        g.need(added.equals(&queries), "`query_seqlens` needs a key for each query")?;
        let (counts, shape) = (g.indices(counts)?, [batch]);
        let (counts, length) = (g.reshape(counts, &shape)?, g.eval(length)?);
        // A count that is negative, or beyond the chunk or the sequence, fails as an index would.
        let start = g.compute(&shape, |s, i| {
            s.lookup(s.load(counts, i), &(&queries + 1), false, |count| {
                s.lookup(s.load(length, i) - Expr::Dim(count), &(&total + 1), false, Expr::Dim)
            })
        })?;
        Ok(Self { start, kept: start, last, total, is_first: Cond::FALSE })
    }
}

/// The keys or the values that the queries see, and the cache to give back.
struct Cached {
    seen: NodeId,
    present: NodeId,
}

/// Adds the `new` keys and values to the caches. For a sliding cache, it also returns the position
/// in each sequence of the first key that is seen.
fn update_caches(
    g: &mut Graph,
    n: &Node,
    new: [NodeId; 2],
    span: &Span,
) -> Result<([Cached; 2], Option<NodeId>)> {
    let room = kv_cache::length(g, n.optional(3)?)?;
    let (mut kept, mut capacity, mut sliding) = (span.kept, span.total.max(&room), None);
    if n.flag("sliding_window_cache") {
        let Some(window @ 1..) = n.int("local_window_size") else {
            invalid!("a sliding cache needs a positive `local_window_size`")
        };
        g.need(room.ge(window), "its cache is smaller than its window")?;
        // The step is staged in a longer cache, since it may evict keys that its own queries read.
        capacity = &room + kv_cache::length(g, Some(new[0]))?;
        kept = g.eval(kv_cache::resident(&t(span.kept), &room, window))?;
        let (first, length) = (t(span.kept) - kept, t(span.last).cast(DType::I64) + 1.0);
        let count = kv_cache::resident(&length, &room, window);
        sliding =
            Some((g.eval(first.clone())?, [g.eval(length - &count - first)?, g.eval(count)?]));
    }
    // A buffer may be far longer than its items. A state has no spare room, and its calls are joined best if no
    // size comes from data.
    let mut filled = capacity.clone();
    if room != 0 && sliding.is_none() && !n.scope.binds_state && !n.wants(3) {
        let last = g.cast(span.last, DType::I64)?;
        let last = g.reduce(Binary::Max, last, &[0])?;
        let most = g.eval((t(last) + 1.0).max(0.0).min(&capacity))?;
        filled = g.size_from(most, "filled")?;
        g.require(filled.ge(0) & filled.le(&capacity))?;
    }
    let [keys, values] = [0, 1].map(|which| -> Result<_> {
        let format =
            Format::of(g, n, ["k_quant_type", "v_quant_type"][which], 12 + which, new[which])?;
        let encoded = format.encode(g, new[which])?;
        let staged = kv_cache::appended(g, n.optional(3 + which)?, encoded, kept, &capacity)?;
        let present =
            sliding.map_or(Ok(staged), |(_, part)| kv_cache::shifted(g, staged, part, &room))?;
        let seen = g.part(staged, 2, &Dim::ZERO, &filled)?;
        Ok(Cached { seen: format.decode(g, seen)?, present })
    });
    Ok(([keys?, values?], sliding.map(|(first, _)| first)))
}

/// The attention bias with a column for each key of `scores`, the first of which is at `first`.
fn aligned_bias(
    g: &mut Graph,
    bias: NodeId,
    scores: NodeId,
    first: Option<NodeId>,
    total: &Dim,
) -> Result<NodeId> {
    let ([batch, _, _, keys], mut shape) = (g.sizes(scores)?, g.sizes::<4>(bias)?.to_vec());
    let (given, zero) = (std::mem::replace(&mut shape[3], keys), Scalar::int(g.dtype(bias), 0));
    g.need(given.ge(total), "its bias is shorter than its total length")?;
    let Some(first) = first else {
        let zero = g.scalar(zero);
        return Ok(g.add(Op::Pad { before: vec![Dim::ZERO; 4], shape }, &[bias, zero])?);
    };
    shape[0] = batch;
    let bias = g.broadcast(bias, &replaced(&shape, 3, given.clone()))?;
    Ok(g.compute(&shape, |s, i| {
        s.lookup(s.load(first, &i[..1]), &(&given + 1), false, |first| {
            let at = &i[3] + first;
            Expr::choose(at.lt(&given), s.load(bias, replaced(i, 3, at)), Expr::Const(zero))
        })
    })?)
}

/// What masks the scores.
struct Masks {
    bias: Bias,
    /// Whether causality and the window let each query see each key.
    is_visible: Term,
    /// Whether a query sees no key, if that can happen.
    is_fully_masked: Option<Term>,
}

fn masks(
    g: &mut Graph,
    n: &Node,
    scores: NodeId,
    span: &Span,
    first: Option<NodeId>,
) -> Result<Masks> {
    let mut bias = Bias::on(g, scores)?;
    let mut in_cache = |position: NodeId| -> Result<_> {
        let position = heads::per_item(g, position, &bias.shape[0])?;
        let first = first.map(|first| heads::per_item(g, first, &bias.shape[0])).transpose()?;
        Ok(first.map_or(position.clone(), |first| position - first))
    };
    let (position, last) = (in_cache(span.start)? + &bias.query, in_cache(span.last)?);
    let is_causal = n.int("causal") != Some(0);
    let end = if is_causal { position.min(last) } else { last };
    let (mut is_visible, mut is_fully_masked) = (bias.key.le(&end), None);
    bias.restrict(g, is_visible.clone(), f64::NEG_INFINITY)?;
    if let Some(size) = n.int("local_window_size").filter(|&size| size >= 0).map(Scalar::from) {
        ensure!(is_causal, "a window needs `causal`");
        let is_near = (&position - &bias.key).lt(size);
        bias.restrict(g, is_near.clone(), f64::NEG_INFINITY)?;
        (is_visible, is_fully_masked) = (is_visible & is_near, Some((position - end).ge(size)));
    }
    if let Some(added) = n.optional(10)? {
        let added = aligned_bias(g, added, scores, first, &span.total)?;
        bias.add(g, t(added))?;
        is_fully_masked = Some(bias.is_fully_masked(g)?);
    }
    Ok(Masks { bias, is_visible, is_fully_masked })
}

/// The softmax of `scores`. An attention sink is one more score, which has no value.
fn softmax(g: &mut Graph, n: &Node, mut scores: NodeId) -> Result<NodeId> {
    let [batch, count, queries, keys] = g.sizes(scores)?;
    if n.optional(11)?.is_some() || n.int("smooth_softmax") > Some(0) {
        let sink = n.optional(11)?.map_or(t(0.0), t).cast(g.dtype(scores));
        let sink = g.eval(sink)?;
        let sink = g.broadcast(sink, &[batch, queries, Dim::ONE, count])?;
        let sink = g.move_axis(sink, 3, 1)?;
        scores = g.concat(&[scores, sink], 3)?;
    }
    let weights = g.add(Op::Softmax, &[scores])?;
    Ok(g.part(weights, 3, &Dim::ZERO, &keys)?)
}

/// Whether the block-sparse `layouts` let each query see each key. They are the row offsets and the
/// columns of CSR matrices, which the heads take in turn.
fn in_layouts(
    g: &mut Graph,
    n: &Node,
    layouts: [NodeId; 2],
    shape: &[Dim; 4],
    span: &Span,
) -> Result<NodeId> {
    let size = n.required("sparse_block_size", Node::int)?;
    ensure!(size > 0, "`sparse_block_size` must be positive");
    let ([count, bounds], [others, entries]) = (g.sizes(layouts[0])?, g.sizes(layouts[1])?);
    g.need(count.ge(1) & count.equals(others), "it needs rows and columns for each layout")?;
    g.need(span.total.le((bounds - 1) * size), "its layouts are smaller than its total length")?;
    let (offsets, columns) = (g.indices(layouts[0])?, g.indices(layouts[1])?);
    let blocks = g.compute(&replaced(shape, 3, shape[3].ceil_div(size)), |s, i| {
        s.lookup(s.load(span.start, &i[..1]), &(&span.total - &shape[2] + 1), false, |start| {
            let (layout, row) = (i[1].modulo(&count), (start + &i[2]).floor_div(size));
            let [first, end] =
                [&row, &(&row + 1)].map(|at| s.load(offsets, [layout.clone(), at.clone()]));
            s.lookup(first, &(&entries + 1), false, |first| {
                s.lookup(
                    end - Expr::Dim(first.clone()),
                    &(&entries - &first + 1),
                    false,
                    |listed| {
                        s.reduce(Binary::Or, &listed, |entry| {
                            let column = s.load(columns, [layout, first + entry]);
                            Expr::map(Compare::Eq, [column, Expr::Dim(i[3].clone())])
                        })
                    },
                )
            })
        })
    })?;
    Ok(g.compute(shape, |s, i| s.load(blocks, replaced(i, 3, i[3].floor_div(size))))?)
}

fn sparse(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (layouts, last) = ([n.input(5)?, n.input(6)?], g.eval(t(n.input(8)?) - 1.0)?);
    let [key, value, cos, sin] = [1, 2, 9, 10].map(|position| n.optional(position));
    let [query, keys, values, total] = [0, 3, 4, 7].map(|position| n.input(position).map(Some));
    let inputs = [query?, key?, value?, keys?, values?, Some(last), total?, cos?, sin?];
    grouped(g, &n.with_inputs(inputs), Some(layouts))
}

fn grouped(g: &mut Graph, n: &Node, layouts: Option<[NodeId; 2]>) -> Result<Vec<NodeId>> {
    let [mut q, mut k, v] = grouped_heads(g, n)?;
    g.need_shape(v, &g.shape(k), "its keys and values must have one shape")?;
    let (span, dtype) = (Span::of(g, n, [q, k])?, g.dtype(q));
    if n.flag("do_rotary") {
        let positions = positions(g, n, span.start, &g.shape(q)[2], span.is_first.clone())?;
        let (tables, [_, pairs]) = ([n.input(7)?, n.input(8)?], g.sizes(n.input(7)?)?);
        for x in [&mut q, &mut k] {
            let own = g.part(positions, 1, &Dim::ZERO, &g.shape(*x)[2])?;
            *x = rotate(g, *x, tables, Some(own), (&pairs, n.flag("rotary_interleaved")))?;
        }
    }
    let ([keys, values], first) = update_caches(g, n, [k, v], &span)?;

    let scores = heads::products(g, [q, keys.seen], heads::stated_scale(n))?;
    let scores = heads::capped(g, n, scores)?;
    let Masks { mut bias, is_visible, is_fully_masked } = masks(g, n, scores, &span, first)?;
    if let Some(layouts) = layouts {
        let is_listed = in_layouts(g, n, layouts, &bias.shape, &span)?;
        bias.restrict(g, t(is_listed), f32::MIN.into())?;
    }
    let scores = bias.apply(g, scores)?;
    let weights = softmax(g, n, scores)?;
    // NaN in a padded row would reach the real tokens in the next layer.
    let or_zeros = |x| is_fully_masked.as_ref().map_or(t(x), |masked| masked.select(0.0, x));
    let y = heads::weighted_values(g, weights, values.seen)?;
    let y = g.eval(or_zeros(y))?;
    let y = heads::merge(g, y)?;
    let mut outputs = vec![g.cast(y, dtype)?, keys.present, values.present];
    if n.wants(3) {
        let shown = match n.int("qk_output") {
            _ if first.is_some() => unsupported!("a sliding cache gives no scores"),
            Some(1) => is_visible.select(scores, 0.0),
            Some(2) => or_zeros(weights),
            _ => invalid!("its scores need a `qk_output` of 1 or 2"),
        };
        let shown = g.eval(shown.cast(dtype))?;
        outputs.push(g.part(shown, 3, &Dim::ZERO, &span.total)?);
    }
    Ok(outputs)
}
