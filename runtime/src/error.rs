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

impl ErrorKind {
    /// Every kind, in the order of the declaration.
    pub(crate) const ALL: [Self; 9] = [
        Self::File,
        Self::Model,
        Self::Unsupported,
        Self::Options,
        Self::Inputs,
        Self::Memory,
        Self::Device,
        Self::Cancelled,
        Self::Bug,
    ];
}

impl Error {
    /// Makes an error, for code that wraps a model and reports its own failures in this type. A
    /// message that is longer than a screen loses its middle.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: abridged(&message.to_string()) }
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

/// `message` cut to fit a screen. A long line loses its middle, and so does a long message, since
/// the subject comes first and the cause or the advice comes last.
fn abridged(message: &str) -> String {
    const MAX_LINE: usize = 600;
    const MAX_LINES: usize = 24;
    const MAX_TOTAL: usize = 2400;
    let shorten = |line: &str| match line.chars().count() {
        ..=MAX_LINE => line.to_owned(),
        length => {
            let (head, tail) = (MAX_LINE / 2, MAX_LINE / 3);
            let end: String = line.chars().skip(length - tail).collect();
            format!("{line:.head$} ... {end}")
        }
    };
    let mut lines: Vec<String> = message.split('\n').map(shorten).collect();
    let length = |line: &String| line.chars().count() + 1;
    if lines.len() > MAX_LINES || lines.iter().map(length).sum::<usize>() > MAX_TOTAL {
        // This leaves room for the note and the last line.
        let mut total = MAX_LINE + 40;
        let fits = |line: &&String| {
            total += length(line);
            total <= MAX_TOTAL
        };
        let (kept, last) =
            (lines.iter().take(MAX_LINES - 2).take_while(fits).count(), lines.len() - 1);
        lines.splice(kept..last, [format!("  ... {} more lines", last - kept)]);
    }
    lines.join("\n")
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
