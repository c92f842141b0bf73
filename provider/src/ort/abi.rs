//! The tables of callbacks that a plugin provider fills in, which `ort-sys` lacks. Their layouts are
//! those of version 24 of ONNX Runtime's interface.

use std::ffi::{c_char, c_void};

use anyshape::Result;
use ort_sys::*;

use super::{Node, VERSION, check, receive};

/// A callback that a provider may leave out.
pub type Optional = Option<unsafe extern "C" fn()>;

/// `OrtEpFactory`.
#[repr(C)]
pub struct Factory {
    pub version: u32,
    pub name: extern "C" fn(*const Self) -> *const c_char,
    pub vendor: extern "C" fn(*const Self) -> *const c_char,
    pub supported_devices: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        &mut usize,
    ) -> OrtStatusPtr,
    pub create_provider: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut Provider,
    ) -> OrtStatusPtr,
    pub release_provider: unsafe extern "C" fn(*mut Self, *mut Provider),
    pub vendor_id: extern "C" fn(*const Self) -> u32,
    pub provider_version: extern "C" fn(*const Self) -> *const c_char,
    pub validate_compatibility: Optional,
    pub create_allocator: unsafe extern "C" fn(
        *mut Self,
        *const OrtMemoryInfo,
        *const OrtKeyValuePairs,
        *mut *mut c_void,
    ) -> OrtStatusPtr,
    pub release_allocator: extern "C" fn(*mut Self, *mut c_void),
    pub create_data_transfer: unsafe extern "C" fn(*mut Self, *mut *mut c_void) -> OrtStatusPtr,
    pub is_stream_aware: extern "C" fn(*const Self) -> bool,
    /// For streams, incompatible devices, external resources and custom operators.
    pub rest: [Optional; 5],
}

/// `OrtEp`.
#[repr(C)]
pub struct Provider {
    pub version: u32,
    pub name: extern "C" fn(*const Self) -> *const c_char,
    pub capability: unsafe extern "C" fn(*mut Self, *const OrtGraph, Claims) -> OrtStatusPtr,
    pub compile: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut NodeCompute,
        *mut *mut OrtNode,
    ) -> OrtStatusPtr,
    pub release_computes: unsafe extern "C" fn(*mut Self, *const *mut NodeCompute, usize),
    /// For data layouts and dynamic options.
    pub layouts: [Optional; 3],
    pub on_run_start: unsafe extern "C" fn(*mut Self, *const OrtRunOptions) -> OrtStatusPtr,
    pub on_run_end: extern "C" fn(*mut Self, *const OrtRunOptions, bool) -> OrtStatusPtr,
    /// For allocators, streams, compatibility, kernel registries and concurrency.
    pub rest: [Optional; 5],
}

/// `OrtNodeComputeInfo`.
#[repr(C)]
pub struct NodeCompute {
    pub version: u32,
    pub create_state: extern "C" fn(*mut Self, *mut c_void, *mut *mut c_void) -> OrtStatusPtr,
    pub compute:
        unsafe extern "C" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
    pub release_state: extern "C" fn(*mut Self, *mut c_void),
}

/// `OrtNodeFusionOptions`.
#[repr(C)]
struct FusionOptions {
    version: u32,
    drop_constant_initializers: bool,
}

/// The start of `OrtEpApi`.
#[repr(C)]
struct ProviderApi {
    create_device: unsafe extern "C" fn(
        *mut Factory,
        *const OrtHardwareDevice,
        *const OrtKeyValuePairs,
        *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice,
    ) -> OrtStatusPtr,
    release_device: Optional,
    add_nodes_to_fuse: unsafe extern "C" fn(
        *mut c_void,
        *const *const OrtNode,
        usize,
        &FusionOptions,
    ) -> OrtStatusPtr,
}

fn provider_api() -> &'static ProviderApi {
    let table = invoke!(GetEpApi());
    // SAFETY: the table is static, and starts with these entries in every version since 23.
    unsafe { &*table.cast() }
}

/// Makes the entry that `GetEpDevices` lists for `factory` on `hardware`.
///
/// # Safety
///
/// Both must be what ONNX Runtime passed to [`Factory::supported_devices`].
pub unsafe fn create_device(
    factory: *mut Factory,
    hardware: *const OrtHardwareDevice,
) -> Result<*mut OrtEpDevice> {
    let none = std::ptr::null();
    // SAFETY: the caller vouches for the objects, and the metadata and options may be null.
    receive(|out| unsafe { (provider_api().create_device)(factory, hardware, none, none, out) })
}

/// `OrtEpGraphSupportInfo`, which collects the partitions that a provider claims. Only ONNX Runtime
/// makes one.
#[repr(transparent)]
pub struct Claims(*mut c_void);

impl Claims {
    /// Claims a convex set of nodes as one partition. ONNX Runtime may then free their weights.
    pub fn fuse<'g>(&self, nodes: impl Iterator<Item = Node<'g>>) -> Result<()> {
        let nodes: Vec<_> = nodes.map(|node| node.0).collect();
        let options = FusionOptions { version: VERSION, drop_constant_initializers: true };
        let add = provider_api().add_nodes_to_fuse;
        // SAFETY: the nodes are alive, and `self` is the argument of the running callback.
        check(unsafe { add(self.0, nodes.as_ptr(), nodes.len(), &options) })
    }
}
