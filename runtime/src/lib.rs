//! Loads and runs programs compiled by anyshape

mod code;
mod tile;

pub use code::{Code, LoadError};
