//! The names that every operator family's file uses.

pub use anyshape_core::scalar::{Binary, Compare, Func, Unary};
pub use anyshape_core::{Cond, DType, Dim, Scalar, Tensor};
pub use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Term, replaced, t};

pub use super::operator::{Import, MICROSOFT, Operator, in_domain, many, one, values};
pub use crate::error::Result;
pub(crate) use crate::error::{ensure, invalid, unsupported};
pub use crate::node::Node;
