//! Loads and runs the artifacts that `anyshape compile` writes. It links no compiler.
//!
//! ```
//! use anyshape_runtime::{Model, Tensor};
//!
//! let model = Model::load("tests/stored/version2.anyshape")?;
//! let outputs = model.run([("x", Tensor::new(&[3, 4], &[0.5f32; 12])?)])?;
//! assert_eq!(outputs["y"].shape(), [3, 2]);
//! # Ok::<(), anyshape_runtime::Error>(())
//! ```
//!
//! An artifact holds machine code. Trust one only as you would a shared library.

mod account;
mod arch;
mod artifact;
mod call;
mod call_numbers;
mod code;
mod cores;
mod cuda;
mod error;
mod footprint;
mod image;
mod memory;
mod model;
mod native;
mod options;
mod os;
mod pipeline;
mod plan;
mod pool;
mod program;
mod segment;
mod sink;
mod state;
mod strided;
mod target;
mod test_modes;
#[doc(hidden)]
pub mod unstable;

pub use anyshape_core::cancel::Canceller;
pub use anyshape_core::{DType, Element, Tensor, TensorError};
#[doc(no_inline)]
pub use anyshape_plugin as plugin;
pub use anyshape_program::values::{AnyValue, Strings, ValueKind};
pub use anyshape_targets::Cpu;
pub use error::{Error, ErrorKind};
pub use model::{Batcher, Model, Outputs, Port, Size, Stats};
pub use native::Operators;
pub use options::Options;
pub use sink::Buffer;
pub use state::State;
pub use target::Target;

/// A result whose default error type is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
