//! Composite operators, built from the graph's primitive ones. The ONNX importer and the builder
//! share them.

mod einsum;
mod random;
mod select;
mod term;

pub use random::Stream;
pub use select::replaced;
pub use term::{Term, t};

use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim, Scalar};
use anyshape_program::{Attributes, host};

use super::{Graph, NodeId, Op, Result};

/// Returns an error about the graph's current origin unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($graph:expr, $holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err($graph.error(format!($($message)*)));
        }
    };
}

fn sorted(axes: &[usize]) -> Vec<usize> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes
}

impl Graph {
    /// Adds a formula's nodes.
    pub fn eval(&mut self, term: Term) -> Result<NodeId> {
        term.add_to(self, DType::F32)
    }

    /// `x` in the type that kernels compute in, so that a formula of several steps rounds once.
    pub fn widen(&mut self, x: NodeId) -> Result<NodeId> {
        self.cast(x, self.dtype(x).widened())
    }

    /// A tensor of this shape that is filled with `value`.
    pub fn fill(&mut self, value: Scalar, shape: &[Dim]) -> Result<NodeId> {
        self.add(Op::Fill(value, shape.to_vec()), &[])
    }

    /// The shape of `x`, which must have rank `N`.
    pub fn sizes<const N: usize>(&self, x: NodeId) -> Result<[Dim; N]> {
        self.shape(x).try_into().map_err(|shape: Vec<Dim>| {
            self.error(format!("it needs rank {N}, not {}", self.names().show(&shape)))
        })
    }

    /// Proves or guards `cond`. If it can never hold, the error is `problem`.
    pub fn need(&mut self, cond: Cond, problem: &str) -> Result<()> {
        self.require(cond).map_err(|_| self.error(problem))
    }

    /// Proves or guards that `x` has this shape, as [`Graph::need`] does.
    pub fn need_shape(&mut self, x: NodeId, shape: &[Dim], problem: &str) -> Result<()> {
        let same = Cond::all(self.shape(x).iter().zip(shape).map(|(a, b)| a.equals(b)));
        self.need(same & (self.rank(x) == shape.len()).into(), problem)
    }

    /// Normalises `axes` to count from the start, in the order given. None may be repeated.
    pub fn axes(&self, axes: &[i64], rank: usize) -> Result<Vec<usize>> {
        let found: Result<Vec<_>, _> = axes.iter().map(|&axis| self.axis(axis, rank)).collect();
        let found = found?;
        ensure!(self, sorted(&found).is_sorted_by(|a, b| a < b), "the axes {axes:?} repeat one");
        Ok(found)
    }

    /// Removes `axes`, which must have size 1.
    pub fn squeeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let mut shape = Vec::new();
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            if axes.contains(&axis) {
                self.need(size.equals(1), &format!("axis {axis} must have size 1"))?;
            } else {
                shape.push(size);
            }
        }
        self.reshape(x, &shape)
    }

    /// Adds axes of size 1, which are `axes` of the result.
    pub fn unsqueeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let mut shape = self.shape(x);
        for axis in sorted(axes) {
            ensure!(self, axis <= shape.len(), "there is no place for an axis {axis}");
            shape.insert(axis, Dim::ONE);
        }
        self.reshape(x, &shape)
    }

    /// Moves one axis and keeps the order of the others.
    pub fn move_axis(&mut self, x: NodeId, from: usize, to: usize) -> Result<NodeId> {
        let rank = self.rank(x);
        let mut order: Vec<usize> = (0..rank).collect();
        let moved = order.remove(self.axis(from as i64, rank)?);
        order.insert(self.axis(to as i64, rank)?, moved);
        self.transpose(x, &order)
    }

    /// `size` elements of one axis, from `start`.
    pub fn part(&mut self, x: NodeId, axis: usize, start: &Dim, size: &Dim) -> Result<NodeId> {
        self.narrow(x, axis, start, &Dim::ONE, size)
    }

    /// Joins `parts` along an axis.
    pub fn concat(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId> {
        self.add(Op::Concat(axis), parts)
    }

    /// Reduces `axes`, given in any order. They remain with size 1.
    pub fn reduce(&mut self, op: Binary, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        self.add(Op::Reduce(op, sorted(axes)), &[x])
    }

    /// The mean of floats over `axes`, given in any order. They remain with size 1.
    pub fn mean(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        self.add(Op::Mean(sorted(axes)), &[x])
    }

    /// The one element of `x`, as a tensor of rank 0.
    pub fn only(&mut self, x: NodeId) -> Result<NodeId> {
        let ty = self.ty(x);
        let problem = format!("it needs one element, not {}", self.names().show(&ty));
        self.need(Cond::all(ty.shape.iter().map(|size| size.equals(1))), &problem)?;
        self.reshape(x, &[])
    }

    /// The one element of `x` as a dim. If it depends on data, it is a new symbol called `name`.
    pub fn size_from(&mut self, x: NodeId, name: &str) -> Result<Dim> {
        let x = self.only(x)?;
        let x = self.cast(x, DType::I64)?;
        Ok(self.bind(x, name)?.swap_remove(0))
    }

    /// `x` flattened to a vector.
    pub fn flat(&mut self, x: NodeId) -> Result<NodeId> {
        self.reshape(x, &[self.ty(x).count()])
    }

    /// Calls the [built-in operator](anyshape_program::host) `anyshape.{name}`.
    pub fn call_built_in(
        &mut self,
        name: &str,
        attributes: Attributes,
        args: &[NodeId],
    ) -> Result<Vec<NodeId>> {
        let operator = host::find(&format!("anyshape.{name}")).expect("the operator is built in");
        self.call_native(operator.name, operator.signature, attributes, args)
    }

    /// `x` reversed along an axis.
    pub fn reverse(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let length = self.shape(x).swap_remove(axis);
        self.narrow(x, axis, &(&length - 1), &Dim::from(-1), &length)
    }
}
