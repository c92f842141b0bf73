//! Constant folding and canonicalisation, applied as each node is added.
//!
//! Small constants are evaluated. Integers that depend only on sizes are evaluated symbolically:
//! that is how a `Reshape` learns its shape from a chain of `Shape`, `Gather` and `Concat`, and how
//! a gather at a range becomes a plain load.

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, DType, Dim, Index, Scalar, Tensor, TensorType};

use crate::halves::{folds_exactly, is_exact};
use crate::interpret::{UNALTERED, evaluate};
use crate::named_sizes::MAX_SUMMED;
use crate::symbolic::Symbolic;
use crate::{Elementwise, Expr, Graph, NodeId, Op, Result, Scope, permuted};

/// Constants up to this many elements are evaluated here. Larger ones wait for compiled kernels.
const MAX_FOLDED: usize = 256;

impl Graph {
    /// The most elements of a tensor that is evaluated symbolically. Shapes and pads have fewer.
    pub const MAX_DIMS: i64 = 64;

    /// The elements of `x`, if they are known and `x` is a constant or small.
    pub fn as_tensor(&self, x: NodeId) -> Option<Tensor> {
        match &self[x].op {
            Op::Constant(tensor) => Some(tensor.clone()),
            Op::Fill(value, _) if self.small(&self.ty(x), MAX_FOLDED) => {
                Tensor::from_fn(value.dtype(), &self.ty(x).fixed_shape()?, |_| *value).ok()
            }
            Op::Dims(values, ty) => {
                let values: Option<Vec<i64>> =
                    values.iter().map(|value| self.facts.simplify(value).as_const()).collect();
                let values = values?;
                Tensor::from_fn(ty.dtype, &ty.fixed_shape()?, |at| values[at].into()).ok()
            }
            _ => None,
        }
    }

    /// The value of every element of `x`, if they are known to be the same.
    pub fn as_fill(&self, x: NodeId) -> Option<Scalar> {
        if let Op::Fill(value, _) = self[x].op { Some(value) } else { None }
    }

    /// The elements of a small integer or bool tensor, if they depend only on sizes.
    pub fn as_dims(&self, x: NodeId) -> Option<Vec<Dim>> {
        let ty = self.ty(x);
        let count = ty.count().as_const().filter(|&count| count <= Self::MAX_DIMS)?;
        let mut symbolic = Symbolic::new(self, self.facts.clone(), false);
        (0..count).map(|at| symbolic.element(x, &unflatten(&at.into(), &ty.shape))).collect()
    }

    /// One element of a vector, if it depends only on sizes even though others may not.
    pub(super) fn traced_element(&mut self, vector: NodeId, position: i64) -> Result<Option<Dim>> {
        let mut symbolic = Symbolic::new(self, self.facts.clone(), true);
        let Some(value) = symbolic.element(vector, &[position.into()]) else { return Ok(None) };
        self.require(Cond::all(symbolic.needs)).map(|()| Some(value))
    }

    fn small(&self, ty: &TensorType, limit: usize) -> bool {
        ty.fixed_shape().is_some() && ty.count().as_const().is_some_and(|n| n <= limit as i64)
    }

    /// A simpler node with the same value as `op` on `args`, if there is one.
    pub(super) fn fold(
        &mut self,
        op: &Op,
        args: &[NodeId],
        ty: &TensorType,
    ) -> Result<Option<NodeId>> {
        if let Some(same) = self.fold_structure(op, args, ty)? {
            return Ok(Some(same));
        }
        let computed = !args.is_empty() || matches!(op, Op::Compute(..) | Op::Dims(..));
        if !computed || matches!(op, Op::Bind(_) | Op::Control(_) | Op::Result(_)) {
            return Ok(None);
        }
        if let Some(tensor) = self.fold_constants(op, args, ty) {
            return Ok(Some(self.constant(tensor)));
        }
        if let Some(same) = self.fold_symbolic(op, args, ty)? {
            return Ok(Some(same));
        }
        match op {
            Op::Gather(axis) => self.fold_gather(args[0], *axis, args[1], ty),
            _ => Ok(None),
        }
    }

    /// Folds identity operators, chains of views, and operators on tensors that are filled with one
    /// value.
    fn fold_structure(
        &mut self,
        op: &Op,
        args: &[NodeId],
        ty: &TensorType,
    ) -> Result<Option<NodeId>> {
        let fill = |value| Op::Fill(value, ty.shape.clone());
        if let Op::Constant(tensor) = op {
            let uniform =
                tensor.len() <= MAX_FOLDED && tensor.scalars().all(|x| x == tensor.get(0));
            let value = tensor.scalars().next().filter(|_| uniform);
            return value.map(|value| self.add(fill(value), &[])).transpose();
        }
        if ty.count() == 0 && !args.is_empty() && !matches!(op, Op::Control(_)) {
            return self.add(fill(Scalar::int(ty.dtype, 0)), &[]).map(Some);
        }
        let Some(&x) = args.first() else { return Ok(None) };
        let unchanged = self.shape(x) == ty.shape;
        let inner = self[x].args.clone();
        let (op, args) = match (op, &self[x].op) {
            (Op::Reshape(_) | Op::Broadcast(_), _) if unchanged => return Ok(Some(x)),
            (Op::Reduce(..) | Op::Mean(_), _) if unchanged && self.reduces_nothing(op, x) => {
                return Ok(Some(x));
            }
            (Op::Transpose(order), _) if order.is_sorted() => return Ok(Some(x)),
            (Op::Map(Elementwise::Cast(to)), _) if *to == self.dtype(x) => return Ok(Some(x)),
            (Op::Slice { starts, steps, .. }, _)
                if unchanged && starts.iter().all(|s| *s == 0) && steps.iter().all(|s| *s == 1) =>
            {
                return Ok(Some(x));
            }
            (Op::Pad { before, .. }, _) if unchanged && before.iter().all(|n| *n == 0) => {
                return Ok(Some(x));
            }
            (Op::Concat(_), _) if args.len() == 1 => return Ok(Some(x)),
            (Op::Concat(axis), _) if self.is_too_wide(*axis, args) => {
                let groups = args.chunks(MAX_SUMMED).map(|group| self.add(op.clone(), group));
                (op.clone(), groups.collect::<Result<_>>()?)
            }
            (Op::Concat(axis), _) => {
                let filled = |arg: &NodeId| self.shape(*arg)[*axis] != 0;
                let parts: Vec<NodeId> = args.iter().copied().filter(filled).collect();
                if parts.len() == args.len() {
                    return Ok(None);
                }
                (op.clone(), parts)
            }
            (
                Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. },
                Op::Fill(value, _),
            ) => (fill(*value), Vec::new()),
            (Op::Map(function), _) => {
                let values: Option<Vec<Scalar>> = args.iter().map(|&x| self.as_fill(x)).collect();
                let exact = values.filter(|all| is_exact(*function, all));
                match (function, self.as_fill(x), exact.and_then(|all| function.eval(&all))) {
                    (_, _, Some(value)) => (fill(value), Vec::new()),
                    (Elementwise::Select, Some(pick), _) => {
                        return Ok(Some(args[if pick.is_true() { 1 } else { 2 }]));
                    }
                    _ => return Ok(None),
                }
            }
            (Op::Reshape(_), Op::Constant(tensor)) => {
                let reshaped = ty.fixed_shape().and_then(|shape| tensor.reshaped(&shape).ok());
                return Ok(reshaped.map(|tensor| self.constant(tensor)));
            }
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_))
                if matches!(op, Op::Reshape(_)) || self.plainly_broadcasts(inner[0], ty) =>
            {
                (op.clone(), inner)
            }
            (Op::Transpose(outer), Op::Transpose(first)) => {
                (Op::Transpose(permuted(first, outer)), inner)
            }
            _ => return Ok(None),
        };
        self.add(op, &args).map(Some)
    }

    fn reduces_nothing(&self, op: &Op, x: NodeId) -> bool {
        let (Op::Reduce(_, axes) | Op::Mean(axes)) = op else { return false };
        axes.iter().all(|&axis| self.shape(x)[axis] == 1)
    }

    /// Whether `x` broadcasts to `ty` without a new guard.
    fn plainly_broadcasts(&self, x: NodeId, ty: &TensorType) -> bool {
        let shape = self.shape(x);
        shape.iter().rev().zip(ty.shape.iter().rev()).all(|(from, to)| *from == 1 || from == to)
    }

    fn fold_constants(&self, op: &Op, args: &[NodeId], ty: &TensorType) -> Option<Tensor> {
        let is_small = |&arg: &NodeId| self.small(&self[arg].ty, MAX_FOLDED);
        let picks = matches!(op, Op::Gather(_) | Op::Slice { .. });
        if !self.small(ty, MAX_FOLDED) || !(picks || args.iter().all(is_small)) {
            return None;
        }
        if let Op::Compute(expr, _) = op
            && work(expr) > MAX_FOLDED
        {
            return None;
        }
        let tensors: Option<Vec<Tensor>> = args.iter().map(|&x| self.as_tensor(x)).collect();
        let tensors = tensors.filter(|tensors| folds_exactly(op, tensors, ty.dtype))?;
        // A failure, such as a symbol without a value, leaves the node to run time.
        evaluate(op, &tensors, ty, &[], UNALTERED).ok()
    }

    fn fold_symbolic(
        &mut self,
        op: &Op,
        args: &[NodeId],
        ty: &TensorType,
    ) -> Result<Option<NodeId>> {
        let small = self.small(ty, Self::MAX_DIMS as usize);
        let followed =
            [DType::I64, DType::Bool].contains(&ty.dtype) || small && ty.dtype == DType::I32;
        if !followed || matches!(op, Op::Dims(..)) || args.is_empty() && !small {
            return Ok(None);
        }
        let types: Vec<TensorType> = args.iter().map(|&arg| self.ty(arg)).collect();
        let Some(formula) = op.formula(&types, ty) else { return Ok(None) };
        let mut facts = self.facts.clone();
        let indices: Vec<Vec<Dim>> = match ty.count().as_const().filter(|_| small) {
            Some(count) => (0..count).map(|at| unflatten(&at.into(), &ty.shape)).collect(),
            None => vec![facts.indices(&ty.shape)],
        };
        let mut symbolic = Symbolic::new(self, facts, false);
        let values: Option<Vec<Dim>> =
            indices.iter().map(|index| symbolic.eval(&formula, args, index)).collect();
        let needs = Cond::all(symbolic.needs);
        let indexed = Dim::from(needs.clone()).has_indices();
        // An element's preconditions need not hold if the tensor may be empty.
        let binding = needs == Cond::TRUE || small && !indexed;
        let Some(mut values) = values.filter(|_| binding) else { return Ok(None) };
        self.require(needs)?;
        let op = match values[0].as_const() {
            _ if small => Op::Dims(values, ty.clone()),
            Some(value) => Op::Fill(Scalar::int(ty.dtype, value.into()), ty.shape.clone()),
            None if ty.dtype == DType::I64 => {
                Op::Compute(Expr::Dim(values.remove(0)), ty.shape.clone())
            }
            None => Op::Compute(Expr::Dim(values.remove(0)).cast(ty.dtype), ty.shape.clone()),
        };
        self.add(op, &[]).map(Some)
    }

    /// The element of `indices` as an affine function of its own index, if it is one. Its last axes
    /// are fixed at `last`. A negative element counts from the end of `extent`, and a guard keeps
    /// every one in range.
    pub fn affine_index(
        &mut self,
        indices: NodeId,
        last: &[Dim],
        extent: &Dim,
    ) -> Result<Option<Dim>> {
        let mut shape = self.shape(indices);
        shape.truncate(shape.len() - last.len());
        let mut facts = self.facts.clone();
        let index = facts.indices(&shape);
        let mut symbolic = Symbolic::new(self, facts.clone(), !last.is_empty());
        let found = symbolic.element(indices, &[&index, last].concat());
        let Some(mut found) = found.filter(|_| symbolic.needs.is_empty()) else { return Ok(None) };
        if facts.proves(&found.lt(0)) {
            found = found + extent;
        } else if !facts.proves(&found.ge(0)) {
            return Ok(None);
        }
        let (mut least, mut most) = (found.clone(), found.clone());
        for (position, size) in shape.iter().enumerate() {
            let index = Index::new(position);
            let slope = found.linear_in(index).and_then(|(slope, _)| slope.as_const());
            let Some(slope) = slope else { return Ok(None) };
            let (low, high) = if slope < 0 { (size - 1, Dim::ZERO) } else { (Dim::ZERO, size - 1) };
            (least, most) = (least.with(index, &low), most.with(index, &high));
        }
        let inside = least.ge(0) & most.lt(extent);
        let emptied = |size: &Dim| !self.facts.assuming(&size.equals(0)).proves(&inside);
        let excuses: Vec<Cond> = shape.iter().filter(|n| emptied(n)).map(|n| n.equals(0)).collect();
        if self.require(Cond::any(excuses) | inside).is_err() {
            let (found, extent) = (self.names().show(&found), self.names().show(extent));
            return Err(self.error(format!("index {found} is out of range for a size of {extent}")));
        }
        Ok(Some(found))
    }

    /// A gather at indices that are affine in their own index, as a plain load under a guard.
    fn fold_gather(
        &mut self,
        x: NodeId,
        axis: usize,
        indices: NodeId,
        ty: &TensorType,
    ) -> Result<Option<NodeId>> {
        let (shape, extent) = (self.shape(indices), self.shape(x).swap_remove(axis));
        let Some(found) = self.affine_index(indices, &[], &extent)? else { return Ok(None) };
        let (expr, args) = Scope::write(ty.shape.len(), |s, i| {
            let (inner, after) = i[axis..].split_at(shape.len());
            s.load(x, [&i[..axis], &[found.at(inner)], after].concat())
        });
        self.add(Op::Compute(expr, ty.shape.clone()), &args).map(Some)
    }
}

/// An upper bound on the steps that evaluating one element takes.
fn work(expr: &Expr) -> usize {
    let parts = expr.parts().into_iter().map(work).fold(1, usize::saturating_add);
    match expr {
        Expr::Reduce(_, extent, _) => {
            parts.saturating_mul(extent.as_const().map_or(usize::MAX, |n| n.max(1) as usize))
        }
        _ => parts,
    }
}
