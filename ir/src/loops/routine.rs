//! The symbols through which compiled code and the runtime find each other.

use super::{PANEL, TileShape, Word};
use crate::Cpu;

/// The symbol of a program's kernel number `index`.
pub fn kernel_symbol(index: usize) -> String {
    format!("kernel_{index}")
}

/// A routine in the runtime that computes a [`Tile`](super::Tile) of one shape, for back ends
/// whose vectors are too narrow.
pub type TileFn = unsafe extern "C" fn(args: &TileArgs);

/// The operands of a [`Tile`](super::Tile), with each offset added to its buffer's address.
/// Every field is a 64-bit word. Strides count 32-bit words.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are those of `Tile`")]
pub struct TileArgs {
    pub rows: i64,
    pub depth: i64,
    /// 0 or 1.
    pub accumulate: i64,
    pub a: *const f32,
    pub a_stride: i64,
    pub a_step: i64,
    pub b: *const f32,
    pub b_stride: i64,
    pub b_panel: i64,
    pub c: *mut f32,
    pub c_stride: i64,
    /// Null for none.
    pub prefetch: *const u8,
    /// In bytes, as is the next.
    pub prefetch_stride: i64,
    /// 0 for none.
    pub prefetch_second: i64,
}

impl TileShape {
    /// The symbol of the [`TileFn`] for this shape.
    pub fn symbol(self, word: Word, cpu: Cpu) -> String {
        let cpu = word.needs(cpu).unwrap_or(cpu).name().replace('-', "_");
        let kind = if word == Word::F32 { String::new() } else { format!("{word}_") };
        format!("anyshape_{kind}tile_{self}_{cpu}")
    }

    /// Whether the columns reach into a second panel.
    pub const fn has_two_panels(self) -> bool {
        self.cols as i64 > PANEL
    }
}
