//! Finds a GPU and uses it through its primary CUDA context, which other libraries share.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyshape_core::TensorError;
use anyshape_targets::{Gpu, GpuSpec};

use super::api::{self, Api, Handle, Status};
use super::device::Device;
use super::{Driver, DriverResult, Span, unavailable};
use crate::Result;

pub struct Context {
    pub api: &'static Api,
    number: usize,
    device: c_int,
    handle: Handle,
    /// The stream for downloads outside a call. The default stream would wait for other libraries'
    /// work.
    stream: Handle,
    /// The id of the process that opened the context. CUDA does not survive a fork.
    process: u32,
}

/// A GPU's handle and capability, with the driver's version.
struct GpuInfo {
    api: &'static Api,
    version: [i32; 2],
    device: c_int,
    capability: [i32; 2],
}

/// Initialises CUDA and queries a GPU. `number` counts the devices that `CUDA_VISIBLE_DEVICES`
/// leaves.
fn find(number: usize) -> Result<GpuInfo> {
    let ((api, version), mut count) = (api::open().map_err(unavailable)?, 0);
    // SAFETY: `cuInit` needs its flags to be 0, and the other call writes through a reference.
    match unsafe {
        (api.cuInit)(0).result().and_then(|()| (api.cuDeviceGetCount)(&mut count).result())
    } {
        Ok(()) | Err(Status::NO_DEVICE) if count == 0 => {
            return Err(unavailable("the driver finds no device"));
        }
        other => other.map_err(unavailable)?,
    }
    if number >= count as usize {
        return Err(unavailable(format!(
            "there is no device {number}; the driver finds {count}, counted from 0"
        )));
    }
    let (mut device, mut capability) = (0, [0; 2]);
    // SAFETY: CUDA is initialised, `number` is below the device count, and results go through
    // references.
    unsafe {
        (api.cuDeviceGet)(&mut device, number as c_int).result().map_err(unavailable)?;
        for (part, attribute) in capability.iter_mut().zip(api::CAPABILITY) {
            (api.cuDeviceGetAttribute)(part, attribute, device).result().map_err(unavailable)?;
        }
    }
    if !runs_on(Gpu::Sm80, capability) {
        let [major, minor] = capability;
        return Err(unavailable(format!(
            "the device has compute capability {major}.{minor}, and 8.0 is needed"
        )));
    }
    Ok(GpuInfo { api, version: *version, device, capability })
}

fn runs_on(gpu: Gpu, capability: [i32; 2]) -> bool {
    GpuSpec::of(gpu).capabilities.contains(&capability)
}

/// The newest architecture whose code the numbered GPU and its driver can run.
pub fn best(number: usize) -> Result<Gpu> {
    let GpuInfo { version, capability, .. } = find(number)?;
    let runs = |&&gpu: &&Gpu| runs_on(gpu, capability) && version >= GpuSpec::of(gpu).cuda_version;
    Ok(*Gpu::ALL.iter().rfind(runs).expect("the oldest was checked"))
}

/// Fails unless a device runs the code for `gpu`.
pub fn require(number: usize, gpu: Gpu) -> Result<()> {
    let GpuInfo { version, capability, .. } = find(number)?;
    if !runs_on(gpu, capability) {
        return Err(unavailable(format!(
            "the code is for cuda:{gpu}, but this GPU needs cuda:{}",
            best(number)?
        )));
    }
    if version < GpuSpec::of(gpu).cuda_version {
        return Err(unavailable(api::too_old(version, GpuSpec::of(gpu).cuda_version)));
    }
    Ok(())
}

/// Opens the numbered GPU, and returns its context and its allocator. All models share them.
pub fn open(number: usize) -> Result<(Arc<Context>, Arc<Device>)> {
    type Opened = (Weak<Context>, Weak<Device>);
    static OPEN: Mutex<BTreeMap<usize, Opened>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(both) =
        open.get(&number).and_then(|(context, device)| context.upgrade().zip(device.upgrade()))
    {
        return Ok(both);
    }
    let (GpuInfo { api, device, .. }, mut handle, mut stream) =
        (find(number)?, Handle::default(), Handle::default());
    // SAFETY: `device` came from `cuDeviceGet`, and the result goes through a reference.
    unsafe { (api.cuDevicePrimaryCtxRetain)(&mut handle, device) }
        .result()
        .map_err(TensorError::from)?;
    let mut context = Context { api, number, device, handle, stream, process: std::process::id() };
    // SAFETY: `call` makes the context current, and the result goes through a reference.
    context.call(|api| unsafe { (api.cuStreamCreate)(&mut stream, api::NON_BLOCKING) })?;
    context.stream = stream;
    let context = Arc::new(context);
    let device = Arc::new(Device::new(context.clone()));
    open.insert(number, (Arc::downgrade(&context), Arc::downgrade(&device)));
    Ok((context, device))
}

impl Context {
    /// Runs `calls` with this context current, and then restores the thread's CUDA state.
    pub fn enter<T>(&self, calls: impl FnOnce(&Api) -> Result<T, Status>) -> DriverResult<T> {
        if self.process != std::process::id() {
            return Err(Status::NOT_INITIALIZED.into());
        }
        // Without relaxed mode, an allocation or a wait would fail, and invalidate a graph that
        // another thread is capturing.
        let (api, mut mode) = (self.api, api::RELAXED_CAPTURE);
        // SAFETY: the handle is valid, since the context is retained while `self` lives. The push
        // and the change of mode are both undone before returning.
        unsafe {
            (api.cuCtxPushCurrent_v2)(self.handle).result()?;
            let outcome =
                (api.cuThreadExchangeStreamCaptureMode)(&mut mode).result().and_then(|()| {
                    let outcome = calls(api);
                    (api.cuThreadExchangeStreamCaptureMode)(&mut mode).result().and(outcome)
                });
            Ok((api.cuCtxPopCurrent_v2)(&mut Handle::default()).result().and(outcome)?)
        }
    }

    /// Makes one driver call within [`Context::enter`].
    pub fn call(&self, call: impl FnOnce(&Api) -> Status) -> DriverResult {
        self.enter(|api| call(api).result())
    }

    /// Copies from the device to the host on `stream`, and waits for the copy.
    pub fn download_on(&self, stream: Handle, from: Span, to: &mut [u8]) -> DriverResult {
        let to = &mut to[..from.len];
        // SAFETY: `to` must have room and stay borrowed until the copy ends. It was cut to
        // `from.len`, and the stream is synchronised before returning, even after an error.
        self.enter(|api| unsafe {
            let copied =
                (api.cuMemcpyDtoHAsync_v2)(to.as_mut_ptr(), from.address, from.len, stream);
            (api.cuStreamSynchronize)(stream).result().and(copied.result())
        })
    }

    /// Copies to the device on the default stream, and waits for the copy.
    ///
    /// # Safety
    ///
    /// `from` must be the address of `to.len` bytes, on the host or on any device. Nothing else may
    /// be using `to`.
    pub unsafe fn copy(&self, to: Span, from: u64) -> DriverResult {
        // SAFETY: the caller vouches for both ranges, and the copy has ended on return.
        self.enter(|api| unsafe {
            (api.cuMemcpyAsync)(to.address, from, to.len, api::LEGACY_STREAM).result()?;
            (api.cuStreamSynchronize)(api::LEGACY_STREAM).result()
        })
    }

    /// Waits for another library's stream, and returns whether `memory` is on this device.
    pub fn sync_and_check_device(&self, memory: Span, stream: Handle) -> DriverResult<bool> {
        let mut holder = -1;
        // SAFETY: the first call only looks the address up. `exchange::borrow`, the one caller,
        // requires a live stream.
        self.call(|api| unsafe {
            _ = (api.cuPointerGetAttribute)(&mut holder, api::POINTER_DEVICE, memory.address);
            (api.cuStreamSynchronize)(stream)
        })?;
        Ok(memory.len == 0 || holder == self.device)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `open` created the stream and retained the context once each, and nothing uses
        // them now. A failure is ignored, since `drop` cannot report it.
        unsafe {
            if self.stream != Handle::default() {
                _ = self.call(|api| (api.cuStreamDestroy_v2)(self.stream));
            }
            if self.process == std::process::id() {
                _ = (self.api.cuDevicePrimaryCtxRelease_v2)(self.device);
            }
        }
    }
}

impl Driver for Context {
    fn allocate(&self, len: usize) -> DriverResult<Span> {
        let mut address = 0;
        // SAFETY: `call` makes the context current, and the address goes through a reference.
        match self.call(|api| unsafe { (api.cuMemAlloc_v2)(&mut address, len) }) {
            Err(TensorError::DeviceMemory(_)) => Err(TensorError::DeviceMemory(len)),
            other => other.map(|()| Span { address, len }),
        }
    }

    fn free(&self, memory: Span) {
        // SAFETY: `cuMemFree` needs a live allocation. Only `Device` and `Memory` call this, once
        // for each allocation, when no stream uses it.
        _ = self.call(|api| unsafe { (api.cuMemFree_v2)(memory.address) });
    }

    fn download(&self, from: Span, to: &mut [u8]) -> DriverResult {
        self.download_on(self.stream, from, to)
    }

    fn wait(&self) -> DriverResult {
        // SAFETY: `cuCtxSynchronize` needs only a current context, which `call` provides.
        self.call(|api| unsafe { (api.cuCtxSynchronize)() })
    }

    fn number(&self) -> Option<usize> {
        Some(self.number)
    }
}
