//! Surveys a model for everything that anyshape does not support, so that one error can list it
//! all.

use anyshape_program::values::ValueKind;
use rustc_hash::FxHashMap;

use crate::error::Unsupported;
use crate::onnx_file::OnnxFile;
use crate::{ops, order, ports, proto, tensor};

/// Merges the entries that have the same operator and reason, and counts them.
pub fn merged(each: Vec<Unsupported>) -> Vec<Unsupported> {
    let mut all: Vec<Unsupported> = Vec::new();
    for one in each {
        match all.iter_mut().find(|it| it.operator == one.operator && it.reason == one.reason) {
            Some(known) => known.count += 1,
            None => all.push(one),
        }
    }
    all
}

/// Each node, input or output that keeps `outputs` from being computed.
pub fn survey(model: &OnnxFile, outputs: &[&str]) -> Vec<Unsupported> {
    let mut survey =
        Survey { model, found: Vec::new(), unreadable: FxHashMap::default(), seen: vec![] };
    let inputs = model.fed_inputs().map(|input| ("input", input));
    for (role, value) in inputs.chain(model.graph.output.iter().map(|output| ("output", output))) {
        if let Some(reason) = value.ty.as_ref().and_then(|ty| type_problem(ty, role)) {
            survey.report(role.to_owned(), reason, value.name.clone());
        }
    }
    survey.graph(&model.graph, outputs, &model.opsets);
    // Calls are followed from a list, since a chain of them can be of any length.
    let mut next = 0;
    while let Some(&function) = survey.seen.get(next) {
        let outputs: Vec<&str> = function.output.iter().map(String::as_str).collect();
        survey.nodes(&function.node, &outputs, &function.opset_import);
        next += 1;
    }
    survey.found
}

fn type_problem(ty: &proto::Type, role: &str) -> Option<String> {
    match ports::kind_of(ty).as_ref().map(|(kind, _)| kind.held()) {
        Ok(ValueKind::Sequence(item))
            if role == "input" && matches!(**item, ValueKind::Map { .. }) =>
        {
            Some("it is a sequence of maps, which only an output may be".into())
        }
        other => other.err().cloned(),
    }
}

/// The code 0 stands for a type that is left to be inferred.
fn code_problem(code: i64) -> Option<String> {
    tensor::dtype(code).err().filter(|_| ![0, tensor::STRING.into()].contains(&code))
}

struct Survey<'m> {
    model: &'m OnnxFile,
    found: Vec<Unsupported>,
    /// The initializers that cannot be read, and why.
    unreadable: FxHashMap<&'m str, String>,
    /// The functions that are called.
    seen: Vec<&'m proto::Function>,
}

impl<'m> Survey<'m> {
    fn report(&mut self, operator: String, reason: String, node: String) {
        self.found.push(Unsupported { operator, count: 1, reason, node });
    }

    fn graph(&mut self, graph: &'m proto::Graph, outputs: &[&str], opsets: &[proto::Opset]) {
        self.unreadable.extend(graph.initializer.iter().filter_map(|stored| {
            Some((stored.name.as_str(), code_problem(stored.data_type.into())?))
        }));
        self.nodes(&graph.node, outputs, opsets);
    }

    fn nodes(&mut self, nodes: &'m [proto::Node], outputs: &[&str], opsets: &[proto::Opset]) {
        for node in order::needed(nodes, outputs).unwrap_or_else(|_| nodes.iter().collect()) {
            match (ops::find(node, opsets, self.model), self.model.function(node)) {
                (Ok((operator, opset)), _) => {
                    let attributes = node.attribute.iter().map(|it| (it.name.as_str(), it));
                    let unknown = operator.check(opset, &node.input, attributes).err();
                    if let Some(reason) = unknown.or_else(|| self.operand_problem(node)) {
                        self.report(node.operator(), reason, node.label());
                    }
                }
                (Err(_), Some(function)) => {
                    if !self.seen.iter().any(|&known| std::ptr::eq(known, function)) {
                        self.seen.push(function);
                    }
                }
                (Err(reason), None) => self.report(node.operator(), reason, node.label()),
            }
            node.subgraphs().for_each(|body| self.graph(body, &body.output_names(), opsets));
        }
    }

    fn operand_problem(&self, node: &proto::Node) -> Option<String> {
        let mut codes = node.attribute.iter().filter_map(|attribute| match &*attribute.name {
            "to" | "dtype" | "output_dtype" => attribute.i,
            _ => attribute.t.as_ref().map(|stored| stored.data_type.into()),
        });
        let stored =
            || node.input.iter().find_map(|name| self.unreadable.get(name.as_str()).cloned());
        codes.find_map(code_problem).or_else(stored)
    }
}
