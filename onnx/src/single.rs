//! Adds one standard operator to a graph that another front end builds, so that each operator is written once.

use anyshape_graph::{Graph, NodeId};

use crate::error::{Error, Problem};
use crate::scope::Scope;
use crate::value::Value;
use crate::write::{Attribute, Writer};
use crate::{OnnxFile, dispatch};

/// The version of the standard whose operators [`add_operator`] takes.
const OPSET: i64 = 22;

/// Adds the operator `name` to `g`, and returns its first `outputs` results. `None` is an operand that is left out.
pub fn add_operator(
    g: &mut Graph,
    name: &str,
    args: &[Option<NodeId>],
    attributes: &[(&str, Attribute)],
    outputs: usize,
) -> Result<Vec<NodeId>, String> {
    let input =
        |(at, arg): (usize, &Option<NodeId>)| arg.map_or(String::new(), |_| format!("x{at}"));
    let inputs = Vec::from_iter(args.iter().enumerate().map(input));
    let outputs = Vec::from_iter((0..outputs).map(|at| format!("y{at}"))).join(",");
    let model = Writer::new(OPSET).node(name, &inputs.join(","), &outputs, attributes);
    let model = OnnxFile::from_bytes(&model.bytes()).map_err(|error| error.to_string())?;

    let mut scope = Scope::new(&model, g, dispatch::import_node);
    for (name, arg) in inputs.iter().zip(args) {
        arg.iter().for_each(|&arg| scope.define(name, Value::Tensor(arg)));
    }
    let origin = g.origin().to_string();
    let values = dispatch::import_node(g, &scope, &model.graph().node[0], origin);
    let values = values.map_err(|problem| match problem {
        Problem::Complete(Error::Node { problem, .. }) => problem,
        Problem::Complete(error) => error.to_string(),
        _ => "its ranks and axes must be known before a call".into(),
    })?;
    Ok(values.iter().take(model.graph().node[0].output.len()).flat_map(Value::tensors).collect())
}
