//! Compiled code against the interpreter, bit for bit, on each back end and CPU level.

mod control;
mod harness;
mod memory;
mod objects;
mod ops;
mod tiles;
