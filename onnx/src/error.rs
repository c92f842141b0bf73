//! The errors of the importer.

use std::fmt;
use std::path::PathBuf;

use anyshape_core::{Cond, TensorError};
use anyshape_graph::{self as graph, NodeId};

/// Why a model or a tensor cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, unreadable, or not what it should be.
    #[error("cannot read `{}`: {problem}", path.display())]
    File {
        /// The model, or one of its data files.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The data breaks the rules of ONNX, other than within one node.
    #[error("{0}")]
    Invalid(String),
    /// The options do not fit the model.
    #[error("{0}")]
    Options(String),
    /// The sparse weights would exceed the memory limit once their zeros are filled in.
    #[error("cannot expand the sparse weights: {0}")]
    Memory(anyshape_core::TensorError),
    /// A node cannot work on its operands.
    #[error("node `{node}`: {problem}\n  in {operator}({operands})")]
    Node {
        /// The node's name.
        node: String,
        /// Its operator.
        operator: String,
        /// The type of each operand.
        operands: String,
        /// What is wrong.
        problem: String,
    },
    /// An input decides a rank or axes. Import again with it in [`crate::Options::constants`].
    #[error("input `{input}` decides a rank or axes at node `{node}`, so its value must be fixed")]
    NeedsValue {
        /// The input's name.
        input: String,
        /// The node that needs it.
        node: String,
    },
    /// An input has no declared rank. Import again with it in [`crate::Options::shapes`].
    #[error("input `{input}` has no declared rank, so its shape must be given")]
    NeedsShape {
        /// The input's name.
        input: String,
    },
    /// The model uses operators, attributes or types that anyshape does not support.
    #[error("the model uses what is not supported:{}", lines(.0))]
    Unsupported(Vec<Unsupported>),
}

/// Nodes that cannot be imported, all for one reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// The operator, with its domain unless that is the standard one; or `input` or `output`.
    pub operator: String,
    /// How many there are.
    pub count: usize,
    /// Why they cannot be imported.
    pub reason: String,
    /// The name of one of them.
    pub node: String,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operator, count, reason, node } = self;
        match count {
            1 => write!(f, "{operator} `{node}`: {reason}"),
            _ => write!(f, "{operator} `{node}` and {} more: {reason}", count - 1),
        }
    }
}

fn lines(all: &[Unsupported]) -> String {
    all.iter().map(|one| format!("\n  {one}")).collect()
}

/// Why a node cannot be imported. The caller adds the node's name and operands.
#[derive(Debug)]
pub enum Problem {
    /// The node breaks its operator's rules.
    Invalid(String),
    /// The node is valid, but anyshape cannot do it.
    Unsupported(String),
    /// The elements of this value must be known on import.
    NeedsValue {
        value: NodeId,
        /// The node that needs them.
        node: String,
    },
    /// Within a loop, something that must be fixed changes between iterations.
    Varies(String),
    /// The ranks of the node's results depend on this condition. The number tells a node's forks apart.
    Fork(usize, Cond),
    /// A complete error, from a file or from a node in a subgraph, which needs no more context.
    Complete(Error),
}

pub type Result<T, E = Problem> = std::result::Result<T, E>;

impl From<graph::Error> for Problem {
    fn from(error: graph::Error) -> Self {
        Problem::Invalid(error.message)
    }
}

impl From<TensorError> for Problem {
    fn from(error: TensorError) -> Self {
        Problem::Invalid(error.to_string())
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::Complete(error)
    }
}

/// Returns [`Problem::Invalid`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::error::Problem::Invalid(format!($($message)*)))
    };
}

/// Returns [`Problem::Unsupported`] with a formatted reason.
macro_rules! unsupported {
    ($($reason:tt)*) => {
        return Err($crate::error::Problem::Unsupported(format!($($reason)*)))
    };
}

/// Returns [`Problem::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            $crate::error::invalid!($($message)*);
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
