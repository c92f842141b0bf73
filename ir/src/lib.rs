//! The data that flows through anyshape: symbolic dims, tensors, the graph and the loop IR.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod cpu;
mod dtype;
mod id;
pub mod loops;
pub mod scalar;
mod tensor;

pub use cpu::Cpu;
pub use dtype::{Class, DType, Element};
pub use scalar::Scalar;
pub use tensor::{AlignedBytes, Tensor, TensorError};
