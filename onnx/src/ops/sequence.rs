//! Sequences and optionals. Their structure is resolved on import, so none reaches the graph.

use super::movement::{concat, pieces};
use super::prelude::*;
use crate::value::Value;

const FIXED: &str = "The length and positions must be known on import.";

/// Each item is a node of the graph, so a size in the file must not ask for billions.
const MAX_LENGTH: i64 = 1 << 16;

pub const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", 11, concat_from_sequence),
    values("Optional", 15, |_, n| Ok(vec![n.value(0).clone()])),
    values("OptionalGetElement", 15, get_element),
    one("OptionalHasElement", 15, |g, n| Ok(g.scalar((*n.value(0) != Value::Absent).into()))),
    one("SequenceAt", 11, at).note(FIXED),
    values("SequenceConstruct", 11, |_, n| sequence(n.variadic()?)),
    values("SequenceEmpty", 11, |_, _| sequence(Vec::new())),
    values("SequenceErase", 11, erase).note(FIXED),
    values("SequenceInsert", 11, insert).note(FIXED),
    one("SequenceLength", 11, |g, n| Ok(g.dim(&items(n)?.len().into())?)),
    values("SequenceMap", 17, map),
    values("SplitToSequence", 11, split_to_sequence).note("The number of pieces must be fixed."),
];

fn sequence(items: Vec<NodeId>) -> Result<Vec<Value>> {
    Ok(vec![Value::Sequence(items)])
}

fn items(n: &Node) -> Result<Vec<NodeId>> {
    let Value::Sequence(items) = n.value(0) else { invalid!("input 0 must be a sequence") };
    Ok(items.clone())
}

/// The operand as one of `places` positions in a sequence of `length`. By default, the last.
fn position(
    g: &mut Graph,
    n: &Node,
    operand: usize,
    length: usize,
    places: usize,
) -> Result<usize> {
    let given = match n.optional(operand)? {
        Some(x) => {
            let x = g.only(x)?;
            n.known_ints(g, x)?[0]
        }
        None => places as i64 - 1,
    };
    let from_start = if given < 0 { given + length as i64 } else { given };
    let valid = (0..places as i64).contains(&from_start);
    ensure!(valid, "there is no position {given} in a sequence of {length}");
    Ok(from_start as usize)
}

fn at(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let items = items(n)?;
    Ok(items[position(g, n, 1, items.len(), items.len())?])
}

fn erase(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let mut items = items(n)?;
    items.remove(position(g, n, 1, items.len(), items.len())?);
    sequence(items)
}

fn insert(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let mut items = items(n)?;
    items.insert(position(g, n, 2, items.len(), items.len() + 1)?, n.input(1)?);
    sequence(items)
}

fn get_element(_: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    ensure!(*n.value(0) != Value::Absent, "the optional is empty");
    Ok(vec![n.value(0).clone()])
}

fn concat_from_sequence(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let mut items = items(n)?;
    ensure!(!items.is_empty(), "the sequence is empty");
    if n.flag("new_axis") {
        let axis = g.axis(n.required("axis", Node::int)?, g.rank(items[0]) + 1)?;
        items = items.iter().map(|&x| g.unsqueeze(x, &[axis])).collect::<Result<_, _>>()?;
    }
    concat(g, n, &items)
}

fn map(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (body, length) = (n.required("body", Node::graph)?, items(n)?.len());
    let mut results = vec![Vec::new(); body.output.len()];
    for position in 0..length {
        let item = |value: &Value| match value {
            Value::Sequence(items) if items.len() == length => Ok(Value::Tensor(items[position])),
            Value::Sequence(_) => invalid!("its sequences differ in length"),
            other => Ok(other.clone()),
        };
        let inputs: Result<Vec<_>> = n.inputs.iter().map(item).collect();
        for (result, value) in
            results.iter_mut().zip(n.scope.inline(g, body, inputs?, Some(position as i64))?)
        {
            let Value::Tensor(x) = value else { invalid!("its body must give tensors") };
            result.push(x);
        }
    }
    Ok(results.into_iter().map(Value::Sequence).collect())
}

fn split_to_sequence(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (x, split) = (n.input(0)?, n.optional(1)?);
    let axis = n.axis(g, 0, g.rank(x))?;
    let sizes = match split {
        Some(sizes) if g.rank(sizes) > 0 => n.sizes(g, sizes, "split")?,
        Some(size) if g.as_dims(size).is_some() => {
            let size = g.size_from(size, "split")?;
            even_sizes(g, x, axis, size)?
        }
        Some(size) => even_sizes(g, x, axis, n.known_ints(g, size)?[0].into())?,
        None => even_sizes(g, x, axis, Dim::ONE)?,
    };
    let mut items = pieces(g, x, axis, &sizes)?;
    if split.is_none() && n.int("keepdims") == Some(0) {
        items = items.iter().map(|&x| g.squeeze(x, &[axis])).collect::<Result<_, _>>()?;
    }
    sequence(items)
}

/// Pieces of `size` that cover an axis. The last may be shorter.
fn even_sizes(g: &mut Graph, x: NodeId, axis: usize, size: Dim) -> Result<Vec<Dim>> {
    g.need(size.ge(1), "the size of a piece must be positive")?;
    let length = g.shape(x).swap_remove(axis);
    // PyTorch's `chunk(n)` asks for pieces of `ceil(length / n)`, and then counts on having `n`.
    let chunked = || (1..=64).find(|&count| g.facts().same(&size, &length.ceil_div(count)));
    let count = g.facts().simplify(&length.ceil_div(&size)).as_const().or_else(chunked);
    let Some(count @ 0..=MAX_LENGTH) = count else {
        unsupported!("it makes a sequence whose length is not fixed, or is over {MAX_LENGTH}")
    };
    let mut sizes = vec![size.clone(); count as usize];
    if let Some(last) = sizes.last_mut() {
        *last = length - size * (count - 1);
        g.need(last.ge(1), "the last piece is empty")?;
    }
    Ok(sizes)
}
