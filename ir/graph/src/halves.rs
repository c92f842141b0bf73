//! What arithmetic on `f16` and `bf16` means: it is done in `f32`, and rounded only at stated places.
//!
//! ```text
//! sqrt(sum(mul x, x))  =>  cast(sqrt(sum(mul widen(x), widen(x))))
//! ```
//!
//! A value is rounded:
//!
//! - by a cast or a bitcast to or within the halves;
//! - as an output, or as an argument of an If, a Loop or a native operator. Other readers still get
//!   all its digits;
//! - if a matmul, a convolution or an attention takes it, or a view of it, as a factor. Then all its
//!   readers get the rounded value, so that only 16 bits are stored.
//!
//! The compiler and the interpreter both start by writing this out, so no result depends on fusion.

use std::borrow::Cow;

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Scalar, Tensor, TensorType};

use crate::{Elementwise, Expr, Graph, NodeId, Op, Physical, Result};

impl Graph {
    /// `x` as `dtype`, for the result of an operator that was computed in a wider type.
    pub fn demote(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        match self.dtype(x) {
            DType::F32 if dtype.is_half() => self.add(Op::Demote(dtype), &[x]),
            _ => self.cast(x, dtype),
        }
    }

    /// `x` rounded to its own type. That is for discontinuous operators, such as a comparison,
    /// whose result would change with the extra precision that `x` carries.
    pub fn rounded(&mut self, x: NodeId) -> Result<NodeId> {
        if !self.dtype(x).is_half() {
            return Ok(x);
        }
        let wide = self.widen(x)?;
        self.cast(wide, self.dtype(x))
    }

    /// `result` with its final cast to f16 or bf16, which may be behind views, replaced by an
    /// [`Op::Demote`]. Only nodes from `first` on are changed, so a cast that the model itself has
    /// stays.
    pub fn with_last_cast_demoted(&mut self, result: NodeId, first: usize) -> Result<NodeId> {
        let (mut views, mut source) = (Vec::new(), result);
        while let Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } = self[source].op {
            views.push(self[source].op.clone());
            source = self[source].args[0];
        }
        let (half, args) = (self.dtype(source), self[source].args.clone());
        // An identical operator earlier in the model shares its nodes with this one.
        let is_own =
            source.get() >= first || self.known.contains_key(&(Op::Demote(half), args.clone()));
        if !half.is_half() || self[source].op != Op::Map(Elementwise::Cast(half)) || !is_own {
            return Ok(result);
        }
        views.into_iter().try_rfold(self.demote(args[0], half)?, |x, view| self.add(view, &[x]))
    }

    /// Rewrites arithmetic on f16 and bf16 as arithmetic on `f32`, with an explicit cast at each
    /// rounding point.
    pub fn widen_halves(&self) -> Result<Cow<'_, Graph>> {
        if !self.has_halves() {
            return Ok(Cow::Borrowed(self));
        }
        // The copy of each node keeps its type. Where that copy was rounded, this holds the
        // unrounded value.
        let mut unrounded: Vec<Option<NodeId>> = vec![None; self.len()];
        let is_factor = self.factors();
        let widened = self.rebuild(|new, id, args| {
            let (node, dtype) = (&self[id], self.dtype(id));
            let is_rounded = node.args.iter().all(|arg| unrounded[arg.get()].is_none());
            let rounded_args = factor_count(&node.op);
            let wide_args = |new: &mut Graph| {
                let wide = |(position, (old, &copy)): (usize, (&NodeId, &NodeId))| match unrounded
                    [old.get()]
                .filter(|_| position >= rounded_args)
                {
                    Some(wide) => Ok(wide),
                    None if new.dtype(copy).is_half() => new.widen(copy),
                    None => Ok(copy),
                };
                node.args.iter().zip(args).enumerate().map(wide).collect::<Result<Vec<_>>>()
            };
            let types: Vec<TensorType> = node.args.iter().map(|&arg| self.ty(arg)).collect();
            let mut own = None;
            let wide = match &node.op {
                Op::Control(control) => {
                    let op = control.map_bodies(|body| body.widen_halves().map(Cow::into_owned))?;
                    return new.add(op, args).map(Some);
                }
                Op::Attention { score, nan_to_zero, int16, packing } => {
                    let types = crate::infer::score_arguments(&types, packing.as_ref());
                    let score = widened(score, &types, node.ty.shape.len());
                    let args = [&args[..3], &wide_args(new)?[3..]].concat();
                    return new
                        .add(
                            Op::Attention {
                                score,
                                nan_to_zero: *nan_to_zero,
                                int16: *int16,
                                packing: packing.clone(),
                            },
                            &args,
                        )
                        .map(Some);
                }
                Op::Demote(_) => args[0],
                op if takes_rounded(op) || is_rounded && never_rounds(op) => return Ok(None),
                op if !involves_halves(op, &types, dtype) => return Ok(None),
                op => {
                    own = moves(op).then(|| new.add(op.clone(), args)).transpose()?;
                    let args = wide_args(new)?;
                    new.add(widened_op(op, &types, node.ty.shape.len()), &args)?
                }
            };
            let has_more_digits = dtype.is_half() && new.dtype(wide) != dtype;
            unrounded[id.get()] = (has_more_digits && !is_factor[id.get()]).then_some(wide);
            own.map_or_else(|| new.cast(wide, dtype), Ok).map(Some)
        });
        widened.map(Cow::Owned)
    }

    fn has_halves(&self) -> bool {
        self.ids().any(|id| match &self[id].op {
            Op::Control(control) => control.bodies.iter().any(Graph::has_halves),
            op => involves_halves(op, &[], self.dtype(id)),
        })
    }

    /// For each node, whether it is an operand of a matmul, a convolution or an attention, directly
    /// or through views.
    fn factors(&self) -> Vec<bool> {
        let (uses, mut is_factor) = (self.use_counts(), vec![false; self.len()]);
        for id in self.ids().rev().filter(|id| uses[id.get()] > 0) {
            let (op, args) = (&self[id].op, &self[id].args);
            let passes_on = is_factor[id.get()] && (moves(op) || self.widens(id));
            let count = if passes_on { args.len() } else { factor_count(op) };
            args[..count].iter().for_each(|arg| is_factor[arg.get()] = true);
        }
        is_factor
    }
}

/// How many of the first arguments of `op` are multiplied as matrices.
fn factor_count(op: &Op) -> usize {
    match op {
        Op::Attention { .. } => 3,
        Op::MatMul
        | Op::Conv(_)
        | Op::Physical(Physical::Depthwise(_) | Physical::PackedMatMul { .. }) => 2,
        Op::QuantizedMatMul { int8_activations: false, .. }
        | Op::Physical(Physical::BlockMatMul { .. } | Physical::Winograd(_)) => 1,
        _ => 0,
    }
}

/// Whether `op` reads its arguments in their own types, or has no arguments.
fn takes_rounded(op: &Op) -> bool {
    matches!(
        op,
        Op::Input(_)
            | Op::Constant(_)
            | Op::Weight(..)
            | Op::Fill(..)
            | Op::Result(_)
            | Op::Update { .. }
            | Op::QuantizedMatMul { .. }
            | Op::Physical(Physical::PackedMatMul { .. } | Physical::BlockMatMul { .. })
            | Op::Map(Elementwise::Bitcast(_))
    )
}

/// Whether `op` only moves elements, so that rounding commutes with it.
fn moves(op: &Op) -> bool {
    fn picks(expr: &Expr) -> bool {
        match expr {
            Expr::Const(_) | Expr::Load(..) => true,
            Expr::If(_, arms) => arms.iter().all(picks),
            Expr::Lookup { body, .. } | Expr::Reduce(Binary::Max | Binary::Min, _, body) => {
                picks(body)
            }
            _ => false,
        }
    }
    match op {
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice { .. } => true,
        Op::Pad { .. } | Op::Concat(_) | Op::Gather(_) | Op::Scatter(None) => true,
        Op::Compute(expr, _) => picks(expr),
        _ => false,
    }
}

/// Whether `op` on f16 or bf16 arguments gives the same result in `f32` as in their own type.
fn never_rounds(op: &Op) -> bool {
    match op {
        Op::Map(Elementwise::Unary(unary)) => *unary != Unary::Sqrt,
        Op::Map(Elementwise::Binary(op))
        | Op::Reduce(op, _)
        | Op::Scan(op)
        | Op::Scatter(Some(op)) => {
            matches!(op, Binary::Max | Binary::Min)
        }
        Op::Map(Elementwise::Compare(_) | Elementwise::Select | Elementwise::Cast(_)) => true,
        Op::Sort { .. } | Op::Kth => true,
        op => moves(op),
    }
}

fn involves_halves(op: &Op, args: &[TensorType], result: DType) -> bool {
    let mut found = result.is_half() || args.iter().any(|ty| ty.dtype.is_half());
    if let Op::Compute(expr, _) | Op::Attention { score: expr, .. } = op {
        expr.visit(&mut |part| match part {
            Expr::Const(value) => found |= value.dtype().is_half(),
            Expr::Map(Elementwise::Cast(to) | Elementwise::Bitcast(to), _) => found |= to.is_half(),
            _ => {}
        });
    }
    found
}

/// `op` for arguments that were widened from f16 or bf16 to `f32`. Only a final cast still gives
/// the narrow type.
fn widened_op(op: &Op, args: &[TensorType], rank: usize) -> Op {
    match op {
        Op::Compute(expr, shape) => Op::Compute(with_wide_parts(expr, args, rank), shape.clone()),
        &Op::Norm { center, epsilon } => Op::Norm { center, epsilon: wide(epsilon) },
        op => op.clone(),
    }
}

fn wide(value: Scalar) -> Scalar {
    if value.dtype().is_half() { value.cast(DType::F32) } else { value }
}

/// `expr` with `f32` in place of f16 and bf16, given the arguments' original types.
fn widened(expr: &Expr, args: &[TensorType], depth: usize) -> Expr {
    match with_wide_parts(expr, args, depth) {
        cast @ Expr::Map(Elementwise::Cast(to) | Elementwise::Bitcast(to), _) if to.is_half() => {
            cast.cast(DType::F32)
        }
        other => other,
    }
}

fn with_wide_parts(expr: &Expr, args: &[TensorType], depth: usize) -> Expr {
    let part = |expr: &Expr| widened(expr, args, depth);
    let half = |expr: &Expr| expr.dtype(args, depth).ok().filter(|dtype| dtype.is_half());
    match expr {
        Expr::Const(value) => Expr::Const(wide(*value)),
        Expr::Dim(_) | Expr::Load(..) => expr.clone(),
        Expr::Map(Elementwise::Cast(DType::F32), x) if half(&x[0]).is_some() => part(&x[0]),
        Expr::Map(bitcast @ Elementwise::Bitcast(_), x) if let Some(half) = half(&x[0]) => {
            Expr::map(*bitcast, [part(&x[0]).cast(half)])
        }
        Expr::Map(function, parts) => Expr::Map(*function, parts.iter().map(part).collect()),
        Expr::If(cond, arms) => Expr::choose(cond.clone(), part(&arms[0]), part(&arms[1])),
        Expr::Reduce(op, extent, body) => {
            Expr::Reduce(*op, extent.clone(), widened(body, args, depth + 1).into())
        }
        Expr::Lookup { value, extent, wrap, body } => Expr::Lookup {
            value: part(value).into(),
            extent: extent.clone(),
            wrap: *wrap,
            body: widened(body, args, depth + 1).into(),
        },
    }
}

/// Whether `function` gives the same result on `args` as on `args` widened to `f32`.
pub(super) fn is_exact(function: Elementwise, args: &[Scalar]) -> bool {
    matches!(function, Elementwise::Bitcast(_))
        || function.eval(args).map(wide)
            == function.eval(&Vec::from_iter(args.iter().copied().map(wide))).map(wide)
}

/// Whether `op` on these constants may be folded now. One that would round in f16 or bf16 waits
/// until [`Graph::widen_halves`] has run.
pub(super) fn folds_exactly(op: &Op, args: &[Tensor], result: DType) -> bool {
    let has_halves = result.is_half() || args.iter().any(|arg| arg.dtype().is_half());
    let at = |position| Vec::from_iter(args.iter().map(|arg| arg.get(position)));
    match op {
        _ if !has_halves || never_rounds(op) => true,
        Op::Map(function) => (0..args[0].len()).all(|position| is_exact(*function, &at(position))),
        Op::Demote(half) => args[0].scalars().all(|value| wide(value.cast(*half)) == value),
        _ => false,
    }
}
