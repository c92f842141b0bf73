//! A simulated GPU. It runs the loop IR of GPU kernels as one more device of the runtime, and
//! reports the races and stray accesses that a real device would let pass.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod device;
mod interpreter;

pub use device::SimulatedKernels;
pub use interpreter::{Byte, SlowAccess, simulate, slow_accesses};
