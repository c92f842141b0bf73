//! Convolution, and its definition as a matrix product with the channels last.

use anyshape_core::dim::unflatten;
use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, Dim, Scalar};

use crate::{Expr, Graph, NodeId, Op, Result};

/// Slides `[filters, channels / groups, kernel..]` over `[batch, channels, image..]`.
///
/// On each axis, tap `t` of output `o` reads `o * stride + t * dilation - before`, or zero where
/// that is outside the image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// The stride on each spatial axis. The next three fields also have one entry for each such
    /// axis.
    pub strides: Vec<usize>,
    /// The distance between taps.
    pub dilations: Vec<usize>,
    /// The padding at the start.
    pub before: Vec<Dim>,
    /// The result's sizes.
    pub sizes: Vec<Dim>,
    /// The number of groups. Channels and filters are each split into this many parts, and only
    /// matching parts are convolved.
    pub groups: usize,
}

/// The transpose order from channels first (NCHW) to channels last (NHWC), for this rank.
pub fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The transpose order from channels last to channels first, for this rank.
pub fn channels_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

/// Fewer channels than this do not fill a vector. Such an image keeps its channels first and is
/// padded ahead, so that each row of a window is one run of elements.
const FEW_CHANNELS: i64 = 8;

impl Conv {
    pub(crate) fn map_dims(self, mut map: impl FnMut(&[Dim]) -> Vec<Dim>) -> Self {
        Self { before: map(&self.before), sizes: map(&self.sizes), ..self }
    }

    /// Where `tap` of the output at `place` is in the image.
    pub fn source(&self, place: &[Dim], tap: &[Dim]) -> Vec<Dim> {
        let source = |axis: usize| {
            &place[axis] * self.strides[axis] + &tap[axis] * self.dilations[axis]
                - &self.before[axis]
        };
        (0..self.sizes.len()).map(source).collect()
    }

    /// What `tap` of the output at `place` reads from an image of these sizes.
    pub(crate) fn read(
        &self,
        [place, tap, image]: [&[Dim]; 3],
        outside: Expr,
        load: impl FnOnce(&[Dim]) -> Expr,
    ) -> Expr {
        let at = self.source(place, tap);
        let inside = Cond::all(at.iter().zip(image).map(|(at, size)| at.within(size)));
        Expr::choose(inside, load(&at), outside)
    }
}

/// The sum of one or more terms.
fn pairwise_sum(terms: &[Expr]) -> Expr {
    match terms.split_at(terms.len() / 2) {
        ([], only) => only[0].clone(),
        (low, high) => pairwise_sum(low) + pairwise_sum(high),
    }
}

/// A convolution with one group as a matmul, in the manner of im2col.
pub struct Windows {
    /// `[batch, places.., window]`.
    pub rows: NodeId,
    /// `[window, filters]`.
    pub filters: NodeId,
}

impl Graph {
    pub(super) fn define_conv(&mut self, conv: &Conv, x: NodeId, w: NodeId) -> Result<NodeId> {
        let (rank, filters) = (self.rank(x), self.shape(w));
        let zero = self.scalar(Scalar::int(self.dtype(x), 0));
        let y = if conv.groups == 1 {
            let Windows { rows, filters } = self.windows(conv, [x, w, zero])?;
            self.add(Op::MatMul, &[rows, filters])?
        } else {
            let x = self.transpose(x, &channels_last(rank))?;
            let w = self.transpose(w, &(2..rank).chain([1, 0]).collect::<Vec<_>>())?;
            if filters[1] == 1 {
                // Each group's matmul would have one short column, too small for a matmul kernel.
                let w = self.reshape(w, &[&filters[2..], &filters[..1]].concat())?;
                self.define_depthwise(conv, x, w)?
            } else {
                self.convolve_groups(conv, [x, w, zero])?
            }
        };
        self.transpose(y, &channels_first(rank))
    }

    /// Defines a depthwise convolution, which may have several filters for each channel.
    fn define_depthwise(&mut self, conv: &Conv, x: NodeId, w: NodeId) -> Result<NodeId> {
        let (image, mut kernel, zero) =
            (self.shape(x), self.shape(w), Scalar::int(self.dtype(x), 0));
        let count = kernel.split_off(conv.sizes.len());
        let each = self.facts.simplify(&count[0].floor_div(conv.groups).max(1));
        self.compute(&[&image[..1], &conv.sizes, &count].concat(), |s, i| {
            let filter = &i[i.len() - 1..];
            s.reduce_all(Binary::Add, &kernel, &|tap| {
                let load =
                    |at: &[Dim]| s.load(x, [&i[..1], at, &[filter[0].floor_div(&each)]].concat());
                conv.read([&i[1..], tap, &image[1..]], Expr::Const(zero), load)
                    * s.load(w, [tap, filter].concat())
            })
        })
    }

    /// The im2col operands of a convolution with one group, with the channels last in the result.
    /// `fill` is the scalar that pads the image.
    pub fn windows(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<Windows> {
        if self.shape(w)[1].as_const().is_some_and(|channels| channels < FEW_CHANNELS) {
            return self.windows_of_planes(conv, [x, w, fill]);
        }
        self.windows_of_pixels(conv, [x, w, fill])
    }

    /// As [`Graph::windows`], but always with the channels last within each window, however few
    /// they are.
    pub fn windows_of_pixels(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<Windows> {
        let (rank, shape) = (self.rank(x), self.shape(w));
        let x = self.transpose(x, &channels_last(rank))?;
        let w = self.transpose(w, &(2..rank).chain([1, 0]).collect::<Vec<_>>())?;
        let (patches, length) =
            (self.patches(conv, [x, w, fill])?, shape[1..].iter().product::<Dim>());
        let rows = [&self.shape(patches)[..rank - 1], std::slice::from_ref(&length)].concat();
        let rows = self.reshape(patches, &rows)?;
        Ok(Windows { rows, filters: self.reshape(w, &[length, shape[0].clone()])? })
    }

    /// The greatest element in each window of an image with one channel, which is zero outside.
    /// The result is `[batch, places.., 1]`.
    pub fn greatest_in_windows(
        &mut self,
        conv: &Conv,
        x: NodeId,
        kernel: &[Dim],
    ) -> Result<NodeId> {
        let (image, zero) = (self.shape(x), Scalar::int(self.dtype(x), 0));
        self.compute(&[&image[..1], &conv.sizes, &[Dim::ONE]].concat(), |s, i| {
            s.reduce_all(Binary::Max, kernel, &|tap| {
                let load = |at: &[Dim]| s.load(x, [&i[..1], &[Dim::ZERO], at].concat());
                conv.read([&i[1..], tap, &image[2..]], Expr::Const(zero), load)
            })
        })
    }

    /// The im2col operands of each group. `x` has its channels last, and `w` is `[kernel..,
    /// channels / groups, filters]`.
    fn patches(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<NodeId> {
        let (image, mut window, known) = (self.shape(x), self.shape(w), self.as_fill(fill));
        let (axes, groups) = (conv.sizes.len(), Dim::from(conv.groups));
        let places = [&image[..1], &conv.sizes].concat();
        window.pop();
        // A single group has no axis.
        let outer = if conv.groups > 1 { vec![groups] } else { Vec::new() };
        self.compute(&[&outer[..], &places, &window].concat(), |s, i| {
            let (group, rest) = i.split_at(outer.len());
            let (place, within) = rest.split_at(axes + 1);
            let channel = group.iter().sum::<Dim>() * &window[axes] + &within[axes];
            let outside = known.map_or_else(|| s.load(fill, []), Expr::Const);
            conv.read([&place[1..], within, &image[1..]], outside, |at| {
                s.load(x, [&place[..1], at, &[channel]].concat())
            })
        })
    }

    /// A grouped convolution as a batched matmul. `x` and `w` are as for [`Graph::patches`].
    fn convolve_groups(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<NodeId> {
        let (patches, mut window) = (self.patches(conv, [x, w, fill])?, self.shape(w));
        let (count, groups) = (window.remove(conv.sizes.len() + 1), Dim::from(conv.groups));
        let (places, length) =
            ([&self.shape(x)[..1], &conv.sizes].concat(), window.iter().product::<Dim>());
        let rows =
            self.reshape(patches, &[groups.clone(), places.iter().product(), length.clone()])?;
        let w = self.reshape(w, &[length, groups.clone(), count.floor_div(groups)])?;
        let w = self.transpose(w, &[1, 0, 2])?;
        let product = self.add(Op::MatMul, &[rows, w])?;
        let side_by_side = self.transpose(product, &[1, 0, 2])?;
        self.reshape(side_by_side, &[places, vec![count]].concat())
    }

    /// `x`, with its channels first, padded so that every window lies within it, and the convolution
    /// of that.
    fn padded_ahead(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<(NodeId, Conv)> {
        let (mut image, filters, axes) = (self.shape(x), self.shape(w), conv.sizes.len());
        let reach = |axis: usize| {
            (&conv.sizes[axis] - 1) * conv.strides[axis]
                + (&filters[axis + 2] - 1) * conv.dilations[axis]
                + 1
        };
        let unpadded = Conv { before: vec![Dim::ZERO; axes], ..conv.clone() };
        let fits = |axis| self.facts.proves(&reach(axis).le(&image[axis + 2]));
        if *conv == unpadded && (0..axes).all(fits) {
            return Ok((x, unpadded));
        }
        image.splice(2.., (0..axes).map(|axis| (reach(axis) + (conv.strides[axis] - 1)).max(0)));
        let before = [&[Dim::ZERO, Dim::ZERO], &conv.before[..]].concat();
        Ok((self.add(Op::Pad { before, shape: image }, &[x, fill])?, unpadded))
    }

    /// A convolution with a few filters of fixed sizes, whose sums are written out term by term. The
    /// channels stay first.
    pub fn convolve_planes(&mut self, conv: &Conv, x: NodeId, w: NodeId) -> Result<NodeId> {
        let (filters, zero) = (self.shape(w), self.scalar(Scalar::int(self.dtype(x), 0)));
        let (x, conv) = self.padded_ahead(conv, [x, w, zero])?;
        let count = filters[1..].iter().product::<Dim>().as_const().expect("the sizes are fixed");
        let each = filters[0].floor_div(conv.groups).max(1);
        self.compute(&[&self.shape(x)[..1], &filters[..1], &conv.sizes].concat(), |s, i| {
            let term = |position: i64| {
                let tap = unflatten(&position.into(), &filters[1..]);
                let channel = i[1].floor_div(&each) * &filters[1] + &tap[0];
                let at = [vec![i[0].clone(), channel], conv.source(&i[2..], &tap[1..])].concat();
                s.load(x, at) * s.load(w, [&i[1..2], &tap].concat())
            };
            pairwise_sum(&(0..count).map(term).collect::<Vec<_>>())
        })
    }

    fn windows_of_planes(&mut self, conv: &Conv, [x, w, fill]: [NodeId; 3]) -> Result<Windows> {
        let (x, unpadded) = self.padded_ahead(conv, [x, w, fill])?;
        let (image, filters, zero) = (self.shape(x), self.shape(w), Scalar::int(self.dtype(x), 0));
        let axes = conv.sizes.len();
        let (places, length) =
            ([&image[..1], &conv.sizes].concat(), filters[1..].iter().product::<Dim>());
        let patches = self.compute(&[&places, &filters[1..]].concat(), |s, i| {
            let plane = [i[0].clone(), i[axes + 1].clone()];
            unpadded.read([&i[1..], &i[axes + 2..], &image[2..]], Expr::Const(zero), |at| {
                s.load(x, [&plane, at].concat())
            })
        })?;
        let rows = self.reshape(patches, &[&places, std::slice::from_ref(&length)].concat())?;
        let w = self.reshape(w, &[filters[0].clone(), length])?;
        Ok(Windows { rows, filters: self.transpose(w, &[1, 0])? })
    }
}
