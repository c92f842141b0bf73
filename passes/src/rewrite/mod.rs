//! Equality saturation with egg: recognises anchors such as attention and norms, however an
//! exporter spelled them, and cancels data movement.
//!
//! ```text
//! div(sub(x, mean x), sqrt(add(mean(pow(sub(x, mean x), 2)), e)))  =>  layer_norm x
//! matmul(softmax(add(div(matmul(q, k), c), mask)), v)              =>  attention q, k, v, mask
//! ```
//!
//! Rules may change rounding. They preserve the behaviour of NaN, infinities and empty tensors.

mod attention;
#[cfg(test)]
mod cases;
mod extract;
mod language;
mod rules;

use std::sync::Arc;
use std::time::Duration;

use anyshape_graph::{Graph, NodeId, Op, Result};
use egg::{Id, Runner, SimpleScheduler, StopReason};
use rustc_hash::FxHashMap;

use extract::Choice;
use language::{EGraph, ENode, Head, Tables};

/// Each rule is directed, so saturation takes about as many rounds as the longest pattern chain.
const MAX_ROUNDS: usize = 40;

/// The most e-nodes for each node of the graph. Real models need about two.
const MAX_GROWTH: usize = 16;

/// Saturates an e-graph of `graph` with the rules, and extracts the cheapest equivalent graph.
pub fn rewrite(graph: &Graph) -> Result<Graph> {
    // egg interns its names behind a global lock.
    let (runner, classes) = anyshape_core::fork::delayed(|| saturate(graph));
    if !matches!(runner.stop_reason, Some(StopReason::Saturated)) {
        tracing::warn!("rewriting stopped at its limit, so the model may run slower than it could");
    }

    let egraph = &runner.egraph;
    let class = |id: NodeId| egraph.find(classes[id.get()]);
    let roots: Vec<Id> = graph.roots().into_iter().map(class).collect();
    let mut rebuilt = Rebuilt {
        egraph,
        choice: Choice::cheapest(egraph, &roots),
        origins: graph.ids().rev().map(|id| (class(id), graph[id].origin.clone())).collect(),
        graph: graph.empty_like(),
        nodes: FxHashMap::default(),
    };
    roots.iter().try_for_each(|&root| rebuilt.add_with_arguments(root))?;
    for (name, id) in graph.outputs() {
        rebuilt.graph.output(name, rebuilt.nodes[&class(*id)]);
    }
    Ok(rebuilt.graph)
}

/// Builds and saturates the e-graph of `graph`. Also returns the e-class of each node.
fn saturate(graph: &Graph) -> (Runner<ENode, Tables>, Vec<Id>) {
    let (mut egraph, mut classes) = (EGraph::new(Tables::new(graph)), Vec::new());
    for id in graph.ids() {
        let args = graph[id].args.iter().map(|arg| classes[arg.get()]).collect();
        classes.push(language::add_node(&mut egraph, graph, id, args));
    }
    let runner = Runner::<_, _, ()>::new(Default::default())
        .with_egraph(egraph)
        .with_scheduler(SimpleScheduler)
        .with_iter_limit(MAX_ROUNDS)
        .with_node_limit(MAX_GROWTH * graph.len() + 1000)
        .with_time_limit(Duration::MAX)
        .with_hook(|_| {
            anyshape_core::cancel::checkpoint();
            Ok(())
        })
        .run(rules::all());
    (runner, classes)
}

/// Converts the extracted e-nodes back into a graph.
struct Rebuilt<'e> {
    egraph: &'e EGraph,
    choice: Choice<'e>,
    origins: FxHashMap<Id, Arc<str>>,
    graph: Graph,
    nodes: FxHashMap<Id, NodeId>,
}

impl Rebuilt<'_> {
    /// Adds an e-class after its arguments. The walk is depth first, so that few values are live at
    /// once, and uses no recursion.
    fn add_with_arguments(&mut self, root: Id) -> Result<()> {
        let mut pending = vec![(root, self.origins[&root].clone())];
        while let Some((class, origin)) = pending.last().cloned() {
            let node = self.choice.node(class);
            let mut args = node.args.iter().filter(|&&arg| self.egraph[arg].data.is_some());
            if let Some(missing) = args.clone().find(|arg| !self.nodes.contains_key(arg)) {
                pending.push((*missing, self.origins.get(missing).unwrap_or(&origin).clone()));
                continue;
            }
            pending.pop();
            if !self.nodes.contains_key(&class) {
                let args: Vec<NodeId> = args.by_ref().map(|arg| self.nodes[arg]).collect();
                self.graph.set_origin(origin);
                let id = self.add(class, &args)?;
                self.nodes.insert(class, id);
            }
        }
        Ok(())
    }

    fn add(&mut self, class: Id, args: &[NodeId]) -> Result<NodeId> {
        let (node, graph) = (self.choice.node(class), &mut self.graph);
        if let Head::Attend { nan_to_zero } = node.head {
            return attention::attend(graph, args[0], args[1], nan_to_zero);
        }
        match language::to_op(self.egraph, node) {
            Op::Control(control) => graph.add(control.map_bodies(rewrite)?, args),
            op => graph.add(op, args),
        }
    }
}
