//! Runs programs on an NVIDIA GPU, or on the simulator that stands in for one.
//!
//! Plans, memory and launches are the same for both. Only the [`Driver`] and the [`Kernels`] differ.

mod api;
mod context;
mod device;
pub mod driver;
pub mod exchange;
mod modules;
mod queue;
mod session;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_core::{Tensor, TensorError};
use anyshape_targets::Gpu;

use crate::image::{TargetCode, WeightEntry};
use crate::{Error, ErrorKind, Result};
pub use context::{best, require};
use device::Device;
pub use driver::Span;
use driver::{Command, Driver, DriverResult, Kernels, Replay, Stream, VirtualGpu};
pub use session::Session;
use session::StreamState;

/// A program's idle streams. There are as many as calls have run at once.
type StreamPool = Mutex<Vec<StreamState>>;

/// A program's kernels on a device, with the streams and workspaces that its calls reuse.
pub struct GpuProgram {
    streams: Arc<StreamPool>,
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

impl GpuProgram {
    /// Loads `code` on the GPU with this number.
    ///
    /// # Safety
    ///
    /// `code` must be the compiler's unchanged output for `gpu`.
    pub unsafe fn load(code: &TargetCode, gpu: Gpu, number: usize) -> Result<Self> {
        require(number, gpu)?;
        let (context, device) = context::open(number)?;
        // SAFETY: `Modules::load` has this function's own contract.
        let modules = device
            .retry_after_freeing(|| unsafe { modules::Modules::load(&context, code, gpu) })?;
        Ok(Self::new(Arc::new(modules), device))
    }

    /// Opens a simulated device in place of a real one.
    pub fn simulated(gpu: &dyn VirtualGpu) -> Self {
        let (kernels, driver) = gpu.open();
        Self::new(kernels, Arc::new(Device::new(driver)))
    }

    fn new(kernels: Arc<dyn Kernels>, device: Arc<Device>) -> Self {
        Self { streams: device.add_stream_pool(), kernels, device }
    }

    fn streams(&self) -> MutexGuard<'_, Vec<StreamState>> {
        locked(&self.streams)
    }

    /// Runs `work` with a stream that no other call uses, and waits for all that it queues.
    pub fn with_session<T, E: From<TensorError>>(
        &self,
        work: impl FnOnce(&mut Session<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let idle = self.streams().pop();
        let mut state = idle.map_or_else(|| StreamState::new(&self.device, &self.kernels), Ok)?;
        let mut session = Session::new(&self.device, &mut state);
        let (result, ended) = (work(&mut session), session.end());
        // After an error the status words may be set, so the stream is dropped and not reused.
        let result = result.and_then(|value| Ok(ended.map(|()| value)?))?;
        self.streams().push(state);
        Ok(result)
    }

    /// Uploads the weights that `entries` locate in `block`, in one copy, and returns their
    /// tensors.
    pub fn upload(&self, block: &[u8], entries: &[WeightEntry]) -> Result<Vec<Tensor>> {
        let start = entries.iter().map(|at| at.range.start).min().unwrap_or(block.len());
        self.with_session(|session| {
            // SAFETY: `block` must last until the next wait, and `with_session` waits before it
            // returns.
            let memory = unsafe { session.upload(&block[start..]) }?;
            let tensor = |at: &WeightEntry| {
                Ok(memory.tensor(
                    at.dtype,
                    &at.shape,
                    at.range.start - start..at.range.end - start,
                )?)
            };
            entries.iter().map(tensor).collect()
        })
    }

    /// The bytes of device memory that are kept for later calls.
    pub fn kept(&self) -> usize {
        self.streams().iter().map(StreamState::workspace_bytes).sum::<usize>() + self.device.kept()
    }

    /// How often a graph was launched in place of its kernels.
    pub fn replays(&self) -> u64 {
        self.streams().iter().map(StreamState::replays).sum()
    }
}
