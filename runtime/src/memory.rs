//! A call's workspace for intermediate buffers, and the allocator that assigns offsets within it.

use std::ops::Range;

use anyshape_core::{AlignedBytes, TensorError};

/// A workspace is released after this many calls in a row that each used under an eighth of it.
const CALLS_BEFORE_SHRINK: u32 = 64;

/// Best-fit allocator of offsets. Reusing freed ranges keeps intermediate values in the CPU's
/// caches.
#[derive(Default)]
pub struct OffsetAllocator {
    /// The free ranges, sorted and never adjacent.
    free: Vec<Range<usize>>,
    end: usize,
}

impl OffsetAllocator {
    /// The end of the highest range that has been allocated.
    pub fn end(&self) -> usize {
        self.end
    }

    pub fn take(&mut self, bytes: usize) -> usize {
        let fitting = self.free.iter_mut().filter(|gap| gap.len() >= bytes);
        let start = match fitting.min_by_key(|gap| gap.len()) {
            Some(gap) => {
                gap.start += bytes;
                gap.start - bytes
            }
            None => self.free.pop_if(|gap| gap.end == self.end).map_or(self.end, |gap| gap.start),
        };
        self.free.retain(|gap| !gap.is_empty());
        self.end = self.end.max(start + bytes);
        start
    }

    pub fn free(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        self.free.insert(self.free.partition_point(|gap| gap.start < range.start), range);
        self.free.dedup_by(|next, gap| {
            let adjacent = gap.end == next.start;
            gap.end = if adjacent { next.end } else { gap.end };
            adjacent
        });
    }
}

/// Memory for the buffers that live within one segment, kept from call to call.
#[derive(Default)]
pub struct Workspace {
    memory: Option<AlignedBytes>,
    /// The most that a call has asked for, since the memory was allocated. The pages beyond are untouched.
    used: usize,
    shrink_policy: ShrinkPolicy,
}

/// Decides when to release memory that one very large call left behind.
#[derive(Default)]
pub struct ShrinkPolicy {
    /// The most bytes that the current call has asked for.
    needed: usize,
    oversized_calls: u32,
}

impl ShrinkPolicy {
    pub fn note(&mut self, bytes: usize) {
        self.needed = self.needed.max(bytes);
    }

    /// Ends a call during which `held` bytes were kept, and returns whether to release them.
    pub fn should_shrink(&mut self, held: usize) -> bool {
        let oversized = std::mem::take(&mut self.needed) < held / 8;
        self.oversized_calls = if oversized { self.oversized_calls + 1 } else { 0 };
        self.oversized_calls >= CALLS_BEFORE_SHRINK
    }
}

impl Workspace {
    pub fn used(&self) -> usize {
        self.used
    }

    fn len(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.len())
    }

    /// Returns the start of at least `bytes` bytes. Their earlier contents may be lost.
    pub fn reserve(&mut self, bytes: usize) -> Result<*mut u8, TensorError> {
        self.shrink_policy.note(bytes);
        let memory = match self.memory.take().filter(|memory| memory.len() >= bytes) {
            Some(memory) => memory,
            // Allocate double: untouched pages cost nothing, and sizes often grow from call to
            // call.
            None => AlignedBytes::zeroed(2 * bytes).or_else(|_| AlignedBytes::zeroed(bytes))?,
        };
        self.used = self.used.max(bytes);
        Ok(self.memory.insert(memory).start())
    }

    pub fn end_call(&mut self) {
        if self.shrink_policy.should_shrink(self.len()) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_buffers_never_overlap_and_room_is_reused() {
        let (mut random, mut layout) = (fastrand::Rng::with_seed(1), OffsetAllocator::default());
        let mut live: Vec<Range<usize>> = Vec::new();
        for _ in 0..10_000 {
            if live.len() == 8 || random.bool() && !live.is_empty() {
                layout.free(live.swap_remove(random.usize(..live.len())));
                continue;
            }
            let bytes = random.usize(..100);
            let start = layout.take(bytes);
            let apart =
                |other: &Range<usize>| other.start.max(start) >= other.end.min(start + bytes);
            assert!(live.iter().all(apart) && start + bytes <= layout.end());
            live.push(start..start + bytes);
        }
        assert!(layout.end() < 2 * 8 * 100, "{}", layout.end());
    }
}
