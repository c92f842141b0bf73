//! Moves a transpose to channels-first past the nodes that follow it, so that they run channels-last.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Index, Scalar};
use anyshape_graph::{Expr, Graph, NodeId, Op, Result, channels_first, channels_last, permuted};

/// Sinks a transpose to channels-first through `op`: applies `op` to channels-last arguments, if at
/// least one argument is such a transpose.
pub fn sink(graph: &mut Graph, op: &Op, args: &[NodeId], rank: usize) -> Result<Option<NodeId>> {
    if rank < 3 {
        return Ok(None);
    }
    if let (Op::Reshape(shape), &[x]) = (op, args) {
        return sink_reshape(graph, shape, x);
    }
    let (last, first) = (channels_last(rank), channels_first(rank));
    let is_moved: Vec<bool> =
        args.iter().map(|&arg| graph[arg].op == Op::Transpose(first.clone())).collect();
    if !is_moved.contains(&true) {
        return Ok(None);
    }
    let moved = |dims: &[Dim]| permuted(dims, &last);
    let moved_axes =
        |axes: &[usize]| (0..rank).filter(|&axis| axes.contains(&last[axis])).collect();
    let sunk = match op {
        Op::Map(_) => op.clone(),
        Op::Reduce(combine, axes) => Op::Reduce(*combine, moved_axes(axes)),
        Op::Mean(axes) => Op::Mean(moved_axes(axes)),
        Op::Broadcast(shape) => Op::Broadcast(moved(shape)),
        Op::Concat(axis) => Op::Concat(first[*axis]),
        Op::Gather(axis) if graph.rank(args[1]) == 1 => Op::Gather(first[*axis]),
        Op::Slice { starts, steps, shape } => {
            Op::Slice { starts: moved(starts), steps: moved(steps), shape: moved(shape) }
        }
        Op::Pad { before, shape } => Op::Pad { before: moved(before), shape: moved(shape) },
        // Pooling and resizing keep each channel to itself.
        Op::Compute(expr, shape) if keeps_channels(expr, &is_moved) => {
            let index: Vec<Dim> = first.iter().map(|&axis| Index::new(axis).into()).collect();
            let load = |arg, at: &[Dim]| {
                Expr::Load(arg, if is_moved[arg] { moved(at) } else { at.to_vec() })
            };
            Op::Compute(expr.map_dims(&mut |dim| dim.at(&index)).map_loads(&load), moved(shape))
        }
        _ => return Ok(None),
    };
    let mut args = args.to_vec();
    for (arg, &is_moved) in args.iter_mut().zip(&is_moved) {
        if is_moved || graph.rank(*arg) == rank && !matches!(op, Op::Compute(..)) {
            *arg = graph.transpose(*arg, &last)?;
        }
    }
    let result = graph.add(sunk, &args)?;
    graph.transpose(result, &first).map(Some)
}

/// Sinks the transpose through a reshape of the spatial axes, as between an image and a sequence of
/// tokens.
fn sink_reshape(graph: &mut Graph, shape: &[Dim], x: NodeId) -> Result<Option<NodeId>> {
    let (from, to) = (graph.shape(x), graph.facts().simplify_all(shape));
    if from.len() < 3
        || graph[x].op != Op::Transpose(channels_first(from.len()))
        || from[..2] != to[..2]
    {
        return Ok(None);
    }
    let image = graph.reshape(graph[x].args[0], &[&to[..1], &to[2..], &to[1..2]].concat())?;
    graph.transpose(image, &channels_first(to.len())).map(Some)
}

/// Sinks the transpose through a group or instance norm, which sees an image as `[batch, groups,
/// rest]`. The norm, and the maps with scalars that exporters put after it, run on the
/// channels-last image instead.
pub fn sink_regrouped(graph: &mut Graph, op: &Op, args: &[NodeId]) -> Result<Option<NodeId>> {
    let Some(&x) = args.first().filter(|&&x| graph.rank(x) == 3) else { return Ok(None) };
    let planes = if let Op::Reshape(_) = graph[x].op { graph[x].args[0] } else { x };
    let (seen, shape) = (graph.shape(x), graph.shape(planes));
    if shape.len() < 3
        || graph[planes].op != Op::Transpose(channels_first(shape.len()))
        || seen[0] != shape[0]
    {
        return Ok(None);
    }
    let (image, each) = (graph[planes].args[0], shape[1].as_const().zip(seen[1].as_const()));
    let numbers: Option<Vec<Scalar>> = args[1..].iter().map(|&arg| graph.as_fill(arg)).collect();
    let result = match (op, each, numbers) {
        (&Op::Map(function), _, Some(numbers)) => {
            let operands: Vec<NodeId> =
                [image].into_iter().chain(numbers.into_iter().map(|n| graph.scalar(n))).collect();
            graph.map(function, &operands)?
        }
        (&Op::Norm { center: true, epsilon }, Some((channels, groups @ 1..)), _)
            if channels % groups == 0 && epsilon.dtype() == DType::F32 =>
        {
            let mean = group_mean(graph, image, groups)?;
            let centered = graph.map(Binary::Sub, &[image, mean])?;
            let square = graph.map(Binary::Mul, &[centered, centered])?;
            let (variance, epsilon) = (group_mean(graph, square, groups)?, graph.scalar(epsilon));
            let variance = graph.map(Binary::Add, &[variance, epsilon])?;
            let (deviation, one) =
                (graph.map(Unary::Sqrt, &[variance])?, graph.scalar(1f32.into()));
            let factor = graph.map(Binary::Div, &[one, deviation])?;
            graph.map(Binary::Mul, &[centered, factor])?
        }
        _ => return Ok(None),
    };
    let planes = graph.transpose(result, &channels_first(shape.len()))?;
    graph.reshape(planes, &seen).map(Some)
}

/// For each channel of a channels-last image, the mean over its group.
fn group_mean(graph: &mut Graph, image: NodeId, groups: i64) -> Result<NodeId> {
    let last = graph.rank(image) - 1;
    let means = graph.add(Op::Mean((1..last).collect()), &[image])?;
    let shape = graph.shape(means);
    let grouped = [shape[0].clone(), groups.into(), shape[last].floor_div(groups)];
    let means = graph.reshape(means, &grouped)?;
    let means = graph.add(Op::Mean(vec![2]), &[means])?;
    let repeated = graph.broadcast(means, &grouped)?;
    graph.reshape(repeated, &shape)
}

/// Whether `expr` reads each of the `moved` arguments at the result's own channel index.
fn keeps_channels(expr: &Expr, moved: &[bool]) -> bool {
    let mut keeps = true;
    expr.visit(&mut |part| match part {
        Expr::Load(arg, at) if moved[*arg] => {
            keeps &= at[1].linear_in(Index::new(1)).is_some_and(|(step, _)| step == 1)
        }
        _ => {}
    });
    keeps
}
