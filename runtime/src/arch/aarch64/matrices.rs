//! Tiles of int8 and bf16 by Arm's matrix instructions, which do twice the work of a dot product.
//!
//! Such an instruction multiplies two rows by two columns, two words deep, so its operands are interleaved
//! otherwise than the packed weights are. A tile covers up to a whole task, and interleaves both operands on
//! the stack. So the weights keep the one layout that every CPU shares, and can be mapped from their file.
//! The bits are those of the dot products, which take the edges.

use std::arch::aarch64::*;
use std::arch::naked_asm;
use std::mem::MaybeUninit;

use anyshape_program::{PANEL, TileArgs};

use super::tiles::{BYTES, tile_6x16};

/// The most rows of a tile.
const ROWS: usize = 96;

/// The rows and columns whose sums are in registers at once.
const BLOCK_ROWS: usize = 6;
const BLOCK_COLS: usize = 16;

/// The words of the inner axis that are interleaved at once. A block of the right operand then takes 16 KB of
/// the first-level cache, and the left operand 96 KB of the stack.
const DEPTH: usize = 256;

/// With fewer rows, interleaving the right operand costs more than it saves.
const FEWEST_ROWS: usize = 8;

/// The words that one iteration of the inner loop takes.
const STEP: usize = 4;

type Vector = MaybeUninit<uint32x4_t>;

/// Multiplies `ROWS` interleaved rows by 16 interleaved columns, `steps` times four words deep.
///
/// # Safety
///
/// The CPU must have the instruction for `WORD`, `steps` must not be 0, and the operands must be valid.
#[unsafe(naked)]
unsafe extern "C" fn block<const WORD: u32, const ROWS: u32>(
    left: *const Vector,
    right: *const Vector,
    steps: usize,
    c: *mut f32,
    c_stride: i64,
    accumulate: i64,
    prefetch: *const u8,
    prefetch_step: i64,
) {
    naked_asm!(include_str!("matrices.s"), is_bytes = const (WORD == BYTES) as u32, rows = const ROWS)
}

fn at(start: *const f32, row: usize, stride: i64, col: usize) -> *const f32 {
    start.wrapping_offset(row as isize * stride as isize).wrapping_add(col)
}

/// The block of `args` that starts at this row, word of the inner axis and column.
fn part(args: &TileArgs, [row, word, col]: [usize; 3]) -> TileArgs {
    let panel = at(args.b, col / PANEL as usize, args.b_panel, col % PANEL as usize);
    TileArgs {
        rows: (args.rows - row as i64).min(BLOCK_ROWS as i64),
        depth: args.depth - word as i64,
        accumulate: args.accumulate | i64::from(word > 0),
        a: at(at(args.a, row, args.a_stride, 0), word, args.a_step, 0),
        b: at(panel, word, args.b_stride, 0),
        c: at(args.c, row, args.c_stride, col).cast_mut(),
        ..*args
    }
}

/// Writes the first `depth` words of a block's rows to `out`, as two words of one row beside two of the next.
/// An odd last row is paired with itself.
///
/// # Safety
///
/// The rows must be contiguous and that long, and `out` must have room for them.
unsafe fn interleave_rows(block: &TileArgs, depth: usize, out: *mut Vector) {
    let (rows, pairs) = (block.rows as usize, (block.rows as usize).div_ceil(2));
    for pair in 0..pairs {
        let starts =
            [2 * pair, (2 * pair + 1).min(rows - 1)].map(|row| at(block.a, row, block.a_stride, 0));
        for step in 0..depth / STEP {
            // SAFETY: the caller ensures both ranges. NEON's loads need no alignment.
            unsafe {
                let [x, y] = starts.map(|row| {
                    vreinterpretq_u64_u8(vld1q_u8(row.wrapping_add(STEP * step).cast()))
                });
                let out = out.add(2 * (step * pairs + pair));
                out.write(Vector::new(vreinterpretq_u32_u64(vzip1q_u64(x, y))));
                out.add(1).write(Vector::new(vreinterpretq_u32_u64(vzip2q_u64(x, y))));
            }
        }
    }
}

/// Writes the first `depth` words of a block's columns to `out`, as two words of columns 0 and 2, two of
/// columns 1 and 3, and so on.
///
/// # Safety
///
/// The columns must be that long, and `out` must have room for them.
unsafe fn interleave_cols(block: &TileArgs, depth: usize, out: *mut Vector) {
    const VECTORS: usize = BLOCK_COLS / 4;
    for pair in 0..depth / 2 {
        for vector in 0..VECTORS {
            let starts =
                [2 * pair, 2 * pair + 1].map(|word| at(block.b, word, block.b_stride, 4 * vector));
            // SAFETY: the caller ensures both ranges. NEON's loads need no alignment.
            unsafe {
                let [x, y] = starts.map(|start| vreinterpretq_u32_u8(vld1q_u8(start.cast())));
                let out = out.add(2 * (pair * VECTORS + vector));
                out.write(Vector::new(vtrn1q_u32(x, y)));
                out.add(1).write(Vector::new(vtrn2q_u32(x, y)));
            }
        }
    }
}

/// Computes a tile of up to 96 rows by `COLS` columns.
///
/// # Safety
///
/// The CPU must have the instructions for `WORD`. `args` must point to the operands of such a tile.
pub(super) unsafe extern "C" fn routine<const WORD: u32, const COLS: usize>(args: &TileArgs) {
    let Some(rows @ 1..=ROWS) = usize::try_from(args.rows).ok() else { return };
    let (tops, lefts) = ((0..rows).step_by(BLOCK_ROWS), (0..COLS).step_by(BLOCK_COLS));
    let suits = rows >= FEWEST_ROWS && args.a_step == 1;
    let whole = if suits { args.depth.max(0) as usize / STEP * STEP } else { 0 };
    let mut left = [Vector::uninit(); ROWS * DEPTH / 4];
    let mut right = [Vector::uninit(); BLOCK_COLS * DEPTH / 4];
    let (left, right) = (left.as_mut_ptr(), right.as_mut_ptr());

    for word in (0..whole).step_by(DEPTH) {
        let depth = (whole - word).min(DEPTH);
        let rows_from = |top: usize| left.wrapping_add(top * depth / 4);
        for top in tops.clone() {
            // SAFETY: the block lies within the tile, and `left` has room for `DEPTH` words of all its rows.
            unsafe { interleave_rows(&part(args, [top, word, 0]), depth, rows_from(top)) };
        }
        for col in lefts.clone() {
            // SAFETY: the block lies within the tile, and `right` has room for `DEPTH` words of its columns.
            unsafe { interleave_cols(&part(args, [0, word, col]), depth, right) };
            // The blocks of one panel share what the tile is to prefetch for that panel.
            let turns = (PANEL as usize / BLOCK_COLS * tops.len()) as i64;
            let share = args.prefetch_stride * depth as i64 / turns;
            let first = (col % PANEL as usize / BLOCK_COLS * tops.len()) as i64;
            let start =
                word as i64 * args.prefetch_stride + col as i64 / PANEL * args.prefetch_second;
            for (turn, top) in (first..).zip(tops.clone()) {
                let TileArgs { rows, c, c_stride, accumulate, .. } = part(args, [top, word, col]);
                let blocks = [
                    block::<WORD, 1>,
                    block::<WORD, 2>,
                    block::<WORD, 3>,
                    block::<WORD, 4>,
                    block::<WORD, 5>,
                    block::<WORD, 6>,
                ];
                let ahead = if args.prefetch.is_null() { right.cast() } else { args.prefetch };
                let (ahead, steps) =
                    (ahead.wrapping_offset((start + turn * share) as isize), depth / STEP);
                // SAFETY: both operands were just written, `c` is within the tile, and a prefetch may name
                // any address.
                unsafe {
                    blocks[rows as usize - 1](
                        rows_from(top),
                        right,
                        steps,
                        c,
                        c_stride,
                        accumulate,
                        ahead,
                        share / steps as i64,
                    )
                };
            }
        }
    }
    if whole == 0 || (whole as i64) < args.depth {
        for (col, top) in lefts.flat_map(|col| tops.clone().map(move |top| (col, top))) {
            // SAFETY: the block lies within the tile, and the CPU has the dot products too.
            unsafe { tile_6x16::<WORD>(&part(args, [top, whole, col])) };
        }
    }
}
