//! The functions of the CUDA driver API that the runtime calls, as `cuda.h` declares them.
//!
//! A call that the real driver would refuse aborts the process. Work is done when it is queued, so
//! a kernel's fault is the result of its launch, and `cuGetErrorString` describes it.

mod launch;

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};

use crate::machine::{SETTINGS, machine};

type Status = i32;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const NO_BINARY_FOR_GPU: Status = 209;
const INVALID_PTX: Status = 218;
const NOT_FOUND: Status = 500;
const LAUNCH_FAILED: Status = 719;
const UNHEARD_OF: Status = 12345;

const RELAXED_CAPTURE: i32 = 2;
/// A context or a stream. Neither has any state here.
type Handle = usize;
const HANDLE: Handle = 0x100;

thread_local! {
    static PUSHED_CONTEXTS: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
    static LAST_FAULT: RefCell<CString> = RefCell::default();
}

fn fail(status: Status, why: String) -> Status {
    LAST_FAULT.set(CString::new(why).unwrap_or_default());
    status
}

/// Checks a call that needs a context, and counts the handles that it creates or destroys.
fn in_context(created: i64) -> Status {
    assert!(PUSHED_CONTEXTS.get() > 0, "no context is current");
    assert_eq!(CAPTURE_MODE.get(), RELAXED_CAPTURE, "this could spoil another thread's capture");
    machine().live += created;
    SUCCESS
}

fn answer<T>(out: &mut T, value: T) -> Status {
    *out = value;
    SUCCESS
}

/// Not the driver's: it tells tests whether `cuInit` was called.
#[unsafe(no_mangle)]
extern "C" fn has_started() -> i32 {
    machine().has_started.into()
}

/// Not the driver's: it lets tests measure work without timing it.
#[unsafe(no_mangle)]
extern "C" fn executed_instructions() -> u64 {
    machine().instructions
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: &mut i32) -> Status {
    answer(out, SETTINGS.version)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, out: &mut *const c_char) -> Status {
    match status {
        UNHEARD_OF => INVALID_VALUE,
        INVALID_PTX | LAUNCH_FAILED => answer(out, LAST_FAULT.with_borrow(Clone::clone).into_raw()),
        _ => answer(out, c"an error".as_ptr()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    assert_eq!(flags, 0);
    machine().has_started = true;
    match SETTINGS.devices {
        ..0 => UNHEARD_OF,
        0 => NO_DEVICE,
        1.. => SUCCESS,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: &mut i32) -> Status {
    assert!(machine().has_started);
    answer(out, SETTINGS.devices)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: &mut i32, number: i32) -> Status {
    assert!(machine().has_started && number < SETTINGS.devices);
    answer(out, number)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: &mut i32, attribute: i32, _device: i32) -> Status {
    const MAJOR_CAPABILITY: i32 = 75;
    const MINOR_CAPABILITY: i32 = 76;
    match attribute {
        MAJOR_CAPABILITY => answer(out, SETTINGS.capability),
        MINOR_CAPABILITY => answer(out, 0),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: &mut Handle, device: i32) -> Status {
    let mut machine = machine();
    machine.live += 1;
    machine.device = device;
    answer(out, HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(_device: i32) -> Status {
    machine().live -= 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    let mut machine = machine();
    assert!(context == HANDLE && machine.live > 0);
    machine.live += 1;
    PUSHED_CONTEXTS.set(PUSHED_CONTEXTS.get() + 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: &mut Handle) -> Status {
    machine().live -= 1;
    PUSHED_CONTEXTS.set(PUSHED_CONTEXTS.get().checked_sub(1).expect("no context is current"));
    answer(out, HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    in_context(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut i32) -> Status {
    let before = CAPTURE_MODE.replace(*mode);
    machine().live += i64::from(*mode - before);
    answer(mode, before)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: &mut Handle, flags: u32) -> Status {
    assert_eq!(flags, 1, "a blocking stream would wait for other libraries");
    *out = HANDLE;
    in_context(1)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(_stream: Handle) -> Status {
    in_context(-1)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(_stream: Handle) -> Status {
    in_context(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: &mut u64, len: usize) -> Status {
    assert!(len > 0);
    if len > SETTINGS.memory.saturating_sub(machine().memory.used) {
        return OUT_OF_MEMORY;
    }
    *out = machine().memory.allocate(len);
    in_context(1)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    machine().memory.free(address);
    in_context(-1)
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: &mut i32, attribute: i32, address: u64) -> Status {
    const DEVICE_ORDINAL: i32 = 9;
    let mut machine = machine();
    match machine.memory.find(address, 1) {
        Some(_) if attribute == DEVICE_ORDINAL => answer(out, machine.device),
        _ => INVALID_VALUE,
    }
}

fn on_device(address: u64, len: usize) -> *mut u8 {
    machine().memory.find(address, len).expect("a copy leaves its allocation").as_mut_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    len: usize,
    _: Handle,
) -> Status {
    // SAFETY: the API requires `len` bytes at `from`, and `on_device` checks those at `to`.
    unsafe { on_device(to, len).copy_from(from, len) };
    in_context(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, _: Handle) -> Status {
    // SAFETY: the API requires `len` bytes at `to`, and `on_device` checks those at `from`.
    unsafe { to.copy_from(on_device(from, len), len) };
    in_context(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: Handle) -> Status {
    // SAFETY: the API requires `len` bytes at `from`, and device addresses are the host's.
    unsafe { cuMemcpyHtoDAsync_v2(to, from as *const u8, len, stream) }
}
