//! Compile a tensor program once, and run it at any shape.
//!
//! [`Model::load`] reads an ONNX or `.any` file and compiles it, or loads an artifact that was
//! compiled earlier. Sizes stay symbolic down to the machine code,
//! so a new batch, length or image size costs microseconds and never a compile.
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
//! [`Options`] chooses the back end and the threads, and [`Graph`] builds a program in Rust, and
//! [`Operators`] adds operators of your own.

mod accuracy;
mod bindings;
mod builder;
mod cache;
mod calibration;
#[doc(hidden)]
pub mod cli;
mod compile;
mod document;
mod error;
#[doc(hidden)]
pub mod internal;
mod jit;
mod lower;
mod model;
mod operators;
mod options;
mod pipeline;
mod ports;
mod precision;
mod profiles;
mod ptxas;
mod replace;
mod samples;
mod self_test;
mod snapshot;
mod source;
mod tensor_files;
mod tuning;
mod weights;

#[doc(no_inline)]
pub use anyshape_plugin as plugin;
pub use anyshape_runtime::{
    Buffer, Canceller, Cpu, DType, Element, Error, ErrorKind, Outputs, Port, Size, State, Stats,
    Target, Tensor, TensorError,
};
pub use builder::{
    Attention, Attribute, Axes, Condition, Conv, Coordinate, Coordinates, Csr, Dim, Expr, Extent,
    Graph, Node, Operand, Rng, Shape, Subscript, Value, Values, keepdims,
};
pub use model::Model;
pub use operators::Operators;
pub use options::{Backend, Options};
pub use precision::{Precision, Weights};

#[cfg(doctest)]
#[doc = include_str!("../docs/builder.md")]
mod builder_guide {}

#[cfg(doctest)]
#[doc = include_str!("../docs/custom-operators.md")]
mod operators_guide {}

/// The result of whatever can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;
