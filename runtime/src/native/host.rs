//! The host's side of the C interface for native operators, which `plugin/include/anyshape_op.h`
//! specifies.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anyshape_core::{Tensor, TensorType};
use anyshape_plugin::abi;
use anyshape_program::{Attributes, Native, NativeCall};
use libloading::Library;

use super::NativeContext;
use super::session::Session;
use crate::pool;

/// One operator, and the library that holds its code.
pub struct RegisteredOperator {
    pub name: String,
    pub signature: Option<String>,
    /// The operator as it was registered. Its string pointers are no longer valid.
    raw: abi::Op,
    _library: Option<Arc<Library>>,
}

// SAFETY: the header requires an operator's state to be usable from any thread.
unsafe impl Send for RegisteredOperator {}
// SAFETY: the header requires an operator to allow calls from many threads at once.
unsafe impl Sync for RegisteredOperator {}

impl Drop for RegisteredOperator {
    fn drop(&mut self) {
        if let Some(destroy) = self.raw.destroy {
            // SAFETY: `destroy` must be the state's last use, and its library must be loaded. No
            // call can be running during `drop`, and `_library` is dropped afterwards.
            unsafe { destroy(self.raw.state) }
        }
    }
}

impl RegisteredOperator {
    pub fn signature(
        &self,
        types: &[TensorType],
        attributes: &Attributes,
    ) -> Result<String, String> {
        if let Some(stated) = &self.signature {
            return Ok(stated.clone());
        }
        let session = Session::for_shapes(types, attributes);
        self.enter(self.raw.shape, &session)?;
        session.signature.into_inner().ok_or_else(|| "its shape function gave no signature".into())
    }

    pub fn run(
        &self,
        native: &Native,
        call: NativeCall<'_>,
        context: NativeContext<'_>,
    ) -> Result<Vec<Tensor>, String> {
        let session = Session::for_run(native, call, context)?;
        self.enter(self.raw.run, &session)?;
        session.into_outputs()
    }

    fn enter(&self, function: Option<abi::Function>, session: &Session<'_>) -> Result<(), String> {
        let function = function.expect("it was checked when it was registered");
        // SAFETY: the function needs the host's table, a live call and its own state. `_library`
        // keeps its code loaded, and `session` is borrowed until it returns.
        let status = unsafe {
            function(&HOST, std::ptr::from_ref(session).cast_mut().cast(), self.raw.state)
        };
        match (session.failure.get(), status) {
            (Some(problem), _) => Err(problem.clone()),
            (None, 0) => Ok(()),
            (None, _) => Err(format!("it returned the status {status}")),
        }
    }

    fn check(&self) -> Result<(), String> {
        let Self { name, signature, raw, .. } = self;
        match signature {
            _ if name.is_empty() => Err("an operator has no name".into()),
            _ if raw.run.is_none() => Err(format!("`{name}` has no function to run")),
            _ if signature.is_some() == raw.shape.is_some() => {
                Err(format!("`{name}` needs either a signature or a shape function"))
            }
            _ => Ok(()),
        }
    }
}

struct Registry {
    operators: Vec<RegisteredOperator>,
    refusal: Option<String>,
    library: Option<Arc<Library>>,
}

/// Calls a library's entry point through `register`, and returns the operators that it adds.
pub fn collect(
    library: Option<Arc<Library>>,
    register: impl FnOnce(*const abi::Host, *mut abi::Registry) -> u32,
) -> Result<Vec<RegisteredOperator>, String> {
    let mut registry = Registry { operators: Vec::new(), refusal: None, library };
    let (theirs, ours) = (register(&HOST, (&raw mut registry).cast()), abi::VERSION);
    if theirs != ours {
        // Operators of another ABI version have another layout, so none of their functions can be
        // called.
        registry.operators.iter_mut().for_each(|operator| operator.raw.destroy = None);
        return Err(format!(
            "it was built for version {theirs} of the operator interface, and this anyshape has version {ours}"
        ));
    }
    let empty = registry.operators.is_empty().then(|| "it registers no operator".into());
    registry.refusal.or(empty).map_or(Ok(()), Err)?;
    registry.operators.iter().try_for_each(RegisteredOperator::check).map(|()| registry.operators)
}

/// Copies a C string.
///
/// # Safety
///
/// `text` must be null or a valid C string.
unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: `text` is not null here, so by the caller's contract it is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

unsafe extern "C" fn add(registry: *mut abi::Registry, op: *const abi::Op) {
    // SAFETY: the header requires the registry that `collect` passed, and a valid `op` whose
    // strings are null or C strings.
    unsafe {
        let (registry, raw) = (&mut *registry.cast::<Registry>(), *op);
        let (name, signature) = (string(raw.name).unwrap_or_default(), string(raw.signature));
        let _library = registry.library.clone();
        registry.operators.push(RegisteredOperator { name, signature, raw, _library });
    }
}

unsafe extern "C" fn refuse(registry: *mut abi::Registry, reason: *const c_char) {
    // SAFETY: the header requires the registry that `collect` passed, and null or a C string.
    unsafe { (*registry.cast::<Registry>()).refusal = Some(string(reason).unwrap_or_default()) }
}

/// Defines the host's callbacks and their table. If a body fails, the error is recorded in the
/// session, and the callback returns the value after `else`.
macro_rules! table {
    ($($name:ident($session:ident $(, $arg:ident: $type:ty)*) -> $result:ty $body:block else $failed:expr;)*) => {
        $(
            unsafe extern "C" fn $name(call: *mut abi::Call $(, $arg: $type)*) -> $result {
                #[allow(unused_unsafe)]
                // SAFETY: the bodies read C strings, write one tensor through a pointer, and call
                // the operator's `work`. The header requires each of those arguments to be valid.
                let body = |$session: &Session<'_>| -> Result<$result, String> { unsafe { $body } };
                // SAFETY: the header requires `call` to be the pointer that `enter` passed, whose
                // session is still borrowed. Other threads may call only `fail`, which touches only
                // a `OnceLock`.
                let session = unsafe { &*call.cast::<Session<'_>>() };
                body(session).unwrap_or_else(|problem| {
                    session.failure.get_or_init(|| problem);
                    $failed
                })
            }
        )*

        static HOST: abi::Host = abi::Host { version: abi::VERSION, add, refuse, $($name),* };
    };
}

table! {
    input_count(session) -> usize { Ok(session.input_count()) } else 0;
    input(session, position: usize, tensor: *mut abi::Tensor) -> c_int {
        tensor.write(session.input(position)?);
        Ok(0)
    } else 1;
    attribute_name(session, position: usize) -> *const c_char {
        Ok(session.attribute_name(position).map_or(null(), CStr::as_ptr))
    } else null();
    attribute(session, name: *const c_char, tensor: *mut abi::Tensor) -> c_int {
        let found = string(name).and_then(|name| session.attribute(&name));
        Ok(found.map(|found| tensor.write(found)).is_none().into())
    } else 1;
    fail(_session, message: *const c_char) -> c_int { Err(string(message).unwrap_or_default()) } else 1;
    set_signature(session, text: *const c_char) -> c_int {
        session.signature.replace(string(text));
        Ok(0)
    } else 1;
    output_count(session) -> usize { Ok(session.run()?.output_count()) } else 0;
    set_size(session, name: *const c_char, size: usize) -> c_int {
        session.run()?.set_size(&string(name).unwrap_or_default(), size).map(|()| 0)
    } else 1;
    output(session, position: usize, tensor: *mut abi::Tensor) -> c_int {
        tensor.write(session.run()?.output(position)?);
        Ok(0)
    } else 1;
    scratch(session, bytes: usize) -> *mut c_void { Ok(session.run()?.scratch(bytes)?.cast()) } else null_mut();
    threads(session) -> usize { Ok(session.run()?.context.threads) } else 1;
    parallel(session, tasks: usize, work: abi::Work, data: *mut c_void) -> () {
        let threads = session.run()?.context.threads.min(tasks);
        let tasks = i64::try_from(tasks).map_err(|_| format!("{tasks} tasks are too many"))?;
        let data = data.expose_provenance();
        pool::run(threads, 0..tasks, &|thread, runs| {
            let data = std::ptr::with_exposed_provenance_mut(data);
            runs.for_each(|run| work(data, thread, run.start as usize, run.end as usize));
        });
        Ok(())
    } else ();
    call_number(session) -> u64 { Ok(session.run()?.context.call_number as u64) } else 0;
}
