//! Converts the errors of the internal crates, which stay out of the public interface.

use crate::{Error, ErrorKind};

pub(crate) trait Explain {
    fn explain(self) -> Error;
}

impl Explain for anyshape_onnx::Error {
    fn explain(self) -> Error {
        let kind = match self {
            Self::File { .. } => ErrorKind::File,
            Self::Memory(_) => ErrorKind::Memory,
            Self::Unsupported(_) => ErrorKind::Unsupported,
            Self::Options(_) | Self::NeedsValue { .. } | Self::NeedsShape { .. } => {
                ErrorKind::Options
            }
            _ => ErrorKind::Model,
        };
        Error::new(kind, self)
    }
}
