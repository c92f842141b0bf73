//! Estimates the arithmetic of a node, in floating-point operations.

use anyshape_core::Dim;
use anyshape_core::dim::Atom;

use crate::Tokens;
use crate::{Elementwise, Expr, Graph, NodeId, Op, Physical};

/// The cost of an elementary function: about the instruction count of `exp`.
const FUNCTION: i64 = 16;

fn of_map(function: Elementwise) -> i64 {
    if let Elementwise::Func(_) | Elementwise::Pow = function { FUNCTION } else { 1 }
}

/// The cost of `expr`, which sees at most this many indices.
fn of_expr(expr: &Expr, indices: usize) -> Dim {
    let parts: Dim = expr.parts().into_iter().map(|part| of_expr(part, indices + 1)).sum();
    match expr {
        Expr::Map(function, _) => parts + of_map(*function),
        Expr::Reduce(_, extent, _) => match extent.as_atom() {
            _ if !extent.has_indices() => (parts + 1) * extent,
            Some(Atom::Min(_, most)) => (parts + 1) * most.as_const().unwrap_or(1),
            // The extent at the first index stands for all of them.
            _ => (parts + 1) * extent.at(&vec![Dim::ZERO; indices]).max(0),
        },
        _ => parts,
    }
}

impl Op {
    /// The operations that an elementwise map takes for one element. Other operators count as none.
    pub fn operations(&self) -> i64 {
        if let Op::Map(function) = self { of_map(*function) } else { 0 }
    }
}

impl Graph {
    /// The number of scalar operations of a node, by its definition. Data movement counts as none.
    pub fn flops(&self, id: NodeId) -> Dim {
        let (count, args) = (self.ty(id).count(), &self[id].args);
        let last = |id: NodeId| self.shape(id).pop().unwrap_or(Dim::ONE);
        match &self[id].op {
            Op::Map(function) => count * of_map(*function),
            Op::Reduce(..) | Op::Mean(_) | Op::Scan(_) | Op::Physical(Physical::OuterScan(..)) => {
                self.ty(args[0]).count()
            }
            Op::Compute(expr, shape) => count * of_expr(expr, shape.len()),
            Op::MatMul
            | Op::QuantizedMatMul { .. }
            | Op::Physical(Physical::PackedMatMul { .. }) => count * last(args[0]) * 2,
            Op::Physical(Physical::BlockMatMul { format, .. }) => {
                count * &self.shape(args[1])[1] * format.parts() * 2
            }
            Op::Conv(_) => count * self.shape(args[1])[1..].iter().product::<Dim>() * 2,
            Op::Physical(Physical::Depthwise(_)) => {
                count * self.ty(args[1]).count().floor_div(last(id).max(1)) * 2
            }
            Op::Physical(Physical::Winograd(op)) => {
                count * last(args[0]) * op.count(|it| it.kernel) * 2
            }
            Op::Softmax => count * (FUNCTION + 4),
            Op::Norm { .. } => count * 5,
            // Each item is taken to have the mean length.
            Op::Attention { packing: Some(_), .. } => {
                let batch = self.shape(Tokens::of(args).slots).swap_remove(0);
                ((self.ty(args[0]).count() + count) * last(args[1]) * 2).floor_div(batch.max(1))
            }
            Op::Attention { .. } => (self.ty(args[0]).count() + count) * last(args[1]) * 2,
            _ => Dim::ZERO,
        }
    }
}
