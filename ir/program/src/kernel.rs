//! The calling convention between compiled kernels and the runtime, and the limits of a GPU launch.

macro_rules! kernel_fn {
    ($convention:literal) => {
        unsafe extern $convention fn(
            buffers: *const *mut u8,
            dims: *const i64,
            first: i64,
            end: i64,
            detail: *mut i64,
        ) -> u32
    };
}

/// The signature of a compiled CPU kernel.
///
/// `buffers` has one pointer for each buffer of the loop nest. Writable buffers overlap no others,
/// and none need be aligned. `dims` has one entry for each dim that the nest reads. The kernel runs
/// tasks `first..end`. It returns 0, or the status of the `fail` statement that stopped it, after
/// writing that statement's value to `detail`.
///
/// On x86-64 the convention is System V's on Windows too, so that one artifact serves every system.
pub type KernelFn = cfg_select! {
    target_arch = "x86_64" => { kernel_fn!("sysv64") }
    _ => { kernel_fn!("C") }
};

/// The routine that a kernel calls to ask whether it should stop. It takes nothing, and returns 0 or [`CANCELLED`].
pub const POLL_SYMBOL: &str = "anyshape_poll";

/// The status of a kernel that has stopped because its call was cancelled.
pub const CANCELLED: u32 = u32::MAX;

/// The columns in a panel of a register tile's right operand: two cache lines of `f32`. It is the
/// same at every CPU level, so packed weights are too.
pub const PANEL: i64 = 32;

/// The symbol of a program's kernel number `index`.
pub fn kernel_symbol(index: usize) -> String {
    format!("kernel_{index}")
}

/// The arguments of a register-tile routine, with each offset added to its buffer's address. Every
/// field is a 64-bit word. Strides count 32-bit words.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are those of `Tile`")]
pub struct TileArgs {
    pub rows: i64,
    pub depth: i64,
    /// 1 to add to `c`, or 0 to overwrite it.
    pub accumulate: i64,
    pub a: *const f32,
    pub a_stride: i64,
    pub a_step: i64,
    pub b: *const f32,
    pub b_stride: i64,
    pub b_panel: i64,
    pub c: *mut f32,
    pub c_stride: i64,
    /// The first address to prefetch, or null for none.
    pub prefetch: *const u8,
    /// The distance in bytes between prefetches.
    pub prefetch_stride: i64,
    /// The distance in bytes to a second prefetch stream, or 0 for none.
    pub prefetch_second: i64,
}

/// The most bytes that a GPU thread loads or stores in one instruction.
pub const WIDEST_ACCESS: usize = 16;

/// The launch configuration of a GPU kernel's thread block, which runs one task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    /// The number of threads, a whole number of warps.
    pub threads: u32,
    /// The size of the block's shared memory.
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
