//! A call's workspace for intermediate buffers, and the allocator that places them within it.

use anyshape_core::{AlignedBytes, TensorError};

/// A workspace is released after this many calls in a row that each used under an eighth of it.
const CALLS_BEFORE_SHRINK: u32 = 64;

/// A buffer reuses no region that is more than this many times its size, which would keep a large
/// buffer out.
const MOST_SLACK: usize = 8;

/// Shares regions of the workspace between buffers that are never live together. Reuse keeps
/// intermediate values in the CPU's caches.
///
/// A buffer lies in the middle of its region. Threads take a buffer's rows in order, so then the lower
/// and the upper half of the threads each write only memory that they wrote before. Taking a line from
/// the cache of another die costs more than reading it from memory.
#[derive(Default)]
pub struct Regions {
    sizes: Vec<usize>,
    free: Vec<usize>,
}

/// The place of one buffer, whose offset is known once all have been placed.
#[derive(Clone, Copy)]
pub struct Place {
    region: usize,
    bytes: usize,
}

impl Regions {
    /// Takes the least free region that is large enough, or else grows the largest.
    pub fn take(&mut self, bytes: usize) -> Place {
        let size = |at: &usize| self.sizes[self.free[*at]];
        let usable = (0..self.free.len()).filter(|at| size(at) / MOST_SLACK <= bytes);
        let region = match usable.min_by_key(|at| (size(at) < bytes, size(at).abs_diff(bytes))) {
            Some(at) => self.free.swap_remove(at),
            None => {
                self.sizes.push(0);
                self.sizes.len() - 1
            }
        };
        self.sizes[region] = self.sizes[region].max(bytes);
        Place { region, bytes }
    }

    pub fn free(&mut self, place: Place) {
        self.free.push(place.region);
    }

    /// The bytes of all regions, and a function that gives the offset of each place.
    pub fn finish(self) -> (usize, impl Fn(Place) -> usize) {
        let mut end = 0;
        let starts = Vec::from_iter(self.sizes.iter().map(|size| {
            end += size;
            end - size
        }));
        let line = AlignedBytes::ALIGN;
        (end, move |Place { region, bytes }| {
            starts[region] + (self.sizes[region] - bytes) / (2 * line) * line
        })
    }
}

/// Memory for the buffers that live within one segment, kept from call to call.
#[derive(Default)]
pub struct Workspace {
    memory: Option<AlignedBytes>,
    /// The most that a call has asked for, since the memory was allocated. The pages beyond are untouched.
    used: usize,
    /// The bytes that have been offered for huge pages.
    advised: usize,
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
            None => {
                self.advised = 0;
                AlignedBytes::zeroed(2 * bytes).or_else(|_| AlignedBytes::zeroed(bytes))?
            }
        };
        self.used = self.used.max(bytes);
        Ok(self.memory.insert(memory).start())
    }

    /// Frees the memory if more than `bytes` of it have been used.
    pub fn shrink_to(&mut self, bytes: usize) {
        if self.used > bytes {
            *self = Self::default();
        }
    }

    pub fn use_huge_pages(&mut self, at_once: bool) {
        self.memory.iter().for_each(|memory| memory.use_huge_pages(self.used, at_once));
        self.advised = self.used;
    }

    pub fn end_call(&mut self) {
        if self.advised < self.used {
            self.use_huge_pages(false);
        }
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
        let (mut random, mut regions) = (fastrand::Rng::with_seed(1), Regions::default());
        let (mut live, mut moments) = (Vec::new(), Vec::new());
        for _ in 0..10_000 {
            if live.len() == 8 || random.bool() && !live.is_empty() {
                regions.free(live.swap_remove(random.usize(..live.len())));
            } else {
                live.push(regions.take(AlignedBytes::ALIGN * random.usize(1..100)));
                moments.push(live.clone());
            }
        }
        let (end, offset) = regions.finish();
        for mut live in moments {
            live.sort_by_key(|&place| offset(place));
            let limits = live.iter().skip(1).map(|&next| offset(next)).chain([end]);
            assert!(live.iter().zip(limits).all(|(&it, limit)| offset(it) + it.bytes <= limit));
        }
        assert!(end < 2 * 8 * 100 * AlignedBytes::ALIGN, "{end}");
    }

    #[test]
    fn buffers_of_one_region_share_their_middle() {
        let mut regions = Regions::default();
        let places = [1024, 4096, 2048].map(|bytes| {
            let place = regions.take(bytes);
            regions.free(place);
            place
        });
        let (end, offset) = regions.finish();
        assert_eq!((end, places.map(offset)), (4096, [1536, 0, 1024]));
    }
}
