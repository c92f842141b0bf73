//! Chooses layouts for a CPU: gives each matmul the types and the packed weights that the schedules
//! have templates for.
//!
//! ```text
//! matmul x, w           =>  packed_matmul x, transpose(reshape(pad(w)))   if w is constant
//! matmul a, b  (other)  =>  its definition
//! ```
//!
//! The packing is written as ordinary operators on a constant, so it moves to the set-up and runs
//! once.

use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Physical, Result};

use crate::constants::constant_nodes;
use crate::packing::{in_words, panels};
use crate::saturation::saturation;

/// The fewest elements of a weight matrix that is stored in a narrower type. A smaller one stays in
/// cache, where widening would only cost time.
const MIN_NARROWED: i64 = 1 << 16;

/// Packs the constant weights of each matmul into panels, and replaces anchors that have no CPU
/// template by their definitions.
pub fn choose_layouts(graph: &Graph) -> Result<Graph> {
    let constant = constant_nodes(graph);
    graph.rebuild(|new, id, args| {
        let (node, dtype) = (&graph[id], graph.dtype(id));
        match node.op {
            Op::MatMul if dtype == DType::F32 || new.dtype(args[0]) != new.dtype(args[1]) => {
                let [a, b] = [args[0], args[1]];
                let packs = constant[node.args[1].get()] && !constant[node.args[0].get()];
                match new.ty(b).fixed_shape().as_deref() {
                    Some(&[.., cols]) if packs && !matches!(new[b].op, Op::Broadcast(_)) => {
                        let held = graph.halves_of(id).unwrap_or_else(|| narrowest(new, b));
                        let a = if new.widens(a) { new[a].args[0] } else { a };
                        let packed = panels(new, b)?;
                        let packed = in_words(new, packed, held)?;
                        new.add(
                            Op::Physical(Physical::PackedMatMul {
                                cols,
                                saturation: saturation(new, a, b),
                            }),
                            &[a, packed],
                        )
                        .map(Some)
                    }
                    _ if dtype.is_int() => new.define(&node.op, args),
                    _ => Ok(None),
                }
            }
            Op::MatMul => new.define(&node.op, args),
            Op::Physical(Physical::BlockMatMul { .. }) if constant[node.args[2].get()] => {
                let scales = new.cast(args[2], narrowest(new, args[2]))?;
                new.add(node.op.clone(), &[&args[..2], &[scales], &args[3..]].concat()).map(Some)
            }
            _ => crate::within_bodies(new, &node.op, args, choose_layouts),
        }
    })
}

/// The smallest type that holds every element of a constant node exactly, if narrowing it pays.
fn narrowest(graph: &Graph, node: NodeId) -> DType {
    if graph.held_as(node) != DType::F32 || graph.ty(node).count().as_const() < Some(MIN_NARROWED) {
        return graph.held_as(node);
    }
    let (mut pending, mut tensors) = (vec![node], Vec::new());
    while let Some(id) = pending.pop() {
        match &graph[id].op {
            Op::Constant(tensor) => tensors.push(tensor),
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Slice { .. }
            | Op::Concat(_)
            | Op::Map(Elementwise::Cast(DType::F32)) => {
                pending.extend(&graph[id].args);
            }
            _ => return DType::F32,
        }
    }
    let is_exact = |dtype: &DType| tensors.iter().all(|tensor| is_exact_in(*dtype, tensor));
    [DType::BF16, DType::F16].into_iter().find(is_exact).unwrap_or(DType::F32)
}

/// Whether `dtype` holds every element of `tensor` exactly. It stops at the first that does not
/// fit, which for most weights is the very first.
fn is_exact_in(dtype: DType, tensor: &Tensor) -> bool {
    let words = |bytes: &'_ [u8]| -> u32 {
        bytes.as_chunks().0.iter().fold(0, |all, word| all | u32::from_le_bytes(*word))
    };
    let exact = |value: Scalar| value.cast(dtype).cast(DType::F32) == value;
    match (tensor.dtype(), dtype) {
        (DType::F32, DType::BF16) => {
            tensor.as_bytes().chunks(4096).all(|page| words(page) & 0xffff == 0)
        }
        (DType::F32, _) => tensor.scalars().all(exact),
        (held, _) => held == dtype,
    }
}
