//! A model as its source nodes and the named values between them, whether it is ONNX or a graph.
//! This is where two runs of a model are told apart node by node.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_graph::{Graph, NodeId, Op};
use anyshape_onnx::NodeInfo;
use serde::Serialize;

use super::engine::{encode, exposing, value_name};
use super::{Comparison, Progress, Values};
use crate::compile::with_advice;
use crate::error::Explain;
use crate::jit::Jit;
use crate::source::Source;
use crate::{DType, ErrorKind, Options, Result};

/// All values are inspected in at most this many runs, each of which keeps its share in memory.
const PARTS: usize = 8;

/// The fewest nodes that one such run takes.
const LEAST_PART: usize = 256;

pub struct Network {
    /// The nodes that the outputs need, each after those that it reads.
    pub nodes: Vec<NodeInfo>,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

/// The type of a value that is a tensor.
pub struct ValueType {
    pub dtype: DType,
    /// The element type and the symbolic shape, as text.
    pub text: String,
}

/// The first node at which two runs of a model differ.
#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    /// The node's name.
    pub node: String,
    /// The node's operator.
    pub operator: String,
    /// The value that differs.
    pub value: String,
    /// Whether it differs only while the node is fused with those before it.
    pub only_when_fused: bool,
    /// How far it is from the reference.
    pub comparison: Comparison,
}

/// Runs two engines with these values exposed, and gives each that differs.
pub type Differences<'d> = &'d dyn Fn(&[String]) -> Result<BTreeMap<String, Comparison>>;

fn is_random(operator: &str) -> bool {
    operator.starts_with("Random") || matches!(operator, "Bernoulli" | "Multinomial" | "Dropout")
}

impl Network {
    pub fn of(source: &Source) -> Result<Self> {
        let model = match source {
            Source::Onnx(model) => model,
            Source::Graph(graph, _) => return Ok(Self::of_graph(graph)),
        };
        let names =
            |ports: Vec<anyshape_onnx::Declared>| ports.into_iter().map(|it| it.name).collect();
        let nodes = model.nodes().map_err(Explain::explain)?;
        Ok(Self { nodes, inputs: names(model.inputs()), outputs: names(model.outputs()) })
    }

    fn of_graph(graph: &Graph) -> Self {
        // A broadcast is never stored, and could be too large to be.
        let stored = |mut id: NodeId| {
            while let Op::Broadcast(_) = graph[id].op {
                id = graph[id].args[0];
            }
            value_name(id)
        };
        let uses = graph.use_counts();
        let is_computed = |id: &NodeId| {
            let node = &graph[*id];
            let has_no_work = matches!(node.op, Op::Broadcast(_) | Op::Control(_));
            uses[id.get()] > 0 && !node.args.is_empty() && !has_no_work
        };
        let describe = |id: NodeId| {
            let source = if let Op::Result(_) = graph[id].op { graph[id].args[0] } else { id };
            let node = &graph[source];
            NodeInfo {
                name: if node.origin.is_empty() { value_name(id) } else { node.origin.to_string() },
                operator: node.op.name().to_owned(),
                reads: node.args.iter().map(|&arg| stored(arg)).collect(),
                writes: vec![value_name(id)],
            }
        };
        Self {
            nodes: graph.ids().filter(is_computed).map(describe).collect(),
            inputs: graph.inputs().iter().map(|(_, id)| value_name(*id)).collect(),
            outputs: graph.outputs().iter().map(|(_, id)| stored(*id)).collect(),
        }
    }

    /// The type of each computed value that is a tensor, and so can be exposed. `inputs` supply what
    /// the model's file leaves open.
    pub fn types(
        &self,
        (source, options): (&Source, &Options),
        inputs: Option<&Values>,
    ) -> Result<BTreeMap<String, ValueType>> {
        let import = |values: &[String]| {
            let (source, options) = exposing(source, options, values);
            let Some(inputs) = inputs else {
                return Ok(source.import(&options.import).map_err(with_advice)?.0);
            };
            let interface = source.interface(&options.import);
            let arguments = interface.in_order(encode(&interface, inputs)?)?;
            Jit::new(source, options).import_for(&interface, &arguments).map(|(graph, _)| graph)
        };
        import(&[])?;
        let all: Vec<String> = self.nodes.iter().flat_map(|node| node.writes.clone()).collect();
        let (mut types, mut pending) = (BTreeMap::new(), vec![&all[..]]);
        // Only the importer knows which values are sequences or strings, and it refuses to expose those.
        while let Some(values) = pending.pop() {
            match import(values) {
                Ok(graph) => types.extend(graph.outputs().iter().map(|(name, id)| {
                    let text = graph.names().show(&graph.ty(*id)).to_string();
                    (name.clone(), ValueType { dtype: graph.dtype(*id), text })
                })),
                Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                Err(_) if values.len() > 1 => {
                    pending.extend(values.chunks(values.len().div_ceil(2)))
                }
                Err(_) => {}
            }
        }
        Ok(types)
    }

    /// Leaves out the values that `keep` refuses. A node that read one then reads what that was
    /// computed from.
    pub fn retain_values(&mut self, keep: impl Fn(&str) -> bool) {
        let mut origins = BTreeMap::<String, Vec<String>>::new();
        for node in &mut self.nodes {
            let behind = |name: String| origins.get(&name).cloned().unwrap_or(vec![name]);
            let mut seen = BTreeSet::new();
            node.reads = node
                .reads
                .drain(..)
                .flat_map(behind)
                .filter(|it| seen.insert(it.clone()))
                .collect();
            let hidden = node.writes.extract_if(.., |name| !keep(name));
            origins.extend(hidden.map(|name| (name, node.reads.clone())));
        }
    }

    /// The nodes in consecutive parts, each with the values that it computes.
    pub fn parts(&self) -> impl Iterator<Item = (&[NodeInfo], Vec<String>)> {
        let parts = self.nodes.chunks(self.nodes.len().div_ceil(PARTS).max(LEAST_PART));
        parts.map(|nodes| (nodes, nodes.iter().flat_map(|node| node.writes.clone()).collect()))
    }

    /// The first node that has a value which differs.
    ///
    /// Exposing every value finds the very first, but keeps nodes from being fused, which may hide
    /// the fault. Then it bisects, and exposes only the values that later nodes need.
    pub fn first_to_differ(
        &self,
        differences: Differences<'_>,
        progress: Progress<'_>,
    ) -> Result<Option<Divergence>> {
        let differing = |nodes: &[NodeInfo], values: &[String], only_when_fused| {
            let (mut found, mut all) = (differences(values)?, Vec::new());
            for node in nodes {
                for value in node.writes.iter().filter(|value| values.contains(value)) {
                    let Some(comparison) = found.remove(value) else { continue };
                    let (name, operator, value) =
                        (node.name.clone(), node.operator.clone(), value.clone());
                    let divergence =
                        Divergence { node: name, operator, value, only_when_fused, comparison };
                    all.push((node.reads.clone(), divergence));
                }
            }
            Ok::<_, crate::Error>(all)
        };
        // Engines draw different random numbers, which may be harmless, as when they are scaled by 0.
        let (mut noise, mut first_random) = (BTreeSet::new(), None);
        for (nodes, values) in self.parts() {
            progress(&format!("comparing the nodes from `{}` on", nodes[0].name));
            for (reads, found) in differing(nodes, &values, false)? {
                if !is_random(&found.operator) && !reads.iter().any(|value| noise.contains(value)) {
                    return Ok(Some(found));
                }
                noise.insert(found.value.clone());
                first_random.get_or_insert(found);
            }
        }
        if first_random.is_some() {
            return Ok(first_random);
        }
        let (mut low, mut high, mut found) = (0, self.nodes.len(), None);
        while low < high {
            let middle = low.midpoint(high);
            progress(&format!("comparing the nodes up to `{}`", self.nodes[middle].name));
            let (before, after) = self.nodes.split_at(middle + 1);
            let needed = after.iter().flat_map(|node| &node.reads).chain(&self.outputs);
            let needed: BTreeSet<&String> = needed.collect();
            let live = before.iter().flat_map(|node| &node.writes).filter(|it| needed.contains(it));
            match differing(before, &Vec::from_iter(live.cloned()), true)?.into_iter().next() {
                Some((_, divergence)) => (high, found) = (middle, Some(divergence)),
                None => low = middle + 1,
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;
    use crate::analysis::compare;

    #[test]
    fn a_fault_that_needs_fusion_is_found_by_bisection() {
        let node = |n: usize| NodeInfo {
            name: format!("node{n}"),
            operator: "Neg".into(),
            reads: vec![format!("v{}", n - 1)],
            writes: vec![format!("v{n}")],
        };
        let (inputs, outputs) = (vec!["v0".into()], vec!["v9".into()]);
        let network = Network { nodes: (1..=9).map(node).collect(), inputs, outputs };
        let [a, b] = [1f32, 2.0].map(|x| Tensor::scalar(x.into()));
        // The sixth node and all after it are wrong, unless its operand is stored.
        let differences = |values: &[String]| {
            let is_fused = !values.contains(&"v5".into());
            let wrong = (6..=9).filter(|_| is_fused).map(|n| (format!("v{n}"), compare(&a, &b)));
            Ok(wrong.collect())
        };
        let found = network.first_to_differ(&differences, &|_| {}).unwrap().unwrap();
        assert_eq!((&*found.node, found.only_when_fused), ("node6", true));
    }
}
