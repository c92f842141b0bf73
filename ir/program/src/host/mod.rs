//! The built-in operators that run on the host, in Rust. A program calls them as native operators.
//!
//! They are for work that has no useful loop nest: work on strings, and algorithms that branch on
//! their data or are planned for each size.

mod fourier;
mod suppression;

use anyshape_core::Tensor;

use crate::run::RunError;
use crate::{Attributes, Native, NativeCall, strings};

type Result<T, E = String> = std::result::Result<T, E>;

/// A built-in operator.
pub struct HostOperator {
    /// Its name in a program.
    pub name: &'static str,
    /// Its signature, as a native operator states one.
    pub signature: &'static str,
    pub(crate) run: fn(&[Tensor], &Attributes) -> Result<Vec<Tensor>>,
}

macro_rules! operators {
    ($($run:ident: $signature:literal,)*) => {
        &[$(HostOperator {
            name: concat!("anyshape.", stringify!($run)),
            signature: $signature,
            run: $run,
        }),*]
    };
}
pub(crate) use operators;

/// The built-in operator with this name.
pub fn find(name: &str) -> Option<&'static HostOperator> {
    let families = [strings::OPERATORS, fourier::OPERATORS, suppression::OPERATORS];
    families.into_iter().flatten().find(|operator| operator.name == name)
}

impl HostOperator {
    /// Runs one call, whose arguments are on the host.
    pub fn call(&self, native: &Native, call: NativeCall<'_>) -> Result<Vec<Tensor>, RunError> {
        if native.signature != self.signature {
            return Err(call.failure(format!("its signature must be `{}`", self.signature)));
        }
        // A long operator gives up once it is cancelled.
        let result = (self.run)(call.args, &native.attributes);
        crate::run::proceed().and(result.map_err(|problem| call.failure(problem)))
    }
}

pub(crate) fn integer(attributes: &Attributes, name: &str) -> Option<i64> {
    Some(attributes.get(name)?.scalars().next()?.to_int() as i64)
}
