//! Symbolic tensor types, and the declarations and guards that graphs and programs share.

use std::sync::Arc;

use crate::dim::Named;
use crate::{Cond, DType, Dim};

/// The size of each axis.
pub type Shape = Vec<Dim>;

/// An element type and a symbolic shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis. Every size is at least 0.
    pub shape: Shape,
}

impl TensorType {
    /// A type with these parts.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The sizes, if they are all constants.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|size| size.as_const()?.try_into().ok()).collect()
    }
}

impl std::fmt::Display for Named<'_, TensorType> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.1.dtype, self.0.show(&self.1.shape))
    }
}

/// An input or output as the caller sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name that the model gave it.
    pub name: String,
    /// The tensor's type. For an input it is as declared: an axis whose size is the next unbound
    /// symbol binds that symbol.
    pub ty: TensorType,
}

/// A condition that is checked at run time, as soon as its symbols are bound.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guard {
    /// What must hold.
    pub cond: Cond,
    /// The name of the source node that needs the condition.
    pub origin: Arc<str>,
}
