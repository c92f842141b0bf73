//! Reductions and running totals.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{self as ir, Cond, DType};
use anyshape_graph::{NodeId, Op, Result, t};

use super::promote::accumulated;
use super::state::State;
use super::{Axes, Value};

impl Value {
    /// The sum. Small integers and bools are summed in 64 bits.
    #[track_caller]
    pub fn sum(&self, axes: impl Into<Axes>) -> Value {
        self.astype(accumulated(self.dtype()))
            .reduce(axes, |g, x, axes| g.reduce(Binary::Add, x, axes))
    }

    /// The product, in the type that a sum has.
    #[track_caller]
    pub fn prod(&self, axes: impl Into<Axes>) -> Value {
        self.astype(accumulated(self.dtype()))
            .reduce(axes, |g, x, axes| g.reduce(Binary::Mul, x, axes))
    }

    /// The mean, which is NaN for no elements.
    #[track_caller]
    pub fn mean(&self, axes: impl Into<Axes>) -> Value {
        self.floats().reduce(axes, |g, x, axes| g.mean(x, axes))
    }

    /// The sum of squared deviations from the mean, divided by the count less `ddof`.
    #[track_caller]
    pub fn var(&self, axes: impl Into<Axes>, ddof: usize) -> Value {
        self.reduce_widened(axes, |g, x, axes| variance(g, x, axes, ddof))
    }

    /// The square root of [`Value::var`].
    #[track_caller]
    pub fn std(&self, axes: impl Into<Axes>, ddof: usize) -> Value {
        self.reduce_widened(axes, |g, x, axes| {
            let variance = variance(g, x, axes, ddof)?;
            g.map(Unary::Sqrt, &[variance])
        })
    }

    /// The maximum, or NaN if any element is. It is an error if there are no elements.
    #[track_caller]
    pub fn max(&self, axes: impl Into<Axes>) -> Value {
        self.reduce(axes, |g, x, axes| need_elements(g, x, axes)?.extreme(Binary::Max, x, axes))
    }

    /// The minimum, or NaN if any element is. It is an error if there are no elements.
    #[track_caller]
    pub fn min(&self, axes: impl Into<Axes>) -> Value {
        self.reduce(axes, |g, x, axes| need_elements(g, x, axes)?.extreme(Binary::Min, x, axes))
    }

    /// Where the greatest element, or a NaN, first occurs. Several axes count as one.
    #[track_caller]
    pub fn argmax(&self, axes: impl Into<Axes>) -> Value {
        self.reduce(axes, |g, x, axes| position(g, Binary::Max, x, axes))
    }

    /// Where the least element, or a NaN, first occurs. Several axes count as one.
    #[track_caller]
    pub fn argmin(&self, axes: impl Into<Axes>) -> Value {
        self.reduce(axes, |g, x, axes| position(g, Binary::Min, x, axes))
    }

    /// Whether no element is zero or false.
    #[track_caller]
    pub fn all(&self, axes: impl Into<Axes>) -> Value {
        self.astype(DType::Bool).reduce(axes, |g, x, axes| g.reduce(Binary::And, x, axes))
    }

    /// Whether some element is not zero or false.
    #[track_caller]
    pub fn any(&self, axes: impl Into<Axes>) -> Value {
        self.astype(DType::Bool).reduce(axes, |g, x, axes| g.reduce(Binary::Or, x, axes))
    }

    /// How many elements are not zero or false.
    #[track_caller]
    pub fn count_nonzero(&self, axes: impl Into<Axes>) -> Value {
        self.astype(DType::Bool).sum(axes)
    }

    /// NumPy's `vector_norm`: `sum(abs(x)**order)**(1/order)`. Order 0 counts what is not zero, and
    /// the infinite orders give the extremes. Over two axes, order 2 is the Frobenius norm.
    #[track_caller]
    pub fn norm(&self, order: f64, axes: impl Into<Axes>) -> Value {
        let dtype = self.floats().dtype();
        let sizes = self.astype(dtype.widened()).abs();
        let norm = match order {
            f64::INFINITY => sizes.reduce(axes, |g, x, axes| g.reduce(Binary::Max, x, axes)).relu(),
            f64::NEG_INFINITY => sizes.min(axes),
            0.0 => sizes.count_nonzero(axes),
            1.0 => sizes.sum(axes),
            _ => sizes.pow(order).sum(axes).pow(1.0 / order),
        };
        norm.apply(|g, x| g.demote(x, dtype))
    }

    /// The running sum along an axis, in the type that a sum has.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Value {
        self.running(Binary::Add, axis)
    }

    /// The running product along an axis, in the type that a sum has.
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Value {
        self.running(Binary::Mul, axis)
    }

    /// Each element less the one before it along an axis. For bools, whether they differ.
    #[track_caller]
    pub fn diff(&self, axis: isize) -> Value {
        self.along(axis, |g, x, axis| {
            let (one, end) = (ir::Dim::ONE, i64::MAX.into());
            let later = g.slice(x, axis, [&one, &end, &one])?;
            let length = g.shape(later).swap_remove(axis);
            let earlier = g.part(x, axis, &ir::Dim::ZERO, &length)?;
            let op = if g.dtype(x) == DType::Bool { Binary::Xor } else { Binary::Sub };
            g.map(op, &[later, earlier])
        })
    }

    #[track_caller]
    fn running(&self, op: Binary, axis: isize) -> Value {
        self.astype(accumulated(self.dtype()))
            .along(axis, |g, x, axis| g.along(axis, Op::Scan(op), x))
    }

    #[track_caller]
    pub(super) fn floats(&self) -> Value {
        self.apply(State::floats)
    }

    /// Runs a float reduction of several steps, with f16 and bf16 widened to `f32`.
    #[track_caller]
    pub(super) fn reduce_widened(
        &self,
        axes: impl Into<Axes>,
        reduce: impl FnOnce(&mut State, NodeId, &[usize]) -> Result<NodeId>,
    ) -> Value {
        let dtype = self.floats().dtype();
        self.astype(dtype.widened()).reduce(axes, reduce).apply(|g, x| g.demote(x, dtype))
    }

    #[track_caller]
    fn reduce(
        &self,
        axes: impl Into<Axes>,
        reduce: impl FnOnce(&mut State, NodeId, &[usize]) -> Result<NodeId>,
    ) -> Value {
        let axes = axes.into();
        self.apply(|g, x| axes.reduce(g, x, |g, axes| reduce(g, x, axes)))
    }
}

pub fn need_elements<'g>(g: &'g mut State, x: NodeId, axes: &[usize]) -> Result<&'g mut State> {
    let shape = g.shape(x);
    g.need(
        Cond::all(axes.iter().map(|&axis| shape[axis].ge(1))),
        "it has no value for an empty axis",
    )?;
    Ok(g)
}

/// `x` with `axes` merged into one last axis, and the shape of a reduction over them.
pub fn as_rows(g: &mut State, x: NodeId, axes: &[usize]) -> Result<(NodeId, Vec<ir::Dim>)> {
    let mut reduced = g.shape(x);
    let kept = (0..reduced.len()).filter(|axis| !axes.contains(axis));
    let order: Vec<usize> = kept.clone().chain(axes.iter().copied()).collect();
    let mut rows: Vec<ir::Dim> = kept.map(|axis| reduced[axis].clone()).collect();
    rows.push(
        axes.iter().map(|&axis| std::mem::replace(&mut reduced[axis], ir::Dim::ONE)).product(),
    );
    let moved = g.transpose(x, &order)?;
    Ok((g.reshape(moved, &rows)?, reduced))
}

fn position(g: &mut State, op: Binary, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    need_elements(g, x, axes)?;
    if let [axis] = *axes {
        return g.position_of_extreme(op, x, axis, false);
    }
    let (rows, reduced) = as_rows(g, x, axes)?;
    let last = g.rank(rows) - 1;
    let found = g.position_of_extreme(op, rows, last, false)?;
    g.reshape(found, &reduced)
}

fn variance(g: &mut State, x: NodeId, axes: &[usize], ddof: usize) -> Result<NodeId> {
    let (shape, deviation) = (g.shape(x), t(x) - g.mean(x, axes)?);
    let squares = g.eval(&deviation * &deviation)?;
    let count: ir::Dim = axes.iter().map(|&axis| &shape[axis]).product();
    let total = g.reduce(Binary::Add, squares, axes)?;
    g.eval(t(total) / (count - ddof).max(0))
}
