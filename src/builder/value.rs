//! A tensor within a graph, and its type and shape.

use std::fmt;

use anyshape_core::TensorType;
use anyshape_graph::{NodeId, Result};

use super::state::{ScopeId, State};
use super::{Dim, Graph};
use crate::DType;

/// A tensor within a [`Graph`]. Cloning it is cheap, and it prints as `f32[batch, 64]`.
///
/// Wherever an axis is asked for, a negative one counts from the end.
#[derive(Clone)]
#[must_use]
pub struct Value {
    pub(super) graph: Graph,
    pub(super) scope: ScopeId,
    /// `None` if making it failed.
    pub(super) node: Option<NodeId>,
}

impl Value {
    /// The graph that it is in.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The element type. After an error, this and the shape mean nothing.
    #[track_caller]
    pub fn dtype(&self) -> DType {
        self.inspect(|_, ty| Ok(ty.dtype)).unwrap_or(DType::F32)
    }

    /// The number of axes.
    #[track_caller]
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The size of each axis.
    #[track_caller]
    pub fn shape(&self) -> Vec<Dim> {
        let sizes = |g: &State, ty: TensorType| ty.shape.into_iter().map(|n| g.public(n)).collect();
        self.inspect(|g, ty| Ok(sizes(g, ty))).unwrap_or_default()
    }

    /// The size of each axis, for a known number of axes: `let [rows, cols] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [Dim; N] {
        let sizes = self.inspect(|g, ty| {
            let wrong = |_| g.error(format!("{} does not have {N} axes", g.names().show(&ty)));
            Ok(<[_; N]>::try_from(ty.shape.clone()).map_err(wrong)?.map(|size| g.public(size)))
        });
        sizes.unwrap_or_else(|| std::array::from_fn(|_| 0.into()))
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(&self, axis: isize) -> Dim {
        self.inspect(|g, ty| Ok(g.public(ty.shape[g.axis(axis as i64, ty.shape.len())?].clone())))
            .unwrap_or(0.into())
    }

    /// The number of elements.
    #[track_caller]
    pub fn size(&self) -> Dim {
        self.shape().iter().fold(1.into(), |count, size| count * size)
    }

    /// Its one integer element as a size, which the program computes while it runs.
    #[track_caller]
    pub fn to_dim(&self) -> Dim {
        let size = self.graph.attempt(|g| {
            let x = g.node(self)?;
            anyshape_graph::ensure!(g, !g.dtype(x).is_float(), "a size cannot be {}", g.dtype(x));
            let size = g.size_from(x, "size")?;
            Ok(g.public(size))
        });
        size.unwrap_or(0.into())
    }

    #[track_caller]
    fn inspect<T>(&self, read: impl FnOnce(&State, TensorType) -> Result<T>) -> Option<T> {
        self.graph.attempt(|g| {
            let (home, node) = g.home(self)?;
            read(g, home.ty(node))
        })
    }

    #[track_caller]
    pub(super) fn apply(&self, add: impl FnOnce(&mut State, NodeId) -> Result<NodeId>) -> Value {
        self.graph.build(|g| {
            let x = g.node(self)?;
            add(g, x)
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.graph.0.borrow().home(self) {
            Ok((graph, node)) => graph.names().show(&graph.ty(node)).fmt(f),
            Err(_) => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
