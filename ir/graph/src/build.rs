//! Graph construction with NumPy's rules: broadcasting, negative indices and clamped slices.

use std::cell::RefCell;

use anyshape_core::dim::Atom;
use anyshape_core::{Cond, DType, Dim, Scalar, Shape, Tensor, TensorType};

use crate::{Elementwise, Expr, Graph, NodeId, Op, Result};

impl Graph {
    /// A constant.
    pub fn constant(&mut self, tensor: Tensor) -> NodeId {
        // An empty tensor's other sizes can multiply beyond `i64`; it is still a valid constant.
        self.add(Op::Constant(tensor.clone()), &[]).unwrap_or_else(|_| {
            let shape: Shape = tensor.shape().iter().map(|&size| size.into()).collect();
            let ty = TensorType::new(tensor.dtype(), shape);
            self.push(Op::Constant(tensor), Vec::new(), ty)
        })
    }

    /// A constant of rank 0.
    pub fn scalar(&mut self, value: Scalar) -> NodeId {
        self.constant(Tensor::scalar(value))
    }

    /// An `i64` vector of these values.
    pub fn dims(&mut self, values: &[Dim]) -> Result<NodeId> {
        self.add(Op::Dims(values.to_vec(), TensorType::new(DType::I64, [values.len().into()])), &[])
    }

    /// An `i64` scalar of this value.
    pub fn dim(&mut self, value: &Dim) -> Result<NodeId> {
        self.add(Op::Dims(vec![value.clone()], TensorType::new(DType::I64, [])), &[])
    }

    /// The `i64` vector `0, 1, .. count - 1`.
    pub fn iota(&mut self, count: &Dim) -> Result<NodeId> {
        self.compute(std::slice::from_ref(count), |_, i| Expr::Dim(i[0].clone()))
    }

    /// The elements of a small integer or bool tensor of fixed shape. Each that depends on data
    /// becomes a new symbol, called `name`, which is bound in mid-run and may be negative.
    pub fn bind(&mut self, x: NodeId, name: &str) -> Result<Vec<Dim>> {
        if let Some(values) = self.as_dims(x) {
            return Ok(values);
        }
        let count = self.ty(x).count().as_const().filter(|_| !self.dtype(x).is_float());
        let Some(count @ 0..=Self::MAX_DIMS) = count else {
            let ty = self.names().show(&self[x].ty).to_string();
            return Err(self.error(format!("needs a fixed, small number of integers, not {ty}")));
        };
        let flat = self.reshape(x, &[count.into()])?;
        let flat = self.cast(flat, DType::I64)?;
        (0..count).map(|position| self.bind_element(flat, position, name)).collect()
    }

    fn bind_element(&mut self, vector: NodeId, position: i64, name: &str) -> Result<Dim> {
        if let Some(value) = self.traced_element(vector, position)? {
            return Ok(value);
        }
        let element = self.compute(&[], |s, _| s.load(vector, [position.into()]))?;
        let earlier = self.nodes.iter().find_map(|node| match node.op {
            Op::Bind(sym) if node.args == [element] => Some(sym),
            _ => None,
        });
        let sym = earlier.unwrap_or_else(|| self.facts.symbol(name, None));
        self.add(Op::Bind(sym), &[element])?;
        Ok(self.facts.simplify(&sym.into()))
    }

    /// The shape that `shapes` broadcast to.
    pub fn broadcast_shapes(&mut self, shapes: &[Shape]) -> Result<Shape> {
        let mut result = vec![Dim::ONE; shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for shape in shapes {
            for (size, other) in result.iter_mut().rev().zip(shape.iter().rev()) {
                *size = self.broadcast_sizes(size, other).map_err(|_| {
                    let shapes = shapes.iter().map(|shape| self.names().show(shape).to_string());
                    let shapes = shapes.collect::<Vec<_>>().join(" with ");
                    self.error(format!("cannot broadcast {shapes}"))
                })?;
            }
        }
        Ok(self.facts.simplify_all(&result))
    }

    fn broadcast_sizes(&mut self, a: &Dim, b: &Dim) -> Result<Dim> {
        let (a, b) = (self.facts.simplify(a), self.facts.simplify(b));
        if a == b || b == 1 {
            return Ok(a);
        }
        if a == 1 {
            return Ok(b);
        }
        // `seq` against `min(seq, 512)` is a lookup in a table of 512 positions. Guarding the
        // limit keeps that expression from spreading through the model.
        let limits = RefCell::new(Vec::new());
        if unclamped(&a, &limits) == unclamped(&b, &limits) {
            // Beyond a limit the sizes may still broadcast, and then the call is valid.
            let fails_beyond =
                |limit: &Cond| self.facts.assuming(&!limit.clone()).proves(&!compatible(&a, &b));
            if limits.borrow().iter().all(fails_beyond) {
                self.require(Cond::all(limits.take()))?;
                return Ok(a);
            }
        }
        if let Some(size) = [&a, &b].into_iter().find(|size| self.facts.proves(&size.differs(1))) {
            self.require(compatible(&a, &b))?;
            return Ok(size.clone());
        }
        // The result is written from the set of sizes that met, in a fixed order. Nesting the
        // selects would double its size at every node.
        let (ours, theirs) = (self.broadcast_parts(&a), self.broadcast_parts(&b));
        self.require(Cond::all(ours.iter().flat_map(|a| theirs.iter().map(|b| compatible(a, b)))))?;
        let mut parts = [ours, theirs].concat();
        parts.sort_by_cached_key(|size| size.equals(0));
        parts.dedup();
        Ok(parts.iter().rfold(Dim::ONE, |rest, size| Dim::select(size.equals(1), rest, size)))
    }

    /// The sizes that `size` is the broadcast of.
    pub(super) fn broadcast_parts(&self, size: &Dim) -> Vec<Dim> {
        if let Some(Atom::Select(cond, rest, first)) = size.as_atom()
            && *cond == first.equals(1)
            && let rest = self.broadcast_parts(rest)
            && rest.iter().all(|other| self.facts.proves(&compatible(first, other)))
        {
            return [vec![first.clone()], rest].concat();
        }
        vec![size.clone()]
    }

    /// Repeats `x` to fill `shape`.
    pub fn broadcast(&mut self, x: NodeId, shape: &[Dim]) -> Result<NodeId> {
        self.add(Op::Broadcast(shape.to_vec()), &[x])
    }

    /// Applies a function to each element of arguments that broadcast together.
    pub fn map(&mut self, function: impl Into<Elementwise>, args: &[NodeId]) -> Result<NodeId> {
        let shapes: Vec<Shape> = args.iter().map(|&arg| self.shape(arg)).collect();
        let shape = self.broadcast_shapes(&shapes)?;
        let args: Result<Vec<_>> = args.iter().map(|&arg| self.broadcast(arg, &shape)).collect();
        self.add(Op::Map(function.into()), &args?)
    }

    /// `then` where `condition` is true, else `otherwise`.
    pub fn select(&mut self, condition: NodeId, then: NodeId, otherwise: NodeId) -> Result<NodeId> {
        self.map(Elementwise::Select, &[condition, then, otherwise])
    }

    /// Converts each element.
    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        self.add(Op::Map(Elementwise::Cast(dtype)), &[x])
    }

    /// The same elements in `shape`, where every size is given.
    pub fn reshape(&mut self, x: NodeId, shape: &[Dim]) -> Result<NodeId> {
        self.add(Op::Reshape(shape.to_vec()), &[x])
    }

    /// The size of the `-1` axis in a reshape of `x` whose other sizes are `known`.
    pub fn remaining_size(&mut self, x: NodeId, known: &[Dim]) -> Result<Dim> {
        let product: Dim = known.iter().product();
        if self.require(product.differs(0)).is_err() {
            return Err(self.error("cannot infer a size when another is 0"));
        }
        Ok(self.facts.simplify(&self.ty(x).count().floor_div(product)))
    }

    /// Axis `n` of the result is axis `order[n]` of `x`.
    pub fn transpose(&mut self, x: NodeId, order: &[usize]) -> Result<NodeId> {
        self.add(Op::Transpose(order.to_vec()), &[x])
    }

    /// `axis` of a tensor of this rank, counted from the start.
    pub fn axis(&self, axis: i64, rank: usize) -> Result<usize> {
        let from_start = if axis < 0 { axis.saturating_add(rank as i64) } else { axis };
        let valid = usize::try_from(from_start).ok().filter(|&axis| axis < rank);
        valid.ok_or_else(|| {
            self.error(format!("there is no axis {axis} in a tensor of rank {rank}"))
        })
    }

    /// Adds an operator that works along the last axis so that it works along `axis`.
    pub fn along(&mut self, axis: usize, op: Op, x: NodeId) -> Result<NodeId> {
        let last = self.axis(-1, self.rank(x))?;
        let moved = self.move_axis(x, axis, last)?;
        let result = self.add(op, &[moved])?;
        self.move_axis(result, last, axis)
    }

    /// `size` elements of one axis, `step` apart from `start`. They must all exist.
    pub fn narrow(
        &mut self,
        x: NodeId,
        axis: usize,
        start: &Dim,
        step: &Dim,
        size: &Dim,
    ) -> Result<NodeId> {
        let mut shape = self.shape(x);
        let axis = self.axis(axis as i64, shape.len())?;
        let (mut starts, mut steps) = (vec![Dim::ZERO; shape.len()], vec![Dim::ONE; shape.len()]);
        (starts[axis], steps[axis], shape[axis]) = (start.clone(), step.clone(), size.clone());
        self.add(Op::Slice { starts, steps, shape }, &[x])
    }

    /// Python's `start:end:step` on one axis: negative bounds count from the end, and bounds
    /// beyond the axis are clamped.
    pub fn slice(
        &mut self,
        x: NodeId,
        axis: usize,
        [start, end, step]: [&Dim; 3],
    ) -> Result<NodeId> {
        // Exporters write "to the end" as any huge number. No axis that holds data is this long.
        const HUGE: i64 = 1 << 60;
        const SMALL: i64 = 1 << 16;
        let axis = self.axis(axis as i64, self.rank(x))?;
        let length = self.shape(x).swap_remove(axis);
        if self.require(step.differs(0)).is_err() {
            return Err(self.error("a slice cannot have a step of 0"));
        }
        let step = step.min(HUGE).max(-HUGE);
        let step = self.facts.simplify(&step);
        let backward = self.facts.simplify(&step.lt(0).into());
        let (low, high) = (-&backward, &length - &backward);
        let place = |bound: &Dim| match bound.as_const() {
            Some(HUGE..) => high.clone(),
            Some(n) if n <= -HUGE => low.clone(),
            _ => {
                let from_end = (bound.max(-HUGE) + &length).max(&low);
                self.facts.simplify(&Dim::select(bound.lt(0), from_end, bound.min(&high)))
            }
        };
        let (start, end) = match [start, end].map(Dim::as_const) {
            // Such bounds lie beyond the axis only if the slice is empty. Clamping them would
            // mention the length twice, and the size expression would double with each consecutive
            // slice.
            [Some(0..=SMALL), last] if backward == 0 => {
                let from_end = last.is_some_and(|last| (-SMALL..0).contains(&last));
                (start.clone(), if from_end { &length + end } else { place(end) })
            }
            _ => (place(start), place(end)),
        };
        let size = match step.as_const() {
            Some(huge) if huge.abs() == HUGE => ((end - &start) * huge.signum()).gt(0).into(),
            _ => (end - &start).ceil_div(&step).max(0),
        };
        // Kernels multiply a step by strides and lanes, which could overflow, so a huge step that
        // is never taken is dropped.
        let modest = step.as_const().is_some_and(|step| i32::try_from(step).is_ok());
        let step = if modest { step } else { Dim::select(size.le(1), 1, step) };
        self.narrow(x, axis, &start, &step, &size)
    }

    /// Takes `indices`, of any integer type, along `axis`.
    pub fn gather(&mut self, x: NodeId, axis: usize, indices: NodeId) -> Result<NodeId> {
        let widen = self.dtype(indices).is_int();
        let indices = if widen { self.cast(indices, DType::I64)? } else { indices };
        self.add(Op::Gather(axis), &[x, indices])
    }

    /// NumPy's `matmul`: vectors count as one row or column, and leading axes broadcast.
    pub fn matmul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let (left, right) = (self.shape(a), self.shape(b));
        match (left.as_slice(), right.as_slice()) {
            ([depth], [_, ..]) => {
                let row = self.reshape(a, &[Dim::ONE, depth.clone()])?;
                let product = self.matmul(row, b)?;
                let mut shape = self.shape(product);
                shape.remove(shape.len().saturating_sub(2));
                self.reshape(product, &shape)
            }
            ([rows @ .., _], [depth]) => {
                let column = self.reshape(b, &[depth.clone(), Dim::ONE])?;
                let product = self.matmul(a, column)?;
                self.reshape(product, rows)
            }
            ([ours @ .., _, _], [theirs @ .., _, _]) if !theirs.is_empty() => {
                let batch = self.broadcast_shapes(&[ours.to_vec(), theirs.to_vec()])?;
                let a = self.broadcast(a, &[&batch, &left[ours.len()..]].concat())?;
                let matrix = &right[theirs.len()..];
                let b = if theirs.iter().all(|size| *size == 1) {
                    self.reshape(b, matrix)?
                } else {
                    self.broadcast(b, &[&batch, matrix].concat())?
                };
                self.add(Op::MatMul, &[a, b])
            }
            _ => self.add(Op::MatMul, &[a, b]),
        }
    }
}

/// Whether two sizes broadcast together.
fn compatible(a: &Dim, b: &Dim) -> Cond {
    a.equals(b) | a.equals(1) | b.equals(1)
}

/// `dim` with each `min(x, limit)` replaced by `x`. Adds the conditions `x <= limit` to `limits`. A
/// limit of 1 is left alone: such an axis is meant to broadcast.
fn unclamped(dim: &Dim, limits: &RefCell<Vec<Cond>>) -> Dim {
    dim.substitute(&|atom| match atom {
        Atom::Min(x, limit) if limit.as_const().is_some_and(|limit| limit > 1) => {
            let x = unclamped(x, limits);
            limits.borrow_mut().push(x.le(limit));
            Some(x)
        }
        _ => None,
    })
}
