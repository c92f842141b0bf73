//! Working without the interpreter's lock: Ctrl-C, panics, and errors as exceptions.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyshape::{Canceller, Error, ErrorKind};
use anyshape_core::cancel;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

thread_local! {
    /// What Python code raised within the work: a signal's handler, or an operator.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Keeps an exception until the work around it has failed.
pub fn keep(error: PyErr) {
    RAISED.set(Some(error));
}

/// Python runs the handlers of signals on the first thread alone.
fn is_interrupted() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
        && Python::try_attach(|py| py.check_signals().map_err(keep).is_err()).unwrap_or(false)
}

/// Runs `work` while other Python threads go on.
pub fn without<T: Send>(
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

/// The exception of `anyshape._errors` for an error.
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
