//! Defines operators by simpler ones: primitive operators as index expressions, and anchors as
//! graphs of primitives.
//!
//! An anchor is an operator, such as a matmul or a softmax, that has a schedule template of its
//! own.

use anyshape_core::dim::{flatten, unflatten};
use anyshape_core::scalar::{Binary, Compare, Func, Unary};
use anyshape_core::{Cond, Dim, Scalar, TensorType};

use crate::{Expr, Graph, NodeId, Op, Result, Scope};

impl Op {
    /// The index expression for an element of the result, for `Compute` and the operators that
    /// lower to it. Its loads are in bounds wherever the operator's preconditions hold.
    pub fn formula(&self, args: &[TensorType], ty: &TensorType) -> Option<Expr> {
        let mut known = true;
        let (expr, _) = Scope::write(ty.shape.len(), |scope, index| {
            self.element(scope, index, args, ty).unwrap_or_else(|| {
                known = false;
                Expr::Dim(Dim::ZERO)
            })
        });
        known.then_some(expr)
    }

    fn element(&self, s: &Scope, i: &[Dim], args: &[TensorType], ty: &TensorType) -> Option<Expr> {
        let reduce = |op, axes: &[usize]| {
            let extents: Vec<Dim> = axes.iter().map(|&axis| args[0].shape[axis].clone()).collect();
            let total = s.reduce_all(op, &extents, &|inner| {
                let mut index = i.to_vec();
                axes.iter().zip(inner).for_each(|(&axis, k)| index[axis] = k.clone());
                Expr::Load(0, index).cast(ty.dtype.widened())
            });
            (total, extents.iter().product::<Dim>())
        };
        Some(
            match self {
                Op::Compute(expr, _) => expr.clone(),
                Op::Fill(value, _) => Expr::Const(*value),
                Op::Dims(values, _) => pick(&flatten(i, &ty.shape), values, 0).cast(ty.dtype),
                Op::Map(function) => Expr::Map(
                    *function,
                    (0..args.len()).map(|n| Expr::Load(n, i.to_vec())).collect(),
                ),
                Op::Reduce(op, axes) => reduce(*op, axes).0.cast(ty.dtype),
                Op::Mean(axes) => {
                    let (total, count) = reduce(Binary::Add, axes);
                    (total / Expr::Dim(count).cast(ty.dtype.widened())).cast(ty.dtype)
                }
                Op::Reshape(shape) => Expr::Load(0, unflatten(&flatten(i, shape), &args[0].shape)),
                Op::Transpose(order) => {
                    let mut index = i.to_vec();
                    order.iter().zip(i).for_each(|(&axis, i)| index[axis] = i.clone());
                    Expr::Load(0, index)
                }
                Op::Broadcast(shape) => {
                    let skipped = shape.len() - args[0].shape.len();
                    let axes = args[0].shape.iter().zip(&shape[skipped..]).zip(&i[skipped..]);
                    // A size that may turn out to be 1 scales the index by 0 or 1, so it stays linear.
                    let index = axes.map(
                        |((from, to), i)| {
                            if from == to { i.clone() } else { i * from.differs(1) }
                        },
                    );
                    Expr::Load(0, index.collect())
                }
                Op::Slice { starts, steps, .. } => {
                    let axes = starts.iter().zip(steps).zip(i);
                    Expr::Load(0, axes.map(|((start, step), i)| start + i * step).collect())
                }
                Op::Pad { before, shape } => {
                    let index: Vec<Dim> =
                        i.iter().zip(before).map(|(i, before)| i - before).collect();
                    let inside = (0..i.len()).map(|axis| {
                        let (size, unmoved) = (&args[0].shape[axis], before[axis] == 0);
                        index[axis].within(size) | (unmoved && *size == shape[axis]).into()
                    });
                    Expr::choose(Cond::all(inside), Expr::Load(0, index), Expr::Load(1, Vec::new()))
                }
                Op::Concat(axis) => concatenated(*axis, i, args, 0, &Dim::ZERO),
                Op::Gather(axis) => {
                    let (before, rest) = i.split_at(*axis);
                    let (inner, after) = rest.split_at(args[1].shape.len());
                    s.lookup(Expr::Load(1, inner.to_vec()), &args[0].shape[*axis], true, |found| {
                        Expr::Load(0, [before, &[found], after].concat())
                    })
                }
                _ => return None,
            }
            .without_idle_casts(args, i.len()),
        )
    }
}

impl Expr {
    fn without_idle_casts(&self, args: &[TensorType], depth: usize) -> Expr {
        match self {
            Expr::Map(crate::Elementwise::Cast(to), x) if x[0].dtype(args, depth) == Ok(*to) => {
                x[0].without_idle_casts(args, depth)
            }
            Expr::Map(op, parts) => {
                Expr::Map(*op, parts.iter().map(|x| x.without_idle_casts(args, depth)).collect())
            }
            Expr::Reduce(op, extent, body) => {
                Expr::Reduce(*op, extent.clone(), body.without_idle_casts(args, depth + 1).into())
            }
            other => other.clone(),
        }
    }
}

/// Selects `values[position - first]` with a binary tree of conditions.
fn pick(position: &Dim, values: &[Dim], first: usize) -> Expr {
    if values.len() <= 1 {
        return Expr::Dim(values.first().cloned().unwrap_or(Dim::ZERO));
    }
    let (low, high) = values.split_at(values.len() / 2);
    let middle = first + low.len();
    Expr::choose(position.lt(middle), pick(position, low, first), pick(position, high, middle))
}

/// Selects the element at `index` of the concatenation of `parts` with a binary tree of conditions.
/// The parts are the arguments from `first` on, and begin at `start`.
fn concatenated(
    axis: usize,
    index: &[Dim],
    parts: &[TensorType],
    first: usize,
    start: &Dim,
) -> Expr {
    if parts.len() == 1 {
        let mut index = index.to_vec();
        index[axis] = &index[axis] - start;
        return Expr::Load(first, index);
    }
    let (low, high) = parts.split_at(parts.len() / 2);
    let middle = start + low.iter().map(|part| &part.shape[axis]).sum::<Dim>();
    Expr::choose(
        index[axis].lt(&middle),
        concatenated(axis, index, low, first, start),
        concatenated(axis, index, high, first + low.len(), &middle),
    )
}

impl Graph {
    /// Adds the nodes that define an anchor or [`Op::Kth`], which may be simpler anchors. `None` for other operators.
    /// The interpreter runs these, and so does a target with no template for the types.
    pub fn define(&mut self, op: &Op, args: &[NodeId]) -> Result<Option<NodeId>> {
        Ok(Some(match op {
            Op::MatMul => self.define_product(args[0], args[1])?,
            &Op::QuantizedMatMul { format, int8_activations } => {
                self.define_quantized_matmul(format, int8_activations, args)?
            }
            Op::Conv(conv) => self.define_conv(conv, args[0], args[1])?,
            Op::Physical(op) => self.define_physical(op, args)?,
            Op::Softmax => self.define_softmax(args[0])?,
            Op::Norm { center, epsilon } => {
                let (mut x, last) = (args[0], vec![self.rank(args[0]) - 1]);
                if *center {
                    let mean = self.add(Op::Mean(last.clone()), &[x])?;
                    x = self.map(Binary::Sub, &[x, mean])?;
                }
                let square = self.map(Binary::Mul, &[x, x])?;
                let variance = self.add(Op::Mean(last), &[square])?;
                let epsilon = self.scalar(*epsilon);
                let variance = self.map(Binary::Add, &[variance, epsilon])?;
                let deviation = self.map(Unary::Sqrt, &[variance])?;
                self.map(Binary::Div, &[x, deviation])?
            }
            &Op::Attention { ref score, nan_to_zero, int16, packing: Some(ref packing) } => {
                let plain =
                    Op::Attention { score: score.clone(), nan_to_zero, int16, packing: None };
                self.define_packed_attention(plain, packing, args)?
            }
            Op::Attention { score, nan_to_zero, int16, packing: None } => {
                let wide = [self.widen(args[0])?, self.widen(args[1])?, self.widen(args[2])?];
                let [q, k, v] = if *int16 { self.int16_attention_factors(wide)? } else { wide };
                let product = self.add(Op::MatMul, &[q, k])?;
                let scoring = Op::Compute(score.clone(), self.shape(product));
                let scores = self.add(scoring, &[&[product], &args[1..]].concat())?;
                let mut weights = self.define_softmax(scores)?;
                if *nan_to_zero {
                    let is_nan = self.map(Compare::Ne, &[weights, weights])?;
                    let zero = self.scalar(Scalar::from(0.0f32));
                    weights = self.select(is_nan, zero, weights)?;
                }
                self.add(Op::MatMul, &[weights, v])?
            }
            Op::Kth => self.define_kth(args[0], args[1])?,
            _ => return Ok(None),
        }))
    }

    fn define_product(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let (mut shape, right) = (self.shape(a), self.shape(b));
        let (last, shared) = (shape.len() - 1, right.len() - 2);
        let depth = std::mem::replace(&mut shape[last], right[shared + 1].clone());
        let is_mixed = self.dtype(a) != self.dtype(b);
        let factor =
            |load: Expr| if is_mixed { load.cast(anyshape_core::DType::I32) } else { load };
        self.compute(&shape, |s, i| {
            s.reduce(Binary::Add, &depth, |k| {
                let left = s.load(a, [&i[..last], std::slice::from_ref(&k)].concat());
                factor(left) * factor(s.load(b, [&i[..shared], &[k, i[last].clone()]].concat()))
            })
        })
    }

    fn define_kth(&mut self, x: NodeId, ranks: NodeId) -> Result<NodeId> {
        let (last, order) = (self.rank(x) - 1, self.add(Op::Sort { descending: false }, &[x])?);
        let mut shape = self.shape(x);
        let length = std::mem::replace(&mut shape[last], self.shape(ranks).remove(0));
        let positions = self.compute(&shape, |s, i| {
            let at = |rank| s.load(order, crate::replaced(i, last, rank));
            s.lookup(s.load(ranks, &i[last..]), &length, false, at)
        })?;
        self.take_along(x, last, positions)
    }

    fn define_softmax(&mut self, x: NodeId) -> Result<NodeId> {
        let last = vec![self.rank(x) - 1];
        let peak = self.add(Op::Reduce(Binary::Max, last.clone()), &[x])?;
        let shifted = self.map(Binary::Sub, &[x, peak])?;
        let powers = self.map(Func::Exp, &[shifted])?;
        let total = self.add(Op::Reduce(Binary::Add, last), &[powers])?;
        self.map(Binary::Div, &[powers, total])
    }
}
