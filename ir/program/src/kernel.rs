//! The symbols through which compiled code and the runtime find each other.

/// The contract between compiled code and the runtime.
///
/// `buffers` has one pointer for each of [`Nest::buffers`]. Writable buffers overlap no others,
/// and none need be aligned. `dims` has one entry for each [`Op::Dim`]. The kernel runs tasks
/// `first..end`. It returns 0, or the code of the [`Stmt::Fail`] that stopped it, after writing
/// that statement's value to `detail`.
pub type KernelFn = unsafe extern "C" fn(
    buffers: *const *mut u8,
    dims: *const i64,
    first: i64,
    end: i64,
    detail: *mut i64,
) -> u32;

/// Columns in a panel of a [`Tile`]'s right operand: two cache lines of `f32`.
/// It is the same at every CPU level, so packed weights are too.
pub const PANEL: i64 = 32;

/// The symbol of a program's kernel number `index`.
pub fn kernel_symbol(index: usize) -> String {
    format!("kernel_{index}")
}

/// The operands of a [`Tile`](anyshape_loops::Tile), with each offset added to its buffer's address.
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

/// The most bytes that a thread moves in one instruction.
pub const WIDEST_ACCESS: usize = 16;

/// What a kernel asks of the device for each task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    /// A whole number of warps.
    pub threads: u32,
    /// The size of its shared memory.
    pub shared_bytes: u32,
    /// See [`Nest::starts_early`].
    pub starts_early: bool,
}

impl Block {
    /// The most threads in a block.
    pub const MOST_THREADS: u32 = 1024;

    /// The most blocks in one launch.
    pub const MOST_IN_GRID: i64 = i32::MAX as i64;

    /// The most buffers and dims of a kernel. With the status they take 32 KB of parameters.
    pub const MOST_ARGUMENTS: usize = 4093;
}
