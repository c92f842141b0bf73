//! Horizontal fusion: merges matmuls that share a left operand, such as the projections of queries,
//! keys and values.
//!
//! ```text
//! matmul x, q;  matmul x, k  =>  slices of (matmul x, concat(q, k))
//! ```
//!
//! One kernel has more tasks to share out, and one stream of weights. But a slice ends an epilogue,
//! so only matmuls that have none beyond a bias are merged. A feed-forward layer's gate and up
//! projections therefore stay apart, and keep their activation fused.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim};
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Result};
use rustc_hash::FxHashMap;

use crate::constants::constant_nodes;

/// How many operators deep the expression of a weight may be.
const MAX_DEPTH: u32 = 6;

/// A matmul with constant weights, whose result is only split into attention heads.
#[derive(Clone, Copy)]
struct Projection {
    /// The matmul or its sum with the bias, possibly rounded to f16 or bf16.
    result: NodeId,
    product: NodeId,
    weights: NodeId,
    bias: Option<NodeId>,
}

/// Merges each family of projections of one operand into one matmul and slices of it.
pub fn merge_siblings(graph: &Graph) -> Result<Graph> {
    let (constant, users) = (constant_nodes(graph), graph.users());
    let is_weight = |id: NodeId, rank| {
        constant[id.get()] && graph.rank(id) == rank && is_shallow(graph, id, MAX_DEPTH)
    };
    let biased = |product: NodeId| {
        let [sum] = users[product.get()][..] else { return None };
        let other = &graph[*graph[sum].args.iter().find(|&&arg| arg != product)?];
        let bias = *other.args.first().filter(|_| matches!(other.op, Op::Broadcast(_)))?;
        let fits = is_weight(bias, 1) && graph.shape(bias).last() == graph.shape(product).last();
        (graph[sum].op == Op::Map(Binary::Add.into()) && fits).then_some((sum, Some(bias)))
    };
    let rounded = |result: NodeId| match users[result.get()][..] {
        [cast]
            if graph.dtype(cast).is_half()
                && matches!(graph[cast].op, Op::Map(Elementwise::Cast(_))) =>
        {
            cast
        }
        _ => result,
    };
    let (mut families, mut operands) =
        (FxHashMap::<(NodeId, DType), Vec<Projection>>::default(), FxHashMap::default());
    for id in graph.ids().filter(|&id| graph[id].op == Op::MatMul && graph.dtype(id) == DType::F32)
    {
        let ([x, weights], (result, bias)) =
            ([0, 1].map(|n| graph[id].args[n]), biased(id).unwrap_or((id, None)));
        let result = rounded(result);
        let (readers, family) = (&users[result.get()], (x, graph.dtype(result)));
        let is_cut = !readers.is_empty()
            && readers.iter().all(|&user| matches!(graph[user].op, Op::Reshape(_)));
        if is_cut && is_weight(weights, 2) && !constant[x.get()] {
            families.entry(family).or_default().push(Projection {
                result,
                product: id,
                weights,
                bias,
            });
            operands.insert(result, family);
        }
    }

    let mut copies = FxHashMap::default();
    graph.rebuild(|new, id, args| {
        copies.extend(graph[id].args.iter().copied().zip(args.iter().copied()));
        match operands.get(&id).filter(|family| families[family].len() > 1) {
            Some(family) => {
                slice_of_merged(graph, new, copies[&family.0], &families[family], id).map(Some)
            }
            None => crate::within_bodies(new, &graph[id].op, args, merge_siblings),
        }
    })
}

/// The slice for `wanted` of the merged matmul of `x` with the whole family. Each sibling builds
/// that matmul, and hash-consing makes them one node.
fn slice_of_merged(
    old: &Graph,
    new: &mut Graph,
    x: NodeId,
    family: &[Projection],
    wanted: NodeId,
) -> Result<NodeId> {
    let width = |one: &Projection| old.shape(one.weights).remove(1);
    let (mut weights, mut biases) = (Vec::new(), Vec::new());
    for one in family {
        weights.push(copy(old, new, one.weights)?);
        // Adding -0 changes no value, not even a zero's sign.
        let none = |new: &mut Graph| new.add(Op::Fill((-0f32).into(), vec![width(one)]), &[]);
        biases.push(if let Some(bias) = one.bias { copy(old, new, bias)? } else { none(new)? });
    }
    let weights = new.add(Op::Concat(1), &weights)?;
    // A merged node is attributed to all the source nodes that it stands for.
    let origins = |node: fn(&Projection) -> NodeId| {
        let names = family.iter().map(|one| &*old[node(one)].origin).filter(|it| !it.is_empty());
        names.collect::<Vec<_>>().join(", ")
    };
    new.set_origin(origins(|one| one.product));
    let mut merged = new.add(Op::MatMul, &[x, weights])?;
    new.set_origin(origins(|one| one.result));
    if family.iter().any(|one| one.bias.is_some()) {
        let biases = new.add(Op::Concat(0), &biases)?;
        merged = new.map(Binary::Add, &[merged, biases])?;
    }
    let merged = new.cast(merged, old.dtype(wanted))?;
    // The slice is computed in its reader's kernel, which has no part in the projection.
    new.set_origin("");
    let start = family.iter().take_while(|one| one.result != wanted).map(width).sum();
    let last = old.rank(wanted) - 1;
    new.narrow(merged, last, &start, &Dim::ONE, &old.shape(wanted)[last])
}

fn is_shallow(graph: &Graph, id: NodeId, depth: u32) -> bool {
    depth > 0 && graph[id].args.iter().all(|&arg| is_shallow(graph, arg, depth - 1))
}

fn copy(from: &Graph, to: &mut Graph, id: NodeId) -> Result<NodeId> {
    let args: Vec<NodeId> =
        from[id].args.iter().map(|&arg| copy(from, to, arg)).collect::<Result<_>>()?;
    to.add(from[id].op.clone(), &args)
}
