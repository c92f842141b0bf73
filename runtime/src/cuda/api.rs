//! Bindings to the CUDA driver API, which is opened at run time. They follow `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use anyshape_core::TensorError;
use anyshape_targets::{Gpu, GpuSpec};
use libloading::Library;

use crate::os::CUDA_DRIVER;

pub const NOT_BUILT: &str = "anyshape-runtime was built without its `cuda` feature";

/// A context, module, function, stream, graph or node.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// `CUresult`. It is not an enum, since a newer driver may return more values.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
#[must_use]
pub struct Status(c_int);

pub const CAPABILITY: [c_int; 2] = [75, 76];
pub const MAX_SHARED_BYTES: c_int = 8;
pub const NON_BLOCKING: c_uint = 1;
pub const LEGACY_STREAM: Handle = Handle(1);
pub const RELAXED_CAPTURE: c_int = 2;
pub const POINTER_DEVICE: c_int = 9;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct Launch {
    pub geometry: Geometry,
    pub stream: Handle,
    pub attributes: *const Attribute,
    pub attribute_count: c_uint,
}

/// `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub geometry: Geometry,
    pub parameters: *const *const c_void,
    pub unused: [usize; 3],
}

/// The grid and block sizes, which [`Launch`] and [`KernelNode`] lay out alike.
#[repr(C)]
pub struct Geometry {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct Attribute {
    id: c_uint,
    value: [u64; 8],
}

/// The attribute for programmatic dependent launch: a kernel may start before the previous one
/// ends.
pub static OVERLAPPING_LAUNCH: Attribute = Attribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };

/// The `CUgraphEdgeData` for programmatic dependent launch within a graph.
pub const OVERLAPPING_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

macro_rules! functions {
    ($($name:ident($($param:ty),*);)* @since 12.3: $($late:ident($($late_param:ty),*);)*) => {
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($param),*) -> Status,)*
            $(pub $late: Option<unsafe extern "C" fn($($late_param),*) -> Status>,)*
        }

        impl Api {
            fn bind(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: `get` needs each symbol's true type, which is copied from `cuda.h`. The
                // library is borrowed for `'static`, so the pointers stay valid.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($late: library.get(stringify!($late).as_bytes()).ok().map(|it| *it),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuGetErrorString(Status, &mut *const c_char);
    cuInit(c_uint);
    cuDeviceGetCount(&mut c_int);
    cuDeviceGet(&mut c_int, c_int);
    cuDeviceGetAttribute(&mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(&mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(&mut Handle);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(&mut c_int);
    cuModuleLoadData(&mut Handle, *const c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(&mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuMemAlloc_v2(&mut u64, usize);
    cuMemFree_v2(u64);
    cuPointerGetAttribute(&mut c_int, c_int, u64);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuStreamCreate(&mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuLaunchKernelEx(&Launch, Handle, *const *const c_void, *const c_void);
    cuGraphCreate(&mut Handle, c_uint);
    cuGraphDestroy(Handle);
    cuGraphAddKernelNode_v2(&mut Handle, Handle, *const Handle, usize, &KernelNode);
    cuGraphInstantiateWithFlags(&mut Handle, Handle, u64);
    cuGraphExecDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
    @since 12.3:
    cuGraphAddDependencies_v2(Handle, &Handle, &Handle, &[u8; 8], usize);
}

/// Opens the driver, and returns its functions and its CUDA version. This does not initialise CUDA.
pub fn open() -> Result<&'static (Api, [i32; 2]), &'static str> {
    if !cfg!(feature = "cuda") {
        return Err(NOT_BUILT);
    }
    static OPENED: OnceLock<Result<(Api, [i32; 2]), String>> = OnceLock::new();
    let open = || {
        // SAFETY: opening a library runs its initialisers. This name belongs to the system's NVIDIA
        // driver, which is trusted.
        let library = unsafe { anyshape_core::os::open_library(CUDA_DRIVER.as_ref()) };
        let library =
            library.map_err(|_| format!("NVIDIA's driver ({CUDA_DRIVER}) was not found"))?;
        let (library, mut number) = (Box::leak(Box::new(library)), 0);
        // SAFETY: this is the type of `cuDriverGetVersion` in `cuda.h`, and it may be called before
        // `cuInit`.
        let asked = unsafe {
            library
                .get::<unsafe extern "C" fn(&mut c_int) -> Status>(b"cuDriverGetVersion")
                .map(|get| get(&mut number))
        };
        _ = asked.map_err(|error| error.to_string())?;
        let (version, needed) =
            ([number / 1000, number % 1000 / 10], GpuSpec::of(Gpu::Sm80).cuda_version);
        if version < needed {
            return Err(too_old(version, needed));
        }
        Ok((Api::bind(library).map_err(|error| error.to_string())?, version))
    };
    OPENED.get_or_init(open).as_ref().map_err(String::as_str)
}

pub fn too_old([major, minor]: [i32; 2], needed: [i32; 2]) -> String {
    format!(
        "the driver is too old: it has CUDA {major}.{minor}, and {}.{} is needed",
        needed[0], needed[1]
    )
}

impl Status {
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NOT_INITIALIZED: Self = Self(3);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_FOUND: Self = Self(500);

    pub fn result(self) -> Result<(), Self> {
        if self.0 == 0 { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NOT_INITIALIZED {
            return f
                .write_str("CUDA cannot start, as when a process forks after it has used CUDA");
        }
        let mut start = std::ptr::null();
        // SAFETY: `from_ptr` needs a live C string. On success, the driver returns a static one.
        let text = open().ok().and_then(|(api, _)| unsafe {
            (api.cuGetErrorString)(*self, &mut start).result().ok().map(|()| CStr::from_ptr(start))
        });
        write!(
            f,
            "{} (CUDA error {})",
            text.unwrap_or(c"an unknown error").to_string_lossy(),
            self.0
        )
    }
}

impl From<Status> for TensorError {
    fn from(status: Status) -> Self {
        match status {
            Status::OUT_OF_MEMORY => Self::DeviceMemory(0),
            _ => Self::Device(status.to_string()),
        }
    }
}
