//! Rewrites a key/value cache, an output that extends an input, so that a call does not copy it.

mod growth;
mod in_place;
mod paging;

pub use growth::Growth;
pub use in_place::{axis_in_place, grow_in_place};
pub use paging::{PagedFamily, page_caches, reads_pages};

/// An output, and the input that it is fed back to, by position.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The output.
    pub output: usize,
    /// The input.
    pub input: usize,
}
