//! anyshape as a plugin execution provider for ONNX Runtime 1.24 and later.
//!
//! ONNX Runtime offers a graph, and the provider claims the partitions that it has compiled. The
//! modules form layers, and each uses only those listed before it:
//!
//! 1. `ort`: safe wrappers of ONNX Runtime's C interface.
//! 2. `report`, `host` and `settings`: what ran where, and a session's options.
//! 3. `weights`, `precompiled`, `offered` and `partition`: the graph as ONNX's messages, and its cuts.
//! 4. `inputs`, `hints` and `kernel`: the calls of a compiled partition.
//! 5. `provider`: the decisions for one session.
//! 6. `entry`: the functions that ONNX Runtime calls.
//!
//! This crate's Rust interface serves only the Python package, and changes without notice.

mod entry;
mod hints;
mod host;
mod inputs;
mod kernel;
mod offered;
mod ort;
mod partition;
mod precompiled;
mod provider;
mod report;
mod settings;
mod weights;

pub use host::Host;

/// The provider's name in ONNX Runtime.
const NAME: &std::ffi::CStr = c"AnyshapeExecutionProvider";
