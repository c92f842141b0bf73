//! Device memory. Allocating it stalls the whole device, so what is dropped is kept for reuse.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyshape_core::{DType, Remote, Tensor, TensorError};

use super::{Driver, DriverResult, Span, StreamPool, locked};

/// The most bytes that wait to be used again.
const MAX_CACHED_BYTES: usize = 1 << 30;

/// The driver rounds up to this anyway.
const SMALLEST: usize = 512;

pub struct Device {
    pub(super) driver: Arc<dyn Driver>,
    free_list: Mutex<FreeList>,
    /// Those of every program on it.
    streams: Mutex<Vec<Weak<StreamPool>>>,
}

#[derive(Default)]
struct FreeList {
    /// The size and address of each free block. Taking the lowest address gives a call that repeats
    /// the same ones, whatever order they came back in, and so lets it use its graph.
    blocks: BTreeSet<(usize, u64)>,
    kept: usize,
}

/// An allocation. No stream may be using it when it is dropped.
pub struct Memory {
    device: Arc<Device>,
    pub span: Span,
}

/// The elements of a tensor.
pub struct Elements {
    pub device: Arc<Device>,
    /// Keeps the memory in place.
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

    /// The lanes for one more program.
    pub(super) fn add_stream_pool(&self) -> Arc<StreamPool> {
        let (streams, mut all) = (Arc::default(), locked(&self.streams));
        all.retain(|streams| streams.strong_count() > 0);
        all.push(Arc::downgrade(&streams));
        streams
    }

    /// If memory runs out in `work`, tries again without what any program keeps for its next calls.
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

    /// At least `bytes`, holding whatever was there before.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> DriverResult<Arc<Memory>> {
        // With four classes to each doubling, a size that creeps upwards fits for many calls.
        let least = bytes.max(SMALLEST);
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

    /// Gives all that is kept back to the driver.
    fn release(&self) {
        let FreeList { blocks, .. } = std::mem::take(&mut *self.free_list());
        blocks.into_iter().for_each(|(len, address)| self.driver.free(Span { address, len }));
    }

    /// Where `tensor` is, if it is on this device.
    pub fn find(self: &Arc<Self>, tensor: &Tensor) -> Option<Span> {
        Elements::of(tensor).filter(|it| Arc::ptr_eq(self, &it.device)).map(|it| it.span)
    }
}

impl Elements {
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
    /// A tensor of these of its bytes.
    pub fn tensor(
        self: &Arc<Self>,
        dtype: DType,
        shape: &[usize],
        range: Range<usize>,
    ) -> DriverResult<Tensor> {
        Tensor::on_device(
            dtype,
            shape,
            Elements {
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
        // Sizes that are no longer asked for must not keep out those that are.
        if self.device.kept() + len > MAX_CACHED_BYTES {
            self.device.release();
        }
        let mut free_list = self.device.free_list();
        free_list.blocks.insert((len, address));
        free_list.kept += len;
    }
}

impl Remote for Elements {
    fn bytes(&self) -> usize {
        self.span.len
    }

    fn download(&self, to: &mut [u8]) -> DriverResult {
        if to.is_empty() { Ok(()) } else { self.device.driver.download(self.span, to) }
    }
}
