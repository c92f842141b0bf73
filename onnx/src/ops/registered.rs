//! Operators that the user registered.

use super::prelude::*;
use crate::value::Value;

/// The table entry that stands for every operator that the user registered.
pub static REGISTERED: Operator = many("", 1, registered);

fn registered(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let given =
        n.inputs.iter().rposition(|input| *input != Value::Absent).map_or(0, |last| last + 1);
    let args: Vec<NodeId> = (0..given).map(|position| n.input(position)).collect::<Result<_>>()?;
    let named = n.attributes.iter().map(|&(name, _)| Ok((name.to_owned(), attribute(n, name)?)));
    let definition = &n.scope.model.registered[&n.proto.operator()];
    definition(g, &args, &named.collect::<Result<_>>()?).or_else(|problem| invalid!("{problem}"))
}

fn attribute(n: &Node, name: &str) -> Result<Tensor> {
    let stored = n.required(name, Node::attribute)?;
    let text = stored.s.as_deref().unwrap_or_default();
    // The numbers are those of `AttributeProto.AttributeType`.
    Ok(match stored.kind {
        1 => Tensor::scalar(stored.f.unwrap_or(0.0).into()),
        2 => Tensor::scalar(stored.i.unwrap_or(0).into()),
        3 => Tensor::new(&[text.len()], text)?,
        4 if let Some(tensor) = n.tensor(name)? => tensor.detached()?,
        6 => Tensor::new(&[stored.floats.len()], &stored.floats)?,
        7 => Tensor::new(&[stored.ints.len()], &stored.ints)?,
        _ => unsupported!("its attribute `{name}` is not numbers, one string or a dense tensor"),
    })
}
