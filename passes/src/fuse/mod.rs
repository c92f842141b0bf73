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
//! inlined into its consumers if it is a view, if one kernel reads each of its elements once, or if
//! [recomputing it is cheaper](cost) than storing it. Last, kernels are [merged](merge) into some that
//! have several outputs.

mod cost;
mod epilogues;
mod merge;
mod reading;

use std::collections::BTreeSet;

use anyshape_graph::{Fused, Graph, Group, NodeId, Op, Stage, Store, Template};
use rustc_hash::FxHashMap;

use self::epilogues::chains;
use self::reading::{Reading, is_square_mask, is_view, reading};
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
    let stages = merge::merge(&graph, stages, &stored, device);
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
    Group {
        chain,
        nodes: nodes.into_iter().collect(),
        inputs,
        stores: vec![Store::whole(root)],
        pooled: None,
    }
}

/// How the consumers of a node would read it if it were inlined.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The one place that reads each element once: a node and an argument's position.
    /// Paths through maps arrive at one index, so they count as one place.
    once: Option<(NodeId, usize)>,
    /// How often each element is read, by all places together.
    reads: u32,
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
            reads: if self.once.is_some() && self.once == other.once {
                1
            } else {
                self.reads.saturating_add(other.reads)
            },
            in_loops: self.in_loops || other.in_loops,
            by_scores: self.by_scores && other.by_scores,
            depth: self.depth.max(other.depth),
            reshapes: self.reshapes.max(other.reshapes),
        }
    }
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
    let (users, mut is_recomputed) = (graph.users(), vec![false; graph.len()]);
    for &id in used.iter().rev() {
        let (op, mut demand) = (&graph[id].op, demands[id.get()].unwrap_or_default());
        let template = Template::of(op).is_some();
        // Storing a paged cache would copy all of it in every call.
        let is_past =
            |slack| demand.depth >= slack * MAX_DEPTH || demand.reshapes >= slack * MAX_RESHAPES;
        let too_deep = is_past(2) || is_past(1) && !crate::caches::reads_pages(graph, id);
        let masks = demand.by_scores && is_square_mask(graph, id);
        if demand.once.is_none()
            && !stored[id.get()]
            && !on_chain[id.get()]
            && !is_recomputed[id.get()]
        {
            let maps = cost::worth_recomputing(graph, &users, id, demand.reads);
            if maps.iter().all(|map| !stored[map.get()]) {
                maps.iter().for_each(|map| is_recomputed[map.get()] = true);
            }
        }
        let joins = masks
            || is_recomputed[id.get()]
            || is_view(graph, id)
            || reading::dequantizes_for_windows(graph, &users, id)
            || demand.once.is_some() && !(demand.in_loops && op.reduces());
        stored[id.get()] |=
            !on_chain[id.get()] && (has_buffer(op) || template || too_deep || !joins);
        if stored[id.get()] {
            demand = Demand { once: Some((id, usize::MAX)), reads: 1, ..Demand::default() };
        }
        demand.in_loops |= template || on_chain[id.get()] || op.reduces();
        demand.depth += 1;
        demand.reshapes += u32::from(matches!(op, Op::Reshape(_)));

        for (position, arg) in graph[id].args.iter().enumerate() {
            let reading = reading(graph, &stored, id, position, is_gpu);
            let reads = match reading {
                Reading::Twice => 2,
                Reading::Repeatedly => u32::MAX,
                _ => demand.reads,
            };
            let once = match reading {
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
                Reading::Twice | Reading::Repeatedly => None,
            };
            let by_scores = if let Op::Attention { .. } = op {
                position >= 3
            } else {
                demand.by_scores && (masks || is_view(graph, id))
            };
            let (new, old) = (Demand { once, reads, by_scores, ..demand }, &mut demands[arg.get()]);
            *old = Some(old.map_or(new, |old| old.merge(new)));
        }
    }
    for &id in used.iter().filter(|&&id| matches!(graph[id].op, Op::Reshape(_))) {
        stored[id.get()] |= stored[graph[id].args[0].get()];
    }
    stored
}
