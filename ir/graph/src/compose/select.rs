//! Finding elements by their values, and reading at indices that come from data.

use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim, Scalar};

use super::t;
use crate::{Expr, Graph, NodeId, Op, Result, ensure};

/// `index` with another value on one axis.
pub fn replaced(index: &[Dim], axis: usize, value: Dim) -> Vec<Dim> {
    [&index[..axis], &[value], &index[axis + 1..]].concat()
}

impl Graph {
    /// Casts integer indices of any type to `i64`.
    pub fn indices(&mut self, x: NodeId) -> Result<NodeId> {
        ensure!(self, self.dtype(x).is_int(), "indices must be integers, not {}", self.dtype(x));
        self.cast(x, DType::I64)
    }

    /// NumPy's `take_along_axis`: for each element of `at`, the element of `x` at the same
    /// position, with `at`'s value as the index on `axis`.
    pub fn take_along(&mut self, x: NodeId, axis: usize, at: NodeId) -> Result<NodeId> {
        let at = self.indices(at)?;
        self.fit_beside(x, axis, at)?;
        let extent = self.shape(x).swap_remove(axis);
        let affine = self.affine_index(at, &[], &extent)?;
        self.compute(&self.shape(at), |s, i| {
            let element = |found| s.load(x, replaced(i, axis, found));
            match affine {
                Some(found) => element(found),
                None => s.lookup(s.load(at, i), &extent, true, element),
            }
        })
    }

    /// Requires `at` to be no larger than `x` on the axes other than `axis`.
    pub fn fit_beside(&mut self, x: NodeId, axis: usize, at: NodeId) -> Result<()> {
        let (outer, inner) = (self.shape(x), self.shape(at));
        ensure!(self, outer.len() == inner.len(), "its data and indices must have one rank");
        let fits = (0..outer.len()).filter(|&other| other != axis).map(|n| inner[n].le(&outer[n]));
        self.need(Cond::all(fits), "its indices have a larger shape than its data")
    }

    /// `into` with `values[k]` written at `at[k]`, for vectors.
    pub fn put(&mut self, into: NodeId, at: NodeId, values: NodeId) -> Result<NodeId> {
        let at = self.unsqueeze(at, &[1])?;
        self.add(Op::Scatter(None), &[into, at, values])
    }

    /// The positions at which a vector of bools is true. Their number is a new symbol.
    pub fn true_positions(&mut self, mask: NodeId) -> Result<NodeId> {
        let [length] = self.sizes(mask)?;
        let ones = self.cast(mask, DType::I64)?;
        let total = self.reduce(Binary::Add, ones, &[0])?;
        let count = self.size_from(total, "count")?;
        self.require(count.ge(0))?;
        // Positions whose mask is false are scattered to a spare slot at the end.
        let so_far = self.add(Op::Scan(Binary::Add), &[ones])?;
        let slots = self.eval(t(mask).select(t(so_far) - 1.0, &count))?;
        let (room, all) = (self.fill(0i64.into(), &[&count + 1])?, self.iota(&length)?);
        let placed = self.put(room, slots, all)?;
        self.part(placed, 0, &Dim::ZERO, &count)
    }

    /// The maximum or minimum over `axes`, also of bools. The axes remain with size 1.
    pub fn extreme(&mut self, op: Binary, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let logical = if op == Binary::Max { Binary::Or } else { Binary::And };
        self.reduce(if self.dtype(x) == DType::Bool { logical } else { op }, x, axes)
    }

    /// The positions along `axis`, shaped to broadcast against `x`.
    pub fn positions(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let mut shape = vec![Dim::ONE; self.rank(x) - axis];
        shape[0] = self.shape(x).swap_remove(axis);
        self.compute(&shape, |_, i| Expr::Dim(i[0].clone()))
    }

    /// Argmin or argmax along `axis`: the first occurrence, or the last. The axis remains with size
    /// 1.
    pub fn position_of_extreme(
        &mut self,
        op: Binary,
        x: NodeId,
        axis: usize,
        last: bool,
    ) -> Result<NodeId> {
        let mut found = t(x).equals(self.extreme(op, x, &[axis])?);
        if self.dtype(x).is_float() {
            found = found | t(x).differs(x);
        }
        let (pick, never) = if last { (Binary::Max, -1) } else { (Binary::Min, i64::MAX) };
        let candidates = found.select(self.positions(x, axis)?, Scalar::from(never));
        let candidates = self.eval(candidates)?;
        self.reduce(pick, candidates, &[axis])
    }

    /// How many elements of a tensor of bools are true, and for each axis their indices on it.
    pub fn true_indices(&mut self, mask: NodeId) -> Result<(Dim, Vec<NodeId>)> {
        let (shape, mask) = (self.shape(mask), self.flat(mask)?);
        let mut rest = self.true_positions(mask)?;
        let ([count], mut indices) = (self.sizes(rest)?, Vec::new());
        for size in shape.iter().skip(1).rev() {
            indices.push(self.eval(t(rest).with(Binary::Rem, size.max(1)))?);
            rest = self.eval(t(rest) / size.max(1))?;
        }
        indices.extend(shape.first().map(|_| rest));
        indices.reverse();
        Ok((count, indices))
    }

    /// The `k` greatest or least elements along an axis, in order, and their positions.
    pub fn top_k(
        &mut self,
        x: NodeId,
        axis: usize,
        k: &Dim,
        descending: bool,
    ) -> Result<[NodeId; 2]> {
        self.need(k.ge(0) & k.le(&self.shape(x)[axis]), "`k` is negative or larger than the axis")?;
        let last = self.rank(x) - 1;
        let rows = self.move_axis(x, axis, last)?;
        let order = self.add(Op::Sort { descending }, &[rows])?;
        let best = self.part(order, last, &Dim::ZERO, k)?;
        let best = self.move_axis(best, last, axis)?;
        Ok([self.take_along(x, axis, best)?, best])
    }
}
