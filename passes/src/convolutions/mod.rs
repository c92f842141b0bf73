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

mod shuffles;
mod sink;
mod winograd;

use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{
    Conv, Graph, NodeId, Op, Physical, Result, Windows, channels_first, channels_last, replaced,
};
pub use shuffles::fold_shuffles;
pub use winograd::beats_pairs;

use self::sink::{sink, sink_regrouped};
use self::winograd::winograd;
use crate::Device;
use crate::constants::constant_nodes;

/// Lowers each convolution to a channels-last matmul, or a depthwise or Winograd operator, and
/// sinks the transposes between them.
pub fn lower_convolutions(graph: &Graph, device: Device) -> Result<Graph> {
    // Quantised convolutions have been lowered to matmuls already.
    let convolves = graph.ids().any(|id| match graph[id].op {
        Op::MatMul => graph.dtype(graph[id].args[0]) == DType::U8,
        ref op => matches!(
            op,
            Op::Conv(_) | Op::QuantizedMatMul { .. } | Op::Physical(Physical::RoundInt16(_))
        ),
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
        let order = g.depthwise_order(members as usize, members as usize * conv.groups, true)?;
        w = g.gather(w, rank - 2, order)?;
    }
    let y = g.add(Physical::Depthwise(conv.clone()).into(), &[x, w])?;
    g.transpose(y, &channels_first(rank)).map(Some)
}
