//! Limits on a model's size, so that a bad model is refused quickly. `docs/limits.md` lists them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::TensorError;
use crate::cancel::Finally;
use crate::fork::Lock;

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
    static LATEST: Lock<Reading> = Lock::new(Reading(None));
    LATEST.lock().at(Instant::now(), crate::os::memory_limit)
}

/// The memory limit, and when it was read. A container's can change while it runs.
struct Reading(Option<(Instant, usize)>);

impl Reading {
    fn at(&mut self, now: Instant, read: impl FnOnce() -> usize) -> usize {
        self.0.take_if(|(time, _)| now - *time >= Duration::from_secs(1));
        self.0.get_or_insert_with(|| (now, read())).1
    }
}

thread_local! {
    /// The bytes of unlisted elements so far, and their limit.
    static EXPANDED: Cell<Option<[usize; 2]>> = const { Cell::new(None) };
}

/// Runs `work`, in which [`expand`] allows `limit` bytes in all.
pub fn expanding_at_most<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let outer = EXPANDED.replace(Some([0, limit]));
    let _restore = Finally(|| EXPANDED.set(outer));
    work()
}

/// Counts the `bytes` of a constant that its file describes without listing its elements.
pub fn expand(bytes: usize) -> Result<(), TensorError> {
    let Some([before, limit]) = EXPANDED.get() else { return Ok(()) };
    EXPANDED.set(Some([before.saturating_add(bytes), limit]));
    TensorError::unless_within(before.saturating_add(bytes), limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_the_limit_shows_within_a_second() {
        let (mut reading, start) = (Reading(None), Instant::now());
        let limits = [(0, 100), (500, 50), (1000, 50)]
            .map(|(time, limit)| reading.at(start + Duration::from_millis(time), || limit));
        assert_eq!(limits, [100, 100, 50]);
    }
}
