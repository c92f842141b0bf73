//! Winograd's minimal filtering, which computes a tile of a convolution's outputs with fewer
//! multiplications.
//!
//! Along one axis, with a patch `d` of the image and a filter `g`, the outputs are `O ((F g) * (I d))`,
//! where `*` is elementwise. With more axes, each matrix is applied along each of them. Summed over the
//! channels, the product is one matmul for each point of the patch.
//!
//! The transforms mix a whole patch, so one NaN or huge value would spoil outputs that do not read
//! it. The operator means the direct convolution, and also has the untransformed filters for such
//! patches.

use anyshape_core::Dim;
use anyshape_core::dim::flatten;
use anyshape_core::scalar::Binary;
use anyshape_program::PANEL;

use crate::{Conv, Expr, Graph, NodeId, Result};

/// Convolves `f32[batch, image.., channels]` with filters that are given twice: transformed and packed as
/// `[points, panels, segments * channels, PANEL]`, and plain as `[taps, panels, channels, PANEL]`. The
/// result has its channels last too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Winograd {
    /// It has one group, and strides of 1.
    pub conv: Conv,
    /// The algorithm along each axis of the image.
    pub axes: Vec<Filtering>,
    /// How many filters the panels cover.
    pub cols: usize,
}

/// The minimal filtering algorithm F(`tile`, `taps`) along one axis. A longer kernel is cut into segments
/// of `taps`, which are summed as channels are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filtering {
    /// The length of the kernel.
    pub kernel: usize,
    /// The taps in a segment.
    pub taps: usize,
    /// The outputs in a tile.
    pub tile: usize,
}

/// The interpolation points apart from infinity. Small powers of two keep the rounding error low.
const POINTS: [f64; 7] = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5];

/// A matrix, by rows.
type Matrix = Vec<Vec<f64>>;

impl Filtering {
    /// Whether the transforms exist.
    pub fn is_valid(self) -> bool {
        (1..=self.kernel.min(8)).contains(&self.taps)
            && self.kernel <= 64
            && (1..=POINTS.len() + 2 - self.taps).contains(&self.tile)
    }

    /// The length of an input patch.
    pub fn side(self) -> usize {
        self.tile + self.taps - 1
    }

    /// The number of segments.
    pub fn segments(self) -> usize {
        self.kernel.div_ceil(self.taps)
    }

    /// How many inputs a tile's outputs read.
    pub fn reach(self) -> usize {
        self.tile + self.kernel - 1
    }

    /// The finite points other than number `skipped`.
    fn points_but(self, skipped: usize) -> impl Iterator<Item = f64> {
        (0..self.side() - 1).filter(move |&number| number != skipped).map(|number| POINTS[number])
    }

    /// A power of point number `point`, in a polynomial of `terms` terms. The last point is infinity.
    fn power(self, point: usize, exponent: usize, terms: usize) -> f64 {
        match point + 1 == self.side() {
            true => (exponent + 1 == terms).into(),
            false => POINTS[point].powi(exponent as i32),
        }
    }

    /// The matrix `I`. A point's row has the coefficients of the polynomial whose roots are the others.
    pub fn input(self) -> Matrix {
        let row = |point| {
            let mut row = vec![0.0; self.side()];
            row[0] = 1.0;
            for root in self.points_but(point) {
                let mut lower = 0.0;
                row.iter_mut().for_each(|own| (*own, lower) = (lower - root * *own, *own));
            }
            row
        };
        (0..self.side()).map(row).collect()
    }

    /// The matrix `F`.
    pub fn filter(self) -> Matrix {
        let row = |point| {
            let norm: f64 = match point + 1 == self.side() {
                true => 1.0,
                false => self.points_but(point).map(|other| POINTS[point] - other).product(),
            };
            (0..self.taps).map(|tap| self.power(point, tap, self.taps) / norm).collect()
        };
        (0..self.side()).map(row).collect()
    }

    /// The matrix `O`.
    pub fn output(self) -> Matrix {
        let row = |at| (0..self.side()).map(|point| self.power(point, at, self.tile)).collect();
        (0..self.tile).map(row).collect()
    }
}

impl Winograd {
    /// `size` of each axis, as a shape.
    pub fn shape(&self, size: impl Fn(Filtering) -> usize) -> Vec<Dim> {
        self.axes.iter().map(|&axis| size(axis).into()).collect()
    }

    /// The product of `size` over the axes.
    pub fn count(&self, size: impl Fn(Filtering) -> usize) -> i64 {
        self.axes.iter().map(|&axis| size(axis) as i64).fold(1, i64::saturating_mul)
    }
}

impl Graph {
    pub(super) fn define_winograd(
        &mut self,
        op: &Winograd,
        x: NodeId,
        plain: NodeId,
    ) -> Result<NodeId> {
        let (image, kernel, axes) = (self.shape(x), op.shape(|axis| axis.kernel), op.axes.len());
        self.compute(&[&image[..1], &op.conv.sizes, &[op.cols.into()]].concat(), |s, i| {
            s.reduce_all(Binary::Add, &[&kernel, &image[axes + 1..]].concat(), &|k| {
                let value =
                    op.conv.read([&i[1..], k, &image[1..]], Expr::Const(0f32.into()), |at| {
                        s.load(x, [&i[..1], at, &k[axes..]].concat())
                    });
                let (tap, col) = (flatten(&k[..axes], &kernel), &i[axes + 1]);
                value
                    * s.load(plain, [tap, col.floor_div(PANEL), k[axes].clone(), col.modulo(PANEL)])
            })
        })
    }
}
