//! The value of an ONNX name during import: a tensor, a sequence of tensors, or nothing.

use anyshape_graph::NodeId;

/// The value that a name stands for. An optional that holds a value is that value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Tensor(NodeId),
    Sequence(Vec<NodeId>),
    /// An operand that is left out, or an empty optional.
    Absent,
}

impl Value {
    pub fn tensors(&self) -> &[NodeId] {
        match self {
            Value::Tensor(x) => std::slice::from_ref(x),
            Value::Sequence(items) => items,
            Value::Absent => &[],
        }
    }
}
