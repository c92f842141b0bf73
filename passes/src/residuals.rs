//! Rounds each residual sum in f16 or bf16, so that a GPU stores it in 16 bits.
//!
//! ```text
//! add x, matmul(norm x, w)  =>  cast(widen(add x, matmul(norm x, w)))
//! ```
//!
//! That is one more rounding point than [`Graph::widen_halves`] has. A CPU does without it: there a
//! sum beyond the range of `f16` survives, as in ONNX Runtime, and rounding would cost more than it
//! saves.

use anyshape_core::scalar::Binary;
use anyshape_graph::{Graph, NodeId, Op, Result};
use rustc_hash::FxHashSet;

use crate::constants::constant_nodes;

/// How many operators may lie between a layer and the sum. A bias, a scale and views take six.
const MAX_STEPS: u32 = 8;

/// Adds an explicit rounding to each f16 or bf16 sum of a layer's result and a residual.
pub fn round_residuals(graph: &Graph) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let (node, dtype) = (&graph[id], graph.dtype(id));
        let skips = |skip: NodeId, branch: NodeId| {
            let layer = layer_of(graph, &constant, branch, MAX_STEPS);
            layer.is_some_and(|layer| depends_on(graph, graph[layer].args[0], skip))
        };
        match node.args[..] {
            [a, b]
                if dtype.is_half()
                    && node.op == Op::Map(Binary::Add.into())
                    && (skips(a, b) || skips(b, a)) =>
            {
                let sum = new.add(node.op.clone(), args)?;
                new.rounded(sum).map(Some)
            }
            _ => crate::within_bodies(new, &node.op, args, round_residuals),
        }
    })
}

/// The matmul or convolution with constant weights that `id` is an epilogue of.
fn layer_of(graph: &Graph, constant: &[bool], id: NodeId, steps: u32) -> Option<NodeId> {
    let args = &graph[id].args;
    match graph[id].op {
        _ if steps == 0 || constant[id.get()] => None,
        Op::MatMul | Op::Conv(_) | Op::QuantizedMatMul { .. } => {
            constant[args[1].get()].then_some(id)
        }
        Op::Map(_) | Op::Demote(_) | Op::Reshape(_) | Op::Transpose(_) => {
            args.iter().find_map(|&arg| layer_of(graph, constant, arg, steps - 1))
        }
        _ => None,
    }
}

fn depends_on(graph: &Graph, id: NodeId, source: NodeId) -> bool {
    let (mut pending, mut seen) = (vec![id], FxHashSet::default());
    while let Some(id) = pending.pop() {
        if id == source {
            return true;
        }
        pending.extend(graph[id].args.iter().filter(|&&arg| arg >= source && seen.insert(arg)));
    }
    false
}
