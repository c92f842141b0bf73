//! Lowers convolutions, and keeps images channels-last (NHWC) from one convolution to the next.
//!
//! ```text
//! conv(relu(conv x))  =>  first(product(last(relu(first(product(last x))))))
//!                     =>  first(product(relu(product(last x))))
//! ```
//!
//! With the channels last, a convolution is a matmul whose rows are windows, and vectors run along
//! the channels whatever the image's size. Each lowered convolution ends in a transpose back to
//! channels-first. That transpose sinks through the nodes after it until it meets the next
//! convolution's, and the two cancel.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_core::{DType, Dim, Index, Scalar, Tensor};
use anyshape_graph::{
    Conv, Expr, Graph, NodeId, Op, Physical, Result, Windows, Winograd, channels_first,
    channels_last, permuted, replaced,
};

use crate::Device;
use crate::constants::constant_nodes;
use crate::packing::panels;

/// Lowers each convolution to a channels-last matmul, or a depthwise or Winograd operator, and
/// sinks the transposes between them.
pub fn lower_convolutions(graph: &Graph, device: Device) -> Result<Graph> {
    // Quantised convolutions have been lowered to matmuls already.
    let convolves = graph.ids().any(|id| match graph[id].op {
        Op::MatMul => graph.dtype(graph[id].args[0]) == DType::U8,
        ref op => matches!(op, Op::Conv(_) | Op::QuantizedMatMul { .. }),
    });
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| match &graph[id].op {
        op @ Op::Conv(conv) => {
            let special = match device {
                Device::Cpu if has_few_planes(new, conv, args) => {
                    Some(new.convolve_planes(conv, args[0], args[1])?)
                }
                _ if conv.groups > 1 => depthwise(new, conv, args, device)?,
                Device::Cpu => {
                    match winograd(new, conv, args, constant[graph[id].args[1].get()])? {
                        None => with_taps_as_filters(new, conv, args)?,
                        some => some,
                    }
                }
                Device::Gpu { .. } => with_padded_channels(new, conv, args)?,
            };
            if special.is_some() { Ok(special) } else { new.define(op, args) }
        }
        op @ Op::Control(_) => {
            crate::within_bodies(new, op, args, |body| lower_convolutions(body, device))
        }
        op if convolves => match sink_regrouped(new, op, args)? {
            None => sink(new, op, args, graph.rank(id)),
            sunk => Ok(sunk),
        },
        _ => Ok(None),
    })
}

/// Whether a convolution has so few channels and filters that vectors should run along the image.
fn has_few_planes(graph: &Graph, conv: &Conv, args: &[NodeId]) -> bool {
    /// The most terms in a sum that is written out.
    const MOST_TERMS: usize = 150;
    let Some(filters) = graph.ty(args[1]).fixed_shape() else { return false };
    let terms = filters[1..].iter().product();
    let is_few = filters[0] <= 4 && filters[1] * conv.groups <= 4;
    let is_plain = conv.strides.last() == Some(&1) && graph.dtype(args[0]) == DType::F32;
    is_few && is_plain && (1..=MOST_TERMS).contains(&terms)
}

/// For filters that fill half a vector at most: gives each tap along the last axis filters of its
/// own, and then adds their shifted results. That wastes fewer lanes, and gathers a shorter window.
fn with_taps_as_filters(g: &mut Graph, conv: &Conv, args: &[NodeId]) -> Result<Option<NodeId>> {
    let (rank, shape) = (g.rank(args[0]), g.ty(args[1]).fixed_shape().unwrap_or_default());
    let &[filters @ 2..=8, (8..), .., taps @ 2..=16] = &shape[..] else { return Ok(None) };
    let last = rank - 3;
    if conv.strides[last] != 1 || g.dtype(args[0]) != DType::F32 {
        return Ok(None);
    }
    let w = g.move_axis(args[1], rank - 1, 0)?;
    let w = g.reshape(w, &[&[(taps * filters).into()], &g.shape(w)[2..], &[Dim::ONE]].concat())?;
    let width = &conv.sizes[last] + (taps - 1) * conv.dilations[last];
    let wider = Conv { sizes: replaced(&conv.sizes, last, width), ..conv.clone() };
    let zero = g.scalar(0f32.into());
    let Windows { rows, filters: columns } = g.windows(&wider, [args[0], w, zero])?;
    let parts = g.add(Op::MatMul, &[rows, columns])?;
    let shape = [&g.shape(args[0])[..1], &conv.sizes, &[filters.into()]].concat();
    let sums = g.compute(&shape, |s, i| {
        let part = |tap: usize| {
            let within = [&i[last + 1] + tap * conv.dilations[last], &i[last + 2] + tap * filters];
            s.load(parts, [&i[..=last], &within].concat())
        };
        (1..taps).fold(part(0), |sum, tap| sum + part(tap))
    })?;
    g.transpose(sums, &channels_first(rank)).map(Some)
}

/// Pads the channels with zeros to a multiple of four, so that a GPU can copy whole pixels into its
/// tiles. With one or two channels, that would cost more than it saves.
fn with_padded_channels(graph: &mut Graph, conv: &Conv, args: &[NodeId]) -> Result<Option<NodeId>> {
    let (rank, fits) =
        (graph.rank(args[0]), conv.groups == 1 && graph.dtype(args[0]) == DType::F32);
    let Some(channels @ 3..) = graph.shape(args[1])[1].as_const().filter(|_| fits) else {
        return Ok(None);
    };
    let mut padded = |x: NodeId| {
        let held = graph.cast(x, graph.held_as(x))?;
        let last = graph.transpose(held, &channels_last(rank))?;
        let (mut shape, zero) =
            (graph.shape(last), graph.scalar(Scalar::int(graph.dtype(last), 0)));
        shape[rank - 1] = ((channels + 3) / 4 * 4).into();
        let padded = graph.add(Op::Pad { before: vec![Dim::ZERO; rank], shape }, &[last, zero])?;
        let wide = graph.cast(padded, DType::F32)?;
        graph.transpose(wide, &channels_first(rank))
    };
    let [x, w] =
        if channels % 4 == 0 { [args[0], args[1]] } else { [padded(args[0])?, padded(args[1])?] };
    let zero = graph.scalar(0f32.into());
    let Windows { rows, filters } = graph.windows_of_pixels(conv, [x, w, zero])?;
    let product = graph.add(Op::MatMul, &[rows, filters])?;
    graph.transpose(product, &channels_first(rank)).map(Some)
}

/// The side of Winograd's output tile for this many channels and filters, if Winograd pays.
///
/// With few channels the transforms cost more than they save. With many, images are small, so the
/// filters are fetched for little work, and tiles of side 4 make the filters four times as large.
fn winograd_tile_for(channels: usize, filters: usize) -> Option<usize> {
    match channels * filters {
        _ if channels < 16 || filters == 0 => None,
        // The template sums the channels as one block.
        _ if channels as i64 > PRODUCT_BLOCK => None,
        ..=0x1_0000 => Some(4),
        0x1_0001..=0x4_0000 => Some(2),
        _ => None,
    }
}

fn winograd(
    graph: &mut Graph,
    conv: &Conv,
    args: &[NodeId],
    constant: bool,
) -> Result<Option<NodeId>> {
    let plain = conv.groups == 1 && conv.strides == [1, 1] && conv.dilations == [1, 1];
    let filters = graph
        .ty(args[1])
        .fixed_shape()
        .filter(|_| plain && constant && graph.dtype(args[1]) == DType::F32);
    let Some(&[cols, channels, 3, 3]) = filters.as_deref() else { return Ok(None) };
    let Some(square) = winograd_tile_for(channels, cols) else { return Ok(None) };
    let op = Winograd { square, before: conv.before.clone(), sizes: conv.sizes.clone(), cols };

    let taps = graph.reshape(args[1], &[cols.into(), channels.into(), 9.into()])?;
    let taps = graph.transpose(taps, &[2, 1, 0])?;
    let plain = panels(graph, taps)?;
    // In f64, so that each transformed weight is rounded once.
    let (taps, table) = (
        graph.cast(taps, DType::F64)?,
        kronecker_square(graph, op.transforms().filter, DType::F64)?,
    );
    let transformed =
        graph.compute(&[op.side().pow(2).into(), channels.into(), cols.into()], |s, i| {
            let term = |tap: Dim| {
                s.load(table, [i[0].clone(), tap.clone()])
                    * s.load(taps, [tap, i[1].clone(), i[2].clone()])
            };
            s.reduce(Binary::Add, &9.into(), term).cast(DType::F32)
        })?;
    let (image, packed) =
        (graph.transpose(args[0], &channels_last(4))?, panels(graph, transformed)?);
    let result = graph.add(Op::Physical(Physical::Winograd(op)), &[image, packed, plain])?;
    graph.transpose(result, &channels_first(4)).map(Some)
}

/// The Kronecker product of `matrix` with itself, which applies it along both axes of a flattened
/// tile.
fn kronecker_square(graph: &mut Graph, matrix: &[&[f64]], dtype: DType) -> Result<NodeId> {
    let (rows, cols) = (matrix.len(), matrix[0].len());
    let table = Tensor::from_fn(dtype, &[rows * rows, cols * cols], |position| {
        let (to, from) = (position / (cols * cols), position % (cols * cols));
        (matrix[to / rows][from / cols] * matrix[to % rows][from % cols]).into()
    });
    Ok(graph.constant(table.map_err(|error| graph.error(error.to_string()))?))
}

/// A convolution in small groups as [`Physical::Depthwise`], if its template takes it. A CPU's also
/// takes groups of a few channels, which would leave most of a matmul's vectors empty.
fn depthwise(
    g: &mut Graph,
    conv: &Conv,
    args: &[NodeId],
    device: Device,
) -> Result<Option<NodeId>> {
    let (rank, filters) = (g.rank(args[0]), g.shape(args[1]));
    let (members, taps) = (filters[1].as_const().unwrap_or(0), filters[rank - 1].as_const());
    let is_narrow =
        taps.is_some_and(|taps| taps.saturating_mul(members) <= Physical::MAX_DEPTHWISE_TAPS);
    let is_small = members == 1 || [2, 4, 8].contains(&members) && device == Device::Cpu;
    let is_depthwise = is_small && filters[0] == members * conv.groups as i64;
    // The template sums a window as one block.
    let is_short = || g.facts().proves(&filters[1..].iter().product::<Dim>().le(PRODUCT_BLOCK));
    if !(is_depthwise && is_narrow && g.dtype(args[0]) == DType::F32 && is_short()) {
        return Ok(None);
    }
    let x = g.transpose(args[0], &channels_last(rank))?;
    let w = g.transpose(args[1], &(2..rank).chain([1, 0]).collect::<Vec<_>>())?;
    let mut w = g.reshape(w, &[&filters[2..], &[&filters[0] * members]].concat())?;
    if members > 1 {
        let channels = members * conv.groups as i64;
        let order = Tensor::from_fn(DType::I64, &[(members * channels) as usize], |at| {
            let (member, output) = (at as i64 / channels, at as i64 % channels);
            (((output % members) ^ member) * channels + output).into()
        });
        let order = g.constant(order.map_err(|error| g.error(error.to_string()))?);
        w = g.gather(w, rank - 2, order)?;
    }
    let y = g.add(Physical::Depthwise(conv.clone()).into(), &[x, w])?;
    g.transpose(y, &channels_first(rank)).map(Some)
}

/// Sinks a transpose to channels-first through `op`: applies `op` to channels-last arguments, if at
/// least one argument is such a transpose.
fn sink(graph: &mut Graph, op: &Op, args: &[NodeId], rank: usize) -> Result<Option<NodeId>> {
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
fn sink_regrouped(graph: &mut Graph, op: &Op, args: &[NodeId]) -> Result<Option<NodeId>> {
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
