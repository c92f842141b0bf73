//! Limits on a model's size, so that a bad model is refused quickly. `docs/limits.md` lists them.

use std::sync::LazyLock;

/// The most axes of a tensor, as in NumPy.
pub const RANK: usize = 64;

/// The most nodes of one graph. One ONNX operator often becomes several nodes.
pub const NODES: usize = 1 << 22;

/// The most symbols and operations in the expression of one size.
pub const DIM_ATOMS: usize = 4096;

/// The most elements of a constant that a file describes without listing them.
pub const UNLISTED_ELEMENTS: usize = 1 << 28;

/// The most bytes of memory that this process can use: the machine's, or its cgroup's limit if lower.
pub fn memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(crate::os::memory_limit);
    *BYTES
}
