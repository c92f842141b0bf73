//! Operator fusion: groups nodes into kernels, by deciding which values are stored in memory.
//!
//! ```text
//! %1 = packed_matmul %x, %w       kernel packed_matmul { %1 %2 %3 %4 }
//! %2 = broadcast %bias        =>
//! %3 = add %1, %2
//! %4 = gelu %3
//! ```
//!
//! An anchor, such as a matmul, first claims its epilogue: the elementwise nodes after it, as long
//! as no intermediate value is used elsewhere. Then, from the outputs backwards, a producer is
//! inlined into its consumers if it is a view, or if one kernel reads each of its elements once. So
//! only an attention's mask is ever recomputed.

use std::collections::BTreeSet;

use anyshape_core::dim::{Atom, Term};
use anyshape_core::{DType, Dim, Index};
use anyshape_graph::{
    Elementwise, Expr, Fused, Graph, Group, NodeId, Op, Prologue, Stage, Template, replaced,
};
use rustc_hash::FxHashMap;

use crate::Device;

/// The longest chain of nodes in one kernel. It bounds the schedules' recursion.
const MAX_DEPTH: u32 = 24;

/// The most reshapes on one path through a kernel. Each can double the size of an index.
const MAX_RESHAPES: u32 = 3;

/// Groups the nodes of a graph whose constants have been hoisted into kernels.
pub fn fuse(graph: Graph, device: Device) -> Fused {
    let used: Vec<NodeId> = {
        let uses = graph.use_counts();
        graph.ids().filter(|id| uses[id.get()] > 0).collect()
    };
    let chains = chains(&graph, &used);
    let stored = stored_nodes(&graph, &used, &chains, device != Device::Cpu);
    let stage = |id: NodeId| match &graph[id].op {
        Op::Control(control) => Stage::Control(
            id,
            control.bodies.iter().map(|body| fuse(body.clone(), device)).collect(),
        ),
        Op::Reshape(_) => Stage::Stored(id),
        op if has_buffer(op) => Stage::Stored(id),
        _ => Stage::Kernel(group(&graph, &stored, chains.get(&id).cloned().unwrap_or(vec![id]))),
    };
    let stages = used.iter().copied().filter(|id| stored[id.get()]).map(stage).collect();
    Fused { graph, stages }
}

fn has_buffer(op: &Op) -> bool {
    matches!(
        op,
        Op::Input(_)
            | Op::Weight(..)
            | Op::CallNumber
            | Op::Seed
            | Op::Bind(_)
            | Op::Define(..)
            | Op::Control(_)
            | Op::Result(_)
    )
}

fn group(graph: &Graph, stored: &[bool], chain: Vec<NodeId>) -> Group {
    let root = chain[chain.len() - 1];
    let (mut nodes, mut inputs, mut pending) = (BTreeSet::from([root]), Vec::new(), vec![root]);
    // Inputs are listed in the order that they are met, so groups of the same structure get equal
    // kernels.
    while let Some(id) = pending.pop() {
        // The buffer that an update overwrites is its output, and not an input.
        for &arg in &graph[id].args[usize::from(matches!(graph[id].op, Op::Update { .. }))..] {
            if !stored[arg.get()] {
                pending.extend(nodes.insert(arg).then_some(arg));
            } else if !inputs.contains(&arg) {
                inputs.push(arg);
            }
        }
    }
    Group { chain, nodes: nodes.into_iter().collect(), inputs }
}

/// Finds each anchor's epilogue. The chains are indexed by their last node.
fn chains(graph: &Graph, used: &[NodeId]) -> FxHashMap<NodeId, Vec<NodeId>> {
    let users = graph.users();
    let mut escapes = vec![false; graph.len()];
    graph.outputs().iter().for_each(|(_, id)| escapes[id.get()] = true);

    let (mut chains, mut claimed) = (FxHashMap::default(), vec![false; graph.len()]);
    // Later anchors go first, so that an epilogue's other operands are ready before its anchor.
    for &anchor in used.iter().rev().filter(|&&id| graph[id].op.is_anchor()) {
        let (mut chain, mut length, mut regrouped) = (vec![anchor], 1, false);
        let (mut waiting, mut ends) = (BTreeSet::<NodeId>::new(), Vec::new());
        while chain.len() < MAX_DEPTH as usize {
            let last = chain[chain.len() - 1];
            let alone = waiting.is_empty();
            waiting.extend(&users[last.get()]);
            let Some(next) = waiting.pop_first() else { break };
            let follows = alone && waiting.is_empty();
            let (fits, can_end) = match &graph[next].op {
                // An f16 or bf16 value takes less memory than its widening, so the chain should not
                // end in one.
                Op::Map(_) => (true, !graph.widens(next)),
                Op::Reshape(shape) => {
                    regrouped |= shape.last() != graph.shape(last).last();
                    (follows, false)
                }
                // While the last axis stays last, the stores stay contiguous.
                Op::Transpose(order) => {
                    (follows && !regrouped && order.last() == Some(&(order.len() - 1)), true)
                }
                _ => (false, false),
            };
            if !fits || escapes[last.get()] || claimed[next.get()] {
                break;
            }
            chain.push(next);
            if can_end && waiting.is_empty() {
                length = chain.len();
                ends.push(length);
            }
        }
        // int8 takes a quarter of the memory of `f32`, and the epilogue that reads it can
        // dequantise it.
        let root = chain[length - 1].get();
        let maps = |id: &NodeId| matches!(graph[*id].op, Op::Map(_));
        if !escapes[root] && users[root].iter().all(maps) {
            let shorter = length_before_dequantization(graph, &chain[..length]);
            length = if ends.contains(&shorter) { shorter } else { length };
        }
        chain.truncate(length);
        chain.iter().for_each(|id| claimed[id.get()] = true);
        chains.insert(chain[length - 1], chain);
    }
    chains
}

/// The length of `chain` without any final steps that dequantise int8.
fn length_before_dequantization(graph: &Graph, chain: &[NodeId]) -> usize {
    let is_repeated = |arg: &NodeId| matches!(graph[*arg].op, Op::Fill(..) | Op::Broadcast(_));
    let scales = |id: &&NodeId| graph[**id].args.iter().any(is_repeated);
    let length = chain.len() - chain.iter().rev().take(2).take_while(scales).count();
    match chain[..length] {
        [.., bytes, wide]
            if matches!(graph.dtype(bytes), DType::U8 | DType::I8)
                && graph.dtype(wide).is_float() =>
        {
            length - 1
        }
        _ => chain.len(),
    }
}

/// How the consumers of a node would read it if it were inlined.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The one place that reads each element once: a node and an argument's position.
    /// Paths through maps arrive at one index, so they count as one place.
    once: Option<(NodeId, usize)>,
    /// Whether a template or a reduction already lays out the loops, in which case no other
    /// reduction can be inlined.
    in_loops: bool,
    /// Whether only attention scores read the node, through views and maps.
    by_scores: bool,
    depth: u32,
    reshapes: u32,
}

impl Demand {
    fn merge(self, other: Self) -> Self {
        Self {
            once: self.once.filter(|_| self.once == other.once),
            in_loops: self.in_loops || other.in_loops,
            by_scores: self.by_scores && other.by_scores,
            depth: self.depth.max(other.depth),
            reshapes: self.reshapes.max(other.reshapes),
        }
    }
}

/// How a node reads an argument.
enum Reading {
    /// At the consumer's own index.
    InPlace,
    /// Each element at most once.
    Once,
    Repeatedly,
    /// By address, from the buffer of this node, which the argument is or is a view of.
    From(NodeId),
}

fn stored_nodes(
    graph: &Graph,
    used: &[NodeId],
    chains: &FxHashMap<NodeId, Vec<NodeId>>,
    is_gpu: bool,
) -> Vec<bool> {
    let (mut stored, mut on_chain) = (vec![false; graph.len()], vec![false; graph.len()]);
    graph.outputs().iter().for_each(|(_, id)| stored[id.get()] = true);
    for (root, chain) in chains {
        stored[root.get()] = true;
        chain.iter().for_each(|id| on_chain[id.get()] = true);
    }
    let mut demands: Vec<Option<Demand>> = vec![None; graph.len()];
    for &id in used.iter().rev() {
        let (op, mut demand) = (&graph[id].op, demands[id.get()].unwrap_or_default());
        let template = Template::of(op).is_some();
        let too_deep = demand.depth >= MAX_DEPTH || demand.reshapes >= MAX_RESHAPES;
        let masks = demand.by_scores && is_square_mask(graph, id);
        let joins = masks
            || is_view(graph, id)
            || demand.once.is_some() && !(demand.in_loops && op.reduces());
        stored[id.get()] |=
            !on_chain[id.get()] && (has_buffer(op) || template || too_deep || !joins);
        if stored[id.get()] {
            demand = Demand { once: Some((id, usize::MAX)), ..Demand::default() };
        }
        demand.in_loops |= template || on_chain[id.get()] || op.reduces();
        demand.depth += 1;
        demand.reshapes += u32::from(matches!(op, Op::Reshape(_)));

        for (position, arg) in graph[id].args.iter().enumerate() {
            let once = match reading(graph, &stored, id, position, is_gpu) {
                // A stored reshape is an alias.
                _ if stored[id.get()] && matches!(op, Op::Reshape(_)) => {
                    stored[arg.get()] = true;
                    None
                }
                Reading::From(base) => {
                    stored[base.get()] = true;
                    Some((id, position))
                }
                Reading::InPlace => demand.once,
                Reading::Once => demand.once.and(Some((id, position))),
                Reading::Repeatedly => None,
            };
            let by_scores = if let Op::Attention { .. } = op {
                position >= 3
            } else {
                demand.by_scores && (masks || is_view(graph, id))
            };
            let (new, old) = (Demand { once, by_scores, ..demand }, &mut demands[arg.get()]);
            *old = Some(old.map_or(new, |old| old.merge(new)));
        }
    }
    for &id in used.iter().filter(|&&id| matches!(graph[id].op, Op::Reshape(_))) {
        stored[id.get()] |= stored[graph[id].args[0].get()];
    }
    stored
}

/// Whether an element costs about as little to compute as to load.
fn is_view(graph: &Graph, id: NodeId) -> bool {
    match &graph[id].op {
        // A transpose of a copy undoes a layout that was chosen for the reader.
        Op::Transpose(_) if matches!(graph[graph[id].args[0]].op, Op::Weight(..)) => true,
        // Read across its rows, each element would take a cache line.
        Op::Transpose(order) => {
            let shape = graph.shape(graph[id].args[0]);
            let wide = || order.iter().copied().filter(|&axis| shape[axis] != 1);
            wide().next_back() == wide().max()
        }
        // A few repeats of each element along the last axis would make every load a gather.
        Op::Reshape(shape) if let Op::Broadcast(from) = &graph[graph[id].args[0]].op => {
            let source = graph.shape(graph[graph[id].args[0]].args[0]);
            shape.last() == from.last() || source.last() == from.last()
        }
        Op::Reshape(_) | Op::Broadcast(_) | Op::Slice { .. } | Op::Fill(..) => true,
        Op::Compute(Expr::Load(..), _) => true,
        Op::Compute(expr, _) if graph[id].args.is_empty() => {
            let mut size = 0;
            expr.visit(&mut |_| size += 1);
            size <= 3 && !graph[id].op.reduces()
        }
        _ => graph.widens(id),
    }
}

/// The nearest node that is stored, or that does more than move, pad or widen elements.
fn behind_views(graph: &Graph, stored: &[bool], id: NodeId) -> NodeId {
    let moves = match &graph[id].op {
        Op::Transpose(_) | Op::Reshape(_) => true,
        Op::Compute(Expr::If(_, arms), _) => {
            matches!(**arms, [Expr::Load(..), Expr::Load(..) | Expr::Const(_)])
        }
        _ => is_view(graph, id),
    };
    let source = graph[id].args.first().filter(|_| moves && !stored[id.get()]);
    source.map_or(id, |&x| behind_views(graph, stored, x))
}

/// Whether the node is a cheap map with an element for each pair of a query and a key. Attention
/// recomputes such a mask where it needs it, so that memory does not grow with the square of the
/// length.
fn is_square_mask(graph: &Graph, id: NodeId) -> bool {
    let slow =
        |map: Elementwise| map.divides() || matches!(map, Elementwise::Func(_) | Elementwise::Pow);
    let varies = |matrix: &[Dim; 2]| matrix.iter().all(|size| size.as_const().is_none());
    matches!(graph[id].op, Op::Map(map) if !slow(map))
        && graph.shape(id).last_chunk().is_some_and(varies)
}

fn reading(graph: &Graph, stored: &[bool], id: NodeId, position: usize, is_gpu: bool) -> Reading {
    let (op, arg) = (&graph[id].op, graph[id].args[position]);
    let once_if = |once: bool| if once { Reading::Once } else { Reading::Repeatedly };
    let by_expression = |mut extents: Vec<Dim>| {
        let (Op::Compute(expr, _) | Op::Attention { score: expr, .. }) = op else {
            unreachable!("only these have an expression")
        };
        let mut loads = Vec::new();
        count_loads(expr, position, &mut extents, &mut loads);
        once_if(loads == [true])
    };
    match graph.prologue(id, position, is_gpu) {
        Some(Prologue::Any) => Reading::Once,
        Some(Prologue::Views) => Reading::Repeatedly,
        Some(Prologue::Strided) => left_reading(graph, stored, id),
        Some(Prologue::Copies) => Reading::From(behind_views(graph, stored, arg)),
        Some(Prologue::Nothing) => Reading::From(arg),
        Some(Prologue::Score) => {
            let (last, keys) = (graph.rank(id) - 1, graph[id].args[1]);
            by_expression(replaced(&graph.shape(id), last, graph.shape(keys).swap_remove(last)))
        }
        None => match (op, position) {
            (Op::Map(_), _) => Reading::InPlace,
            (Op::Bind(_) | Op::Control(_) | Op::Result(_), _) => Reading::From(arg),
            (Op::Broadcast(_), _) | (Op::Gather(_), 1) => {
                once_if(graph.ty(arg).count() == graph.ty(id).count())
            }
            (Op::Gather(_), _) | (Op::Pad { .. }, 1) => Reading::Repeatedly,
            (Op::Compute(_, shape), _) => by_expression(shape.clone()),
            _ => Reading::Once,
        },
    }
}

/// Whether `position` is injective in the indices, as when it counts in mixed radix.
fn is_one_to_one(position: &Dim, extents: &[Dim]) -> bool {
    let digit = |term: &Term| match term.factors[..] {
        [Atom::Index(index)] => Some((term.coefficient.unsigned_abs(), &extents[index.get()])),
        _ => None,
    };
    let Some(mut digits) = position.terms().iter().map(digit).collect::<Option<Vec<_>>>() else {
        return false;
    };
    digits.sort_by_key(|(step, _)| *step);
    digits.windows(2).all(|pair| {
        let most =
            if let Some(Atom::Min(_, most)) = pair[0].1.as_atom() { most } else { pair[0].1 };
        most.as_const()
            .is_some_and(|most| pair[0].0.saturating_mul(most.unsigned_abs()) <= pair[1].0)
    })
}

/// For each load of an argument, records whether it reads no element twice.
fn count_loads(expr: &Expr, arg: usize, extents: &mut Vec<Dim>, loads: &mut Vec<bool>) {
    let (outer, inner) = match expr {
        Expr::Load(position, at) if *position == arg => {
            let has_axis =
                |n| at.iter().any(|i| i.has_index(Index::new(n)) && is_one_to_one(i, extents));
            return loads.push((0..extents.len()).all(|n| extents[n] == 1 || has_axis(n)));
        }
        Expr::Reduce(_, extent, body) => (Vec::new(), Some((extent.clone(), body))),
        Expr::Lookup { value, body, .. } => (vec![&**value], Some((Dim::ONE, body))),
        _ => (expr.parts(), None),
    };
    outer.into_iter().for_each(|part| count_loads(part, arg, extents, loads));
    if let Some((extent, body)) = inner {
        extents.push(extent);
        count_loads(body, arg, extents, loads);
        extents.pop();
    }
}

/// How a matmul reads its left operand. Register tiles read it in place through any views that
/// leave it constant strides. Other views, windows and concatenations are gathered, a block of rows
/// at a time.
fn left_reading(graph: &Graph, stored: &[bool], matmul: NodeId) -> Reading {
    let bases: Vec<NodeId> =
        graph.left_strides(matmul).iter().map(|strides| strides.base).collect();
    let furthest = *bases.last().unwrap_or(&graph[matmul].args[0]);
    let mut moves = is_view(graph, furthest) || matches!(graph[furthest].op, Op::Concat(_));
    if let Op::Compute(expr, _) = &graph[furthest].op {
        moves = true;
        expr.visit(&mut |part| {
            moves &= matches!(part, Expr::Load(..) | Expr::If(..) | Expr::Const(_))
        });
    }
    match bases.into_iter().find(|base| stored[base.get()]) {
        None if moves => Reading::Once,
        nearest => Reading::From(nearest.unwrap_or(furthest)),
    }
}
