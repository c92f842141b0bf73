//! What no model may exceed, so that a bad one is refused quickly. `docs/limits.md` lists them.

use std::sync::LazyLock;

/// The axes of a tensor, as in NumPy.
pub const RANK: usize = 64;

/// The nodes of one graph. An operator of a model often becomes several.
pub const NODES: usize = 1 << 22;

/// The symbols and operations that it takes to write one size.
pub const DIM_ATOMS: usize = 4096;

/// The elements of a constant that a file describes without listing them.
pub const UNLISTED_ELEMENTS: usize = 1 << 28;

/// The most bytes of memory that this process can use: the machine's, or its cgroup's limit if lower.
pub fn memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(crate::os::memory_limit);
    *BYTES
}
