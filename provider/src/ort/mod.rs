//! Safe wrappers of ONNX Runtime's C interface. The library is not linked: it passes us its table
//! of functions.
//!
//! Each wrapper holds a pointer that ONNX Runtime gave, and its lifetime is that of the callback
//! in which it was given. That is what makes the calls through the macros here sound.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use anyshape::{Error, ErrorKind, Result};
use ort_sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtStatusPtr};

/// Calls a function that returns no status.
macro_rules! invoke {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the function needs live objects, and room for what it writes. Every use passes
        // a wrapper's pointer, and buffers whose lengths it also passes.
        unsafe { ($crate::ort::api().$function)($($argument),*) }
    };
}

/// Calls a function, and converts its status.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::ort::check(invoke!($function($($argument),*)))
    };
}

/// Calls a function whose last parameter receives a pointer, a number or a `bool`.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {
        $crate::ort::receive(|out| invoke!($function($($argument,)* out)))
    };
}

/// Asks one function for the length of a list of pointers, and another for its items.
macro_rules! list {
    ($count:ident, $function:ident($owner:expr)) => {
        get!($count($owner)).and_then(|count| {
            let mut items = vec![std::ptr::null(); count];
            if count > 0 {
                call!($function($owner, items.as_mut_ptr(), count))?;
            }
            Ok(items)
        })
    };
}

pub mod abi;
mod context;
mod graph;
mod hidden;
mod session;
mod value;

pub use context::KernelContext;
pub use graph::{Graph, NewNode, Node, ValueInfo};
pub use hidden::RunOptions;
pub use session::{Logger, SessionOptions, is_cpu};
pub use value::{STRING, Value};

/// The version of the interface that we use. Version 23 hides the parent of a subgraph.
pub const VERSION: u32 = 24;

static API: OnceLock<&'static OrtApi> = OnceLock::new();

/// The major and minor number of ONNX Runtime's release.
static RELEASE: OnceLock<[u32; 2]> = OnceLock::new();

/// Whether a fused node gets the values that only the subgraphs of its nodes read.
pub fn fuses_captures() -> bool {
    RELEASE.get().is_some_and(|&release| release >= [1, 27])
}

fn api() -> &'static OrtApi {
    API.get().expect("ONNX Runtime calls CreateEpFactories first")
}

/// Takes ONNX Runtime's table of functions. Returns a status, since without the table nothing else
/// can make one.
pub fn connect(base: &OrtApiBase) -> OrtStatusPtr {
    // SAFETY: the version is a static string. `GetApi` takes any version, and gives null or a static
    // table. `CreateStatus` is the first entry in every version of it.
    unsafe {
        let release = text((base.GetVersionString)());
        let mut numbers = release.split('.').map(|number| number.parse().unwrap_or(0));
        RELEASE.get_or_init(|| std::array::from_fn(|_| numbers.next().unwrap_or(0)));
        let refuse = |problem: &CStr| {
            ((*(base.GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, problem.as_ptr())
        };
        match (base.GetApi)(VERSION).as_ref() {
            None => refuse(c"anyshape's provider needs ONNX Runtime 1.24 or later"),
            Some(table) if std::ptr::eq(*API.get_or_init(|| table), table) => Default::default(),
            Some(_) => refuse(c"anyshape's provider is in use by another copy of ONNX Runtime"),
        }
    }
}

fn check(status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    let message = text(invoke!(GetErrorMessage(status.0)));
    invoke!(ReleaseStatus(status.0));
    Err(Error::new(ErrorKind::Model, format!("ONNX Runtime says: {message}")))
}

/// The value that `function` writes. `T` must be a type for which zero bits are a value.
fn receive<T: Copy>(function: impl FnOnce(*mut T) -> OrtStatusPtr) -> Result<T> {
    let mut out = MaybeUninit::zeroed();
    // SAFETY: `out` must be initialised. It is zero, or what ONNX Runtime wrote.
    check(function(out.as_mut_ptr())).map(|()| unsafe { out.assume_init() })
}

/// Views an array of ONNX Runtime's, whose pointer may be null if it is empty.
///
/// # Safety
///
/// `start` must point to `len` items, which stay unchanged for `'a`.
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller ensures what `from_raw_parts` needs.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// Copies the bytes of a C string of ONNX Runtime's, which may be null.
fn bytes(start: *const c_char) -> Vec<u8> {
    // SAFETY: a string from ONNX Runtime ends in a NUL.
    if start.is_null() { Vec::new() } else { unsafe { CStr::from_ptr(start) }.to_bytes().to_vec() }
}

fn text(start: *const c_char) -> String {
    String::from_utf8_lossy(&bytes(start)).into_owned()
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("each NUL was escaped")
}

/// Runs `work`, and turns a panic into an error.
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::bug("it panicked")))
}

/// Runs a callback's `work`, and gives its outcome to ONNX Runtime. No panic gets past it.
pub fn status(work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let Err(error) = contained(work) else { return OrtStatusPtr::default() };
    // Not `ORT_EP_FAIL`, on which ONNX Runtime's Python package drops the provider and tries again.
    let code = match error.kind() {
        ErrorKind::Inputs | ErrorKind::Options => OrtErrorCode::ORT_INVALID_ARGUMENT,
        ErrorKind::Unsupported => OrtErrorCode::ORT_NOT_IMPLEMENTED,
        _ => OrtErrorCode::ORT_FAIL,
    };
    let message = c_string(&format!("anyshape: {error}"));
    invoke!(CreateStatus(code, message.as_ptr()))
}
