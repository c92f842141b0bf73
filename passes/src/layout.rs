//! Chooses layouts for a CPU: gives each matmul the types and the packed weights that the schedules
//! have templates for.
//!
//! ```text
//! matmul x, w           =>  packed_matmul x, transpose(reshape(pad(w)))   if w is constant
//! matmul a, b           =>  its definition                                 if no template suits it
//! slice(sort x)         =>  top_k x
//! scan(transpose x)     =>  transpose(outer_scan x)
//! ```
//!
//! The packing is written as ordinary operators on a constant, so it moves to the set-up and runs
//! once.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Tensor};
use anyshape_graph::Saturation;
use anyshape_graph::{Elementwise, Graph, NodeId, Op, Physical, Result};

use crate::constants::constant_nodes;
use crate::packing::{in_words, panels};
use crate::saturation::saturation;
use crate::tied;

/// The fewest elements of a weight matrix that is stored in a narrower type. A smaller one stays in
/// cache, where widening would only cost time.
const MIN_NARROWED: i64 = 1 << 16;

/// Packs the constant weights of each matmul into panels, and replaces anchors that have no CPU
/// template by their definitions.
pub fn choose_layouts(graph: &Graph) -> Result<Graph> {
    let (constant, uses) = (constant_nodes(graph), graph.use_counts());
    let laid_out = graph.rebuild(|new, id, args| {
        let (node, dtype) = (&graph[id], graph.dtype(id));
        match node.op {
            Op::MatMul
                if let Op::Physical(Physical::RoundInt16(_)) = graph[node.args[0]].op
                    && let Some(w) = before_int16(new, args[1])? =>
            {
                int16_matmul(new, new[args[0]].args[0], w).map(Some)
            }
            Op::MatMul if dtype == DType::F32 && is_dot_product(new, args) => {
                new.define(&node.op, args)
            }
            Op::MatMul if dtype == DType::F32 || new.dtype(args[0]) != new.dtype(args[1]) => {
                let [a, b] = [args[0], args[1]];
                let packs = constant[node.args[1].get()] && !constant[node.args[0].get()];
                match new.ty(b).fixed_shape().as_deref() {
                    Some(&[.., cols]) if packs && !matches!(new[b].op, Op::Broadcast(_)) => {
                        let (skips_zeros, held) = storage(graph, id);
                        // No tile multiplies f16, so the kernel that rounds to it had better store `f32`.
                        let is_narrow = new.widens(a) && new.dtype(new[a].args[0]) != DType::F16;
                        let a = if is_narrow { new[a].args[0] } else { a };
                        let packed = panels(new, b)?;
                        let packed = in_words(new, packed, held)?;
                        new.add(
                            Op::Physical(Physical::PackedMatMul {
                                cols,
                                saturation: saturation(new, a, b),
                                skips_zeros,
                            }),
                            &[a, packed],
                        )
                        .map(Some)
                    }
                    _ if dtype.is_int() && is_narrow(graph, id) => new.define(&node.op, args),
                    _ => Ok(None),
                }
            }
            Op::MatMul if dtype.size() >= 4 && !is_narrow(graph, id) => Ok(None),
            Op::MatMul => new.define(&node.op, args),
            Op::Slice { .. } if uses[node.args[0].get()] == 1 => top_k(new, &node.op, args[0]),
            Op::Gather(0)
                if !constant[id.get()]
                    && let Some(matmul) = tied::matmul_tied_to(graph, &uses, id) =>
            {
                // Equal nodes are one, so these are the panels that the matmul will get.
                let weights = copy_of_constant(graph, graph[matmul].args[1], new)?;
                let packed = panels(new, weights)?;
                let packed = in_words(new, packed, storage(graph, matmul).1)?;
                let rows =
                    tied::gather_from_panels(new, packed, &graph.shape(node.args[0]), args[1])?;
                new.cast(rows, dtype).map(Some)
            }
            Op::Scan(op) => outer_scan(new, op, args[0]),
            Op::Physical(Physical::BlockMatMul { .. }) if constant[node.args[2].get()] => {
                let scales = new.cast(args[2], narrowest(new, args[2]))?;
                new.add(node.op.clone(), &[&args[..2], &[scales], &args[3..]].concat()).map(Some)
            }
            _ => crate::within_bodies(new, &node.op, args, choose_layouts),
        }
    })?;
    // A rounding that no matmul has absorbed has no template.
    let rounds = |op: &Op| matches!(op, Op::Physical(Physical::RoundInt16(_)));
    if !laid_out.ids().any(|id| rounds(&laid_out[id].op)) {
        return Ok(laid_out);
    }
    laid_out.rebuild(|new, id, args| {
        if rounds(&laid_out[id].op) { new.define(&laid_out[id].op, args) } else { Ok(None) }
    })
}

/// Whether a matmul with constant weights skips the zeros of its left operand, and the type that they are stored in.
fn storage(graph: &Graph, matmul: NodeId) -> (bool, DType) {
    let (a, b) = (graph[matmul].args[0], graph[matmul].args[1]);
    let skips_zeros = is_worth_skipping_zeros(graph, a, b);
    let held = graph
        .halves_of(matmul)
        .unwrap_or_else(|| if skips_zeros { DType::F32 } else { narrowest(graph, b) });
    (skips_zeros, held)
}

fn copy_of_constant(graph: &Graph, node: NodeId, new: &mut Graph) -> Result<NodeId> {
    let args: Vec<_> = graph[node]
        .args
        .iter()
        .map(|&arg| copy_of_constant(graph, arg, new))
        .collect::<Result<_>>()?;
    new.add(graph[node].op.clone(), &args)
}

/// The weights that `w` is the int16 rounding of. Merged projections are several side by side.
fn before_int16(graph: &mut Graph, w: NodeId) -> Result<Option<NodeId>> {
    let args = graph[w].args.clone();
    match graph[w].op {
        Op::Physical(Physical::RoundInt16(0)) => Ok(Some(args[0])),
        Op::Concat(1) => {
            let parts: Option<Vec<_>> =
                args.iter().map(|&part| before_int16(graph, part)).collect::<Result<_>>()?;
            parts.map(|parts| graph.concat(&parts, 1)).transpose()
        }
        _ => Ok(None),
    }
}

/// The product of `x` and the constant `w`, both rounded to int16.
fn int16_matmul(graph: &mut Graph, x: NodeId, w: NodeId) -> Result<NodeId> {
    let cols = graph.ty(w).fixed_shape().expect("weights are constant")[1];
    let [numbers, steps] = graph.int16_weights(w)?;
    let packed = panels(graph, numbers)?;
    let packed = in_words(graph, packed, DType::I16)?;
    let op = Physical::PackedMatMul { cols, saturation: Saturation::Common, skips_zeros: false };
    graph.add(op.into(), &[x, packed, steps])
}

/// Whether `a` comes from a ReLU, and `b` is large and finite `f32`. In a feed-forward layer with long rows,
/// nearly all of them can be zero.
fn is_worth_skipping_zeros(graph: &Graph, a: NodeId, b: NodeId) -> bool {
    fn is_rectified(graph: &Graph, x: NodeId, steps: u32) -> bool {
        let mut args = graph[x].args.iter();
        match graph[x].op {
            Op::Map(Elementwise::Binary(Binary::Max)) => {
                args.any(|&arg| graph.as_fill(arg).is_some_and(|it| it.to_f64() == 0.0))
            }
            Op::Map(Elementwise::Binary(Binary::Mul)) | Op::Reshape(_) if steps > 0 => {
                args.any(|&arg| is_rectified(graph, arg, steps - 1))
            }
            _ => false,
        }
    }
    let is_large = matches!(graph.ty(b).fixed_shape().as_deref(), Some(&[1024..=0xffff, (128..)]));
    is_large
        && graph.held_as(b) == DType::F32
        && is_rectified(graph, a, 2)
        && crate::ranges::is_finite_constant(graph, b)
}

/// Whether a matmul has one column, and rows that fill several vectors and load as such.
fn is_dot_product(graph: &Graph, args: &[NodeId]) -> bool {
    let [.., depth, cols] = &graph.shape(args[1])[..] else { return false };
    let is_contiguous = match graph[args[0]].op {
        Op::Reshape(_) => {
            graph.shape(graph[args[0]].args[0]).pop().is_some_and(|it| it.modulo(16) == 0)
        }
        Op::Transpose(_) => false,
        _ => true,
    };
    *cols == 1 && is_contiguous && !graph.facts().proves(&depth.lt(32))
}

/// Whether a matmul has too few columns to fill a vector.
fn is_narrow(graph: &Graph, matmul: NodeId) -> bool {
    graph.shape(matmul).last().is_some_and(|cols| graph.facts().proves(&cols.lt(8)))
}

/// `slice` of `order` as a [`Physical::TopK`], if it takes the start of each sorted row.
fn top_k(graph: &mut Graph, slice: &Op, order: NodeId) -> Result<Option<NodeId>> {
    let (Op::Slice { starts, steps, shape }, &Op::Sort { descending }) = (slice, &graph[order].op)
    else {
        return Ok(None);
    };
    let (count, rows) = shape.split_last().expect("a sort has an axis");
    let is_prefix = starts.iter().all(|start| *start == 0) && steps.iter().all(|step| *step == 1);
    if !is_prefix || !graph.shape(order).starts_with(rows) {
        return Ok(None);
    }
    let x = graph[order].args[0];
    graph.add(Physical::TopK { descending, count: count.clone() }.into(), &[x]).map(Some)
}

/// A scan of `x` in the layout that it has before a transpose of its last axis, if it is one.
fn outer_scan(graph: &mut Graph, op: Binary, x: NodeId) -> Result<Option<NodeId>> {
    let Op::Transpose(order) = graph[x].op.clone() else { return Ok(None) };
    let (source, axis) = (graph[x].args[0], order[order.len() - 1]);
    if graph.shape(source)[axis + 1..].iter().all(|size| *size == 1) {
        return Ok(None);
    }
    let totals = graph.add(Physical::OuterScan(op, axis).into(), &[source])?;
    graph.transpose(totals, &order).map(Some)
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
    let fits_f16 = |&word: &[u8; 4]| {
        let size = f32::from_le_bytes(word).abs();
        // An `f16` has 13 bits fewer, and is a multiple of 2^-24, which is the last place of 0.5.
        (size.to_bits() & 0x1fff == 0)
            & (size <= 65_504.0)
            & ((size >= 0.5) | ((size + 0.5) - 0.5 == size))
    };
    match (tensor.dtype(), dtype) {
        (DType::F32, DType::BF16) => {
            tensor.as_bytes().chunks(4096).all(|page| words(page) & 0xffff == 0)
        }
        (DType::F32, _) => tensor
            .as_bytes()
            .chunks(4096)
            .all(|page| page.as_chunks().0.iter().fold(true, |all, word| all & fits_f16(word))),
        (held, _) => held == dtype,
    }
}
