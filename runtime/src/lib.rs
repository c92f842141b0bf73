//! Loads and runs programs compiled by anyshape: shape plans, memory and threads.
//!
//! It links no compiler. Its interface is internal for now; use `anyshape` instead.

mod call;
mod code;
mod memory;
mod plan;
mod pool;
mod program;
mod segment;
mod sink;
mod tile;

pub use code::{Code, LoadError};
pub use pool::thread_count;
pub use program::{Event, Program, Stats};
pub use sink::{Buffer, Delivered, Sink};
