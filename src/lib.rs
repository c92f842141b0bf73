//! Compile a tensor program once, and run it at any shape.
//!
//! [`Model::load`] reads an ONNX or `.any` file and compiles it. Sizes stay symbolic down to the
//! machine code, so a new batch, length or image size costs microseconds and never a compile.
//!
//! ```
//! use anyshape::{Model, Tensor};
//!
//! let model = Model::load("examples/block.any")?;
//! for seq in [1, 7, 100] {
//!     let x = Tensor::new(&[2, seq, 64], &vec![0.5f32; 2 * seq * 64])?;
//!     let outputs = model.run([("x", x)])?;
//!     assert_eq!(outputs["y"].shape(), [2, seq, 64]);
//! }
//! # Ok::<(), anyshape::Error>(())
//! ```
//!
//! [`Options`] chooses the back end and the threads, and [`Graph`] builds a program in Rust.

mod builder;
mod calls;
#[doc(hidden)]
pub mod cli;
mod error;
mod lower;
mod model;
mod options;
mod outputs;
mod pipeline;
mod port;
mod source;
mod state;
mod weights;

pub use anyshape_ir::{Cpu, DType, Element, Tensor, TensorError};
pub use anyshape_runtime::Buffer;
pub use builder::{Graph, Operand, Value};
pub use error::{Error, ErrorKind};
pub use model::{Model, Stats};
pub use options::{Backend, Options};
pub use outputs::Outputs;
pub use port::{Port, Size};
pub use state::State;

/// The result of whatever can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;
