//! What the runtime needs of a GPU. NVIDIA's driver implements these traits, and so does the simulator.

use std::any::Any;
use std::sync::Arc;

use anyshape_core::TensorError;
use smallvec::SmallVec;

/// What the driver's calls give.
pub type DriverResult<T = ()> = Result<T, TensorError>;

/// Bytes on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// Its first byte.
    pub address: u64,
    /// Its size in bytes.
    pub len: usize,
}

impl Span {
    pub(crate) fn part(self, range: std::ops::Range<usize>) -> Self {
        assert!(range.end <= self.len, "{range:?} is outside {self:?}");
        Self { address: self.address + range.start as u64, len: range.len() }
    }
}

/// One launch of one kernel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Command {
    /// The kernel's number in the program.
    pub kernel: usize,
    /// The size of the grid.
    pub blocks: u32,
    /// Two words. The first thread that fails sets them to `ticket` plus its code, and its detail.
    pub status: Span,
    /// Tells this launch from the others that share `status`.
    pub ticket: u64,
    /// The inputs, the output and the scratch buffers.
    pub buffers: SmallVec<[Span; 8]>,
    /// How many of the last buffers hold nothing that it may read.
    pub fresh: usize,
    /// The sizes that the kernel is given.
    pub dims: SmallVec<[i64; 8]>,
}

/// A device's memory.
pub trait Driver: Send + Sync {
    /// `bytes` is not 0. The memory starts on a multiple of 256 bytes.
    fn allocate(&self, bytes: usize) -> DriverResult<Span>;
    /// No stream may be using `memory`, which is all of an allocation.
    fn free(&self, memory: Span);
    /// No stream may be writing to `from`.
    fn download(&self, from: Span, to: &mut [u8]) -> DriverResult;
    /// Waits for all its work, that of other libraries too.
    fn wait(&self) -> DriverResult;
    /// Among the machine's GPUs. A simulator has none.
    fn number(&self) -> Option<usize>;
}

/// One program's code on a device.
pub trait Kernels: Send + Sync {
    /// A new stream that can launch these kernels.
    fn stream(self: Arc<Self>) -> DriverResult<Box<dyn Stream>>;
}

/// A queue of work, which is done in order.
pub trait Stream: Send {
    /// Queues a copy from the host.
    ///
    /// # Safety
    ///
    /// `from` must stay as it is until the next wait. The driver reads pinned memory only later.
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> DriverResult;
    /// Waits too.
    fn download(&mut self, from: Span, to: &mut [u8]) -> DriverResult;
    /// Queues a copy within the device.
    fn copy(&mut self, to: Span, from: Span) -> DriverResult;
    /// Queues each of `commands`.
    fn launch(&mut self, commands: &[Command]) -> DriverResult;
    /// Prepares to launch `commands` on this stream in one call.
    fn record(&mut self, commands: &[Command]) -> DriverResult<Replay>;
    /// Blocks until all queued work is done.
    fn wait(&mut self) -> DriverResult;
}

/// Launches the commands that [`Stream::record`] was given.
pub type Replay = Box<dyn FnMut() -> DriverResult + Send>;

/// A program's kernels for a device that is implemented outside the runtime.
pub trait VirtualGpu: Any + Send + Sync {
    /// A new device with the kernels loaded on it.
    fn open(&self) -> (Arc<dyn Kernels>, Arc<dyn Driver>);
}
