//! Covers a small matrix product with register tiles.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Matrix, Prefetch, Tile, Val};
use anyshape_program::PANEL;
use anyshape_targets::{CpuSpec, TileShape};

use crate::scope::{Scope, quotient};

/// A matrix within a buffer.
#[derive(Clone, Copy)]
pub struct Operand<'k> {
    pub buf: Buf,
    pub offset: Val<'k>,
    /// The distance between rows, or for packed panels, between panels.
    pub stride: Val<'k>,
}

/// The matmul `c = a b` or `c += a b`, where `b` is packed in panels and `c` has room for whole
/// panels. If a 32-bit word holds several elements, the rows of `a` are contiguous whole words, and
/// `b` has a row for each word.
#[derive(Clone, Copy)]
pub struct Product<'k> {
    /// At least 1.
    pub rows: Val<'k>,
    pub cols: Val<'k>,
    pub depth: Val<'k>,
    pub accumulate: Val<'k>,
    pub a: Operand<'k>,
    pub a_step: Val<'k>,
    pub b: Operand<'k>,
    pub c: Operand<'k>,
    pub ahead: Option<PrefetchPanels<'k>>,
}

/// Panels to prefetch while a product runs, laid out like its own. Several products take turns at
/// one such set, which spreads the prefetches so that they never exceed the memory bandwidth.
#[derive(Clone, Copy)]
pub struct PrefetchPanels<'k> {
    pub panels: Operand<'k>,
    /// The 32-bit words in one row of a panel.
    pub row: i64,
    pub turn: Val<'k>,
    pub turns: Val<'k>,
}

/// `value` as it is stored in a left operand's buffer of the type `held`. For `u16` it must already
/// be rounded to `bf16`.
pub fn as_left_operand(value: Val<'_>, held: DType) -> Val<'_> {
    if held == DType::U16 { (value.bitcast(DType::I32) >> 16).cast(held) } else { value.cast(held) }
}

/// The register tile for a product with this many columns: the fastest, unless half of it would be
/// padding.
pub fn shape_for(cpu: &CpuSpec, cols: &Dim) -> TileShape {
    let shapes = cpu.tiles;
    let covers = |shape: &&TileShape| {
        shape.cols <= shapes[0].cols && cols.as_const().is_some_and(|n| n <= shape.cols.into())
    };
    *shapes.iter().rfind(covers).unwrap_or(&shapes[0])
}

impl<'k> Product<'k> {
    /// Multiplies any number of rows, in tiles of nearly equal height.
    /// `all_cols` is the extent that the columns are a part of.
    pub fn multiply(self, scope: &Scope<'k>, shape: TileShape, all_cols: &Dim) {
        let (b, height) = (scope.builder(), i64::from(shape.rows));
        let count = quotient(self.rows + (height - 1), b.index(height));
        let each = quotient(self.rows, count);
        let edge = |tile: Val<'k>| tile * each + tile.min(self.rows - each * count);
        b.range(0, count, |tile| {
            let below = |x: Operand<'k>| Operand { offset: x.offset + edge(tile) * x.stride, ..x };
            let ahead = self.ahead.map(|ahead| PrefetchPanels {
                turn: ahead.turn * count + tile,
                turns: ahead.turns * count,
                ..ahead
            });
            let part = Product {
                rows: edge(tile + 1) - edge(tile),
                a: below(self.a),
                c: below(self.c),
                ahead,
                ..self
            };
            part.multiply_tile_row(scope, shape, all_cols);
        });
    }

    /// Multiplies rows that fit one register tile. `all_cols` is the extent that the columns are a
    /// part of.
    pub fn multiply_tile_row(self, scope: &Scope<'k>, shape: TileShape, all_cols: &Dim) {
        let (b, width) = (scope.builder(), i64::from(shape.cols));
        let matrix = |Operand { buf, offset, stride }: Operand<'k>| Matrix {
            buf,
            offset: offset.id,
            stride: stride.id,
        };
        let word = scope.kernel.target.cpu().word_for(b.element_type(self.a.buf));
        let word = word.expect("the left operand was laid out for this CPU");
        let (parts, lanes) = (word.parts(), i64::from(scope.kernel.target.cpu().lanes));
        let words = |count: Val<'k>| {
            if parts == 1 { count } else { quotient(count + (parts - 1), b.index(parts)) }
        };
        let (a, depth) = (Operand { stride: words(self.a.stride), ..self.a }, words(self.depth));
        b.range(0, quotient(self.cols + (width - 1), b.index(width)), |number| {
            let col = number * width;
            let panels = quotient(col, b.index(PANEL)) * self.b.stride + (col & (PANEL - 1));
            let tile = |shape| Tile {
                word,
                shape,
                rows: self.rows.id,
                depth: depth.id,
                accumulate: self.accumulate.id,
                a: matrix(a),
                a_step: self.a_step.id,
                b: matrix(Operand {
                    offset: self.b.offset + panels,
                    stride: b.index(PANEL),
                    ..self.b
                }),
                b_panel: self.b.stride.id,
                c: matrix(Operand { offset: self.c.offset + col, ..self.c }),
                prefetch: self.ahead.map(|ahead| ahead.share(shape, col, depth)),
            };
            // A tile of two panels must not read past the last, and a narrower one does less work.
            let last = match all_cols.as_const() {
                Some(count) => ((count - 1).rem_euclid(width) / lanes + 1) * lanes,
                None if scope.facts.proves(&all_cols.ceil_div(PANEL).modulo(2).equals(0)) => width,
                None => PANEL,
            };
            let (whole, narrow) = (shape, TileShape { cols: last as u16, ..shape });
            match all_cols.as_const() {
                _ if width <= PANEL || last == width => b.tile(tile(whole)),
                Some(count) if count <= last => b.tile(tile(narrow)),
                _ => b.branch(
                    (self.cols - col).gt(last),
                    || b.tile(tile(whole)),
                    || b.tile(tile(narrow)),
                ),
            }
        });
    }
}

impl<'k> PrefetchPanels<'k> {
    /// What the register tile at `col` prefetches: its share of the panels at the same columns.
    fn share(self, shape: TileShape, col: Val<'k>, depth: Val<'k>) -> Prefetch {
        let (b, Operand { buf, offset, stride: apart }) = (col.builder, self.panels);
        let (width, line) = (i64::from(shape.cols), 16);
        let per_panel = (PANEL / width).max(1);
        let turn = self.turn * per_panel + quotient(col & (PANEL - 1), b.index(width));
        let turns = self.turns * per_panel;
        let stride = quotient(turns + (self.row - 1), turns);
        let offset = offset + quotient(col, b.index(PANEL)) * apart + turn * depth * stride;
        let second = match width {
            PANEL if line < self.row => Some(b.index(line)),
            _ => (width > PANEL).then_some(apart),
        };
        Prefetch {
            buf,
            offset: offset.id,
            stride: stride.id,
            second: second.map(|second| second.id),
        }
    }
}
