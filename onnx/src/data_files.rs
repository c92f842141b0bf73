//! Finds the external data files that a model's tensors name, without importing the model.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::proto::{Attribute, Function, Graph, Node};

/// The locations of the data files, relative to the model's folder. Those outside that folder,
/// which the import refuses, are left out.
pub fn named(graph: &Graph, functions: &[Function]) -> BTreeSet<String> {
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
    let locations = locations.map(|entry| String::from_utf8_lossy(&entry.value).into_owned());
    locations.filter(|location| stays_inside(location)).collect()
}

/// Whether `location` is relative, and no `..` in it leaves the folder that it starts from.
pub fn stays_inside(location: &str) -> bool {
    let depth = Path::new(location).components().try_fold(0usize, |depth, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    });
    depth.is_some()
}

/// The file at `location`, with every link followed. The folder of `model` has no links.
///
/// As in ONNX Runtime, it must lie under that folder, or under the folder of the file that `model`
/// links to. In a download cache, the model and its data are links into one folder of blobs.
pub fn resolve(model: &Path, location: &str) -> io::Result<PathBuf> {
    let path =
        model.with_file_name(location).canonicalize().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                io::Error::other("it is missing, and must lie beside the model")
            }
            _ => error,
        })?;
    let is_beside = |model: &Path| model.parent().is_some_and(|folder| path.starts_with(folder));
    if is_beside(model) || model.canonicalize().is_ok_and(|target| is_beside(&target)) {
        return Ok(path);
    }
    Err(io::Error::other("it is a link to a file outside the model's folder"))
}
