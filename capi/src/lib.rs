//! The C interface of `anyshape-runtime`.
//!
//! `include/anyshape.h` documents each function, and what it asks of its pointers. A null pointer
//! is an error wherever the header does not allow one.

#![expect(missing_docs, clippy::missing_safety_doc, reason = "the header has them")]

mod boundary;
mod calls;
mod loading;
mod ports;
mod serving;
mod state;

pub use boundary::*;
pub use calls::*;
pub use loading::*;
pub use ports::*;
pub use serving::*;
pub use state::*;
