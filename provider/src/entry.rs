//! The functions that ONNX Runtime calls. Each unwraps its arguments, and passes them on.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyshape::Result;
use ort_sys::*;

use crate::NAME;
use crate::kernel::Kernel;
use crate::ort::{
    self, Graph, KernelContext, Logger, Node, RunOptions, SessionOptions, abi, status,
};
use crate::provider::Provider;

/// A table of callbacks with our state behind it. ONNX Runtime holds a pointer to the table.
#[repr(C)]
struct Object<Table, State> {
    table: Table,
    state: State,
}

impl<Table, State> Object<Table, State> {
    fn leak(table: Table, state: State) -> *mut Table {
        Box::into_raw(Box::new(Self { table, state })).cast()
    }

    /// # Safety
    ///
    /// `table` must come from [`Self::leak`], and not be released during `'a`.
    unsafe fn state<'a>(table: *mut Table) -> &'a State {
        // SAFETY: the caller ensures that it points to a live `Self`.
        unsafe { &(*table.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// `table` must be null or come from [`Self::leak`], and must not be used again.
    unsafe fn release(table: *mut Table) {
        if !table.is_null() {
            // SAFETY: the caller gives up a pointer that `Box::into_raw` made.
            let object = unsafe { Box::from_raw(table.cast::<Self>()) };
            let _ = ort::contained(move || {
                drop(object);
                Ok(())
            });
        }
    }
}

type ProviderObject = Object<abi::Provider, Mutex<Provider>>;
type KernelObject = Object<abi::NodeCompute, Kernel>;

static FACTORY: abi::Factory = abi::Factory {
    version: ort::VERSION,
    name,
    vendor,
    supported_devices,
    create_provider,
    release_provider,
    vendor_id,
    provider_version,
    validate_compatibility: None,
    create_allocator,
    release_allocator: release_nothing,
    create_data_transfer,
    is_stream_aware,
    rest: [None; 5],
};

/// The entry point of a plugin library.
///
/// # Safety
///
/// `factories` must have room for `room` pointers.
#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: &OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *const abi::Factory,
    room: usize,
    count: &mut usize,
) -> OrtStatusPtr {
    let outcome = ort::connect(base);
    *count = usize::from(outcome.0.is_null() && room > 0);
    if *count > 0 {
        // Our workers never end, so the library must stay after ONNX Runtime closes it.
        anyshape_core::os::stay_loaded();
        // SAFETY: there is room for one.
        unsafe { factories.write(&FACTORY) };
    }
    outcome
}

#[unsafe(no_mangle)]
extern "C" fn ReleaseEpFactory(_: *mut abi::Factory) -> OrtStatusPtr {
    OrtStatusPtr::default()
}

extern "C" fn name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn vendor(_: *const abi::Factory) -> *const c_char {
    c"anyshape".as_ptr()
}

/// We have no PCI vendor number.
extern "C" fn vendor_id(_: *const abi::Factory) -> u32 {
    0
}

extern "C" fn provider_version(_: *const abi::Factory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "C" fn is_stream_aware(_: *const abi::Factory) -> bool {
    false
}

extern "C" fn release_nothing<T>(_: *mut T, _: *mut c_void) {}

/// Gives none, so that tensors stay in ONNX Runtime's own memory on the host.
unsafe extern "C" fn create_allocator(
    factory: *mut abi::Factory,
    _: *const OrtMemoryInfo,
    _: *const OrtKeyValuePairs,
    out: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `out` is valid for a write.
    unsafe { create_data_transfer(factory, out) }
}

unsafe extern "C" fn create_data_transfer(
    _: *mut abi::Factory,
    out: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime passes a place for the result.
    unsafe { out.write(null_mut()) };
    OrtStatusPtr::default()
}

unsafe extern "C" fn supported_devices(
    factory: *mut abi::Factory,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: &mut usize,
) -> OrtStatusPtr {
    *count = 0;
    // SAFETY: ONNX Runtime passes `hardware_count` live devices, and room for `room` results.
    status(|| unsafe {
        let cpu = ort::slice(hardware, hardware_count).iter().find(|&&it| ort::is_cpu(it));
        if let Some(&cpu) = cpu.filter(|_| room > 0) {
            devices.write(abi::create_device(factory, cpu)?);
            *count = 1;
        }
        Ok(())
    })
}

unsafe extern "C" fn create_provider(
    _: *mut abi::Factory,
    _: *const *const OrtHardwareDevice,
    _: *const *const OrtKeyValuePairs,
    _: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    out: *mut *mut abi::Provider,
) -> OrtStatusPtr {
    let table = abi::Provider {
        version: ort::VERSION,
        name,
        capability,
        compile,
        release_computes,
        layouts: [None; 3],
        on_run_start,
        on_run_end,
        rest: [None; 5],
    };
    // SAFETY: the options live for this call, and the logger for as long as the session is made,
    // which is when we use it. `out` is valid for a write.
    status(|| unsafe {
        let provider = Provider::new(&SessionOptions::read(options)?, Logger::new(logger))?;
        out.write(ProviderObject::leak(table, provider.into()));
        Ok(())
    })
}

unsafe extern "C" fn release_provider(_: *mut abi::Factory, provider: *mut abi::Provider) {
    // SAFETY: it came from `create_provider`, and its session is ending.
    unsafe { ProviderObject::release(provider) }
}

/// # Safety
///
/// `table` must come from `create_provider`, and not be released during `'a`.
unsafe fn provider<'a>(table: *mut abi::Provider) -> MutexGuard<'a, Provider> {
    // SAFETY: the caller ensures it.
    unsafe { ProviderObject::state(table) }.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn capability(
    this: *mut abi::Provider,
    graph: *const OrtGraph,
    claims: abi::Claims,
) -> OrtStatusPtr {
    // SAFETY: the provider and the graph live for this call.
    status(|| unsafe { provider(this).claim(Graph::new(graph), &claims) })
}

unsafe extern "C" fn compile(
    this: *mut abi::Provider,
    _: *const *const OrtGraph,
    fused: *const *const OrtNode,
    count: usize,
    computes: *mut *mut abi::NodeCompute,
    context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: each array has `count` items, and the provider and the nodes live for this call.
    status(|| unsafe {
        let (mut provider, fused) = (provider(this), ort::slice(fused, count));
        let made = fused.iter().map(|&node| provider.kernel(Node::new(node)));
        for (n, (kernel, node)) in made.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            let table = abi::NodeCompute {
                version: ort::VERSION,
                create_state,
                compute,
                release_state: release_nothing,
            };
            computes.add(n).write(KernelObject::leak(table, kernel));
            node.into_iter().for_each(|node| context_nodes.add(n).write(node.into_raw()));
        }
        Ok(())
    })
}

unsafe extern "C" fn release_computes(
    _: *mut abi::Provider,
    computes: *const *mut abi::NodeCompute,
    count: usize,
) {
    // SAFETY: there are `count` of them, each from `compile`, and their session is ending.
    unsafe { ort::slice(computes, count).iter().for_each(|&it| KernelObject::release(it)) }
}

unsafe extern "C" fn on_run_start(
    _: *mut abi::Provider,
    options: *const OrtRunOptions,
) -> OrtStatusPtr {
    // SAFETY: the options live until the run ends, when this thread calls `on_run_end`.
    unsafe { RunOptions::enter(options) };
    OrtStatusPtr::default()
}

extern "C" fn on_run_end(_: *mut abi::Provider, _: *const OrtRunOptions, _: bool) -> OrtStatusPtr {
    RunOptions::leave();
    OrtStatusPtr::default()
}

/// A kernel has no state beyond its [`Object`].
extern "C" fn create_state(
    _: *mut abi::NodeCompute,
    _: *mut c_void,
    _: *mut *mut c_void,
) -> OrtStatusPtr {
    OrtStatusPtr::default()
}

unsafe extern "C" fn compute(
    this: *mut abi::NodeCompute,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: `this` came from `compile`, and it and the context live for this call.
    status(|| unsafe { KernelObject::state(this).run(&KernelContext::new(context)) })
}
