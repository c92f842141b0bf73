//! A caching allocator for GPU memory. `cuMemAlloc` stalls the whole device, so freed blocks are
//! kept.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyshape_core::{DType, Remote, Tensor, TensorError};

use super::{Driver, DriverResult, Span, StreamPool, locked};

/// The most bytes of freed blocks that are kept for reuse.
const MAX_CACHED_BYTES: usize = 1 << 30;

/// The smallest allocation. The driver rounds up to this anyway.
const MIN_ALLOCATION: usize = 512;

pub struct Device {
    pub(super) driver: Arc<dyn Driver>,
    free_list: Mutex<FreeList>,
    /// The idle streams of every program on the device, which give up memory when it runs out.
    streams: Mutex<Vec<Weak<StreamPool>>>,
}

#[derive(Default)]
struct FreeList {
    /// The size and address of each free block. The lowest address is taken first, so a repeated
    /// call gets the same addresses whatever order they were freed in, and can replay its CUDA
    /// graph.
    blocks: BTreeSet<(usize, u64)>,
    kept: usize,
}

/// An allocation. No stream may be using it when it is dropped.
pub struct Memory {
    device: Arc<Device>,
    pub span: Span,
}

/// The device memory behind a tensor.
pub struct DeviceElements {
    pub device: Arc<Device>,
    /// Keeps the allocation alive.
    pub _owner: Arc<dyn Any + Send + Sync>,
    pub span: Span,
}

impl Device {
    pub(super) fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, free_list: Mutex::default(), streams: Mutex::default() }
    }

    fn free_list(&self) -> MutexGuard<'_, FreeList> {
        locked(&self.free_list)
    }

    /// Makes and registers the stream pool of one more program.
    pub(super) fn add_stream_pool(&self) -> Arc<StreamPool> {
        let (streams, mut all) = (Arc::default(), locked(&self.streams));
        all.retain(|streams| streams.strong_count() > 0);
        all.push(Arc::downgrade(&streams));
        streams
    }

    /// Runs `work`. If device memory runs out, frees all cached memory and runs it once more.
    pub fn retry_after_freeing<T>(&self, work: impl Fn() -> DriverResult<T>) -> DriverResult<T> {
        match work() {
            Err(TensorError::DeviceMemory(_)) => {
                let all: Vec<_> = locked(&self.streams).iter().filter_map(Weak::upgrade).collect();
                all.iter().for_each(|streams| {
                    locked(streams).iter_mut().for_each(super::StreamState::shrink)
                });
                self.release();
                work()
            }
            other => other,
        }
    }

    pub fn kept(&self) -> usize {
        self.free_list().kept
    }

    /// Allocates at least `bytes`, which are not cleared.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> DriverResult<Arc<Memory>> {
        // With four size classes for each doubling, a slowly growing size fits one block for many
        // calls.
        let least = bytes.max(MIN_ALLOCATION);
        let class = if least < MAX_CACHED_BYTES {
            least.next_multiple_of(1 << (least.ilog2() - 2))
        } else {
            least
        };
        let span = match self.take(class).map_or_else(|| self.driver.allocate(class), Ok) {
            Err(TensorError::DeviceMemory(_)) => {
                self.retry_after_freeing(|| self.driver.allocate(least))?
            }
            other => other?,
        };
        Ok(Arc::new(Memory { device: self.clone(), span }))
    }

    fn take(&self, len: usize) -> Option<Span> {
        let mut free_list = self.free_list();
        let &(_, address) = free_list.blocks.range((len, 0)..=(len, u64::MAX)).next()?;
        free_list.blocks.remove(&(len, address));
        free_list.kept -= len;
        Some(Span { address, len })
    }

    /// Returns every cached block to the driver.
    fn release(&self) {
        let FreeList { blocks, .. } = std::mem::take(&mut *self.free_list());
        blocks.into_iter().for_each(|(len, address)| self.driver.free(Span { address, len }));
    }

    /// The memory of `tensor`, if it is on this device.
    pub fn find(self: &Arc<Self>, tensor: &Tensor) -> Option<Span> {
        DeviceElements::of(tensor).filter(|it| Arc::ptr_eq(self, &it.device)).map(|it| it.span)
    }
}

impl DeviceElements {
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        (tensor.remote()? as &dyn Any).downcast_ref()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.release();
    }
}

impl Memory {
    /// A tensor that shares `range` of this allocation.
    pub fn tensor(
        self: &Arc<Self>,
        dtype: DType,
        shape: &[usize],
        range: Range<usize>,
    ) -> DriverResult<Tensor> {
        Tensor::on_device(
            dtype,
            shape,
            DeviceElements {
                device: self.device.clone(),
                _owner: self.clone(),
                span: self.span.part(range),
            },
        )
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Span { address, len } = self.span;
        if len > MAX_CACHED_BYTES {
            return self.device.driver.free(self.span);
        }
        // Flush a full cache, so that stale sizes do not keep out the ones in use.
        if self.device.kept() + len > MAX_CACHED_BYTES {
            self.device.release();
        }
        let mut free_list = self.device.free_list();
        free_list.blocks.insert((len, address));
        free_list.kept += len;
    }
}

impl Remote for DeviceElements {
    fn bytes(&self) -> usize {
        self.span.len
    }

    fn download(&self, to: &mut [u8]) -> DriverResult {
        if to.is_empty() { Ok(()) } else { self.device.driver.download(self.span, to) }
    }
}
