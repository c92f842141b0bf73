//! The importer's entry point: checks a decoded ONNX file, and builds its graph.

use anyshape_graph::Graph;
use anyshape_program::values::ValueKind;

use crate::error::{Error, Problem, Unsupported};
use crate::inputs::{self, Options};
use crate::onnx_file::OnnxFile;
use crate::ports::Declared;
use crate::scope::Scope;
use crate::{dispatch, support, trace};

impl OnnxFile {
    /// The unsupported nodes, inputs and outputs that can be found without importing the model.
    pub fn unsupported(&self) -> Vec<Unsupported> {
        support::survey(self, &self.graph.output_names())
    }

    /// The model as a graph, without unused nodes.
    pub fn import(&self, options: &Options) -> Result<Graph, Error> {
        let mut outputs = self.graph.output_names();
        for name in &options.expose {
            if !self.defines(name) {
                return Err(Error::Options(format!("the model has no value `{name}` to expose")));
            } else if !outputs.contains(&name.as_str()) {
                outputs.push(name);
            }
        }
        if outputs.is_empty() {
            return Err(Error::Invalid("the model has no outputs".into()));
        }
        self.require_distinct_names()?;
        let unsupported = support::survey(self, &outputs);
        if !unsupported.is_empty() {
            return Err(Error::Unsupported(support::merged(unsupported)));
        }
        let mut graph = Graph::naming_large_sizes();
        let inputs = inputs::declare(&mut graph, self, options)?;
        let mut scope = Scope::new(self, &graph, dispatch::import_node);
        scope.binds_state = options.binds_state;
        let mut declared = self.outputs();
        declared.resize_with(outputs.len(), Declared::default);
        scope.gives_outputs = declared.iter().all(|output| output.kind == ValueKind::Tensor);
        inputs.into_iter().for_each(|(name, value)| scope.define(name, value));
        let values = scope.run(&mut graph, &self.graph.node, &outputs);
        let values = values.map_err(|problem| explain(&graph, problem))?;
        for ((name, declared), value) in outputs.iter().zip(&declared).zip(values) {
            let Some(form) = declared.output_form(&graph, &value) else {
                let (is, wanted) = (value.describe(&graph), &declared.kind);
                let problem = format!("output `{name}` is {is}, but is declared as {wanted}");
                return Err(Error::Invalid(problem));
            };
            let value = value.widened(&mut graph, &form).map_err(|it| explain(&graph, it))?;
            for (part, id) in declared.kind.tensor_names(name).iter().zip(value.tensors()) {
                if part != name && outputs.contains(&part.as_str()) {
                    return Err(Error::Invalid(format!(
                        "`{part}` is an output, and a part of another"
                    )));
                }
                graph.output(part, id);
            }
        }
        graph.tidied().map_err(|error| Error::Invalid(error.to_string()))
    }
}

fn explain(graph: &Graph, problem: Problem) -> Error {
    match problem {
        Problem::Complete(error) => error,
        Problem::Invalid(text) | Problem::Unsupported(text) | Problem::Varies(text) => {
            Error::Invalid(text)
        }
        Problem::Fork(..) => unreachable!("a scope resolves the forks of its own nodes"),
        Problem::NeedsValue { value, node } => match trace::deciding_input(graph, value) {
            Some(position) => {
                Error::NeedsValue { input: graph.inputs()[position].0.name.clone(), node }
            }
            None => Error::Invalid(format!(
                "node `{node}`: its rank or axes depend on what is known only at run time"
            )),
        },
    }
}
