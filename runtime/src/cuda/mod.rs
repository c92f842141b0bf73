//! Runs programs on an NVIDIA GPU, or on the simulator that stands in for one.
//!
//! Plans, memory and launches are the same for both. Only the [`Driver`] differs.

mod device;
#[cfg(feature = "cuda")]
mod driver;
mod session;
#[cfg(feature = "cuda")]
mod simulator;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_ir::loops::Nest;
use anyshape_ir::{Gpu, Tensor, TensorError};
use smallvec::SmallVec;

use crate::image::{Machine, Weights};
use crate::{Error, ErrorKind, Result};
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

/// A device with one program's kernels.
trait Driver: Send + Sync {
    /// `bytes` is not 0. The memory starts on a multiple of 256 bytes.
    fn allocate(&self, bytes: usize) -> Outcome<Span>;
    /// No stream may be using `memory`, which is all of an allocation.
    fn free(&self, memory: Span);
    /// No stream may be writing to `from`.
    fn download(&self, from: Span, to: &mut [u8]) -> Outcome;
    fn stream(self: Arc<Self>) -> Outcome<Box<dyn Stream>>;
    /// Whether its memory is the process's one GPU's, and so can be given to other programs.
    fn is_real(&self) -> bool;
}

/// A queue of work, which is done in order.
trait Stream: Send {
    /// Has read `from` when it returns.
    fn upload(&mut self, to: Span, from: &[u8]) -> Outcome;
    fn copy(&mut self, to: Span, from: Span) -> Outcome;
    fn launch(&mut self, commands: &[Command]) -> Outcome;
    /// Prepares to launch `commands` on this stream in one call.
    fn record(&mut self, commands: &[Command]) -> Outcome<Replay>;
    fn wait(&mut self) -> Outcome;
}

type Replay = Box<dyn FnMut() -> Outcome + Send>;

/// A device, and what calls keep on it.
pub struct Accelerator {
    device: Arc<Device>,
    /// Of calls that have ended. There are as many as have run at once.
    lanes: Mutex<Vec<Lane>>,
}

/// The newest architecture whose code this machine's GPU runs.
pub fn host_gpu() -> Result<Gpu> {
    #[cfg(feature = "cuda")]
    return driver::probe();
    #[cfg(not(feature = "cuda"))]
    Err(not_built())
}

#[cfg(not(feature = "cuda"))]
fn not_built() -> Error {
    unavailable("anyshape-runtime was built without its `cuda` feature")
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("cannot use a GPU: {why}"))
}

impl Accelerator {
    /// Loads the PTX of `machine`, or has the simulator run `nests` in its place.
    ///
    /// # Safety
    ///
    /// The kernels must be as the compiler made them.
    #[cfg(feature = "cuda")]
    pub unsafe fn open(machine: &Machine, nests: Option<&[Nest]>) -> Result<Self> {
        let driver: Arc<dyn Driver> = match nests {
            Some(nests) => Arc::new(simulator::Simulator::new(nests.to_vec())),
            // SAFETY: as the caller promises.
            None => Arc::new(unsafe { driver::Cuda::load(machine)? }),
        };
        Ok(Self { device: Arc::new(Device::new(driver)), lanes: Mutex::default() })
    }

    /// # Safety
    ///
    /// It only refuses.
    #[cfg(not(feature = "cuda"))]
    pub unsafe fn open(_: &Machine, _: Option<&[Nest]>) -> Result<Self> {
        Err(not_built())
    }

    fn lanes(&self) -> MutexGuard<'_, Vec<Lane>> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives `work` a stream of its own, and waits for what it queues there.
    pub fn with_session<T, E: From<TensorError>>(
        &self,
        work: impl FnOnce(&mut Session<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = self.lanes().pop();
        let mut lane = idle.map_or_else(|| Lane::new(&self.device), Ok)?;
        let mut session = Session::new(&self.device, &mut lane);
        let (result, ended) = (work(&mut session), session.end());
        // After an error its status may be set, so the next call starts afresh.
        let result = result.and_then(|value| Ok(ended.map(|()| value)?))?;
        self.lanes().push(lane);
        Ok(result)
    }

    /// Uploads every weight, as one block.
    pub fn upload(&self, weights: &Weights) -> Result<Vec<Tensor>> {
        self.with_session(|session| {
            let block = session.upload(weights.block.bytes())?;
            let places = weights.places.iter();
            places.map(|at| Ok(block.tensor(at.dtype, &at.shape, at.range.clone())?)).collect()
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
