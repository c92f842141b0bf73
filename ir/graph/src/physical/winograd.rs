//! Winograd's minimal filtering for 3x3 convolutions, which computes a square tile of outputs with
//! fewer multiplications.
//!
//! With a patch `d` of the image and a filter `g`, the outputs are `O ((F g F') * (I d I')) O'`,
//! where `*` is elementwise and `'` transposes. Summed over the channels, that product is one
//! matmul for each element of the patch.
//!
//! The transforms mix a whole patch, so one NaN or huge value would spoil outputs that do not read
//! it. The operator means the direct convolution, and also has the untransformed filters for such
//! patches.

use anyshape_core::Dim;
use anyshape_core::scalar::Binary;
use anyshape_program::PANEL;

use crate::{Expr, Graph, NodeId, Result};

/// Convolves `f32[batch, height, width, channels]` with filters that are given twice: transformed and
/// packed as `[side * side, panels, channels, PANEL]`, and plain as `[9, panels, channels, PANEL]`.
/// The result has its channels last too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Winograd {
    /// The side of an output tile: 2 for F(2x2, 3x3), or 4 for F(4x4, 3x3).
    pub square: usize,
    /// The padding above and to the left.
    pub before: Vec<Dim>,
    /// The result's height and width.
    pub sizes: Vec<Dim>,
    /// How many filters the panels cover.
    pub cols: usize,
}

/// The matrices `I`, `F` and `O`, by rows.
pub struct Transforms {
    /// The transform of an input patch.
    pub input: &'static [&'static [f64]],
    /// The transform of a filter.
    pub filter: &'static [&'static [f64]],
    /// The transform from the products to an output tile.
    pub output: &'static [&'static [f64]],
}

/// F(2x2, 3x3), from the interpolation points 0, 1, -1 and infinity.
const TWO: Transforms = Transforms {
    input: &[&[1., 0., -1., 0.], &[0., 1., 1., 0.], &[0., -1., 1., 0.], &[0., -1., 0., 1.]],
    filter: &[&[1., 0., 0.], &[0.5, 0.5, 0.5], &[0.5, -0.5, 0.5], &[0., 0., 1.]],
    output: &[&[1., 1., 1., 0.], &[0., 1., -1., 1.]],
};

/// F(4x4, 3x3), from the interpolation points 0, 1, -1, 2, -2 and infinity.
const FOUR: Transforms = Transforms {
    input: &[
        &[4., 0., -5., 0., 1., 0.],
        &[0., -4., -4., 1., 1., 0.],
        &[0., 4., -4., -1., 1., 0.],
        &[0., -2., -1., 2., 1., 0.],
        &[0., 2., -1., -2., 1., 0.],
        &[0., 4., 0., -5., 0., 1.],
    ],
    filter: &[
        &[1. / 4., 0., 0.],
        &[-1. / 6., -1. / 6., -1. / 6.],
        &[-1. / 6., 1. / 6., -1. / 6.],
        &[1. / 24., 1. / 12., 1. / 6.],
        &[1. / 24., -1. / 12., 1. / 6.],
        &[0., 0., 1.],
    ],
    output: &[
        &[1., 1., 1., 1., 1., 0.],
        &[0., 1., -1., 2., -2., 0.],
        &[0., 1., 1., 4., 4., 0.],
        &[0., 1., -1., 8., -8., 1.],
    ],
};

impl Winograd {
    /// The side of an input patch.
    pub fn side(&self) -> usize {
        self.square + 2
    }

    /// The transform matrices for this tile size.
    pub fn transforms(&self) -> &'static Transforms {
        if self.square == 2 { &TWO } else { &FOUR }
    }
}

impl Graph {
    pub(super) fn define_winograd(
        &mut self,
        op: &Winograd,
        x: NodeId,
        plain: NodeId,
    ) -> Result<NodeId> {
        let image = self.shape(x);
        self.compute(&[&image[..1], &op.sizes, &[op.cols.into()]].concat(), |s, i| {
            s.reduce_all(Binary::Add, &[3.into(), 3.into(), image[3].clone()], &|k| {
                let [row, col] = [0, 1].map(|axis| &i[axis + 1] + &k[axis] - &op.before[axis]);
                let inside = row.within(&image[1]) & col.within(&image[2]);
                let value = s.load(x, [i[0].clone(), row, col, k[2].clone()]);
                let (tap, panel) = (&k[0] * 3 + &k[1], i[3].floor_div(PANEL));
                Expr::choose(inside, value, Expr::Const(0f32.into()))
                    * s.load(plain, [tap, panel, k[2].clone(), i[3].modulo(PANEL)])
            })
        })
    }
}
