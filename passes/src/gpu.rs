//! Chooses layouts for a GPU: keeps only the anchors that it has templates for, and stores their
//! weights as those read them.
//!
//! ```text
//! matmul x, w  =>  matmul x, transpose(copy(transpose(w)))   if w is constant
//! ```
//!
//! The copy moves to the set-up. Each column's weights are then adjacent, which suits both tensor
//! cores and FMA units, and keeps them aligned whatever the number of columns.

use anyshape_core::DType;
use anyshape_core::scalar::{Binary, Compare};
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Physical, Result};

use crate::constants::constant_nodes;

/// Replaces each anchor that has no GPU template by its definition, and transposes constant matmul
/// weights. With `tf32`, it also rounds `f32` weights as the tensor cores take them.
pub fn choose_gpu_layouts(graph: &Graph, tf32: bool) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| match &graph[id].op {
        Op::MatMul if graph.dtype(id) == DType::F32 || graph.dtype(id) != new.dtype(args[0]) => {
            let (dtype, rank) = (new.dtype(args[1]), new.rank(args[1]));
            if !constant[graph[id].args[1].get()] || matches!(new[args[1]].op, Op::Broadcast(_)) {
                return Ok(None);
            }
            let held = match graph.halves_of(id) {
                Some(half) => new.cast(args[1], half)?,
                None if tf32 && dtype == DType::F32 => rounded_to_tf32(new, args[1])?,
                None => args[1],
            };
            let order: Vec<usize> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
            let swapped =
                |all: &[_]| order.iter().map(|&axis| Clone::clone(&all[axis])).collect::<Vec<_>>();
            // A copy, unlike a transpose, does not cancel with the transpose after it.
            let columns =
                new.compute(&swapped(&new.shape(held)), |s, i| s.load(held, swapped(i)))?;
            let weights = new.transpose(columns, &order)?;
            let weights = new.cast(weights, dtype)?;
            new.add(Op::MatMul, &[args[0], weights]).map(Some)
        }
        op @ Op::Physical(Physical::BlockMatMul { format, .. })
            if let [words, _, _, _, steps, _] = *args =>
        {
            let x = new.dequantized_words(words, steps, format.block)?;
            new.add(op.clone(), &[&[x], &args[1..4]].concat()).map(Some)
        }
        Op::Physical(Physical::BlockMatMul { .. } | Physical::Depthwise(_))
        | Op::Softmax
        | Op::Norm { .. }
        | Op::Attention { .. } => Ok(None),
        op @ Op::Control(_) => {
            crate::within_bodies(new, op, args, |body| choose_gpu_layouts(body, tf32))
        }
        op => new.define(op, args),
    })
}

/// Rounds to tf32's 11 significant bits, with ties away from zero.
fn rounded_to_tf32(graph: &mut Graph, x: NodeId) -> Result<NodeId> {
    let mut bits = graph.map(Elementwise::Bitcast(DType::I32), &[x])?;
    for (op, operand) in [(Binary::Add, 0x1000), (Binary::And, !0x1fff)] {
        let operand = graph.scalar(i32::into(operand));
        bits = graph.map(op, &[bits, operand])?;
    }
    let (rounded, nan) =
        (graph.map(Elementwise::Bitcast(DType::F32), &[bits])?, graph.scalar(f32::NAN.into()));
    let is_number = graph.map(Compare::Eq, &[x, x])?;
    graph.map(Elementwise::Select, &[is_number, rounded, nan])
}
