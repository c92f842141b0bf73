//! Runs programs on an NVIDIA GPU, or on the simulator that stands in for one.
//!
//! Plans, memory and launches are the same for both. Only the [`Driver`] and the [`Kernels`] differ.

mod api;
mod context;
mod device;
pub mod exchange;
mod modules;
mod queue;
mod session;
#[cfg(feature = "cuda")]
mod simulator;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_ir::loops::Nest;
use anyshape_ir::{Gpu, Tensor, TensorError};
use smallvec::SmallVec;

use crate::image::{Machine, Place};
use crate::{Error, ErrorKind, Result};
pub use context::{best, require};
use device::Device;
use session::Lane;
pub use session::Session;

/// What the driver's calls give.
type Outcome<T = ()> = Result<T, TensorError>;

/// Bytes on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    address: u64,
    len: usize,
}

impl Span {
    fn part(self, range: std::ops::Range<usize>) -> Self {
        assert!(range.end <= self.len, "{range:?} is outside {self:?}");
        Self { address: self.address + range.start as u64, len: range.len() }
    }
}

/// One launch of one kernel.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Command {
    kernel: usize,
    blocks: u32,
    /// Two words. The first thread that fails sets them to `ticket` plus its code, and its detail.
    status: Span,
    ticket: u64,
    buffers: SmallVec<[Span; 8]>,
    /// How many of the last buffers hold nothing that it may read.
    fresh: usize,
    dims: SmallVec<[i64; 8]>,
}

/// A device's memory.
trait Driver: Send + Sync {
    /// `bytes` is not 0. The memory starts on a multiple of 256 bytes.
    fn allocate(&self, bytes: usize) -> Outcome<Span>;
    /// No stream may be using `memory`, which is all of an allocation.
    fn free(&self, memory: Span);
    /// No stream may be writing to `from`.
    fn download(&self, from: Span, to: &mut [u8]) -> Outcome;
    /// Waits for all its work, that of other libraries too.
    fn wait(&self) -> Outcome;
    /// Among the machine's GPUs. A simulator has none.
    fn number(&self) -> Option<usize>;
}

/// One program's code on a device.
trait Kernels: Send + Sync {
    fn stream(self: Arc<Self>) -> Outcome<Box<dyn Stream>>;
}

/// A queue of work, which is done in order.
trait Stream: Send {
    /// # Safety
    ///
    /// `from` must stay as it is until the next wait. The driver reads pinned memory only later.
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> Outcome;
    /// Waits too.
    fn download(&mut self, from: Span, to: &mut [u8]) -> Outcome;
    fn copy(&mut self, to: Span, from: Span) -> Outcome;
    fn launch(&mut self, commands: &[Command]) -> Outcome;
    /// Prepares to launch `commands` on this stream in one call.
    fn record(&mut self, commands: &[Command]) -> Outcome<Replay>;
    fn wait(&mut self) -> Outcome;
}

type Replay = Box<dyn FnMut() -> Outcome + Send>;

/// The lanes of a program's calls that have ended. There are as many as have run at once.
type Lanes = Mutex<Vec<Lane>>;

/// A program on a device, and what its calls keep there.
pub struct Accelerator {
    lanes: Arc<Lanes>,
    kernels: Arc<dyn Kernels>,
    device: Arc<Device>,
}

/// Whether NVIDIA's driver is installed. Asking does not initialise CUDA.
pub fn has_driver() -> bool {
    api::open().is_ok()
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("cannot use a GPU: {why}"))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Accelerator {
    /// Loads the code of `machine` on the device with this number.
    ///
    /// # Safety
    ///
    /// It must be as the compiler made it for `gpu`.
    pub unsafe fn load(machine: &Machine, gpu: Gpu, number: usize) -> Result<Self> {
        require(number, gpu)?;
        let (context, device) = context::open(number)?;
        // SAFETY: as the caller promises.
        let modules =
            device.making_room(|| unsafe { modules::Modules::load(&context, machine, gpu) })?;
        Ok(Self::new(Arc::new(modules), device))
    }

    /// Has the simulator run `nests`.
    #[cfg(feature = "cuda")]
    pub fn simulate(nests: &[Nest], gpu: Gpu) -> Result<Self> {
        let simulator = Arc::new(simulator::Simulator::new(nests.to_vec(), gpu));
        Ok(Self::new(simulator.clone(), Arc::new(Device::new(simulator))))
    }

    #[cfg(not(feature = "cuda"))]
    pub fn simulate(_: &[Nest], _: Gpu) -> Result<Self> {
        Err(unavailable(api::NOT_BUILT))
    }

    fn new(kernels: Arc<dyn Kernels>, device: Arc<Device>) -> Self {
        Self { lanes: device.add_lanes(), kernels, device }
    }

    fn lanes(&self) -> MutexGuard<'_, Vec<Lane>> {
        locked(&self.lanes)
    }

    /// Gives `work` a stream of its own, and waits for what it queues there.
    pub fn with_session<T, E: From<TensorError>>(
        &self,
        work: impl FnOnce(&mut Session<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = self.lanes().pop();
        let mut lane = idle.map_or_else(|| Lane::new(&self.device, &self.kernels), Ok)?;
        let mut session = Session::new(&self.device, &mut lane);
        let (result, ended) = (work(&mut session), session.end());
        // After an error its status may be set, so the next call starts afresh.
        let result = result.and_then(|value| Ok(ended.map(|()| value)?))?;
        self.lanes().push(lane);
        Ok(result)
    }

    /// Uploads the weights at these `places` of `block`, in one piece.
    pub fn upload(&self, block: &[u8], places: &[Place]) -> Result<Vec<Tensor>> {
        let start = places.iter().map(|at| at.range.start).min().unwrap_or(block.len());
        self.with_session(|session| {
            // SAFETY: the session waits before it ends.
            let memory = unsafe { session.upload(&block[start..]) }?;
            let tensor = |at: &Place| {
                Ok(memory.tensor(
                    at.dtype,
                    &at.shape,
                    at.range.start - start..at.range.end - start,
                )?)
            };
            places.iter().map(tensor).collect()
        })
    }

    /// The bytes that are kept for the next calls.
    pub fn kept(&self) -> usize {
        self.lanes().iter().map(Lane::workspace_bytes).sum::<usize>() + self.device.kept()
    }

    /// How often a graph was launched in place of its kernels.
    pub fn replays(&self) -> u64 {
        self.lanes().iter().map(Lane::replays).sum()
    }
}
