//! The key and value caches of ONNX Runtime's attention operators, which have a fixed capacity and may
//! be quantised. A cache is `[batch, heads, capacity, width]`.

use super::packed::bit_field;
use super::prelude::*;

/// The positions that `cache` has room for, or 0 if there is none.
pub fn length(g: &Graph, cache: Option<NodeId>) -> Result<Dim> {
    cache.map_or(Ok(Dim::ZERO), |x| Ok(g.sizes::<4>(x)?[2].clone()))
}

/// How the elements of a cache are stored.
pub struct Format {
    /// The bits of a quantised element, and its scale, which broadcasts to the cache.
    quantization: Option<(i64, NodeId)>,
}

impl Format {
    /// The format that the attribute `kind` and the scale at `position` give to a cache of `heads`.
    pub fn of(g: &mut Graph, n: &Node, kind: &str, position: usize, heads: NodeId) -> Result<Self> {
        let [_, count, _, width] = g.sizes(heads)?;
        let shape = match n.string(kind).unwrap_or("NONE").to_ascii_uppercase().as_str() {
            "NONE" => return Ok(Self { quantization: None }),
            "PER_TENSOR" => Vec::new(),
            "PER_CHANNEL" => vec![count, Dim::ONE, width],
            other => invalid!("there is no quantisation `{other}`"),
        };
        let Some(bits @ (4 | 8)) = n.int("kv_cache_bit_width") else {
            invalid!("a quantised cache needs a `kv_cache_bit_width` of 4 or 8")
        };
        let scale = g.cast(n.input(position)?, DType::F32)?;
        Ok(Self { quantization: Some((bits, g.reshape(scale, &shape)?)) })
    }

    /// `heads` as the cache stores them: `i8`, or 4-bit integers plus 8 with the first in the low nibble.
    pub fn encode(&self, g: &mut Graph, heads: NodeId) -> Result<NodeId> {
        let Some((bits, scale)) = self.quantization else { return Ok(heads) };
        let factor = t(scale).equals(0.0).select(1.0, t(1.0) / scale);
        let steps = (t(heads).cast(DType::F32) * factor).map(Unary::Round);
        if bits == 8 {
            return Ok(g.eval(steps.cast(DType::I8))?);
        }
        let (nibbles, shape) =
            (g.eval((steps.max(-8.0).min(7.0) + 8.0).cast(DType::U8))?, g.shape(heads));
        g.need(shape[3].modulo(2).equals(0), "a 4-bit cache needs heads of an even size")?;
        let half = shape[3].floor_div(2);
        let [low, high] = [0, 1].map(|first| g.narrow(nibbles, 3, &first.into(), &2.into(), &half));
        Ok(g.eval(t(high?) * 16.0 + low?)?)
    }

    /// The floats that `cache` stands for.
    pub fn decode(&self, g: &mut Graph, cache: NodeId) -> Result<NodeId> {
        let Some((bits, scale)) = self.quantization else { return Ok(cache) };
        let (mut steps, shape) = (t(cache), g.shape(cache));
        if bits == 4 {
            let nibbles = g.compute(&replaced(&shape, 3, &shape[3] * 2), |s, i| {
                bit_field(|byte| s.load(cache, replaced(i, 3, byte)), &i[3], 4, &shape[3])
            })?;
            steps = t(nibbles) - 8.0;
        }
        Ok(g.eval(steps.cast(DType::F32) * scale)?)
    }
}

/// How many of the latest `total` positions a sliding cache of this `capacity` holds. Once it is
/// full, it evicts all that lie outside the `window` at once.
pub fn resident(total: &Term, capacity: &Dim, window: i64) -> Term {
    let evicted_at_once = capacity - window + 1;
    total.le(capacity).select(
        total,
        (total - capacity - 1.0).with(Binary::Rem, evicted_at_once.max(1)) + Scalar::from(window),
    )
}

/// A cache of `capacity` positions: for each item, `count` of `cache` from `start` on, and then zeros.
pub fn shifted(
    g: &mut Graph,
    cache: NodeId,
    [start, count]: [NodeId; 2],
    capacity: &Dim,
) -> Result<NodeId> {
    let (shape, zero) = (g.shape(cache), Scalar::int(g.dtype(cache), 0));
    Ok(g.compute(&replaced(&shape, 2, capacity.clone()), |s, i| {
        s.lookup(s.load(start, &i[..1]), &(&shape[2] + 1), false, |start| {
            s.lookup(s.load(count, &i[..1]), &(capacity + 1), false, |count| {
                let at = &i[2] + start;
                let is_held = i[2].lt(count) & at.lt(&shape[2]);
                Expr::choose(is_held, s.load(cache, replaced(i, 2, at)), Expr::Const(zero))
            })
        })
    })?)
}

/// `buffer` with `new` written over it from position `start` on.
pub fn overwritten(g: &mut Graph, buffer: NodeId, new: NodeId, start: &Dim) -> Result<NodeId> {
    let (shape, added) = (g.sizes::<4>(buffer)?, length(g, Some(new))?);
    g.need_shape(new, &replaced(&shape, 2, added.clone()), "its cache does not fit its heads")?;
    g.need(start.ge(0) & (start + &added).le(&shape[2]), "its cache has no room at that length")?;
    Ok(g.compute(&shape, |s, i| {
        let at = &i[2] - start;
        Expr::choose(at.within(&added), s.load(new, replaced(i, 2, at)), s.load(buffer, i))
    })?)
}

/// `cache` as the beams of a search see it. `sources` is `[batch / beams, beams, capacity]`, and
/// says which beam holds each of the first `past` positions.
pub fn by_beam(g: &mut Graph, cache: NodeId, sources: NodeId, past: &Dim) -> Result<NodeId> {
    let (shape, [items, beams, capacity]) = (g.sizes::<4>(cache)?, g.sizes(sources)?);
    let fits = beams.ge(1) & shape[0].equals(&items * &beams) & past.le(capacity);
    g.need(fits, "`cache_indirection` does not fit its cache")?;
    let split = [&[items, beams.clone()], &shape[1..]].concat();
    let (cache, sources) = (g.reshape(cache, &split)?, g.indices(sources)?);
    let seen = g.compute(&split, |s, i| {
        let source = s.load(sources, [i[0].clone(), i[1].clone(), i[3].clone()]);
        let earlier = s.lookup(source, &beams, false, |beam| s.load(cache, replaced(i, 1, beam)));
        Expr::choose(i[3].lt(past), earlier, s.load(cache, i))
    })?;
    Ok(g.reshape(seen, &shape)?)
}

/// A cache of `capacity` positions: for each item, `start` of those in `past`, then `new`, then zeros.
pub fn appended(
    g: &mut Graph,
    past: Option<NodeId>,
    new: NodeId,
    start: NodeId,
    capacity: &Dim,
) -> Result<NodeId> {
    let ([batch, count, added, width], zero) = (g.sizes(new)?, Scalar::int(g.dtype(new), 0));
    let held = length(g, past)?;
    ensure!(
        past.is_none_or(|past| g.dtype(past) == zero.dtype()),
        "its cache must be {}",
        zero.dtype()
    );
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
