//! Finds the nodes that a graph's outputs need, and sorts them topologically.

use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{DfsPostOrder, NodeFiltered, Walker};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Error;
use crate::proto;

/// The names that `node` reads, including those that its subgraphs take from around it.
pub fn reads(node: &proto::Node) -> Vec<&str> {
    let own = node.input.iter().map(String::as_str).filter(|name| !name.is_empty());
    own.chain(node.subgraphs().flat_map(free_names)).collect()
}

/// The names that a subgraph takes from the graphs around it, each once.
pub fn free_names(graph: &proto::Graph) -> Vec<&str> {
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    unknown_names(graph.node.iter(), &graph.output_names(), inputs.chain(graph.initializer_names()))
}

/// The names that `nodes` read or that are among `outputs`, but are neither computed nor `given`.
pub fn unknown_names<'m>(
    nodes: impl Iterator<Item = &'m proto::Node> + Clone,
    outputs: &[&'m str],
    given: impl IntoIterator<Item = &'m str>,
) -> Vec<&'m str> {
    let computed = nodes.clone().flat_map(|node| &node.output).map(String::as_str);
    let mut known: FxHashSet<&str> = given.into_iter().chain(computed).collect();
    nodes.flat_map(reads).chain(outputs.iter().copied()).filter(|name| known.insert(name)).collect()
}

/// The nodes that `outputs` need, each after those that it reads, and otherwise in the file's order.
pub fn needed<'m>(
    nodes: &'m [proto::Node],
    outputs: &[&str],
) -> Result<Vec<&'m proto::Node>, Error> {
    let mut producers = FxHashMap::default();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), NodeIndex::new(position)).is_some() {
                return Err(Error::Invalid(format!("the value `{name}` is computed twice")));
            }
        }
    }
    let sources = |names: &[&str]| -> Vec<NodeIndex> {
        names.iter().filter_map(|name| producers.get(name).copied()).collect()
    };
    // An edge leads from a node to the producer of one of its operands.
    let mut graph = DiGraph::<_, ()>::new();
    let ids: Vec<NodeIndex> = nodes.iter().map(|node| graph.add_node(node)).collect();
    for (&id, node) in ids.iter().zip(nodes) {
        for source in sources(&reads(node)) {
            graph.add_edge(id, source, ());
        }
    }
    let mut live = post_order(&graph, &sources(outputs));
    live.sort_unstable();
    toposort(&NodeFiltered(&graph, |id| live.binary_search(&id).is_ok()), None).map_err(
        |cycle| {
            let label = graph[cycle.node_id()].label();
            Error::Invalid(format!("node `{label}` depends on its own output"))
        },
    )?;
    Ok(post_order(&graph, &live).into_iter().map(|id| graph[id]).collect())
}

/// The nodes that `roots` reach, each after its operands, which are visited from first to last.
fn post_order(graph: &DiGraph<&proto::Node, ()>, roots: &[NodeIndex]) -> Vec<NodeIndex> {
    let (mut search, mut order) = (DfsPostOrder::empty(graph), Vec::new());
    for &root in roots {
        search.move_to(root);
        order.extend((&mut search).iter(graph));
    }
    order
}
