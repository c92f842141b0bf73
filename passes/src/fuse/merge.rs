//! Merges kernels into ones with several outputs, so that a stored value is not read back from memory.
//!
//! ```text
//! kernel { add }; kernel { norm }            =>  kernel { add, norm; store norm, add }
//! kernel { matmul }; kernel { relu }         =>  kernel { matmul, relu; store relu, matmul }
//! kernel { depthwise }; kernel { sum }       =>  kernel { depthwise, sum; store depthwise, sum }
//! kernel { a }; kernel { b }; kernel { concat }  =>  kernel { a; store a in concat }; kernel { b; ... }
//! ```
//!
//! The first three save a read and a launch, and add nothing, so they always pay.

use std::collections::BTreeSet;

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim};
use anyshape_graph::{Graph, Group, NodeId, Op, Stage, Store, Template, replaced};
use rustc_hash::FxHashMap;

use super::cost::{self, Part};
use super::{MAX_DEPTH, group};
use crate::Device;

/// The stages so far, as kernels are merged into them.
struct Merger<'g> {
    graph: &'g Graph,
    is_cpu: bool,
    /// The stages in order. One that was merged into a later one is `None`.
    stages: Vec<Option<Stage>>,
    /// For each stored node, the position of the stage that completes its buffer.
    made_at: FxHashMap<NodeId, usize>,
    /// For each stored node, how many stages read it so far.
    readers: FxHashMap<NodeId, usize>,
    /// The position after the last stage that binds a symbol or runs a body. Nothing moves across that.
    barrier: usize,
}

/// `stages`, with kernels merged wherever that pays. `stored` says which nodes have buffers.
pub fn merge(graph: &Graph, stages: Vec<Stage>, stored: &[bool], device: Device) -> Vec<Stage> {
    let (made_at, readers) = Default::default();
    let mut merger = Merger {
        graph,
        is_cpu: device == Device::Cpu,
        stages: Vec::new(),
        made_at,
        readers,
        barrier: 0,
    };
    let uses = graph.use_counts();
    // Inputs and weights go first, so that no kernel seems to wait for one.
    let is_given = |stage: &Stage| matches!(stage, Stage::Stored(id) if matches!(graph[*id].op, Op::Input(_) | Op::Weight(..)));
    let (given, rest): (Vec<_>, Vec<_>) = stages.into_iter().partition(is_given);
    for stage in given.into_iter().chain(rest) {
        match stage {
            Stage::Kernel(group) if merger.join_in_place(&group, stored, &uses) => {}
            Stage::Kernel(group) => merger.add_kernel(group),
            other => merger.push(other),
        }
    }
    merger.stages.into_iter().flatten().collect()
}

impl Merger<'_> {
    fn push(&mut self, stage: Stage) {
        let (made, read) = match &stage {
            Stage::Kernel(group) => (group.outputs(), &group.inputs),
            Stage::Stored(id) | Stage::Control(id, _) => (vec![*id], &self.graph[*id].args),
        };
        if matches!(stage, Stage::Control(..)) || !self.graph[made[0]].op.binds().is_empty() {
            self.barrier = self.stages.len() + 1;
        }
        read.iter().for_each(|&id| *self.readers.entry(id).or_default() += 1);
        self.made_at.extend(made.into_iter().map(|id| (id, self.stages.len())));
        self.stages.push(Some(stage));
    }

    /// The kernel since the barrier that stores `id` in a buffer of its own, and its position.
    fn producer(&self, id: NodeId) -> Option<(usize, &Group)> {
        let at = *self.made_at.get(&id).filter(|&&at| at >= self.barrier)?;
        let Some(Stage::Kernel(group)) = &self.stages[at] else { return None };
        group.stores.contains(&Store::whole(id)).then_some((at, group))
    }

    fn template(&self, group: &Group) -> Option<Template> {
        group.template(self.graph)
    }

    /// Whether `group` ends in a map, and visits each element of it once and in order.
    fn is_elementwise(&self, group: &Group) -> bool {
        let is_plain = |&id: &NodeId| {
            !self.graph[id].op.reduces() && !matches!(self.graph[id].op, Op::Transpose(_))
        };
        matches!(self.graph[group.head()].op, Op::Map(_)) && group.nodes.iter().all(is_plain)
    }

    /// Whether `consumer` reads each element of `id` once, at the index that it is computing.
    fn reads_in_place(&self, consumer: &Group, id: NodeId) -> bool {
        let mut in_place = BTreeSet::from([consumer.head()]);
        for node in consumer.nodes.iter().rev().filter(|&&node| node <= consumer.head()) {
            let passes = *node == consumer.head() || matches!(self.graph[*node].op, Op::Map(_));
            if passes && in_place.contains(node) {
                in_place.extend(&self.graph[*node].args);
            } else {
                in_place.remove(node);
            }
        }
        let mut users = consumer.nodes.iter().filter(|&&node| self.graph[node].args.contains(&id));
        users.all(|user| in_place.contains(user))
    }

    fn add_kernel(&mut self, mut consumer: Group) {
        let is_elementwise = self.is_elementwise(&consumer);
        let absorbs = is_elementwise
            || matches!(self.template(&consumer), Some(Template::Norm | Template::Softmax));
        for input in consumer.inputs.clone() {
            let Some((at, producer)) = self.producer(input).filter(|(_, it)| it.root() == input)
            else {
                continue;
            };
            let outputs = producer.outputs();
            let is_small = producer.nodes.len() + consumer.nodes.len() <= 2 * MAX_DEPTH as usize;
            let shared = consumer.inputs.iter().filter(|id| outputs.contains(id));
            if !is_small || shared.count() > 1 || producer.pooled.is_some() {
                continue;
            }
            let is_ready = consumer.inputs.iter().all(|id| self.made_at[id] <= at);
            let is_unread = outputs.iter().all(|id| !self.readers.contains_key(id));
            let in_place = absorbs && self.reads_in_place(&consumer, input);
            let takes_epilogue = self.is_cpu && self.graph[producer.head()].op.is_anchor();
            if in_place && is_unread && self.is_elementwise(producer) {
                consumer = joined(producer, &consumer, consumer.chain.clone());
                self.stages[at] = None;
                continue;
            }
            let merged = if in_place && is_ready && is_elementwise && takes_epilogue {
                joined(producer, &consumer, [&producer.chain[..], &[consumer.root()]].concat())
            } else if self.pools(producer, &consumer) {
                let mut merged = Group {
                    pooled: Some(consumer.root()),
                    ..joined(producer, &consumer, producer.chain.clone())
                };
                merged.stores.rotate_left(1);
                merged
            } else {
                continue;
            };
            consumer.inputs.iter().for_each(|&id| *self.readers.entry(id).or_default() += 1);
            self.made_at.extend(consumer.outputs().into_iter().map(|id| (id, at)));
            self.stages[at] = Some(Stage::Kernel(merged));
            return;
        }
        self.push(Stage::Kernel(consumer));
    }

    /// Whether `consumer` only sums each row that a task of `producer` stores.
    fn pools(&self, producer: &Group, consumer: &Group) -> bool {
        let (graph, root) = (self.graph, producer.root());
        let is_plain = producer.chain[1..].iter().all(|&id| matches!(graph[id].op, Op::Map(_)));
        self.is_cpu
            && self.template(producer) == Some(Template::Depthwise)
            && is_plain
            && consumer.nodes.len() == 1
            && graph.dtype(root) == DType::F32
            && graph[consumer.root()].op == Op::Reduce(Binary::Add, vec![graph.rank(root) - 2])
    }

    /// If `kernel` is a concatenation, and that pays, has each part written straight into it.
    fn join_in_place(&mut self, kernel: &Group, stored: &[bool], uses: &[usize]) -> bool {
        let (graph, concat) = (self.graph, kernel.root());
        let Op::Concat(axis) = graph[concat].op else { return false };
        let plan = |&part: &NodeId| {
            let writer = self.producer(part).filter(|(_, it)| {
                it.pooled.is_none() && self.template(it).is_none_or(Template::has_epilogue)
            });
            let kind = match writer {
                None => Part::Copied,
                Some(_) if uses[part.get()] == 1 => Part::Moved,
                Some(_) => Part::Duplicated,
            };
            (kind, graph.shape(part).swap_remove(axis))
        };
        let parts = Vec::from_iter(graph[concat].args.iter().map(plan));
        if !cost::joins_in_place(graph.dtype(concat).size(), &parts) {
            return false;
        }
        let mut start = vec![Dim::ZERO; graph.rank(concat)];
        for (&value, (kind, size)) in graph[concat].args.iter().zip(parts) {
            let next = replaced(&start, axis, &start[axis] + size);
            let store = Store { value, buffer: concat, start: std::mem::replace(&mut start, next) };
            if kind == Part::Copied {
                let copy = match stored[value.get()] {
                    true => Group {
                        chain: vec![value],
                        nodes: Vec::new(),
                        inputs: vec![value],
                        stores: Vec::new(),
                        pooled: None,
                    },
                    false => group(graph, stored, vec![value]),
                };
                self.push(Stage::Kernel(Group { stores: vec![store], ..copy }));
            } else if let Some(Stage::Kernel(writer)) = &mut self.stages[self.made_at[&value]] {
                match writer.stores.iter_mut().find(|it| kind == Part::Moved && it.value == value) {
                    Some(own) => *own = store,
                    None => writer.stores.push(store),
                }
            }
        }
        self.push(Stage::Stored(concat));
        true
    }
}

/// One kernel that does the work of both, with this chain. The consumer's stores come first.
fn joined(producer: &Group, consumer: &Group, chain: Vec<NodeId>) -> Group {
    let nodes = BTreeSet::from_iter(producer.nodes.iter().chain(&consumer.nodes).copied());
    let mut inputs = producer.inputs.clone();
    inputs.extend(
        consumer.inputs.iter().filter(|id| !nodes.contains(id) && !producer.inputs.contains(id)),
    );
    let stores = [&consumer.stores[..], &producer.stores].concat();
    Group { chain, nodes: nodes.into_iter().collect(), inputs, stores, pooled: None }
}
