//! The AArch64 matmul microkernels, which the code of both back ends imports.
//!
//! Their symbols, their argument layout and their results are part of the artifact format. A tile fills all
//! 32 vector registers, and Rust has no stable intrinsics for the dot products, so they are in assembly.

use std::arch::naked_asm;
use std::mem::offset_of;

use anyshape_program::TileArgs;
use anyshape_targets::Cpu;

use super::matrices;

/// The kinds of word, as `tile.s` numbers them.
const F32: u32 = 0;
const SHORTS: u32 = 1;
const CENTERED: u32 = 2;
pub(super) const BYTES: u32 = 3;
const ODD_BF16: u32 = 4;

type Function = unsafe extern "C" fn(&TileArgs);

/// Computes a tile of exactly `ROWS` rows of `COLS` columns, which lie in one panel.
///
/// # Safety
///
/// The CPU must have the instructions for `WORD`. `args` must point to the operands of such a tile.
#[unsafe(naked)]
unsafe extern "C" fn exactly<const WORD: u32, const ROWS: u32, const COLS: u32>(args: &TileArgs) {
    naked_asm!(
        include_str!("tile.s"),
        word = const WORD,
        rows = const ROWS,
        vectors = const COLS / 4,
        f32 = const F32,
        shorts = const SHORTS,
        centered = const CENTERED,
        bytes = const BYTES,
        depth = const offset_of!(TileArgs, depth),
        accumulate = const offset_of!(TileArgs, accumulate),
        a = const offset_of!(TileArgs, a),
        a_stride = const offset_of!(TileArgs, a_stride),
        a_step = const offset_of!(TileArgs, a_step),
        b = const offset_of!(TileArgs, b),
        b_stride = const offset_of!(TileArgs, b_stride),
        c = const offset_of!(TileArgs, c),
        c_stride = const offset_of!(TileArgs, c_stride),
        prefetch = const offset_of!(TileArgs, prefetch),
        prefetch_stride = const offset_of!(TileArgs, prefetch_stride),
        prefetch_second = const offset_of!(TileArgs, prefetch_second),
    )
}

/// Makes a routine, which dispatches on the number of rows. A count that it lacks computes nothing.
macro_rules! routine {
    ($name:ident, [$($rows:literal)*] x $cols:literal) => {
        pub(super) unsafe extern "C" fn $name<const WORD: u32>(args: &TileArgs) {
            // SAFETY: `address_of` hands this function out only if the CPU has the instructions. The calling
            // kernel passes the operands of a tile of this shape.
            unsafe {
                match args.rows {
                    $($rows => exactly::<WORD, $rows, $cols>(args),)*
                    _ => {}
                }
            }
        }
    };
}

routine!(tile_6x16, [1 2 3 4 5 6] x 16);
routine!(tile_3x32, [1 2 3] x 32);
routine!(tile_8x8, [1 2 3 4 5 6 7 8] x 8);

/// Makes the routine of each shape for one kind of word.
macro_rules! routines {
    ($word:ident $(, $shape:literal: $cols:literal)*) => {
        &[
            $(($shape, matrices::routine::<$word, $cols>),)*
            ("6x16", tile_6x16::<$word>),
            ("3x32", tile_3x32::<$word>),
            ("8x8", tile_8x8::<$word>),
        ]
    };
}

type Shapes = &'static [(&'static str, Function)];

/// For each kind of word, its part of a symbol, the CPU that it needs, and its routines.
static ROUTINES: [(&str, Cpu, Shapes); 5] = [
    ("", Cpu::Arm, routines!(F32)),
    ("shorts_", Cpu::Arm, routines!(SHORTS)),
    ("centered_", Cpu::ArmDotprod, routines!(CENTERED)),
    ("bytes_", Cpu::ArmI8mm, routines!(BYTES, "96x64": 64, "96x32": 32)),
    ("odd_bf16_", Cpu::ArmBf16, routines!(ODD_BF16, "96x64": 64, "96x32": 32)),
];

/// The address of the routine `symbol`, if it exists and this machine can run it.
pub fn address_of(symbol: &str) -> Option<usize> {
    ROUTINES.iter().filter(|(_, cpu, _)| cpu.runs_here()).find_map(|(word, cpu, shapes)| {
        let name = |shape| format!("anyshape_{word}tile_{shape}_{}", cpu.name().replace('-', "_"));
        shapes.iter().find(|(shape, _)| name(shape) == symbol).map(|&(_, it)| it as usize)
    })
}
