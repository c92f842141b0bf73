//! The interface between the runtime and a GPU. The CUDA driver and the simulator both implement
//! it.

use std::any::Any;
use std::sync::Arc;

use anyshape_core::TensorError;
use smallvec::SmallVec;

/// The result of a call to the driver.
pub type DriverResult<T = ()> = Result<T, TensorError>;

/// A range of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// The address of its first byte.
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
    /// The number of thread blocks in the grid.
    pub blocks: u32,
    /// Two 64-bit words. The first thread that fails writes `ticket` plus its fault code to the
    /// first, and the fault's detail to the second.
    pub status: Span,
    /// Tells this launch from the others that share `status`.
    pub ticket: u64,
    /// The inputs, the output and the scratch buffers.
    pub buffers: SmallVec<[Span; 8]>,
    /// How many buffers, at the end of `buffers`, start uninitialised. The simulator checks their
    /// reads.
    pub fresh: usize,
    /// The sizes that the kernel is given.
    pub dims: SmallVec<[i64; 8]>,
}

/// A device's memory and synchronisation.
pub trait Driver: Send + Sync {
    /// Allocates `bytes`, which is not 0, aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> DriverResult<Span>;
    /// Frees a whole allocation, which no stream may be using.
    fn free(&self, memory: Span);
    /// Copies to the host and waits. No stream may be writing to `from`.
    fn download(&self, from: Span, to: &mut [u8]) -> DriverResult;
    /// Waits for all work on the device, including that of other libraries.
    fn wait(&self) -> DriverResult;
    /// The device's number among the machine's GPUs, or `None` for a simulator.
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
    /// `from` must stay valid and unchanged until the next wait, since the driver reads pinned
    /// memory asynchronously.
    unsafe fn upload(&mut self, to: Span, from: &[u8]) -> DriverResult;
    /// Waits for the queued work, and then copies to the host.
    fn download(&mut self, from: Span, to: &mut [u8]) -> DriverResult;
    /// Queues a copy within the device.
    fn copy(&mut self, to: Span, from: Span) -> DriverResult;
    /// Queues each of `commands`.
    fn launch(&mut self, commands: &[Command]) -> DriverResult;
    /// Records `commands` as a graph, which one call can launch on this stream.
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
