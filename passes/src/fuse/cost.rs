//! The cost model of fusion. It counts the bytes that are moved for one element, and arithmetic as bytes
//! too: a core does about one operation on an element in the time that it moves a byte past its own cache.

use anyshape_core::Dim;
use anyshape_graph::{Graph, NodeId, Op};

/// What a launch costs, in bytes for each element of a part's row: about what a short row does.
const LAUNCH: i64 = 32;

/// The most maps that are recomputed together.
const MOST_MAPS: usize = 8;

fn bytes(graph: &Graph, id: NodeId) -> i64 {
    match graph[id].op {
        Op::Broadcast(_) | Op::Fill(..) => 0,
        _ => graph.dtype(id).size() as i64,
    }
}

/// The map `id` and the maps that only it needs, if computing them at each of `reads` costs less than
/// storing the result. Otherwise none.
pub fn worth_recomputing(
    graph: &Graph,
    users: &[Vec<NodeId>],
    id: NodeId,
    reads: u32,
) -> Vec<NodeId> {
    let is_map = |id: NodeId| matches!(graph[id].op, Op::Map(_)) && !graph.may_fault(id);
    if !is_map(id) {
        return Vec::new();
    }
    let (mut maps, mut operands, mut next) = (vec![id], Vec::new(), 0);
    while let Some(&map) = maps.get(next) {
        for &arg in &graph[map].args {
            let is_private = is_map(arg) && users[arg.get()].iter().all(|user| maps.contains(user));
            let list = if is_private && maps.len() < MOST_MAPS { &mut maps } else { &mut operands };
            list.extend((!list.contains(&arg)).then_some(arg));
        }
        next += 1;
    }
    // An operand that is not in memory anyway would have to be stored in the map's place.
    let is_at_hand = |&id: &NodeId| {
        bytes(graph, id) == 0
            || graph[id].args.is_empty()
            || users[id.get()].iter().any(|user| !maps.contains(user))
    };
    let arithmetic: i64 = maps.iter().map(|&id| graph[id].op.operations()).sum();
    let computed = arithmetic + operands.iter().map(|&id| bytes(graph, id)).sum::<i64>();
    // Its first reader can store it as a second output, and need not read it back.
    let is_cheaper = (i64::from(reads) - 1) * computed < i64::from(reads) * bytes(graph, id);
    if is_cheaper && reads <= 4 && operands.iter().all(is_at_hand) { maps } else { Vec::new() }
}

/// What becomes of one part of a concatenation whose kernel is taken apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// Its producer writes it there and nowhere else, which saves a write and a read.
    Moved,
    /// Its producer writes it there too, which saves a read.
    Duplicated,
    /// It takes a launch of its own.
    Copied,
}

/// Whether writing `parts`, each with its size along the joined axis, beats one kernel that joins them.
pub fn joins_in_place(element: usize, parts: &[(Part, Dim)]) -> bool {
    let saving = |(part, size): &(Part, Dim)| match part {
        Part::Moved => Some(size.as_const()?.saturating_mul(2 * element as i64)),
        Part::Duplicated => Some(size.as_const()?.saturating_mul(element as i64)),
        Part::Copied => Some(-LAUNCH),
    };
    parts.iter().try_fold(0i64, |sum, part| Some(sum.saturating_add(saving(part)?))) > Some(0)
}
