//! One entry of the operator table: a name, a first opset, and the function that imports a node.

use anyshape_graph::{Graph, NodeId};

use crate::error::Result;
use crate::node::Node;
use crate::value::Value;

/// The domain of ONNX Runtime's own operators.
pub const MICROSOFT: &str = "com.microsoft";

/// Adds a node's computation to the graph, and returns its outputs.
pub type Import<T> = fn(&mut Graph, &Node) -> Result<T>;

#[derive(Clone, Copy)]
enum Form {
    One(Import<NodeId>),
    Many(Import<Vec<NodeId>>),
    Values(Import<Vec<Value>>),
}

#[derive(Clone, Copy)]
pub struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    /// The first opset that the import function follows. It tells later ones apart itself.
    pub since: i64,
    /// A limit or a choice that users should know of.
    pub note: &'static str,
    form: Form,
}

/// An operator with one output.
pub const fn one(name: &'static str, since: i64, import: Import<NodeId>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::One(import) }
}

/// An operator with several outputs. It may leave out the last ones if they are not wanted.
pub const fn many(name: &'static str, since: i64, import: Import<Vec<NodeId>>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::Many(import) }
}

/// An operator whose outputs need not be tensors.
pub const fn values(name: &'static str, since: i64, import: Import<Vec<Value>>) -> Operator {
    Operator { domain: "", name, since, note: "", form: Form::Values(import) }
}

impl Operator {
    pub const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    pub const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    pub fn import(&self, g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
        let first = g.len();
        let results = match self.form {
            Form::One(import) => vec![import(g, node)?],
            Form::Many(import) => import(g, node)?,
            Form::Values(import) => return import(g, node),
        };
        // Other operators cast only to give their results the right type, and must not round them.
        let rounds = matches!(self.name, "Cast" | "CastLike");
        let typed =
            |y| Ok(Value::Tensor(if rounds { y } else { g.with_last_cast_demoted(y, first)? }));
        results.into_iter().map(typed).collect()
    }
}

/// Puts all of `operators` in `domain`.
pub const fn in_domain<const N: usize>(
    domain: &'static str,
    mut operators: [Operator; N],
) -> [Operator; N] {
    let mut position = 0;
    while position < N {
        operators[position].domain = domain;
        position += 1;
    }
    operators
}

impl Node<'_, '_> {
    /// Imports this node as if it were the operator `name` of `family`, and returns the first output.
    pub fn import_as(&self, g: &mut Graph, family: &[Operator], name: &str) -> Result<NodeId> {
        let operator = family.iter().find(|it| it.name == name).expect("the family has it");
        Ok(operator.import(g, self)?[0].tensors()[0])
    }
}
