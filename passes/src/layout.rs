//! Gives each matmul the types and the layout that the schedules have templates for.
//!
//! ```text
//! matmul x, w           =>  packed_matmul x, transpose(reshape(pad(w)))   if w is constant
//! matmul a, b  (f16)    =>  cast(matmul cast(a), cast(b))
//! matmul a, b  (other)  =>  its definition
//! ```
//!
//! The packing is plain algebra on a constant, so it moves to the set-up and runs once.

use anyshape_ir::graph::{Graph, NodeId, Op, Result};
use anyshape_ir::loops::PANEL;
use anyshape_ir::{DType, Dim};

use crate::constants::constant_nodes;

/// Runs the pass.
pub fn choose_layouts(graph: &Graph) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let (node, dtype) = (&graph[id], graph.dtype(id));
        match node.op {
            Op::MatMul if dtype.widened() == DType::F32 => {
                let (a, b) = (new.cast(args[0], DType::F32)?, new.cast(args[1], DType::F32)?);
                let packs = constant[node.args[1].get()] && !constant[node.args[0].get()];
                let product = match new.ty(b).fixed_shape().as_deref() {
                    Some(&[depth, cols]) if packs => {
                        let panels = pack(new, b, depth.into(), cols.into())?;
                        new.add(Op::PackedMatMul { cols }, &[a, panels])?
                    }
                    _ => new.add(Op::MatMul, &[a, b])?,
                };
                new.cast(product, dtype).map(Some)
            }
            Op::MatMul => new.define(&node.op, args),
            _ => crate::within_bodies(new, &node.op, args, choose_layouts),
        }
    })
}

fn pack(graph: &mut Graph, matrix: NodeId, depth: Dim, cols: Dim) -> Result<NodeId> {
    let (panels, zero) = (cols.ceil_div(PANEL), graph.scalar(0f32.into()));
    let pad = Op::Pad { before: vec![Dim::ZERO; 2], shape: vec![depth.clone(), &panels * PANEL] };
    let padded = graph.add(pad, &[matrix, zero])?;
    let split = graph.reshape(padded, &[depth, panels, PANEL.into()])?;
    graph.transpose(split, &[1, 0, 2])
}
