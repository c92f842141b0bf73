//! Lists a model's nodes and values, and derives models from it: with more outputs, or with only some
//! of its nodes.

use std::collections::BTreeSet;

use anyshape_core::Tensor;
use anyshape_program::values::AnyValue;
use prost::Message;
use wildmatch::WildMatch;

use crate::error::Error;
use crate::files::Files;
use crate::onnx_file::OnnxFile;
use crate::{order, proto, tensor};

/// A node of a model's main graph.
#[derive(Clone, Debug)]
pub struct NodeInfo {
    /// Its name in messages.
    pub name: String,
    /// Its operator, with the domain unless that is the standard one.
    pub operator: String,
    /// The values that it reads, including those that its subgraphs read.
    pub reads: Vec<String>,
    /// The values that it computes.
    pub writes: Vec<String>,
}

impl OnnxFile {
    /// The nodes that the outputs need, each after those that it reads.
    pub fn nodes(&self) -> Result<Vec<NodeInfo>, Error> {
        let describe = |node: &proto::Node| NodeInfo {
            name: node.label(),
            operator: node.operator(),
            reads: order::reads(node).into_iter().map(str::to_owned).collect(),
            writes: node.output.iter().filter(|name| !name.is_empty()).cloned().collect(),
        };
        let needed = order::needed(&self.graph.node, &self.graph.output_names())?;
        Ok(needed.into_iter().map(describe).collect())
    }

    /// The values that `patterns` stand for, each once. A pattern is a value's name, or else it
    /// matches the names of values and of the nodes that compute them, where `*` is any text and `?`
    /// one character. One that matches nothing is kept, for the importer to refuse.
    pub fn values_matching(&self, patterns: &[String]) -> Vec<String> {
        let computed = self.graph.node.iter().flat_map(|node| &node.output);
        let computed: BTreeSet<&String> = computed.filter(|_| !patterns.is_empty()).collect();
        let mut found = Vec::new();
        for text in patterns {
            let (before, pattern) = (found.len(), WildMatch::new(text));
            if !computed.contains(text) && !self.defines(text) {
                for node in &self.graph.node {
                    let is_named = pattern.matches(&node.label());
                    let values = node.output.iter().filter(|name| !name.is_empty());
                    found.extend(values.filter(|name| is_named || pattern.matches(name)));
                }
            }
            found.extend((found.len() == before).then_some(text));
        }
        let mut seen = BTreeSet::new();
        found.into_iter().filter(|name| seen.insert(*name)).cloned().collect()
    }

    /// The contents of the model's file, with `values` as further outputs. Protobuf merges messages
    /// that follow each other, so the fields that this crate does not read are kept too.
    pub fn bytes_exposing(&self, values: &[String]) -> Vec<u8> {
        let known = self.graph.output_names();
        let new = values.iter().filter(|name| !known.contains(&name.as_str()));
        let output = new.map(|name| proto::ValueInfo { name: name.clone(), ty: None }).collect();
        let graph = Some(proto::Graph { output, ..Default::default() });
        [&self.files().model[..], &proto::Model { graph, ..Default::default() }.encode_to_vec()]
            .concat()
    }

    /// The model that computes only `outputs`, and in which the value `cut` is an input of that
    /// tensor's type. The inputs and initializers that it does not read are left out.
    pub fn part(&self, outputs: &[String], cut: Option<(&str, &Tensor)>) -> Result<Self, Error> {
        let mut graph = self.graph.clone();
        if let Some((name, value)) = cut {
            // The node's other outputs may still be needed.
            let own = graph.node.iter_mut().flat_map(|node| &mut node.output);
            own.filter(|own| *own == name).for_each(|own| own.push_str(":unused"));
            graph.input.push(declaration(name, value));
        }
        let names: Vec<&str> = outputs.iter().map(String::as_str).collect();
        let nodes = order::needed(&graph.node, &names)?;
        let read = BTreeSet::from_iter(order::unknown_names(nodes.iter().copied(), &names, []));
        graph.input.retain(|input| read.contains(input.name.as_str()));
        graph.initializer.retain(|tensor| read.contains(tensor.name.as_str()));
        graph.sparse_initializer.retain(|sparse| read.contains(sparse.values.name.as_str()));
        let declared = |name: &String| {
            let own = self.graph.output.iter().find(|own| own.name == *name).cloned();
            own.unwrap_or(proto::ValueInfo { name: name.clone(), ty: None })
        };
        graph.output = outputs.iter().map(declared).collect();
        graph.node = nodes.into_iter().cloned().collect();
        self.with_graph(graph)
    }

    /// The model with its external data within it, and with the types of `outputs` declared, as
    /// ONNX's checker demands.
    pub fn self_contained(&self, outputs: &[(String, AnyValue)]) -> Result<Self, Error> {
        let mut graph = self.graph.clone();
        self.embed_data(&mut graph)?;
        for output in &mut graph.output {
            if let Some((name, AnyValue::Tensor(value))) =
                outputs.iter().find(|(name, _)| *name == output.name)
            {
                *output = declaration(name, value);
            }
        }
        self.with_graph(graph)
    }

    fn embed_data(&self, graph: &mut proto::Graph) -> Result<(), Error> {
        let mut tensors: Vec<&mut proto::Tensor> = graph.initializer.iter_mut().collect();
        for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
            tensors.extend(attribute.t.as_deref_mut());
            attribute.g.as_deref_mut().map(|body| self.embed_data(body)).transpose()?;
        }
        for stored in tensors.into_iter().filter(|stored| stored.data_location == 1) {
            *stored = tensor::to_proto(&stored.name, &self.storage().tensor(stored)?);
        }
        Ok(())
    }

    /// The model with another main graph, and the same external data.
    fn with_graph(&self, mut graph: proto::Graph) -> Result<Self, Error> {
        let invalid = |problem: String| Error::Invalid(problem);
        let bytes = prost::bytes::Bytes::from_owner(self.files().model.clone());
        let model = proto::Model::decode(bytes).map_err(|error| invalid(error.to_string()))?;
        if graph.name.is_empty() {
            graph.name = "part".into();
        }
        let bytes = proto::Model { graph: Some(graph), ..model }.encode_to_vec();
        let files = Files::from_bytes(&bytes).map_err(|error| invalid(error.to_string()))?;
        let files = Files { data: self.files().data.clone(), ..files };
        Ok(Self::from_files(files)?.with_operators(self.registered.clone()))
    }
}

/// Declares a value that has the type and the shape of `like`.
fn declaration(name: &str, like: &Tensor) -> proto::ValueInfo {
    let size = |&size: &usize| proto::Size { value: Some(size as i64), name: None };
    let shape = Some(proto::Shape { dim: like.shape().iter().map(size).collect() });
    let tensor = Some(proto::TensorType { elem_type: like.dtype().onnx_number(), shape });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor, ..Default::default() }) }
}
