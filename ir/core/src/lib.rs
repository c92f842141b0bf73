//! The vocabulary that every stage of anyshape shares: symbolic sizes with their prover, element
//! types, tensors, typed ids, limits and cancellation.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

#[cfg(feature = "ndarray")]
mod array;
mod bytes;
pub mod cancel;
pub mod dim;
mod dtype;
pub mod exit;
pub mod float_mode;
pub mod foreign;
pub mod fork;
mod id;
pub mod limits;
mod mapped;
mod minifloat;
pub mod os;
pub mod parallel;
pub mod scalar;
pub mod sums;
mod tensor;
mod types;

pub use bytes::{AlignedBytes, Recycler};
pub use dim::{Cond, Dim, Facts, Index, Sym};
pub use dtype::{Class, DType, Element};
pub use mapped::MappedFile;
pub use minifloat::Minifloat;
pub use scalar::Scalar;
pub use tensor::{Remote, Tensor, TensorError};
pub use types::{Guard, Port, Shape, TensorType};
