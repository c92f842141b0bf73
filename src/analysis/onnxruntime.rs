//! Runs a model in ONNX Runtime, whose library is opened at run time.
//!
//! The few functions are declared here and not taken from the `ort` crate, because Cargo would
//! merge our features with those of a program that links ONNX Runtime itself, and unlink it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::null_mut;

use anyshape_onnx::OnnxFile;

use super::Values;
use crate::{AnyValue, DType, Error, ErrorKind, Result, Strings, Tensor};

/// The version of the C API that is asked for: that of ONNX Runtime 1.18.
const API_VERSION: u32 = 18;

/// Members of `OrtLoggingLevel`, `ONNXTensorElementDataType` and `ONNXType`.
const LOG_FATAL: c_int = 4;
const STRING: c_int = 8;
const TENSOR: c_int = 1;
const SEQUENCE: c_int = 2;
const MAP: c_int = 3;

/// A pointer to one of ONNX Runtime's objects.
type Handle = *mut c_void;

/// `OrtApi`, a table of functions to which later versions only append.
#[derive(Clone, Copy)]
struct Api(*const *const c_void);

/// Declares functions of `OrtApi` that return a status, each by its position in the table.
macro_rules! functions {
    ($($position:literal $name:ident($($arg:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {$(
            unsafe fn $name(self, $($arg: $ty),*) -> Result<()> {
                // SAFETY: the declaration is that of `onnxruntime_c_api.h`, and the caller meets the
                // function's own conditions.
                unsafe {
                    let function: unsafe extern "C" fn($($ty),*) -> Handle = self.function($position);
                    self.check(function($($arg),*))
                }
            }
        )*}
    };
}

functions! {
    3 CreateEnv(level: c_int, name: *const c_char, out: &mut Handle);
    6 DisableTelemetryEvents(env: Handle);
    8 CreateSessionFromArray(env: Handle, model: *const u8, len: usize, options: Handle, out: &mut Handle);
    9 Run(session: Handle, options: Handle, input_names: *const *const c_char, inputs: *const Handle,
        input_count: usize, output_names: *const *const c_char, output_count: usize, outputs: *mut Handle);
    10 CreateSessionOptions(out: &mut Handle);
    48 CreateTensorAsOrtValue(allocator: Handle, shape: *const i64, rank: usize, dtype: c_int, out: &mut Handle);
    51 GetTensorMutableData(value: Handle, out: &mut *mut u8);
    52 FillStringTensor(value: Handle, strings: *const *const c_char, count: usize);
    60 GetTensorElementType(info: Handle, out: &mut c_int);
    61 GetDimensionsCount(info: Handle, out: &mut usize);
    62 GetDimensions(info: Handle, sizes: *mut i64, rank: usize);
    65 GetTensorTypeAndShape(value: Handle, out: &mut Handle);
    67 GetValueType(value: Handle, out: &mut c_int);
    78 GetAllocatorWithDefaultOptions(out: &mut Handle);
    80 GetValue(value: Handle, index: c_int, allocator: Handle, out: &mut Handle);
    81 GetValueCount(value: Handle, out: &mut usize);
    82 CreateValue(parts: *const Handle, count: usize, kind: c_int, out: &mut Handle);
    127 GetStringTensorElementLength(value: Handle, index: usize, out: &mut usize);
    128 GetStringTensorElement(value: Handle, len: usize, index: usize, out: *mut u8);
    192 HasValue(value: Handle, out: &mut c_int);
    279 AddExternalInitializersFromFilesInMemory(options: Handle, names: *const *const c_char,
        contents: *const *const u8, lengths: *const usize, count: usize);
}

/// The positions of the functions that return no status.
const GET_ERROR_MESSAGE: usize = 2;
const RELEASE_STATUS: usize = 93;
const RELEASE_SESSION: usize = 95;
const RELEASE_VALUE: usize = 96;
const RELEASE_TYPE_AND_SHAPE: usize = 99;
const RELEASE_SESSION_OPTIONS: usize = 100;

impl Api {
    /// # Safety
    ///
    /// `F` must be the type of the function at `position`.
    unsafe fn function<F: Copy>(self, position: usize) -> F {
        // SAFETY: the table has every function of `API_VERSION`, and its library is never closed.
        unsafe { *self.0.add(position).cast::<F>() }
    }

    /// # Safety
    ///
    /// `status` must be null or a status that nothing else owns.
    unsafe fn check(self, status: Handle) -> Result<()> {
        if status.is_null() {
            return Ok(());
        }
        let status = Owned { api: self, handle: status, release: RELEASE_STATUS };
        // SAFETY: this is the function's type, and the message lives as long as the status.
        let message = unsafe {
            let get: unsafe extern "C" fn(Handle) -> *const c_char =
                self.function(GET_ERROR_MESSAGE);
            CStr::from_ptr(get(status.handle))
        };
        Err(failure(message.to_string_lossy().trim_end()))
    }

    /// The object that `create` makes, which the function at `release` frees.
    fn own(self, release: usize, create: impl FnOnce(&mut Handle) -> Result<()>) -> Result<Owned> {
        let mut owned = Owned { api: self, handle: null_mut(), release };
        create(&mut owned.handle).map(|()| owned)
    }
}

struct Owned {
    api: Api,
    handle: Handle,
    release: usize,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: every release function has this type and accepts null. Nothing else owns the object.
        unsafe { self.api.function::<unsafe extern "C" fn(Handle)>(self.release)(self.handle) }
    }
}

fn failure(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("in ONNX Runtime: {problem}"))
}

/// C strings, and pointers to them that are valid as long as they are.
fn c_strings<'t>(
    texts: impl Iterator<Item = &'t str>,
) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let convert = |text| CString::new(text).map_err(|_| failure("a string has a NUL character"));
    let strings: Vec<CString> = texts.map(convert).collect::<Result<_>>()?;
    let pointers = strings.iter().map(|text| text.as_ptr()).collect();
    Ok((strings, pointers))
}

/// ONNX Runtime's library, which stays open for the life of the process.
#[derive(Clone)]
pub struct OnnxRuntime {
    api: Api,
    env: Handle,
    allocator: Handle,
    version: String,
}

// SAFETY: the table never changes, and ONNX Runtime's environment and allocator are thread-safe.
unsafe impl Send for OnnxRuntime {}

/// Prints the path of the library in Python's `onnxruntime` package, without importing that.
const ASK_PYTHON: &str = "import importlib.util as u, pathlib
print(max(pathlib.Path(u.find_spec('onnxruntime').origin).parent.glob('capi/*onnxruntime.*'), key=lambda it: it.stat().st_size), end='')";

/// The library in the `onnxruntime` package that `python` finds. It is asked from the root folder,
/// so that no file of the current one is imported.
fn in_package_of(python: &Path) -> Option<PathBuf> {
    let is_bare = python.parent() == Some(Path::new(""));
    let mut command =
        Command::new(if is_bare { python.into() } else { std::path::absolute(python).ok()? });
    let output =
        command.args(["-c", ASK_PYTHON]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8(output.stdout).ok().map(PathBuf::from))?
}

impl OnnxRuntime {
    /// Opens the library that `ANYSHAPE_ONNXRUNTIME` names. Without that, it opens the one in the
    /// `onnxruntime` package of `python`, or of the `python3` on `PATH`, or else the system's.
    pub fn find(python: Option<&Path>) -> Result<Self> {
        let missing = |problem: String| {
            let advice = "install Python's onnxruntime package, or set ANYSHAPE_ONNXRUNTIME to the path of its shared library";
            Error::new(
                ErrorKind::Options,
                format!("cannot open ONNX Runtime: {problem}\n  {advice}"),
            )
        };
        if let Some(path) = std::env::var_os("ANYSHAPE_ONNXRUNTIME").filter(|path| !path.is_empty())
        {
            return Self::open(path).map_err(missing);
        }
        // Under `python -m anyshape`, this process is the interpreter.
        let own = std::env::args_os().next().map(PathBuf::from).filter(|program| {
            program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        });
        let mut pythons = python
            .into_iter()
            .chain(own.as_deref())
            .chain([Path::new(if cfg!(windows) { "python" } else { "python3" })]);
        match pythons.find_map(in_package_of) {
            Some(path) => Self::open(path.into()),
            None => Self::open(format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}").into())
                .or_else(|_| Self::open("libonnxruntime.so.1".into())),
        }
        .map_err(missing)
    }

    fn open(path: OsString) -> Result<Self, String> {
        #[repr(C)]
        struct ApiBase {
            get_api: unsafe extern "C" fn(u32) -> *const *const c_void,
            get_version: unsafe extern "C" fn() -> *const c_char,
        }
        // SAFETY: the user asked for this library to be run. The declarations are those of its header,
        // and it is never closed, so its functions stay valid.
        unsafe {
            let library = Box::leak(Box::new(
                anyshape_core::os::open_library(path.as_ref()).map_err(|it| it.to_string())?,
            ));
            let base = library.get::<unsafe extern "C" fn() -> &'static ApiBase>(b"OrtGetApiBase");
            let base = base.map_err(|error| error.to_string())?();
            let version = CStr::from_ptr((base.get_version)()).to_string_lossy().into_owned();
            let (api, mut env, mut allocator) =
                (Api((base.get_api)(API_VERSION)), null_mut(), null_mut());
            if api.0.is_null() {
                return Err(format!(
                    "it is version {version}, and 1.{API_VERSION} or later is needed"
                ));
            }
            api.CreateEnv(LOG_FATAL, c"anyshape".as_ptr(), &mut env)
                .and_then(|()| api.DisableTelemetryEvents(env))
                .and_then(|()| api.GetAllocatorWithDefaultOptions(&mut allocator))
                .map_err(|error| error.to_string())?;
            Ok(Self { api, env, allocator, version })
        }
    }

    /// The library's version, such as `1.24.2`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Makes a session on the CPU with the default options, in which `exposed` are outputs too.
    pub(super) fn load(&self, model: &OnnxFile, exposed: &[String]) -> Result<Session> {
        let (api, bytes) = (self.api, model.bytes_exposing(exposed));
        let data = model.files().data.iter();
        let data: Vec<_> =
            data.filter_map(|(name, file)| Some((name, file.as_ref().ok()?))).collect();
        let (_names, names) = c_strings(data.iter().map(|(name, _)| name.as_str()))?;
        let (contents, lengths): (Vec<_>, Vec<_>) =
            data.iter().map(|(_, file)| (file.as_ptr(), file.len())).unzip();
        // SAFETY: each list has the stated length, and outlives the making of the session, which
        // only reads it. The session keeps the files of external data alive.
        let session = unsafe {
            let options = api.own(RELEASE_SESSION_OPTIONS, |out| api.CreateSessionOptions(out))?;
            if !data.is_empty() {
                let (names, contents, lengths) =
                    (names.as_ptr(), contents.as_ptr(), lengths.as_ptr());
                api.AddExternalInitializersFromFilesInMemory(
                    options.handle,
                    names,
                    contents,
                    lengths,
                    data.len(),
                )?;
            }
            api.own(RELEASE_SESSION, |out| {
                api.CreateSessionFromArray(
                    self.env,
                    bytes.as_ptr(),
                    bytes.len(),
                    options.handle,
                    out,
                )
            })?
        };
        let mut outputs: Vec<String> = model.outputs().into_iter().map(|port| port.name).collect();
        outputs
            .extend(Vec::from_iter(exposed.iter().filter(|name| !outputs.contains(name)).cloned()));
        Ok(Session { runtime: self.clone(), session, outputs, _files: model.files().clone() })
    }

    fn new_tensor(&self, dtype: c_int, shape: &[usize]) -> Result<Owned> {
        let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the shape has the stated length.
        self.api.own(RELEASE_VALUE, |out| unsafe {
            self.api.CreateTensorAsOrtValue(self.allocator, shape.as_ptr(), shape.len(), dtype, out)
        })
    }

    /// Copies `value` into ONNX Runtime.
    fn give(&self, value: &AnyValue) -> Result<Owned> {
        let api = self.api;
        let (parts, kind) = match value {
            AnyValue::Tensor(tensor) => {
                let made =
                    self.new_tensor(whole_bytes(tensor.dtype())?.onnx_number(), tensor.shape())?;
                let (bytes, mut start) = (tensor.as_bytes(), null_mut());
                if !bytes.is_empty() {
                    // SAFETY: the new tensor has the same type and shape, and so as many bytes.
                    unsafe {
                        api.GetTensorMutableData(made.handle, &mut start)?;
                        start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    }
                }
                return Ok(made);
            }
            AnyValue::Strings(all) => {
                let made = self.new_tensor(STRING, all.shape())?;
                let (_strings, strings) = c_strings(all.as_slice().iter().map(String::as_str))?;
                // SAFETY: there is one string for each element, and they are copied.
                unsafe { api.FillStringTensor(made.handle, strings.as_ptr(), strings.len()) }?;
                return Ok(made);
            }
            AnyValue::Sequence(items) => (items.iter().collect(), SEQUENCE),
            AnyValue::Map { keys, values } => (vec![&**keys, &**values], MAP),
            AnyValue::None => return Err(failure("an empty optional cannot be part of a value")),
        };
        let parts: Vec<Owned> =
            parts.into_iter().map(|part| self.give(part)).collect::<Result<_>>()?;
        let handles: Vec<Handle> = parts.iter().map(|part| part.handle).collect();
        // SAFETY: the parts are values, which the new one copies or shares by reference counting.
        api.own(RELEASE_VALUE, |out| unsafe {
            api.CreateValue(handles.as_ptr(), handles.len(), kind, out)
        })
    }

    /// Copies `value` out of ONNX Runtime.
    fn take(&self, value: &Owned) -> Result<AnyValue> {
        let (api, value) = (self.api, value.handle);
        let (mut is_present, mut kind, mut count) = (0, 0, 0);
        // SAFETY: `value` is a live value or null, and is asked only for what its kind has.
        unsafe {
            if !value.is_null() {
                api.HasValue(value, &mut is_present)?;
            }
            if is_present == 0 {
                return Ok(AnyValue::None);
            }
            api.GetValueType(value, &mut kind)?;
            let part = |index: usize| {
                let get =
                    |out: &mut Handle| api.GetValue(value, index as c_int, self.allocator, out);
                self.take(&api.own(RELEASE_VALUE, get)?)
            };
            match kind {
                TENSOR => self.take_tensor(value),
                SEQUENCE => {
                    api.GetValueCount(value, &mut count)?;
                    Ok(AnyValue::Sequence((0..count).map(part).collect::<Result<_>>()?))
                }
                MAP => Ok(AnyValue::Map { keys: part(0)?.into(), values: part(1)?.into() }),
                _ => Err(failure("an output is not a tensor, a sequence or a map")),
            }
        }
    }

    /// # Safety
    ///
    /// `value` must be a live tensor.
    unsafe fn take_tensor(&self, value: Handle) -> Result<AnyValue> {
        let (api, mut code, mut rank, mut start) = (self.api, 0, 0, null_mut());
        // SAFETY: each buffer has the length that ONNX Runtime stated for it.
        unsafe {
            let info =
                api.own(RELEASE_TYPE_AND_SHAPE, |out| api.GetTensorTypeAndShape(value, out))?;
            api.GetTensorElementType(info.handle, &mut code)?;
            api.GetDimensionsCount(info.handle, &mut rank)?;
            let mut sizes = vec![0; rank];
            api.GetDimensions(info.handle, sizes.as_mut_ptr(), rank)?;
            let shape: Vec<usize> = sizes.into_iter().map(|size| size as usize).collect();
            let count: usize = shape.iter().product();
            if code == STRING {
                let string = |index| {
                    let mut length = 0;
                    api.GetStringTensorElementLength(value, index, &mut length)?;
                    let mut bytes = vec![0; length];
                    api.GetStringTensorElement(value, length, index, bytes.as_mut_ptr())?;
                    Ok(String::from_utf8_lossy(&bytes).into_owned())
                };
                let all: Vec<String> = (0..count).map(string).collect::<Result<_>>()?;
                return Ok(Strings::new(&shape, all).expect("one for each element").into());
            }
            let unknown = || failure(format!("an output has the unknown element type {code}"));
            let dtype = whole_bytes(DType::from_onnx_number(code.into()).ok_or_else(unknown)?)?;
            api.GetTensorMutableData(value, &mut start)?;
            let bytes = if count == 0 {
                &[]
            } else {
                std::slice::from_raw_parts(start, count * dtype.size())
            };
            Ok(Tensor::from_bytes(dtype, &shape, bytes)?.into())
        }
    }
}

/// `dtype`, unless ONNX Runtime packs several of its elements into a byte.
fn whole_bytes(dtype: DType) -> Result<DType> {
    if dtype.bits() < 8 {
        Err(failure(format!("tensors of {dtype} cannot be exchanged")))
    } else {
        Ok(dtype)
    }
}

/// A model that ONNX Runtime has loaded.
pub struct Session {
    runtime: OnnxRuntime,
    session: Owned,
    outputs: Vec<String>,
    _files: anyshape_onnx::Files,
}

impl Session {
    pub fn run(&self, inputs: &Values) -> Result<Values> {
        let (runtime, api) = (&self.runtime, self.runtime.api);
        // An empty optional is an input that is left out.
        let given = || inputs.iter().filter(|(_, value)| !matches!(value, AnyValue::None));
        let (_inputs, input_names) = c_strings(given().map(|(name, _)| name.as_str()))?;
        let (_outputs, output_names) = c_strings(self.outputs.iter().map(String::as_str))?;
        let values: Vec<Owned> = given().map(|(_, it)| runtime.give(it)).collect::<Result<_>>()?;
        let handles: Vec<Handle> = values.iter().map(|value| value.handle).collect();
        let mut results = vec![null_mut(); self.outputs.len()];
        // SAFETY: each list has the stated length and outlives the call. Null stands for the default
        // options, and asks for each output to be allocated.
        let status = unsafe {
            api.Run(
                self.session.handle,
                null_mut(),
                input_names.as_ptr(),
                handles.as_ptr(),
                handles.len(),
                output_names.as_ptr(),
                results.len(),
                results.as_mut_ptr(),
            )
        };
        let results =
            results.into_iter().map(|handle| Owned { api, handle, release: RELEASE_VALUE });
        let results: Vec<Owned> = results.collect();
        status?;
        self.outputs
            .iter()
            .zip(&results)
            .map(|(name, it)| Ok((name.clone(), runtime.take(it)?)))
            .collect()
    }
}
