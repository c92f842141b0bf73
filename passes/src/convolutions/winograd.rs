//! Chooses Winograd's algorithm for the convolutions where it pays, and transforms their filters.

use anyshape_core::scalar::Binary;
use anyshape_core::sums::PRODUCT_BLOCK;
use anyshape_core::{DType, Dim, Tensor};
use anyshape_graph::{
    Conv, Filtering, Graph, NodeId, Op, Physical, Result, Winograd, channels_first, channels_last,
};

use crate::packing::panels;

/// What one axis of a transform costs for each point of a channel, in multiply-adds. It is fitted to
/// layers of 16 to 80 channels.
const TRANSFORM_COST: f64 = 14.0;

/// With fewer channels, the transforms leave much of each vector empty.
const LEAST_CHANNELS: usize = 16;

/// The most transformed weights that stay in the second-level cache.
const CACHED_WEIGHTS: usize = 1 << 18;

/// The sizes of a convolution that decide its algorithm.
struct Layer<'a> {
    filters: usize,
    channels: usize,
    kernel: &'a [usize],
    /// Whether each call has enough outputs to hide the time that fetching the weights takes.
    is_long: bool,
}

impl Layer<'_> {
    /// The number of axes that need a transform.
    fn rank(&self) -> usize {
        self.kernel.iter().filter(|&&length| length > 1).count()
    }

    /// The estimated time of `axes` for one output, channel and filter, in multiply-adds.
    fn cost(&self, axes: &[Filtering]) -> f64 {
        let points: f64 = axes.iter().map(|it| it.side() as f64 / it.tile as f64).product();
        let segments = axes.iter().map(|it| it.segments()).product::<usize>() as f64;
        let transforms = segments / self.filters.max(16) as f64 + 1.0 / self.channels as f64;
        points * (segments + TRANSFORM_COST * self.rank() as f64 * transforms)
    }

    /// The same for the direct convolution, which pays about 12 more filters to gather a window.
    fn direct_cost(&self) -> f64 {
        self.kernel.iter().product::<usize>() as f64 * (1.0 + 12.0 / self.filters.max(16) as f64)
    }

    /// Whether `axes` have few enough weights. A layer with many channels has a small image or a short
    /// text, so it fetches its weights for little work, and larger tiles have more of them.
    fn affords(&self, axes: &[Filtering]) -> bool {
        let each: usize = axes.iter().map(|it| it.side() * it.segments()).product();
        let (weights, taps) =
            (each * self.filters * self.channels, self.kernel.iter().product::<usize>());
        let depth = axes.iter().map(|it| it.segments()).product::<usize>() * self.channels;
        let most = match self.rank() {
            _ if self.is_long || each * 9 <= taps * 16 => 16 * CACHED_WEIGHTS,
            1 => CACHED_WEIGHTS,
            _ => 9 * CACHED_WEIGHTS,
        };
        // The template sums the channels as one block.
        weights <= most && depth as i64 <= PRODUCT_BLOCK
    }

    /// The fastest algorithm, if it beats the direct convolution.
    fn choose(&self) -> Option<Vec<Filtering>> {
        // The rounding error grows with the side, and multiplies from one axis to the next.
        let sides: &[usize] = match self.rank() {
            _ if self.channels < LEAST_CHANNELS
                || self.filters == 0
                || self.kernel.contains(&0) =>
            {
                &[]
            }
            1 => &[8, 6, 4],
            2 => &[6, 4],
            3 => &[4],
            _ => &[],
        };
        let candidate = |side: usize, segments: usize| {
            let axis = |&kernel: &usize| {
                let taps = kernel.div_ceil(segments.min(kernel.div_ceil(3)));
                let tile = if kernel == 1 {
                    1
                } else {
                    (side + 1).checked_sub(taps).filter(|&it| it > 1)?
                };
                Some(Filtering { kernel, taps, tile }).filter(|it| it.is_valid())
            };
            self.kernel.iter().map(axis).collect::<Option<Vec<_>>>()
        };
        let all = sides.iter().flat_map(|&side| (1..=4).filter_map(move |n| candidate(side, n)));
        all.filter(|axes| self.affords(axes) && self.cost(axes) < 0.9 * self.direct_cost())
            .min_by(|a, b| self.cost(a).total_cmp(&self.cost(b)))
    }
}

/// The algorithm for a convolution with the filters `w`, and its time as a share of the direct one's.
fn algorithm(g: &Graph, conv: &Conv, w: NodeId) -> Option<(Vec<Filtering>, f64)> {
    let is_plain = conv.groups == 1 && conv.strides.iter().all(|&stride| stride == 1);
    let shape = g.ty(w).fixed_shape().filter(|_| is_plain && g.dtype(w) == DType::F32)?;
    let is_long = shape.len() == 3 && g.facts().proves(&conv.sizes[0].ge(256));
    let layer = Layer { filters: shape[0], channels: shape[1], kernel: &shape[2..], is_long };
    // Along one axis, a few filters are better served by making filters of their taps.
    let axes = layer.choose().filter(|_| layer.filters > 8 || layer.rank() > 1)?;
    let share = layer.cost(&axes) / layer.direct_cost();
    Some((axes, share))
}

/// Whether Winograd's algorithm in `f32` beats a direct convolution that multiplies pairs of 16-bit values,
/// for the constant filters `w`. Its transforms would magnify the rounding error of such values too much.
pub fn beats_pairs(g: &Graph, conv: &Conv, w: NodeId) -> bool {
    algorithm(g, conv, w).is_some_and(|(_, share)| share < 0.45)
}

/// A convolution as a [`Physical::Winograd`], if that is faster. Its filters must be `constant`.
pub fn winograd(
    g: &mut Graph,
    conv: &Conv,
    args: &[NodeId],
    constant: bool,
) -> Result<Option<NodeId>> {
    let is_bf16 = args.iter().all(|&arg| g.held_as(arg) == DType::BF16);
    let pays = constant && (!is_bf16 || beats_pairs(g, conv, args[1]));
    let Some((axes, _)) = algorithm(g, conv, args[1]).filter(|_| pays) else { return Ok(None) };
    let shape = g.ty(args[1]).fixed_shape().expect("the algorithm was chosen for it");
    let (cols, channels, rank) = (shape[0], shape[1], shape.len());
    let op = Winograd { conv: conv.clone(), axes, cols };
    let taps =
        g.reshape(args[1], &[cols.into(), channels.into(), op.count(|it| it.kernel).into()])?;
    let taps = g.transpose(taps, &[2, 1, 0])?;
    let (plain, transformed) = (panels(g, taps)?, transformed(g, &op, taps)?);
    let (image, packed) = (g.transpose(args[0], &channels_last(rank))?, panels(g, transformed)?);
    let result = g.add(Op::Physical(Physical::Winograd(op)), &[image, packed, plain])?;
    g.transpose(result, &channels_first(rank)).map(Some)
}

/// Transforms `[taps, channels, filters]` into `[points, segments * channels, filters]`. It computes in
/// `f64`, so that each weight is rounded once.
fn transformed(g: &mut Graph, op: &Winograd, taps: NodeId) -> Result<NodeId> {
    let [count, channels, cols] = g.sizes(taps)?;
    let shape = [Filtering::side, Filtering::segments, |it: Filtering| it.kernel]
        .map(|size| op.count(size) as usize);
    let matrices = Vec::from_iter(op.axes.iter().map(|axis| axis.filter()));
    let table = Tensor::from_fn(DType::F64, &shape, |at| {
        let mut rest = [at / shape[2] / shape[1], at / shape[2] % shape[1], at % shape[2]];
        let factors = op.axes.iter().zip(&matrices).rev().map(|(axis, matrix)| {
            let sizes = [axis.side(), axis.segments(), axis.kernel];
            let [point, segment, tap] = [0, 1, 2].map(|n| rest[n] % sizes[n]);
            rest = [0, 1, 2].map(|n| rest[n] / sizes[n]);
            if tap / axis.taps == segment { matrix[point][tap % axis.taps] } else { 0.0 }
        });
        factors.product::<f64>().into()
    });
    let table = g.constant(table.map_err(|error| g.error(error.to_string()))?);
    let [points, segments] = [shape[0], shape[1]].map(Dim::from);
    let wide = g.cast(taps, DType::F64)?;
    let all =
        g.compute(&[points.clone(), segments.clone(), channels.clone(), cols.clone()], |s, i| {
            let term = |tap: Dim| {
                s.load(table, [i[0].clone(), i[1].clone(), tap.clone()])
                    * s.load(wide, [tap, i[2].clone(), i[3].clone()])
            };
            s.reduce(Binary::Add, &count, term).cast(DType::F32)
        })?;
    g.reshape(all, &[points, segments * channels, cols])
}
