//! Covers a small matrix product with register tiles.

use anyshape_ir::loops::{Buf, Matrix, PANEL, Tile, TileShape, Val};
use anyshape_ir::{Cpu, Dim};

use crate::scope::{Scope, quotient};

/// A matrix of `f32` within a buffer.
#[derive(Clone, Copy)]
pub struct Operand<'k> {
    pub buf: Buf,
    pub offset: Val<'k>,
    /// The distance between rows, or for packed panels, between panels.
    pub stride: Val<'k>,
}

/// `c (+)= a b`, where `b` is packed in panels. `c` has room for whole panels.
#[derive(Clone, Copy)]
pub struct Product<'k> {
    /// From 1 to the shape's.
    pub rows: Val<'k>,
    pub cols: Val<'k>,
    pub depth: Val<'k>,
    pub accumulate: Val<'k>,
    pub a: Operand<'k>,
    pub a_step: Val<'k>,
    pub b: Operand<'k>,
    pub c: Operand<'k>,
}

/// The tile for a product with this many columns: the fastest, unless half of it would be padding.
pub fn shape_for(cpu: Cpu, cols: &Dim) -> TileShape {
    let shapes = Tile::shapes(cpu);
    let covers = |shape: &&TileShape| {
        shape.cols <= shapes[0].cols && cols.as_const().is_some_and(|n| n <= shape.cols.into())
    };
    *shapes.iter().rfind(covers).unwrap_or(&shapes[0])
}

/// The tile that spans one panel, if the CPU has the registers for it.
pub fn panel_shape(cpu: Cpu) -> Option<TileShape> {
    Tile::shapes(cpu).iter().copied().find(|shape| i64::from(shape.cols) == PANEL)
}

/// Multiplies one row of tiles. `all_cols` is the extent that `product.cols` is a part of.
/// `prefetch` gives the hint for the tile that starts at a column.
pub fn multiply<'k>(
    scope: &Scope<'k>,
    shape: TileShape,
    all_cols: &Dim,
    product: Product<'k>,
    prefetch: impl Fn(Val<'k>) -> Option<Operand<'k>>,
) {
    let (b, width) = (scope.builder(), i64::from(shape.cols));
    let matrix = |Operand { buf, offset, stride }: Operand<'k>| Matrix {
        buf,
        offset: offset.id,
        stride: stride.id,
    };
    b.range(0, quotient(product.cols + (width - 1), b.index(width)), |number| {
        let col = number * width;
        let panels = quotient(col, b.index(PANEL)) * product.b.stride + (col & (PANEL - 1));
        let tile = Tile {
            shape,
            rows: product.rows.id,
            depth: product.depth.id,
            accumulate: product.accumulate.id,
            a: matrix(product.a),
            a_step: product.a_step.id,
            b: matrix(Operand {
                offset: product.b.offset + panels,
                stride: b.index(PANEL),
                ..product.b
            }),
            b_panel: product.b.stride.id,
            c: matrix(Operand { offset: product.c.offset + col, ..product.c }),
            prefetch: prefetch(col).map(matrix),
        };
        let even = scope.facts.proves(&all_cols.ceil_div(PANEL).modulo(2).equals(0));
        match panel_shape(scope.kernel.target.cpu).filter(|_| width > PANEL && !even) {
            // A tile of two panels must not read past the last.
            Some(shape) => {
                let both = (product.cols - col).gt(PANEL);
                b.branch(both, || b.tile(tile), || b.tile(Tile { shape, ..tile }));
            }
            None => b.tile(tile),
        }
    });
}
