//! Sorting, and order statistics. NaN is the greatest, and ties keep their order.

use anyshape_core::DType;
use anyshape_core::scalar::{Binary, Unary};
use anyshape_graph::{NodeId, Op, Result, ensure, t};

use super::operand::Argument;
use super::reduce::{as_rows, need_elements};
use super::state::State;
use super::{Axes, Dim, Operand, Value};

impl Value {
    /// The `i64` indices that sort an axis. NaN goes last, and ties keep their order.
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Value {
        self.along(axis, |g, x, axis| g.along(axis, Op::Sort { descending: false }, x))
    }

    /// The elements sorted along an axis, in increasing order. NaN goes last.
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Value {
        self.take_along_axis(self.argsort(axis), axis)
    }

    /// The `k` greatest elements along an axis, the greatest first, and their `i64` indices.
    #[track_caller]
    pub fn top_k(&self, k: impl Into<Dim>, axis: isize) -> [Value; 2] {
        let k = k.into();
        let both = self.graph.build_all(2, |g| {
            let (x, k) = (g.node(self)?, g.size(&k)?);
            let axis = g.axis_of(x, axis)?;
            Ok(g.top_k(x, axis, &k, true)?.into())
        });
        both.try_into().expect("there are two")
    }

    /// The quantile `q`, from 0 to 1, interpolated linearly. It is NaN if any element is. If `q` is a
    /// tensor, its axes come first in the result.
    #[track_caller]
    pub fn quantile(&self, q: impl Operand, axes: impl Into<Axes>) -> Value {
        self.reduce_widened(axes, |g, x, axes| {
            let q = g.converted(&Argument::of(q), DType::F64)?;
            let outside = |q: anyshape_core::Scalar| !(0.0..=1.0).contains(&q.to_f64());
            let known = g.as_tensor(q).and_then(|all| all.scalars().find(|&q| outside(q)));
            ensure!(g, known.is_none(), "a quantile lies between 0 and 1");
            let (rows, reduced) = as_rows(need_elements(g, x, axes)?, x, axes)?;
            let (shape, flat) = ([g.shape(q), reduced].concat(), g.flat(q)?);
            let found = quantiles(g, rows, flat)?;
            let last = g.rank(found) - 1;
            let found = g.move_axis(found, last, 0)?;
            g.reshape(found, &shape)
        })
    }

    /// The quantile 0.5.
    #[track_caller]
    pub fn median(&self, axes: impl Into<Axes>) -> Value {
        self.quantile(0.5, axes)
    }
}

/// Replaces the last axis of `rows` by the quantiles in the vector `q`.
fn quantiles(g: &mut State, rows: NodeId, q: NodeId) -> Result<NodeId> {
    let (dtype, last, [count]) = (g.dtype(rows), g.rank(rows) - 1, g.sizes(q)?);
    let place = t(q) * (&g.shape(rows)[last] - 1);
    let mut pairs = Vec::new();
    for rounding in [Unary::Floor, Unary::Ceil] {
        let rank = g.eval(place.map(rounding).cast(DType::I64))?;
        pairs.push(g.unsqueeze(rank, &[1])?);
    }
    let pairs = g.concat(&pairs, 1)?;
    let ranks = g.flat(pairs)?;
    let found = g.add(Op::Kth, &[rows, ranks])?;
    let mut side = |side: i64| g.narrow(found, last, &side.into(), &2.into(), &count).map(t);
    let (low, high) = (side(0)?, side(1)?);
    // Each end is exact when measured from the nearer one.
    let (share, gap) = ((&place - place.map(Unary::Floor)).cast(dtype), &high - &low);
    let between = share.lt(0.5).select(&gap * &share + &low, &high + gap * (&share - 1.0));
    let greatest = t(g.reduce(Binary::Max, rows, &[last])?);
    g.eval(greatest.differs(&greatest).select(&greatest, low.equals(&high).select(&low, between)))
}
