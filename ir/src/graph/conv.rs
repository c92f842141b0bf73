//! Convolution, and its definition as a matrix product with the channels last.

use super::{Expr, Graph, NodeId, Op, Result, Scope};
use crate::scalar::Binary;
use crate::{Cond, Dim, Scalar};

/// Slides `[filters, channels / groups, kernel..]` over `[batch, channels, image..]`.
///
/// On each axis, tap `t` of output `o` reads `o * stride + t * dilation - before`, or zero where
/// that is outside the image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// One for each axis of the image, as are the next three.
    pub strides: Vec<usize>,
    /// The distance between taps.
    pub dilations: Vec<usize>,
    /// The padding at the start.
    pub before: Vec<Dim>,
    /// The result's sizes.
    pub sizes: Vec<Dim>,
    /// Channels and filters are each cut into this many parts, and only matching parts meet.
    pub groups: usize,
}

/// The order that moves axis 1 of a tensor of this rank to the end.
pub fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The order that moves it back.
pub fn channels_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

/// Fewer channels than this do not fill a vector. Such an image is padded ahead, which makes each
/// row of a window one run of elements.
const FEW_CHANNELS: i64 = 8;

impl Graph {
    pub(super) fn define_conv(&mut self, conv: &Conv, x: NodeId, w: NodeId) -> Result<NodeId> {
        let (rank, filters, dtype) = (self.rank(x), self.shape(w), self.dtype(x));
        let (count, depth, kernel) = (&filters[0], &filters[1], &filters[2..]);
        let (groups, zero) = (Dim::from(conv.groups), Scalar::int(dtype, 0));
        let each = self.facts.simplify(&count.floor_div(&groups));
        let (mut x, mut before) = (self.transpose(x, &channels_last(rank))?, conv.before.clone());
        let places = [&self.shape(x)[..1], &conv.sizes].concat();
        if conv.groups == 1 && depth.as_const().is_some_and(|n| n < FEW_CHANNELS) {
            let mut shape = self.shape(x);
            for (axis, size) in shape[1..rank - 1].iter_mut().enumerate() {
                let span = (&kernel[axis] - 1) * conv.dilations[axis] + 1;
                *size = (&conv.sizes[axis] * conv.strides[axis] + span - 1).max(0);
            }
            let amounts = std::mem::replace(&mut before, vec![Dim::ZERO; rank - 2]);
            let (before, zero) =
                ([&[Dim::ZERO], &amounts[..], &[Dim::ZERO]].concat(), self.scalar(zero));
            x = self.add(Op::Pad { before, shape }, &[x, zero])?;
        }
        let image = self.shape(x);
        let read = |s: &Scope, place: &[Dim], tap: &[Dim], channel: Dim| {
            let source = |axis: usize| {
                &place[axis + 1] * conv.strides[axis] + &tap[axis] * conv.dilations[axis]
                    - &before[axis]
            };
            let at: Vec<Dim> = (0..rank - 2).map(source).collect();
            let inside = Cond::all(at.iter().zip(&image[1..]).map(|(at, size)| at.within(size)));
            Expr::choose(
                inside,
                s.load(x, [&place[..1], &at, &[channel]].concat()),
                Expr::Const(zero),
            )
        };

        let taps_first: Vec<usize> = (2..rank).chain([1, 0]).collect();
        let w = self.transpose(w, &taps_first)?;
        let shape = [&places, std::slice::from_ref(count)].concat();
        let y = if *depth == 1 && conv.groups > 1 {
            // Depthwise: each product would be of one short column, too small for a matrix kernel.
            self.compute(&shape, |s, i| {
                let (place, filter) = (&i[..rank - 1], &i[rank - 1]);
                s.reduce_all(Binary::Add, kernel, &|tap| {
                    read(s, place, tap, filter.floor_div(each.max(1)))
                        * s.load(w, [tap, &[Dim::ZERO, filter.clone()]].concat())
                })
            })?
        } else {
            // A single group has no axis.
            let outer = if conv.groups > 1 { vec![groups.clone()] } else { Vec::new() };
            let window = [kernel, std::slice::from_ref(depth)].concat();
            let patches = self.compute(&[&outer[..], &places, &window].concat(), |s, i| {
                let (group, rest) = i.split_at(outer.len());
                let (place, within) = rest.split_at(rank - 1);
                read(s, place, within, group.iter().sum::<Dim>() * depth + &within[rank - 2])
            })?;
            let length: Dim = window.iter().product();
            if conv.groups == 1 {
                let rows =
                    self.reshape(patches, &[&places, std::slice::from_ref(&length)].concat())?;
                let w = self.reshape(w, &[length, count.clone()])?;
                self.add(Op::MatMul, &[rows, w])?
            } else {
                let rows = self
                    .reshape(patches, &[groups.clone(), places.iter().product(), length.clone()])?;
                let w = self.reshape(w, &[length, groups, each])?;
                let w = self.transpose(w, &[1, 0, 2])?;
                let product = self.add(Op::MatMul, &[rows, w])?;
                let side_by_side = self.transpose(product, &[1, 0, 2])?;
                self.reshape(side_by_side, &shape)?
            }
        };
        self.transpose(y, &channels_first(rank))
    }
}
