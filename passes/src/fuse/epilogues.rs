//! Finds the chain of nodes that each anchor computes before it stores its result.

use std::collections::BTreeSet;

use anyshape_core::DType;
use anyshape_graph::Physical;
use anyshape_graph::{Graph, NodeId, Op};
use rustc_hash::FxHashMap;

use super::MAX_DEPTH;
use super::reading::slides_over;

/// Finds each anchor's epilogue. The chains are indexed by their last node.
pub fn chains(graph: &Graph, used: &[NodeId]) -> FxHashMap<NodeId, Vec<NodeId>> {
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
                // end in one, unless register tiles would then have to gather their rows.
                Op::Map(_) => {
                    let multiplies = |&user: &NodeId| {
                        matches!(graph[user].op, Op::Physical(Physical::PackedMatMul { .. }))
                            && graph[user].args[0] == next
                    };
                    (true, !graph.widens(next) || users[next.get()].iter().any(multiplies))
                }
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
        // int8 takes a quarter of the memory of `f32`, and the epilogue or the window that reads it can
        // dequantise it.
        let root = chain[length - 1].get();
        let maps = |&id: &NodeId| {
            matches!(graph[id].op, Op::Map(_)) || slides_over(graph, id, NodeId::new(root))
        };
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
