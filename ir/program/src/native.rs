//! Calls to operators that users wrote in machine code.

use std::collections::BTreeMap;

use anyshape_core::{Tensor, TensorType};

use crate::run::RunError;

/// A node's attributes. Integers are `i64`, and text is a vector of `u8`.
pub type Attributes = BTreeMap<String, Tensor>;

/// A use of a native operator. It only names the code, which is resolved when a program is linked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Native {
    /// The ONNX domain and name.
    pub name: String,
    /// The operator's signature for this node, as in `f32[n] -> f32[count]`.
    pub signature: String,
    /// The node's attributes.
    pub attributes: Attributes,
    /// The signature's names for the symbols that the results bind, in order.
    pub sizes: Vec<String>,
}

/// The arguments of one call of a [`Native`] operator.
#[derive(Clone, Copy)]
pub struct NativeCall<'a> {
    /// The node's name in the model.
    pub node: &'a str,
    /// The operands.
    pub args: &'a [Tensor],
    /// The types of the results, whose new symbols follow `syms`.
    pub results: &'a [TensorType],
    /// The values of the symbols so far.
    pub syms: &'a [i64],
}

impl NativeCall<'_> {
    /// The error for this node.
    pub fn failure(&self, problem: String) -> RunError {
        RunError::Node { node: self.node.to_owned(), problem }
    }
}
