//! Reads ONNX files into graphs.
//!
//! The modules form layers, and each uses only those listed before it:
//!
//! 1. Decoding: `proto`, `error`, `data_files`, `files`, `tensor`, `onnx_file`, `write`.
//! 2. Import state: `value`, `order`, `trace`, `inputs`, `body`, `branch`, `scope`, `node`.
//! 3. The operators: `ops`, and `table`, which documents them.
//! 4. The driver: `support`, `dispatch`, `import`.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod body;
mod branch;
mod data_files;
mod dispatch;
mod error;
mod files;
mod import;
mod inputs;
mod node;
mod onnx_file;
mod ops;
mod order;
mod proto;
mod scope;
mod support;
mod table;
mod tensor;
mod trace;
mod value;
#[doc(hidden)]
pub mod write;

pub use error::{Error, Unsupported};
pub use files::{Contents, Files};
pub use inputs::Options;
pub use onnx_file::{Declared, Definition, OnnxFile};
pub use ops::has_operator;
#[doc(hidden)]
pub use table::operator_table;
pub use tensor::{read_tensor, write_tensor};
