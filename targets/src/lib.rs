//! One description of each processor that anyshape generates code for, as data.
//!
//! Templates, back ends and the runtime read a [`CpuSpec`] or a [`GpuSpec`], and never compare one
//! processor with another. A new CPU of a known architecture is a variant of [`Cpu`] and its row in
//! `cpu.rs`.
//!
//! This crate is internal. Its interface changes without notice; use `anyshape` instead.

mod cpu;
mod gpu;
mod host;
mod tile;

pub use cpu::{Architecture, Cpu, CpuSpec, MATRIX_TILES};
pub use gpu::{Gpu, GpuSpec};
pub use tile::{TileShape, Word};
