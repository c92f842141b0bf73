//! A stand-in for NVIDIA's driver that executes PTX on the CPU, for tests.
//!
//! Under the name `libcuda.so.1`, the runtime opens this library as it would the driver. The
//! instructions follow NVIDIA's manual, "Parallel Thread Execution ISA". An instruction or a
//! modifier that is not implemented is an error when its module is loaded.

mod block;
mod driver;
mod instructions;
mod kernel;
mod machine;
mod memory;
mod syntax;
#[cfg(test)]
mod tests;
mod types;

type Result<T = ()> = std::result::Result<T, String>;
