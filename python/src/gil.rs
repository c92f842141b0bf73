//! Runs native work with the GIL released, and turns Ctrl-C, panics and errors into Python
//! exceptions.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;

use anyshape::{Canceller, Error, ErrorKind};
use anyshape_core::cancel;
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

thread_local! {
    /// An exception that Python code raised during the work, in a signal handler or in an operator.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Saves an exception, so that [`released`] can raise it once the work has failed.
pub fn keep(error: PyErr) {
    RAISED.set(Some(error));
}

/// Whether a signal handler has raised. Python runs handlers only on the main thread.
fn is_interrupted() -> bool {
    anyshape_core::os::may_be_main_thread()
        && Python::try_attach(|py| py.check_signals().map_err(keep).is_err()).unwrap_or(false)
}

/// Runs `work` with the GIL released, so that other Python threads go on.
pub fn released<T: Send>(
    py: Python<'_>,
    canceller: Option<Canceller>,
    work: impl FnOnce() -> anyshape::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        catch_unwind(AssertUnwindSafe(|| cancel::watch(canceller, Some(is_interrupted), work)))
    });
    let error = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(_) => Error::bug("it panicked"),
    };
    match RAISED.take() {
        Some(raised) if error.kind() == ErrorKind::Cancelled => Err(raised),
        Some(raised) if !raised.is_instance_of::<PyException>(py) => Err(raised),
        cause => {
            let exception = exception(py, error);
            exception.set_cause(py, cause);
            Err(exception)
        }
    }
}

/// Calls Python's `function`, in which ONNX Runtime calls our provider on this thread. As in
/// [`released`], the canceller or Ctrl-C stops the provider's work.
pub fn watched<'py>(
    canceller: Option<Canceller>,
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = function.py();
    let [function, arguments] = [function.as_ptr(), arguments.as_ptr()].map(AtomicPtr::new);
    // ONNX Runtime releases the GIL without telling PyO3, whose `attach` would then not take it. So
    // PyO3 is told that it is released, and it is taken for the call behind PyO3's back.
    // SAFETY: the GIL is held for the call, and the caller keeps both objects alive.
    let call = || unsafe {
        let state = ffi::PyGILState_Ensure();
        let result = ffi::PyObject_CallObject(function.into_inner(), arguments.into_inner());
        ffi::PyGILState_Release(state);
        AtomicPtr::new(result)
    };
    let result = py.detach(|| cancel::watch(canceller, Some(is_interrupted), call)).into_inner();
    // SAFETY: it is a new reference, or null with this thread's exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }.map_err(|error| match RAISED.take() {
        Some(raised) if !raised.is_instance_of::<PyException>(py) => raised,
        cause => {
            error.set_cause(py, cause);
            error
        }
    })
}

/// Converts an error to the matching exception class of `anyshape._errors`.
pub fn exception(py: Python<'_>, error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let class = match error.kind() {
        ErrorKind::File => "FileError",
        ErrorKind::Model => "ModelError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Options => "OptionsError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Inputs => "InputError",
        ErrorKind::Memory => "OutOfMemoryError",
        ErrorKind::Cancelled => "CancelledError",
        _ => "Error",
    };
    let made =
        py.import("anyshape._errors").and_then(|it| it.call_method1(class, (error.to_string(),)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn unfit_input(py: Python<'_>, problem: String) -> PyErr {
    exception(py, Error::new(ErrorKind::Inputs, problem))
}
