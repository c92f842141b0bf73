//! Which nodes are needed, and in what order they can run.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Error, proto};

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
            if producers.insert(name.as_str(), position).is_some() {
                return Err(Error::Invalid(format!("the value `{name}` is computed twice")));
            }
        }
    }
    let sources = |names: &[&str]| -> Vec<usize> {
        names.iter().filter_map(|name| producers.get(name).copied()).collect()
    };
    let arguments: Vec<Vec<usize>> = nodes.iter().map(|node| sources(&reads(node))).collect();
    let sorted = |roots: &[usize]| {
        post_order(&arguments, roots).map_err(|position| {
            Error::Invalid(format!("node `{}` depends on its own output", nodes[position].label()))
        })
    };
    let mut live = sorted(&sources(outputs))?;
    live.sort_unstable();
    Ok(sorted(&live)?.into_iter().map(|position| &nodes[position]).collect())
}

/// What `roots` reach, arguments first, or else a member of a cycle.
/// It keeps its own stack, since a model can be a chain of any length.
fn post_order(arguments: &[Vec<usize>], roots: &[usize]) -> Result<Vec<usize>, usize> {
    let (mut entered, mut done) = (vec![false; arguments.len()], vec![false; arguments.len()]);
    let mut stack: Vec<(usize, bool)> = roots.iter().rev().map(|&root| (root, false)).collect();
    let mut order = Vec::new();
    while let Some((node, returning)) = stack.pop() {
        if returning {
            done[node] = true;
            order.push(node);
        } else if !done[node] {
            if std::mem::replace(&mut entered[node], true) {
                return Err(node);
            }
            stack.push((node, true));
            stack.extend(arguments[node].iter().rev().map(|&argument| (argument, false)));
        }
    }
    Ok(order)
}
