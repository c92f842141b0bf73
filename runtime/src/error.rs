//! The error type of the runtime and the compiler.

use std::fmt;

use anyshape_core::TensorError;
use anyshape_program::run::RunError;

/// An error from loading, compiling or calling a model. Its text names the file, node or input at
/// fault.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The category of an [`Error`], which tells what must be corrected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file cannot be read or written, or is not what it should be.
    File,
    /// The model is invalid.
    Model,
    /// The model is valid, but uses a feature that anyshape does not support.
    Unsupported,
    /// The options do not fit the model or the machine.
    Options,
    /// The inputs of a call do not fit the model. It can still be called with others.
    Inputs,
    /// The system or the GPU refused memory, or a call would exceed its memory limit.
    Memory,
    /// No suitable GPU was found, or the GPU failed.
    Device,
    /// A [`crate::Canceller`] stopped the work.
    Cancelled,
    /// A bug in anyshape.
    Bug,
}

impl Error {
    /// Makes an error, for code that wraps a model and reports its own failures in this type.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Makes an error of the kind [`ErrorKind::Bug`], whose text asks the reader to report it.
    pub fn bug(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Bug, format!("this is a bug in anyshape, please report it: {message}"))
    }

    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Prints the plain message, since `main` and `unwrap` show an error through `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        let kind = match error {
            TensorError::Memory(_) | TensorError::Limit { .. } | TensorError::DeviceMemory(_) => {
                ErrorKind::Memory
            }
            TensorError::Device(_) => ErrorKind::Device,
            _ => ErrorKind::Inputs,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Tensor(error) => error.into(),
            RunError::Cancelled => Self::new(ErrorKind::Cancelled, error),
            other => Self::new(ErrorKind::Inputs, other),
        }
    }
}
