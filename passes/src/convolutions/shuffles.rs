//! Folds channel shuffles into the filters of the convolutions that read them.
//!
//! ```text
//! conv(slice(shuffle(concat(a, b))), w)  =>  conv(concat(slice a, slice b), reordered w)
//! ```
//!
//! Each shuffle, and each split and concatenation of one, is traced to the channels that it comes from.
//! A convolution then reads those in their own order, as runs that it gathers anyway.

use anyshape_core::{Dim, Tensor};
use anyshape_graph::{Graph, NodeId, Op, Result};
use rustc_hash::FxHashMap;

use crate::constants::constant_nodes;

/// With more runs than this, reading them costs more than the shuffle.
const MOST_RUNS: usize = 12;

/// The most channels that are traced.
const MOST_CHANNELS: i64 = 1 << 14;

/// For each channel of an image, the node and the channel of it that it is a copy of.
type Sources = Vec<(NodeId, i64)>;

/// Makes each dense convolution of shuffled channels read them where they were before the shuffle.
pub fn fold_shuffles(graph: &Graph) -> Result<Graph> {
    let convolves = graph.ids().any(|id| matches!(graph[id].op, Op::Conv(_)));
    let (constant, mut traced) = (constant_nodes(graph), FxHashMap::<NodeId, Sources>::default());
    graph.rebuild(|new, id, args| {
        let op = &graph[id].op;
        if let Op::Conv(conv) = op
            && conv.groups == 1
            && constant[graph[id].args[1].get()]
            && let Some(sources) = traced.get(&args[0])
            && let Some((image, order)) = in_runs(new, sources)?
        {
            let order = indices(new, &order)?;
            let filters = new.gather(args[1], 1, order)?;
            return new.add(op.clone(), &[image, filters]).map(Some);
        }
        let Some(sources) = convolves.then(|| trace(new, op, args, &traced)).flatten() else {
            return crate::within_bodies(new, op, args, fold_shuffles);
        };
        // Any other reader gets its channels in one pass, however many shuffles lie behind them.
        let Some((image, order)) = in_runs(new, &sources)? else { return Ok(None) };
        let mut inverse = order.clone();
        (0..).zip(order).for_each(|(place, channel)| inverse[channel as usize] = place);
        let inverse = indices(new, &inverse)?;
        let node = new.gather(image, 1, inverse)?;
        traced.insert(node, sources);
        Ok(Some(node))
    })
}

fn indices(g: &mut Graph, values: &[i64]) -> Result<NodeId> {
    Ok(g.constant(
        Tensor::new(&[values.len()], values).map_err(|error| g.error(error.to_string()))?,
    ))
}

/// The sources of `op` on `args`, if it shuffles channels, or splits or joins shuffled ones.
fn trace(
    g: &Graph,
    op: &Op,
    args: &[NodeId],
    traced: &FxHashMap<NodeId, Sources>,
) -> Option<Sources> {
    let of = |x: NodeId| match traced.get(&x) {
        Some(sources) => Some(sources.clone()),
        None => match g.shape(x).get(1)?.as_const()? {
            count @ 1..=MOST_CHANNELS => Some((0..count).map(|channel| (x, channel)).collect()),
            _ => None,
        },
    };
    let joined =
        |parts: &[NodeId]| Some(parts.iter().map(|&x| of(x)).collect::<Option<Vec<_>>>()?.concat());
    let is_shuffled = args.iter().any(|arg| traced.contains_key(arg));
    match op {
        Op::Concat(1) if is_shuffled => joined(args),
        Op::Slice { starts, steps, shape } if is_shuffled => {
            let whole = g.shape(args[0]);
            let is_kept = |axis: usize| {
                steps[axis] == 1 && (axis == 1 || starts[axis] == 0 && shape[axis] == whole[axis])
            };
            let (start, count) = (starts[1].as_const()? as usize, shape[1].as_const()? as usize);
            let part = of(args[0])?.get(start..start.checked_add(count)?)?.to_vec();
            ((0..whole.len()).all(is_kept) && count > 0).then_some(part)
        }
        Op::Reshape(shape) => {
            let Op::Transpose(order) = &g[args[0]].op else { return None };
            let grouped = g[args[0]].args[0];
            let (Op::Reshape(_), &[x]) = (&g[grouped].op, &g[grouped].args[..]) else {
                return None;
            };
            let (image, split) = (g.shape(x), g.shape(grouped));
            let swaps = order.starts_with(&[0, 2, 1]) && order[3..].is_sorted();
            if !swaps
                || image.len() < 3
                || !g.facts().same_shape(shape, &image)
                || split[0] != image[0]
            {
                return None;
            }
            let (groups, each) = (split[1].as_const()? as usize, split[2].as_const()? as usize);
            let all = if g[x].op == Op::Concat(1) { joined(&g[x].args) } else { of(x) }?;
            (all.len() == groups.checked_mul(each)?)
                .then(|| (0..all.len()).map(|to| all[to % groups * each + to / groups]).collect())
        }
        _ => None,
    }
}

/// The channels of `sources` as a concatenation of slices, with the position in `sources` of each.
fn in_runs(g: &mut Graph, sources: &Sources) -> Result<Option<(NodeId, Vec<i64>)>> {
    let mut order = Vec::from_iter(0..sources.len() as i64);
    order.sort_by_key(|&at| sources[at as usize]);
    let sorted = Vec::from_iter(order.iter().map(|&at| sources[at as usize]));
    let runs = Vec::from_iter(sorted.chunk_by(|a, b| a.0 == b.0 && a.1 + 1 == b.1));
    if runs.len() > MOST_RUNS {
        return Ok(None);
    }
    let part = |run: &[(NodeId, i64)]| g.part(run[0].0, 1, &run[0].1.into(), &Dim::from(run.len()));
    let parts = runs.into_iter().map(part).collect::<Result<Vec<_>>>()?;
    Ok(Some((g.concat(&parts, 1)?, order)))
}
