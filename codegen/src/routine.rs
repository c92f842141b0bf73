//! The arguments with which a kernel calls one of the runtime's routines for register tiles.

use std::mem::offset_of;

use anyshape_loops::{Buf, Matrix, Nest, Tile, Value};
use anyshape_program::TileArgs;

/// How to compute one field of [`TileArgs`].
pub(crate) enum Argument {
    Zero,
    /// A bool, as 0 or 1.
    Flag(Value),
    /// An index times a constant.
    Scaled(Value, i64),
    /// The address of an element of a buffer.
    Address(Buf, Value),
}

/// Each field of [`TileArgs`] for `tile`, with its offset.
pub(crate) fn arguments(nest: &Nest, tile: &Tile) -> [(usize, Argument); 14] {
    let (index, start) =
        (|it| Argument::Scaled(it, 1), |it: Matrix| Argument::Address(it.buf, it.offset));
    let [prefetch, stride, second] = match tile.prefetch {
        None => [Argument::Zero, Argument::Zero, Argument::Zero],
        Some(ahead) => {
            let size = nest.buffers[ahead.buf.get()].dtype.size() as i64;
            let bytes = |count| Argument::Scaled(count, size);
            let first = Argument::Address(ahead.buf, ahead.offset);
            [first, bytes(ahead.stride), ahead.second.map_or(Argument::Zero, bytes)]
        }
    };
    [
        (offset_of!(TileArgs, rows), index(tile.rows)),
        (offset_of!(TileArgs, depth), index(tile.depth)),
        (offset_of!(TileArgs, accumulate), Argument::Flag(tile.accumulate)),
        (offset_of!(TileArgs, a), start(tile.a)),
        (offset_of!(TileArgs, a_stride), index(tile.a.stride)),
        (offset_of!(TileArgs, a_step), index(tile.a_step)),
        (offset_of!(TileArgs, b), start(tile.b)),
        (offset_of!(TileArgs, b_stride), index(tile.b.stride)),
        (offset_of!(TileArgs, b_panel), index(tile.b_panel)),
        (offset_of!(TileArgs, c), start(tile.c)),
        (offset_of!(TileArgs, c_stride), index(tile.c.stride)),
        (offset_of!(TileArgs, prefetch), prefetch),
        (offset_of!(TileArgs, prefetch_stride), stride),
        (offset_of!(TileArgs, prefetch_second), second),
    ]
}
