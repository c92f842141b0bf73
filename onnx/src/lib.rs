//! Reads ONNX files into graphs.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod body;
mod branch;
mod data_files;
mod error;
mod files;
mod inputs;
mod model;
mod node;
mod ops;
mod order;
mod proto;
mod scope;
mod support;
mod table;
mod tensor;
mod trace;
#[doc(hidden)]
pub mod write;

pub use error::Error;
pub use files::{Contents, Files};
pub use model::{Declared, Model, Options};
pub use ops::{Definition, has_operator};
pub use support::Unsupported;
#[doc(hidden)]
pub use table::operator_table;
pub use tensor::{read_tensor, write_tensor};
