//! The compiler's pipeline, from a graph to an image that the runtime can link. [`Compiler::compile`]
//! shows the order of the stages.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

pub mod calibration;
mod listing;
mod lower;
pub mod peak;
mod pipeline;
mod precision;
pub mod profiles;
pub mod ptxas;
mod state;
pub mod tuning;
mod weights;

pub use anyshape_codegen::{Backend, is_llvm_off};
pub use anyshape_passes::Padding;
use anyshape_runtime::{Error, ErrorKind, Result};
pub use listing::Listing;
pub use pipeline::{
    Compiled, Compiler, Lowered, Observer, Optimized, Processor, Settings, cancellable,
};
pub use precision::{Choices, Precision, PrecisionOptions, Weights};
pub use state::{bind_state, ports};

/// Opens libLLVM, or says why [`Backend::Llvm`] cannot be used.
pub fn open_llvm() -> Result<()> {
    anyshape_codegen::open_llvm().map_err(codegen_error)
}

fn codegen_error(error: anyshape_codegen::Error) -> Error {
    let kind = match error {
        anyshape_codegen::Error::NoLlvm(_) => ErrorKind::Options,
        anyshape_codegen::Error::Exiting => ErrorKind::Cancelled,
        _ => ErrorKind::Bug,
    };
    Error::new(kind, error)
}

/// Reports a warning: through `tracing` if the program has a subscriber, or else on standard error.
pub fn warn(message: &str) {
    use std::io::Write;
    if tracing::dispatcher::get_default(|to| to.is::<tracing::subscriber::NoSubscriber>()) {
        // There is nowhere to report a failure to report.
        let _ = writeln!(std::io::stderr(), "anyshape: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
