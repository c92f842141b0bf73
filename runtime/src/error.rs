//! The one error type.

use std::fmt;

use anyshape_core::TensorError;
use anyshape_program::run::RunError;

/// What went wrong. Its text names the file, node or input at fault.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Who can put an [`Error`] right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file cannot be read or written, or is not what it should be.
    File,
    /// The model breaks a rule.
    Model,
    /// The model is valid, but uses what anyshape does not have.
    Unsupported,
    /// The options do not fit the model or the machine.
    Options,
    /// The inputs of a call do not fit the model. It can still be called with others.
    Inputs,
    /// The system or the GPU refused memory, or a call would pass its limit.
    Memory,
    /// There is no GPU that will do, or it failed.
    Device,
    /// A [`crate::Canceller`] stopped the work.
    Cancelled,
    /// A fault in anyshape.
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

/// The message as it is, since this is what `main` and `unwrap` print.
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
