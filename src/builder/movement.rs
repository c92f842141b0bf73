//! Operators that only move elements.

use anyshape_core as ir;
use anyshape_graph::{NodeId, Op, Result, ensure};

use super::operand::Argument;
use super::state::State;
use super::{Axes, Dim, Graph, Operand, Shape, Value};

impl Value {
    /// The same elements in another shape, in which one size may be `-1`.
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Value {
        self.apply(|g, x| {
            let shape = g.resolve_for(x, shape)?;
            g.reshape(x, &shape)
        })
    }

    /// The elements as a vector.
    #[track_caller]
    pub fn ravel(&self) -> Value {
        self.apply(|g, x| g.flat(x))
    }

    /// This with one more axis, of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn expand_dims(&self, axis: isize) -> Value {
        self.apply(|g, x| {
            let axis = g.axis(axis as i64, g.rank(x) + 1)?;
            g.unsqueeze(x, &[axis])
        })
    }

    /// This without an axis, which must have size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Value {
        self.along(axis, |g, x, axis| g.squeeze(x, &[axis]))
    }

    /// Repeats along new leading axes, and along axes of size 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Value {
        self.apply(|g, x| {
            let shape = g.resolve(shape)?;
            g.broadcast(x, &shape)
        })
    }

    /// Axis `n` of the result is axis `order[n]` of this.
    #[track_caller]
    pub fn transpose(&self, order: &[usize]) -> Value {
        self.apply(|g, x| g.transpose(x, order))
    }

    /// NumPy's `T`: the axes in the opposite order.
    #[track_caller]
    pub fn t(&self) -> Value {
        self.transpose(&(0..self.ndim()).rev().collect::<Vec<_>>())
    }

    /// Exchanges two axes.
    #[track_caller]
    pub fn swapaxes(&self, first: isize, second: isize) -> Value {
        self.along(first, |g, x, first| {
            let mut order: Vec<usize> = (0..g.rank(x)).collect();
            order.swap(first, g.axis_of(x, second)?);
            g.transpose(x, &order)
        })
    }

    /// Moves one axis, and keeps the order of the others.
    #[track_caller]
    pub fn moveaxis(&self, from: isize, to: isize) -> Value {
        self.along(from, |g, x, from| {
            let to = g.axis_of(x, to)?;
            g.move_axis(x, from, to)
        })
    }

    /// Reverses the order along `axes`.
    #[track_caller]
    pub fn flip(&self, axes: impl Into<Axes>) -> Value {
        let axes = axes.into();
        self.apply(|g, x| axes.of(g, x)?.into_iter().try_fold(x, |x, axis| g.reverse(x, axis)))
    }

    /// Moves each element `shift` places along an axis. Those that leave one end enter at the other.
    #[track_caller]
    pub fn roll(&self, shift: impl Into<Dim>, axis: isize) -> Value {
        let shift = shift.into();
        self.along(axis, |g, x, axis| {
            let length = g.shape(x).swap_remove(axis);
            let moved = g.size(&shift)?.modulo(length.max(1));
            let rest = &length - &moved;
            let parts = [g.part(x, axis, &rest, &moved)?, g.part(x, axis, &ir::Dim::ZERO, &rest)?];
            g.concat(&parts, axis)
        })
    }

    /// Repeats each element `count` times along an axis.
    #[track_caller]
    pub fn repeat(&self, count: impl Into<Dim>, axis: isize) -> Value {
        let count = count.into();
        self.along(axis, |g, x, axis| {
            let count = g.size(&count)?;
            repeated(g, x, axis, axis + 1, count)
        })
    }

    /// Repeats the whole, `counts[n]` times along axis `n`. Both are aligned at their last axes.
    #[track_caller]
    pub fn tile(&self, counts: impl Shape) -> Value {
        self.apply(|g, x| {
            let counts = g.resolve(counts)?;
            let added: Vec<usize> = (0..counts.len().saturating_sub(g.rank(x))).collect();
            let x = g.unsqueeze(x, &added)?;
            let mut axes = (0..g.rank(x)).rev().zip(counts.into_iter().rev());
            axes.try_fold(x, |x, (axis, count)| repeated(g, x, axis, axis, count))
        })
    }

    /// Puts `value` around this: for each axis, so many elements before and so many after.
    #[track_caller]
    pub fn pad<D: Into<Dim>>(
        &self,
        widths: impl IntoIterator<Item = (D, D)>,
        value: impl Operand,
    ) -> Value {
        let widths: Vec<[Dim; 2]> = widths.into_iter().map(|(a, b)| [a.into(), b.into()]).collect();
        self.apply(|g, x| {
            let (mut shape, mut before) = (g.shape(x), Vec::new());
            ensure!(
                g,
                widths.len() == shape.len(),
                "it needs two widths for each of {} axes",
                shape.len()
            );
            for (size, [first, last]) in shape.iter_mut().zip(&widths) {
                let (first, last) = (g.size(first)?, g.size(last)?);
                g.need(first.ge(0) & last.ge(0), "a width cannot be negative")?;
                *size = &*size + &first + last;
                before.push(first);
            }
            let value = g.converted(&Argument::of(value), g.dtype(x))?;
            g.add(Op::Pad { before, shape }, &[x, value])
        })
    }

    /// Cuts an axis into `N` equal parts.
    #[track_caller]
    pub fn split<const N: usize>(&self, axis: isize) -> [Value; N] {
        let length = self.dim(axis);
        self.graph.require((&length % N.max(1)).eq(0));
        let mut parts = Vec::new();
        for part in 0..N {
            parts.push(self.along(axis, |g, x, axis| {
                let size = g.size(&(&length / N))?;
                g.part(x, axis, &(&size * part), &size)
            }));
        }
        parts.try_into().expect("there are N")
    }

    /// The main diagonal of the matrices in the last two axes.
    #[track_caller]
    pub fn diagonal(&self) -> Value {
        self.along(-2, |g, x, rows| {
            let mut shape = g.shape(x);
            shape[rows] = shape[rows].min(&shape[rows + 1]);
            g.compute(&shape[..=rows], |s, i| s.load(x, [i, &i[rows..]].concat()))
        })
    }

    /// Zeros above diagonal `k` of the matrices in the last two axes. The main one is 0.
    #[track_caller]
    pub fn tril(&self, k: impl Into<Dim>) -> Value {
        self.below(k.into()).select(self, false)
    }

    /// Zeros below diagonal `k`.
    #[track_caller]
    pub fn triu(&self, k: impl Into<Dim>) -> Value {
        self.below(k.into() - 1).select(false, self)
    }

    #[track_caller]
    fn below(&self, diagonal: Dim) -> Value {
        self.graph.compute([self.dim(-2), self.dim(-1)], |[i, j]| j.le(i + diagonal))
    }

    #[track_caller]
    pub(super) fn along(
        &self,
        axis: isize,
        add: impl FnOnce(&mut State, NodeId, usize) -> Result<NodeId>,
    ) -> Value {
        self.apply(|g, x| {
            let axis = g.axis_of(x, axis)?;
            add(g, x, axis)
        })
    }
}

/// `x` with `count` copies along a new axis at `place`, which is then merged with `axis`.
fn repeated(g: &mut State, x: NodeId, axis: usize, place: usize, count: ir::Dim) -> Result<NodeId> {
    let (mut spread, mut merged) = (g.shape(x), g.shape(x));
    merged[axis] = &merged[axis] * &count;
    spread.insert(place, count);
    let x = g.unsqueeze(x, &[place])?;
    let x = g.broadcast(x, &spread)?;
    g.reshape(x, &merged)
}

impl Graph {
    /// Joins `parts` along an axis.
    #[track_caller]
    pub fn concatenate(&self, parts: impl IntoIterator<Item: Operand>, axis: isize) -> Value {
        self.join(parts, |g, parts| {
            let axis = g.axis_of(parts[0], axis)?;
            g.concat(&parts, axis)
        })
    }

    /// Joins `parts`, which have one shape, along a new axis.
    #[track_caller]
    pub fn stack(&self, parts: impl IntoIterator<Item: Operand>, axis: isize) -> Value {
        self.join(parts, |g, parts| {
            let axis = g.axis(axis as i64, g.rank(parts[0]) + 1)?;
            let parts: Result<Vec<_>> = parts.iter().map(|&x| g.unsqueeze(x, &[axis])).collect();
            g.concat(&parts?, axis)
        })
    }

    /// Gives `add` the operands in one type. There is at least one.
    #[track_caller]
    pub(super) fn join(
        &self,
        operands: impl IntoIterator<Item: Operand>,
        add: impl FnOnce(&mut State, Vec<NodeId>) -> Result<NodeId>,
    ) -> Value {
        let arguments: Vec<Argument> = operands.into_iter().map(Argument::of).collect();
        self.build(|g| {
            ensure!(g, !arguments.is_empty(), "it needs at least one operand");
            let nodes = g.promoted(&arguments)?;
            add(g, nodes)
        })
    }
}
