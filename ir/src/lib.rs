//! The data that flows through anyshape: symbolic dims, tensors, the graph and the loop IR.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

#[cfg(feature = "ndarray")]
mod array;
mod bytes;
pub mod cancel;
mod cpu;
pub mod dim;
mod dtype;
pub mod float_mode;
pub mod foreign;
mod gpu;
pub mod graph;
mod id;
pub mod limits;
pub mod loops;
mod minifloat;
pub mod parallel;
pub mod program;
pub mod run;
pub mod scalar;
pub mod sums;
mod tensor;

pub use bytes::{AlignedBytes, Recycler};
pub use cpu::Cpu;
pub use dim::{Cond, Dim, Facts, Index, Sym};
pub use dtype::{Class, DType, Element};
pub use gpu::Gpu;
pub use minifloat::Minifloat;
pub use scalar::Scalar;
pub use tensor::{Remote, Tensor, TensorError};
