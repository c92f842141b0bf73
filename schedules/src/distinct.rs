//! Schedules many fused groups in parallel, and equal groups only once.

use std::convert::Infallible;
use std::sync::Arc;

use anyshape_core::Dim;
use anyshape_core::TensorType;
use anyshape_core::parallel::map_batches;
use anyshape_graph::{Graph, Group, NodeId, Op};
use anyshape_loops::Nest;
use anyshape_program::Variant;
use rustc_hash::FxHashMap;

use crate::kernel::is_weight;
use crate::{Target, schedule};

/// Everything about a node that can affect its schedule. Arguments are positions among the group's
/// inputs and nodes.
#[derive(PartialEq, Eq, Hash)]
struct NodeKey<'g> {
    op: Option<&'g Op>,
    args: Vec<usize>,
    ty: TensorType,
    on_chain: bool,
    is_weight: bool,
    /// Each store of the node: its position, its buffer's position and type, and where it starts.
    stores: Vec<(usize, Option<usize>, TensorType, &'g [Dim])>,
    /// The node's name, if a run-time error could report it.
    origin: Option<&'g Arc<str>>,
}

fn group_key<'g>(graph: &'g Graph, group: &'g Group) -> Vec<NodeKey<'g>> {
    let mut order: Vec<NodeId> = group.inputs.clone();
    // The root of a copy is an input.
    order.extend(group.stores.iter().map(|it| it.value).filter(|id| !group.inputs.contains(id)));
    let outputs = group.outputs();
    let mut group_key = Vec::new();
    while let Some(&id) = order.get(group_key.len()) {
        let (node, computed) = (&graph[id], group_key.len() >= group.inputs.len());
        let position = |arg: &NodeId| {
            order.iter().position(|known| known == arg).unwrap_or_else(|| {
                order.push(*arg);
                order.len() - 1
            })
        };
        group_key.push(NodeKey {
            op: computed.then_some(&node.op),
            args: node.args.iter().filter(|_| computed).map(position).collect(),
            ty: graph.ty(id),
            on_chain: group.chain.contains(&id),
            is_weight: is_weight(graph, id),
            stores: (group.stores.iter().enumerate().filter(|(_, it)| it.value == id))
                .map(|(at, it)| {
                    (
                        at,
                        outputs.iter().position(|&id| id == it.buffer),
                        graph.ty(it.buffer),
                        &it.start[..],
                    )
                })
                .collect(),
            origin: (computed && graph.may_fault(id)).then_some(&node.origin),
        });
    }
    group_key
}

/// What [`schedule`] gives for each group on its target.
pub fn schedule_all<'g>(
    graph: &'g Graph,
    groups: &[(&'g Group, Target)],
) -> Vec<Vec<(Nest, Variant)>> {
    let (mut numbers, mut distinct) = (FxHashMap::default(), Vec::new());
    let number = |&(group, target): &(&'g Group, Target)| {
        *numbers.entry((group_key(graph, group), target)).or_insert_with(|| {
            distinct.push((group.clone(), target));
            distinct.len() - 1
        })
    };
    let numbers: Vec<usize> = groups.iter().map(number).collect();
    // An anchor takes about as long to schedule as a whole batch of elementwise nodes.
    let size = |(group, _): &(Group, Target)| {
        if graph[group.head()].op.is_anchor() { 400 } else { 10 * group.nodes.len() }
    };
    let work = |batch: &[(Group, Target)]| {
        Ok::<_, Infallible>(
            batch.iter().map(|(group, target)| schedule(graph, group, *target)).collect::<Vec<_>>(),
        )
    };
    let Ok(batches) = map_batches(&distinct, size, work);
    let scheduled = batches.concat();
    numbers.into_iter().map(|number| scheduled[number].clone()).collect()
}
