//! Reads ONNX files into graphs.
//!
//! The modules form layers, and each uses only those listed before it:
//!
//! 1. Decoding: `proto`, `error`, `data_files`, `files`, `tensor`, `value_files`, `write`.
//! 2. Values and the model: `list`, `value`, `strings`, `regex`, `ports`, `onnx_file`.
//! 3. Import state: `order`, `trace`, `inputs`, `body`, `branch`, `scope`, `node`.
//! 4. The operators: `ops`, and `table`, which documents them.
//! 5. The driver: `support`, `dispatch`, `import`, `single`, and `surgery`, which derives other models.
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
mod list;
mod node;
mod onnx_file;
mod ops;
mod order;
mod ports;
#[doc(hidden)]
pub mod proto;
mod regex;
mod scope;
mod single;
mod strings;
mod support;
mod surgery;
mod table;
mod tensor;
mod trace;
mod value;
mod value_files;
#[doc(hidden)]
pub mod write;

pub use data_files::resolve as resolve_data_file;
pub use error::{Error, Unsupported};
pub use files::{Contents, Files, Mapping};
pub use inputs::Options;
pub use onnx_file::{Definition, OnnxFile};
pub use ops::has_operator;
pub use order::reads;
pub use ports::{Declared, kind_of};
pub use single::add_operator;
pub use surgery::NodeInfo;
#[doc(hidden)]
pub use table::operator_table;
pub use tensor::{read_tensor, write_tensor};
pub use value_files::{read_value, write_value};
