//! Imports one node: finds its operator or function, runs that, and attributes any error to the node.

use anyshape_graph::Graph;

use crate::error::{Error, Problem, Result, Unsupported, ensure};
use crate::node::Node;
use crate::scope::Scope;
use crate::value::Value;
use crate::{ops, proto};

/// Adds the node `proto` to `g` under `name`, and returns its outputs.
pub fn import_node<'m>(
    g: &mut Graph,
    scope: &Scope<'m>,
    proto: &'m proto::Node,
    name: String,
) -> Result<Vec<Value>> {
    g.set_origin(name.as_str());
    let attributes = scope.attributes(proto);
    let mut node = Node { proto, name, opset: 0, inputs: Vec::new(), attributes, scope };
    let mut import = || {
        for name in &proto.input {
            node.inputs.push(scope.get(g, name)?);
        }
        let values =
            match (ops::find(proto, scope.opsets, scope.model), scope.model.function(proto)) {
                (Ok((operator, opset)), _) => {
                    // The survey could not see the attributes that a function's call gives.
                    if scope.has_arguments() {
                        let attributes = node.attributes.iter().copied();
                        operator
                            .check(opset, &proto.input, attributes)
                            .map_err(Problem::Unsupported)?;
                    }
                    node.opset = opset;
                    ops::import(operator, g, &node)?
                }
                (Err(_), Some(function)) => call(g, function, &node)?,
                (Err(reason), None) => return Err(Problem::Unsupported(reason)),
            };
        let missing = (values.len()..proto.output.len()).find(|&output| node.wants(output));
        ensure!(missing.is_none(), "it has {} outputs, not {}", values.len(), proto.output.len());
        Ok(values)
    };
    import().map_err(|problem| attribute_to_node(g, &node, problem))
}

/// Inlines the model's own `function`, which `node` calls.
fn call<'m>(
    g: &mut Graph,
    function: &'m proto::Function,
    node: &Node<'_, 'm>,
) -> Result<Vec<Value>> {
    let taken = function.input.len();
    ensure!(node.inputs.len() <= taken, "the function takes only {taken} inputs");
    let twice = proto::repeated(node.attributes.iter().map(|(name, _)| *name));
    twice.map_or(Ok(()), |name| {
        Err(Problem::Invalid(format!("it has the attribute `{name}` twice")))
    })?;
    let mut scope = node.scope.for_call(function, &node.name, &node.attributes)?;
    for (position, name) in function.input.iter().enumerate() {
        scope.define(name, node.value(position).clone());
    }
    // An output that the caller leaves out is not computed.
    let wanted = |(position, name): (usize, &'m String)| {
        if node.wants(position) { name.as_str() } else { "" }
    };
    let outputs: Vec<&str> = function.output.iter().enumerate().map(wanted).collect();
    scope.run(g, &function.node, &outputs)
}

/// Turns a problem into an error that names `node`, its operator and its operands.
fn attribute_to_node(g: &Graph, node: &Node, problem: Problem) -> Problem {
    let (operator, name) = (node.proto.operator(), node.name.clone());
    let show = |value: &Value| value.describe(g);
    Problem::Complete(match problem {
        Problem::Invalid(problem) => {
            let operands = node.inputs.iter().map(show).collect::<Vec<_>>().join(", ");
            Error::Node { node: name, operator, operands, problem }
        }
        Problem::Unsupported(reason) | Problem::Varies(reason) => {
            Error::Unsupported(vec![Unsupported { operator, count: 1, reason, node: name }])
        }
        other => return other,
    })
}
