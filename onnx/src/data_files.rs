//! Finds the files that a model's tensors name, without importing it.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::proto::{Attribute, Function, Graph, Node};

/// Relative to the model's folder. Those outside it, which importing refuses, are left out.
pub fn named(graph: &Graph, functions: &[Function]) -> BTreeSet<PathBuf> {
    fn of_nodes(nodes: &[Node]) -> impl Iterator<Item = &Attribute> {
        nodes.iter().flat_map(|node| &node.attribute)
    }
    let (mut graphs, mut attributes, mut tensors) = (vec![graph], Vec::new(), Vec::new());
    for function in functions {
        attributes.extend(of_nodes(&function.node).chain(&function.attribute_proto));
    }
    while let Some(graph) = graphs.pop() {
        tensors.extend(&graph.initializer);
        tensors.extend(graph.sparse_initializer.iter().flat_map(|it| [&it.values, &it.indices]));
        attributes.extend(of_nodes(&graph.node));
        for attribute in attributes.drain(..) {
            tensors.extend(attribute.t.as_deref());
            tensors.extend(attribute.sparse_tensor.iter().flat_map(|it| [&it.values, &it.indices]));
            graphs.extend(attribute.g.as_deref());
        }
    }
    let entries = tensors.into_iter().flat_map(|tensor| &tensor.external_data);
    let locations = entries.filter(|entry| entry.key == "location");
    let paths = locations.map(|entry| PathBuf::from(&*String::from_utf8_lossy(&entry.value)));
    paths.filter(|path| stays_inside(path)).collect()
}

/// Whether `location` is relative and never goes up. Links within the folder are the user's own.
pub fn stays_inside(location: &Path) -> bool {
    location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
