//! Allocates the memory of tensors: aligned to a cache line, ready for huge pages if large, and recycled.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};

use crate::fork::Lock;
use crate::tensor::byte_count;
use crate::{DType, TensorError};

/// The size of a huge page, which one TLB entry covers in place of 4 KB.
const HUGE_PAGE: usize = 2 << 20;

/// The smallest recycled allocation. Below this, the global allocator is as quick.
const SMALLEST_RECYCLED: usize = 4096;

/// The most bytes that a [`Recycler`] keeps.
const MAX_CACHED_BYTES: usize = 1 << 30;

/// A block is released once it has lain unused for this many calls.
const MAX_IDLE_CALLS: u64 = 32;

enum Origin {
    Heap(NonNull<u8>, Layout),
    Pages(MmapRaw),
}

/// One allocation. It starts as zeros, and its pages cost nothing until they are touched.
struct Allocation {
    origin: Origin,
    start: *mut u8,
    capacity: usize,
}

// SAFETY: a block is the only owner of its allocation, which any thread may free.
unsafe impl Send for Allocation {}
// SAFETY: no safe method writes through a shared reference. Kernels do write through the pointer
// from `AlignedBytes::start`, but that is unsafe code, and must exclude other accesses itself.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(capacity: usize) -> Option<Self> {
        // Linux would overcommit these pages, and kill the process once they were touched.
        if capacity >= 8 * HUGE_PAGE && capacity > crate::limits::memory() {
            return None;
        }
        let gap = |start: *mut u8, align: usize| start.addr().wrapping_neg() % align;
        if capacity >= HUGE_PAGE {
            let pages = MmapRaw::from(MmapMut::map_anon(capacity.checked_add(HUGE_PAGE)?).ok()?);
            let skipped = gap(pages.as_mut_ptr(), HUGE_PAGE);
            let start = pages.as_mut_ptr().wrapping_add(skipped);
            return Some(Self { origin: Origin::Pages(pages), start, capacity });
        }
        // Aligning by hand lets the allocator use `calloc`, which does not touch fresh pages.
        let layout = Layout::array::<u8>(capacity + AlignedBytes::ALIGN).ok()?;
        // SAFETY: `alloc_zeroed` needs a non-zero size, and this one is at least `ALIGN`.
        let heap = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        let start = heap.as_ptr().wrapping_add(gap(heap.as_ptr(), AlignedBytes::ALIGN));
        Some(Self { origin: Origin::Heap(heap, layout), start, capacity })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Origin::Heap(heap, layout) = self.origin {
            // SAFETY: `new` allocated this pointer with this layout, and nothing else frees it.
            unsafe { alloc::dealloc(heap.as_ptr(), layout) }
        }
    }
}

/// Memory that starts on a cache line, so that no vector load straddles two.
pub struct AlignedBytes {
    /// `None` only while it is dropped.
    block: Option<Allocation>,
    len: usize,
    recycler: Weak<Recycler>,
}

fn tensor_bytes(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
    let bytes = byte_count(dtype, shape);
    usize::try_from(bytes).map_err(|_| TensorError::Memory(bytes))
}

impl AlignedBytes {
    /// The alignment, in bytes.
    pub const ALIGN: usize = 64;

    /// Allocates `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self, TensorError> {
        let block = Allocation::new(len).ok_or(TensorError::Memory(len as u128))?;
        Ok(Self { block: Some(block), len, recycler: Weak::new() })
    }

    /// Allocates zeroed memory for a tensor of this type and shape.
    pub fn for_tensor(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::zeroed(tensor_bytes(dtype, shape)?)
    }

    /// Asks for the first `len` bytes, which have been written, to move to huge pages: at once, or when the
    /// system has time. Memory starts on small pages, since a virtual machine can take ten times as long to
    /// supply a huge one.
    pub fn use_huge_pages(&self, len: usize, at_once: bool) {
        if let Some(Allocation { origin: Origin::Pages(pages), start, .. }) = &self.block {
            // The tail stays on small pages, so that it takes no more memory than it needs.
            let (skipped, len) = (start.addr() - pages.as_ptr().addr(), len.min(self.len));
            crate::os::use_huge_pages(pages, skipped..skipped + len - len % HUGE_PAGE, at_once);
        }
    }

    /// A raw pointer to the first byte. It creates no reference to the contents, so it may be
    /// written through, provided that no slice of them is live and no other thread accesses the
    /// same bytes.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.block.as_ref().map_or(std::ptr::null_mut(), |block| block.start)
    }
}

impl std::ops::Deref for AlignedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation has at least `len` bytes from `start`, all initialised since it
        // was zeroed. Whoever writes through `start` must do so while no slice is live.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl std::ops::DerefMut for AlignedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has `len` initialised bytes from `start`, and `self` is borrowed
        // exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for AlignedBytes {
    fn drop(&mut self) {
        if let Some((recycler, block)) = self.recycler.upgrade().zip(self.block.take()) {
            recycler.recycle(block);
        }
    }
}

/// A caching allocator. Memory returns to it when dropped, which saves clearing it and page faults.
#[derive(Default)]
pub struct Recycler(Lock<FreeList>);

#[derive(Default)]
struct FreeList {
    /// The free allocations by capacity, oldest first, each with the number of the call that freed
    /// it.
    blocks: BTreeMap<usize, Vec<(Allocation, u64)>>,
    kept: usize,
    /// The most bytes to keep, if that is less than usual.
    room: Option<usize>,
    call: u64,
}

impl Recycler {
    /// Allocates memory for a tensor. It may hold an earlier tensor's bytes.
    pub fn for_tensor(
        self: &Arc<Self>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<AlignedBytes, TensorError> {
        let len = tensor_bytes(dtype, shape)?;
        if !(SMALLEST_RECYCLED..MAX_CACHED_BYTES).contains(&len) {
            return AlignedBytes::zeroed(len);
        }
        // With four size classes for each doubling, a slowly growing size fits one block for many
        // calls.
        let class = len.next_multiple_of(1 << (len.ilog2() - 2));
        let block = self.take(class).or_else(|| Allocation::new(class));
        let block = block.ok_or(TensorError::Memory(len as u128))?;
        Ok(AlignedBytes { block: Some(block), len, recycler: Arc::downgrade(self) })
    }

    fn take(&self, class: usize) -> Option<Allocation> {
        let mut free_list = self.0.lock();
        let (block, _) = free_list
            .blocks
            .range_mut(class..=2 * class)
            .find_map(|(_, class_blocks)| class_blocks.pop())?;
        free_list.kept -= block.capacity;
        Some(block)
    }

    fn recycle(&self, block: Allocation) {
        let mut free_list = self.0.lock();
        if free_list.kept + block.capacity <= free_list.room.unwrap_or(MAX_CACHED_BYTES) {
            let call = free_list.call;
            free_list.kept += block.capacity;
            free_list.blocks.entry(block.capacity).or_default().push((block, call));
        }
    }

    /// Counts the end of a call, and frees the memory that has been unused for too many calls.
    pub fn end_call(&self) {
        let FreeList { blocks, kept, call, .. } = &mut *self.0.lock();
        *call += 1;
        for (capacity, class_blocks) in blocks {
            let stale = class_blocks.partition_point(|(_, since)| since + MAX_IDLE_CALLS < *call);
            *kept -= capacity * class_blocks.drain(..stale).count();
        }
    }

    /// Keeps at most `bytes` from now on. If it has more, it frees everything.
    pub fn keep_at_most(&self, bytes: usize) {
        let mut free_list = self.0.lock();
        free_list.room = Some(bytes.min(MAX_CACHED_BYTES));
        if free_list.kept > bytes {
            free_list.blocks.clear();
            free_list.kept = 0;
        }
    }

    /// The bytes that are cached for reuse.
    pub fn kept(&self) -> usize {
        self.0.lock().kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_blocks_are_zero_and_start_on_a_huge_page() {
        let bytes = AlignedBytes::zeroed(HUGE_PAGE + 5).unwrap();
        assert_eq!(bytes.start().addr() % HUGE_PAGE, 0);
        assert!(bytes.len() == HUGE_PAGE + 5 && bytes.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn memory_serves_a_growing_size_and_goes_when_unused() {
        let recycler = Arc::<Recycler>::default();
        let lend = |len| recycler.for_tensor(DType::U8, &[len]).unwrap();
        let start = lend(66_000).start();
        let (again, other) = (lend(80_000), lend(80_000));
        assert!(again.start() == start && other.start() != start && recycler.kept() == 0);
        drop((again, other));
        assert!(recycler.kept() >= 160_000);
        (0..=MAX_IDLE_CALLS).for_each(|_| recycler.end_call());
        assert_eq!(recycler.kept(), 0);
    }
}
