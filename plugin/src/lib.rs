//! Native operators for anyshape, in safe Rust. `anyshape new-op NAME` writes a project that uses this.
//!
//! ```
//! use anyshape_plugin::{Call, Operator, Result};
//!
//! fn positives(call: &Call) -> Result<()> {
//!     let x = call.input::<f32>(0)?;
//!     let kept = || x.iter().copied().filter(|&value| value > 0.0);
//!     call.set_size("count", kept().count())?;
//!     call.output::<f32>(0)?.iter_mut().zip(kept()).for_each(|(slot, value)| *slot = value);
//!     Ok(())
//! }
//!
//! anyshape_plugin::export![Operator::new("com.example.Positives", "f32[n] -> f32[count]", positives)];
//! ```
//!
//! Build it as a `cdylib` and load it with `--ops`, or give the [`Operator`] to `anyshape` in the
//! same program. An error or a panic fails the call that met it, and no other.

#[doc(hidden)]
pub mod abi;
mod call;
mod operator;
mod tensor;

pub use call::{Call, Node};
pub use operator::Operator;
#[doc(hidden)]
pub use operator::{panic_message, register};
pub use tensor::{DType, Element, Input, Output};

/// Any error. `"text".into()` makes one.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A result whose default error type is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Defines the entry point of a library that has these [`Operator`]s. Use it once.
#[macro_export]
macro_rules! export {
    ($($operator:expr),* $(,)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn anyshape_op_register(
            host: *const $crate::abi::Host,
            registry: *mut $crate::abi::Registry,
        ) -> u32 {
            let operators = || ::std::vec![$($operator),*];
            // SAFETY: `register` needs the entry point's own arguments, which these are.
            unsafe { $crate::register(host, registry, operators) }
        }
    };
}

/// The files that `anyshape new-op` copies, so that a project needs nothing from a registry.
#[doc(hidden)]
pub const SOURCES: &[(&str, &str)] = &[
    ("include/anyshape_op.h", include_str!("../include/anyshape_op.h")),
    ("src/abi.rs", include_str!("abi.rs")),
    ("src/call.rs", include_str!("call.rs")),
    ("src/lib.rs", include_str!("lib.rs")),
    ("src/operator.rs", include_str!("operator.rs")),
    ("src/tensor.rs", include_str!("tensor.rs")),
];
