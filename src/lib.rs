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

// Some helpers of the private modules serve only the command line.
#![cfg_attr(not(feature = "cli"), allow(dead_code))]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod analysis;
mod background;
mod builder;
mod cache;
#[cfg(feature = "cli")]
pub mod cli;
mod compile;
mod document;
mod error;
mod jit;
mod kernel;
mod model;
mod model_file;
mod operators;
mod options;
mod ports;
mod provenance;
mod replace;
mod self_test;
mod source;
#[cfg(feature = "cli")]
mod tensor_files;
mod tiers;

pub use anyshape_compiler::{Precision, Weights};
#[doc(no_inline)]
pub use anyshape_plugin as plugin;
pub use anyshape_runtime::{
    AnyValue, Batcher, Buffer, Canceller, Cpu, DType, Element, Error, ErrorKind, Outputs, Port,
    Size, State, Stats, Strings, Target, Tensor, TensorError, ValueKind,
};
#[doc(hidden)]
pub use builder::binding;
pub use builder::{
    Attention, Attribute, Axes, Condition, Conv, Coordinate, Coordinates, Csr, Dim, Expr, Extent,
    Graph, Node, Operand, Rng, Shape, Subscript, Value, Values, keepdims,
};
pub use kernel::Kernel;
pub use model::Model;
pub use model_file::{Declared, ModelFile, Unsupported};
pub use operators::Operators;
pub use options::{Backend, Options};

#[cfg(doctest)]
#[doc = include_str!("../docs/builder.md")]
mod builder_guide {}

#[cfg(doctest)]
#[doc = include_str!("../docs/custom-operators.md")]
mod operators_guide {}

/// The result of whatever can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[doc(hidden)]
pub use replace::output as replace_file;
