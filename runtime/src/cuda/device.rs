//! Device memory. Allocating it stalls the whole device, so what is dropped is kept for reuse.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyshape_core::{DType, Remote, Tensor, TensorError};

use super::{Driver, Lanes, Outcome, Span, locked};

/// The most bytes that wait to be used again.
const MOST_KEPT: usize = 1 << 30;

/// The driver rounds up to this anyway.
const SMALLEST: usize = 512;

pub struct Device {
    pub(super) driver: Arc<dyn Driver>,
    shelves: Mutex<Shelves>,
    /// Those of every program on it.
    lanes: Mutex<Vec<Weak<Lanes>>>,
}

#[derive(Default)]
struct Shelves {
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
        Self { driver, shelves: Mutex::default(), lanes: Mutex::default() }
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        locked(&self.shelves)
    }

    /// The lanes for one more program.
    pub(super) fn add_lanes(&self) -> Arc<Lanes> {
        let (lanes, mut all) = (Arc::default(), locked(&self.lanes));
        all.retain(|lanes| lanes.strong_count() > 0);
        all.push(Arc::downgrade(&lanes));
        lanes
    }

    /// If memory runs out in `work`, tries again without what any program keeps for its next calls.
    pub fn making_room<T>(&self, work: impl Fn() -> Outcome<T>) -> Outcome<T> {
        match work() {
            Err(TensorError::DeviceMemory(_)) => {
                let all: Vec<_> = locked(&self.lanes).iter().filter_map(Weak::upgrade).collect();
                all.iter().for_each(|lanes| locked(lanes).iter_mut().for_each(super::Lane::shrink));
                self.release();
                work()
            }
            other => other,
        }
    }

    pub fn kept(&self) -> usize {
        self.shelves().kept
    }

    /// At least `bytes`, holding whatever was there before.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Outcome<Arc<Memory>> {
        // With four classes to each doubling, a size that creeps upwards fits for many calls.
        let least = bytes.max(SMALLEST);
        let class = if least < MOST_KEPT {
            least.next_multiple_of(1 << (least.ilog2() - 2))
        } else {
            least
        };
        let span = match self.take(class).map_or_else(|| self.driver.allocate(class), Ok) {
            Err(TensorError::DeviceMemory(_)) => {
                self.making_room(|| self.driver.allocate(least))?
            }
            other => other?,
        };
        Ok(Arc::new(Memory { device: self.clone(), span }))
    }

    fn take(&self, len: usize) -> Option<Span> {
        let mut shelves = self.shelves();
        let &(_, address) = shelves.blocks.range((len, 0)..=(len, u64::MAX)).next()?;
        shelves.blocks.remove(&(len, address));
        shelves.kept -= len;
        Some(Span { address, len })
    }

    /// Gives all that is kept back to the driver.
    fn release(&self) {
        let Shelves { blocks, .. } = std::mem::take(&mut *self.shelves());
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
    ) -> Outcome<Tensor> {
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
        if len > MOST_KEPT {
            return self.device.driver.free(self.span);
        }
        // Sizes that are no longer asked for must not keep out those that are.
        if self.device.kept() + len > MOST_KEPT {
            self.device.release();
        }
        let mut shelves = self.device.shelves();
        shelves.blocks.insert((len, address));
        shelves.kept += len;
    }
}

impl Remote for Elements {
    fn bytes(&self) -> usize {
        self.span.len
    }

    fn download(&self, to: &mut [u8]) -> Outcome {
        if to.is_empty() { Ok(()) } else { self.device.driver.download(self.span, to) }
    }
}
