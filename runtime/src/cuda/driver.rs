//! NVIDIA's driver, opened at run time through cudarc. It turns the PTX into machine code.
//!
//! The device is the first that `CUDA_VISIBLE_DEVICES` leaves. Its primary context is the one that
//! other libraries in the process use too.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use anyshape_ir::loops::{Block, kernel_symbol};
use anyshape_ir::{Gpu, TensorError};
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use smallvec::SmallVec;

use super::{Command, Driver, Outcome, Replay, Span, Stream, unavailable};
use crate::image::Machine;
use crate::{Error, Result};

/// CUDA 12.1, whose PTX the kernels are in.
const OLDEST_DRIVER: i32 = 12_010;

/// The primary context of the device.
struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

pub struct Cuda {
    context: Context,
    module: sys::CUmodule,
    kernels: Vec<(sys::CUfunction, Block)>,
}

// SAFETY: the driver's calls on contexts, modules and functions may come from any thread.
unsafe impl Send for Cuda {}
// SAFETY: likewise.
unsafe impl Sync for Cuda {}

struct Queue {
    cuda: Arc<Cuda>,
    handle: sys::CUstream,
}

// SAFETY: so may those on streams.
unsafe impl Send for Queue {}
// SAFETY: likewise.
unsafe impl Sync for Queue {}

struct Graph {
    queue: Arc<Queue>,
    handle: sys::CUgraphExec,
}

// SAFETY: a graph may be used by one thread at a time.
unsafe impl Send for Graph {}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    format!("{text} ({:?})", error.0)
}

fn failed(error: DriverError) -> TensorError {
    TensorError::Device(describe(error))
}

/// The device, and the newest architecture whose code it runs.
fn find() -> Result<(sys::CUdevice, Gpu)> {
    // SAFETY: this only opens the driver's library. Without it, cudarc's other functions panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(unavailable("NVIDIA's driver (libcuda.so) was not found"));
    }
    let (mut version, refused) = (0, |error| unavailable(describe(error)));
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(refused)?;
    if version < OLDEST_DRIVER {
        let [found, needed] =
            [version, OLDEST_DRIVER].map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
        return Err(unavailable(format!(
            "the driver is too old: it has CUDA {found}, and {needed} is needed"
        )));
    }
    let device = match result::init().and_then(|()| result::device::get(0)) {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE)) => {
            return Err(unavailable("the driver finds no device"));
        }
        other => other.map_err(refused)?,
    };
    let attribute = Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    // SAFETY: the driver gave this device.
    let major = unsafe { result::device::get_attribute(device, attribute) }.map_err(refused)?;
    let newest = Gpu::ALL.iter().rfind(|gpu| gpu.major() <= major).ok_or_else(|| {
        unavailable(format!("the device has compute capability {major}.x, and 8.0 is needed"))
    })?;
    Ok((device, *newest))
}

pub fn probe() -> Result<Gpu> {
    find().map(|(_, gpu)| gpu)
}

impl Context {
    /// Runs `calls` with the context current, and leaves the thread as it was.
    fn enter<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { sys::cuCtxPushCurrent_v2(self.handle) }.result()?;
        let outcome = calls();
        // SAFETY: it was pushed above.
        let popped = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }.result();
        outcome.and_then(|value| popped.map(|()| value))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once. As in the other drops, there is nowhere to report a failure.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

impl Cuda {
    /// # Safety
    ///
    /// `machine` must be as the compiler made it.
    pub unsafe fn load(machine: &Machine) -> Result<Self> {
        let (device, _) = find()?;
        // SAFETY: the driver gave this device.
        let handle = unsafe { result::primary_ctx::retain(device) };
        let context =
            Context { device, handle: handle.map_err(|error| unavailable(describe(error)))? };
        let ptx = CString::new(machine.objects.concat()).map_err(Error::bug)?;
        let refused =
            |error| unavailable(format!("the driver refuses the code: {}", describe(error)));
        // SAFETY: the text ends with a zero.
        let module = context.enter(|| unsafe { result::module::load_data(ptx.as_ptr().cast()) });
        let mut cuda = Self { module: module.map_err(refused)?, context, kernels: Vec::new() };
        let kernel = |(number, block): (usize, &Block)| {
            let name = CString::new(kernel_symbol(number)).expect("a symbol has no zero");
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the module is loaded, and the function comes from it.
            unsafe {
                let function = result::module::get_function(cuda.module, name)?;
                result::function::set_function_attribute(
                    function,
                    limit,
                    block.shared_bytes as i32,
                )?;
                Ok((function, *block))
            }
        };
        let kernels =
            cuda.context.enter(|| machine.blocks.iter().enumerate().map(kernel).collect());
        cuda.kernels = kernels.map_err(refused)?;
        Ok(cuda)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: every stream and graph keeps `self` alive, so none is left.
        let _ = self.context.enter(|| unsafe { result::module::unload(self.module) });
    }
}

impl Driver for Cuda {
    fn allocate(&self, len: usize) -> Outcome<Span> {
        // SAFETY: the memory is only reached through the driver.
        match self.context.enter(|| unsafe { result::malloc_sync(len) }) {
            Ok(address) => Ok(Span { address, len }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(TensorError::DeviceMemory(len))
            }
            Err(error) => Err(failed(error)),
        }
    }

    fn free(&self, memory: Span) {
        // SAFETY: a `Memory` frees its own allocation, once.
        let _ = self.context.enter(|| unsafe { result::free_sync(memory.address) });
    }

    fn download(&self, from: Span, to: &mut [u8]) -> Outcome {
        let to = &mut to[..from.len];
        // SAFETY: both have this length.
        self.context.enter(|| unsafe { result::memcpy_dtoh_sync(to, from.address) }).map_err(failed)
    }

    fn stream(self: Arc<Self>) -> Outcome<Box<dyn Stream>> {
        let handle =
            self.context.enter(|| result::stream::create(result::stream::StreamKind::NonBlocking));
        Ok(Box::new(Arc::new(Queue { handle: handle.map_err(failed)?, cuda: self })))
    }

    fn is_real(&self) -> bool {
        true
    }
}

impl Queue {
    fn enter<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Outcome<T> {
        self.cuda.context.enter(calls).map_err(failed)
    }

    /// The context must be current.
    fn submit(&self, commands: &[Command]) -> Result<(), DriverError> {
        commands.iter().try_for_each(
            |Command { kernel, blocks, status, ticket, buffers, dims, .. }| {
                let (function, Block { threads, shared_bytes }) = self.cuda.kernels[*kernel];
                let words = [&status.address, ticket]
                    .into_iter()
                    .chain(buffers.iter().map(|span| &span.address));
                let words = words.map(|word| std::ptr::from_ref(word).cast::<c_void>());
                let sizes = dims.iter().map(|dim| std::ptr::from_ref(dim).cast());
                let mut parameters: SmallVec<[_; 24]> =
                    words.chain(sizes).map(<*const _>::cast_mut).collect();
                let (grid, block) = ((*blocks, 1, 1), (threads, 1, 1));
                // SAFETY: `load` was promised that the steps describe the kernels, and the plan gave each
                // buffer the size that they state. The driver copies the parameters before it returns.
                unsafe {
                    result::launch_kernel(
                        function,
                        grid,
                        block,
                        shared_bytes,
                        self.handle,
                        &mut parameters,
                    )
                }
            },
        )
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: it was created once. The driver lets queued work finish.
        let _ = self.enter(|| unsafe { result::stream::destroy(self.handle) });
    }
}

impl Stream for Arc<Queue> {
    fn upload(&mut self, to: Span, from: &[u8]) -> Outcome {
        // SAFETY: both have this length. Tensors are in pageable memory, which the driver has
        // copied by the time it returns.
        self.enter(|| unsafe {
            result::memcpy_htod_async(to.address, &from[..to.len], self.handle)
        })
    }

    fn copy(&mut self, to: Span, from: Span) -> Outcome {
        let len = to.len.min(from.len);
        // SAFETY: both are that long.
        self.enter(|| unsafe {
            result::memcpy_dtod_async(to.address, from.address, len, self.handle)
        })
    }

    fn launch(&mut self, commands: &[Command]) -> Outcome {
        if commands.is_empty() { Ok(()) } else { self.enter(|| self.submit(commands)) }
    }

    fn record(&mut self, commands: &[Command]) -> Outcome<Replay> {
        // Other threads may go on allocating meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live, and the capture ends whatever happens within it.
        let handle = self.enter(|| unsafe {
            result::stream::begin_capture(self.handle, mode)?;
            let (submitted, mut handle) = (self.submit(commands), null_mut());
            let graph = result::stream::end_capture(self.handle)?;
            let made = submitted
                .and_then(|()| sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0).result());
            made.and(result::graph::destroy(graph)).map(|()| handle)
        })?;
        let graph = Graph { queue: self.clone(), handle };
        Ok(Box::new(move || graph.launch()))
    }

    fn wait(&mut self) -> Outcome {
        // SAFETY: the stream is live.
        self.enter(|| unsafe { result::stream::synchronize(self.handle) })
    }
}

impl Graph {
    fn launch(&self) -> Outcome {
        // SAFETY: as for the commands that it was recorded from, which equal those of this call.
        self.queue.enter(|| unsafe { result::graph::launch(self.handle, self.queue.handle) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it was made once. The driver lets a launch of it finish.
        let _ = self.queue.enter(|| unsafe { result::graph::exec_destroy(self.handle) });
    }
}
