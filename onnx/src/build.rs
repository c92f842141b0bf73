//! Ways of adding nodes that many operators share.

use anyshape_ir::graph::{Graph, NodeId, Op};
use anyshape_ir::scalar::Binary;
use anyshape_ir::{Cond, DType, Dim, Scalar};

use crate::error::{Problem, Result, ensure};
use crate::term::Term;

pub trait Build {
    /// Adds a formula's nodes.
    fn eval(&mut self, term: Term) -> Result<NodeId>;

    /// `x` as `f32` if it has a half type, so that a formula of several steps rounds once.
    fn widen(&mut self, x: NodeId) -> Result<NodeId>;

    /// `value` everywhere.
    fn fill(&mut self, value: Scalar, shape: &[Dim]) -> Result<NodeId>;

    /// The shape of `x`, which must have rank `N`.
    fn sizes<const N: usize>(&self, x: NodeId) -> Result<[Dim; N]>;

    /// Proves or guards `cond`. If it can never hold, the error is `problem`.
    fn need(&mut self, cond: Cond, problem: &str) -> Result<()>;

    /// [`Build::need`] for `x` to have this shape.
    fn need_shape(&mut self, x: NodeId, shape: &[Dim], problem: &str) -> Result<()>;

    /// `axes` counted from the start, in the order given. None may be repeated.
    fn axes(&self, axes: &[i64], rank: usize) -> Result<Vec<usize>>;

    /// Removes `axes`, which must have size 1.
    fn squeeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId>;

    /// Adds axes of size 1, which are `axes` of the result.
    fn unsqueeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId>;

    /// Moves one axis and keeps the order of the others.
    fn move_axis(&mut self, x: NodeId, from: usize, to: usize) -> Result<NodeId>;

    /// `size` elements of one axis, from `start`.
    fn part(&mut self, x: NodeId, axis: usize, start: &Dim, size: &Dim) -> Result<NodeId>;

    fn concat(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId>;

    /// Reduces `axes`, given in any order. They remain with size 1.
    fn reduce(&mut self, op: Binary, x: NodeId, axes: &[usize]) -> Result<NodeId>;

    /// The mean of floats over `axes`, given in any order. They remain with size 1.
    fn mean(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId>;

    /// The one element of `x`, as a tensor of rank 0.
    fn only(&mut self, x: NodeId) -> Result<NodeId>;

    /// The one element of `x` as a dim. If it depends on data, it is a new symbol called `name`.
    fn size_from(&mut self, x: NodeId, name: &str) -> Result<Dim>;
}

fn sorted(axes: &[usize]) -> Vec<usize> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes
}

impl Build for Graph {
    fn eval(&mut self, term: Term) -> Result<NodeId> {
        term.add_to(self, DType::F32)
    }

    fn widen(&mut self, x: NodeId) -> Result<NodeId> {
        Ok(self.cast(x, self.dtype(x).widened())?)
    }

    fn fill(&mut self, value: Scalar, shape: &[Dim]) -> Result<NodeId> {
        Ok(self.add(Op::Fill(value, shape.to_vec()), &[])?)
    }

    fn sizes<const N: usize>(&self, x: NodeId) -> Result<[Dim; N]> {
        self.shape(x).try_into().map_err(|shape: Vec<Dim>| {
            Problem::Invalid(format!("it needs rank {N}, not {}", self.names().show(&shape)))
        })
    }

    fn need(&mut self, cond: Cond, problem: &str) -> Result<()> {
        self.require(cond).map_err(|_| Problem::Invalid(problem.to_owned()))
    }

    fn need_shape(&mut self, x: NodeId, shape: &[Dim], problem: &str) -> Result<()> {
        let same = Cond::all(self.shape(x).iter().zip(shape).map(|(a, b)| a.equals(b)));
        self.need(same & (self.rank(x) == shape.len()).into(), problem)
    }

    fn axes(&self, axes: &[i64], rank: usize) -> Result<Vec<usize>> {
        let found: Result<Vec<_>, _> = axes.iter().map(|&axis| self.axis(axis, rank)).collect();
        let found = found?;
        ensure!(sorted(&found).is_sorted_by(|a, b| a < b), "the axes {axes:?} repeat one");
        Ok(found)
    }

    fn squeeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let mut shape = Vec::new();
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            if axes.contains(&axis) {
                self.need(size.equals(1), &format!("axis {axis} must have size 1"))?;
            } else {
                shape.push(size);
            }
        }
        Ok(self.reshape(x, &shape)?)
    }

    fn unsqueeze(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let mut shape = self.shape(x);
        for axis in sorted(axes) {
            ensure!(axis <= shape.len(), "there is no place for an axis {axis}");
            shape.insert(axis, Dim::ONE);
        }
        Ok(self.reshape(x, &shape)?)
    }

    fn move_axis(&mut self, x: NodeId, from: usize, to: usize) -> Result<NodeId> {
        let rank = self.rank(x);
        let mut order: Vec<usize> = (0..rank).collect();
        let moved = order.remove(self.axis(from as i64, rank)?);
        order.insert(self.axis(to as i64, rank)?, moved);
        Ok(self.transpose(x, &order)?)
    }

    fn part(&mut self, x: NodeId, axis: usize, start: &Dim, size: &Dim) -> Result<NodeId> {
        Ok(self.narrow(x, axis, start, &Dim::ONE, size)?)
    }

    fn concat(&mut self, parts: &[NodeId], axis: usize) -> Result<NodeId> {
        Ok(self.add(Op::Concat(axis), parts)?)
    }

    fn reduce(&mut self, op: Binary, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        Ok(self.add(Op::Reduce(op, sorted(axes)), &[x])?)
    }

    fn mean(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        Ok(self.add(Op::Mean(sorted(axes)), &[x])?)
    }

    fn only(&mut self, x: NodeId) -> Result<NodeId> {
        let ty = self.ty(x);
        let problem = format!("it needs one element, not {}", self.names().show(&ty));
        self.need(Cond::all(ty.shape.iter().map(|size| size.equals(1))), &problem)?;
        Ok(self.reshape(x, &[])?)
    }

    fn size_from(&mut self, x: NodeId, name: &str) -> Result<Dim> {
        let x = self.only(x)?;
        let x = self.cast(x, DType::I64)?;
        Ok(self.bind(x, name)?.swap_remove(0))
    }
}
