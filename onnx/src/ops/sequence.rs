//! Sequences and optionals. A sequence's structure is resolved on import wherever that is possible.

use super::movement::{concat, pieces};
use super::prelude::*;
use crate::body::{self, Step};
use crate::list::{Item, List};
use crate::value::Value;
use crate::{order, strings};

/// Each item of a sequence of known length is a node of the graph, so a longer one becomes a list.
const MAX_LENGTH: i64 = 1 << 12;

pub const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", 11, concat_from_sequence),
    values("Optional", 15, |_, n| Ok(vec![n.value(0).clone()])),
    values("OptionalGetElement", 15, |g, n| Ok(vec![element(g, n.value(0))?])),
    one("OptionalHasElement", 15, |g, n| match n.value(0) {
        Value::Optional { present, .. } => Ok(*present),
        value => Ok(g.scalar((*value != Value::Absent).into())),
    }),
    values("SequenceAt", 11, |g, n| {
        let position = position(g, n, 1, 0)?;
        Ok(vec![item(g, n, n.value(0), &position)?])
    }),
    values("SequenceConstruct", 11, |_, n| Ok(vec![Value::Sequence(n.variadic()?)])),
    values("SequenceEmpty", 11, |_, _| Ok(vec![Value::Sequence(Vec::new())])),
    values("SequenceErase", 11, |g, n| {
        let position = position(g, n, 1, 0)?;
        Ok(vec![spliced(g, n, n.value(0), &position, None)?])
    }),
    values("SequenceInsert", 11, |g, n| {
        let position = position(g, n, 2, 1)?;
        Ok(vec![spliced(g, n, n.value(0), &position, Some(n.value(1)))?])
    }),
    one("SequenceLength", 11, |g, n| Ok(g.dim(&length(g, n.value(0))?)?)),
    values("SequenceMap", 17, map),
    values("SplitToSequence", 11, split_to_sequence).note(
        "Pieces of `ceil(length / n)`, as PyTorch's `chunk` asks for, must be `n` in number.",
    ),
];

fn length(g: &Graph, sequence: &Value) -> Result<Dim> {
    match sequence {
        Value::Sequence(items) => Ok(items.len().into()),
        Value::List(list) => Ok(list.length(g)),
        Value::Strings { starts, .. } => length(g, starts),
        _ => invalid!("input 0 must be a sequence of tensors"),
    }
}

/// The operand as a position in the first input, which has `spare` places after its items. By default,
/// the last.
fn position(g: &mut Graph, n: &Node, operand: usize, spare: i64) -> Result<Dim> {
    let length = length(g, n.value(0))?;
    let given = match n.optional(operand)? {
        Some(x) => g.size_from(x, "position")?,
        None if spare > 0 => return Ok(length),
        None => Dim::from(-1),
    };
    let problem = {
        let (given, length) = (g.names().show(&given), g.names().show(&length));
        format!("there is no position {given} in a sequence of {length}")
    };
    g.need(given.ge(-&length) & given.lt(&length + spare), &problem)?;
    Ok(g.facts().simplify(&Dim::select(given.lt(0), &given + length, &given)))
}

/// `items` as a list, for a position that is not known on import.
fn listed(g: &mut Graph, n: &Node, items: &[NodeId], more: Option<NodeId>) -> Result<List> {
    let all = Vec::from_iter(items.iter().chain(&more).map(|&x| Item::of(g, x)));
    let Some(item) = Item::join_all(all.iter()) else { invalid!("its items differ in type") };
    if all.iter().any(|other| other.sizes.len() != item.sizes.len()) {
        // The position, which is the last operand, decides a rank.
        n.known(g, n.input(n.inputs.len() - 1)?)?;
    }
    List::of(g, items, &item)
}

fn item(g: &mut Graph, n: &Node, sequence: &Value, position: &Dim) -> Result<Value> {
    Ok(match (sequence, position.as_const()) {
        (Value::Sequence(items), Some(position)) => Value::Tensor(items[position as usize]),
        (Value::Sequence(items), None) => {
            Value::Tensor(listed(g, n, items, None)?.at(g, position)?)
        }
        (Value::List(list), _) => Value::Tensor(list.at(g, position)?),
        (Value::Strings { starts, utf8 }, _) => {
            Value::Strings { starts: item(g, n, starts, position)?.into(), utf8: *utf8 }
        }
        _ => invalid!("input 0 must be a sequence of tensors"),
    })
}

/// `sequence` with `added` inserted at `position`, or else with the item there erased.
fn spliced(
    g: &mut Graph,
    n: &Node,
    sequence: &Value,
    position: &Dim,
    added: Option<&Value>,
) -> Result<Value> {
    let both = Vec::from_iter([sequence].into_iter().chain(added).cloned());
    if let Some((utf8, starts)) = strings::merged(g, &both)? {
        let is_text = |it: &Value| matches!(it, Value::Strings { .. }) || it.tensors().is_empty();
        ensure!(both.iter().all(is_text), "its items differ in type");
        let starts = spliced(g, n, &starts[0], position, starts.get(1))?.into();
        return Ok(Value::Strings { starts, utf8 });
    }
    let added = match added {
        Some(&Value::Tensor(x)) => Some(x),
        Some(_) => invalid!("the items of a sequence must be tensors"),
        None => None,
    };
    let (removed, list) = match (sequence, position.as_const()) {
        (Value::Sequence(items), Some(at)) => {
            let (mut items, at) = (items.clone(), at as usize);
            items.splice(at..at + usize::from(added.is_none()), added);
            return Ok(Value::Sequence(items));
        }
        (Value::Sequence(items), None) => (added.is_none(), listed(g, n, items, added)?),
        (Value::List(list), _) => (added.is_none(), list.clone()),
        _ => invalid!("input 0 must be a sequence of tensors"),
    };
    Ok(Value::List(list.spliced(g, position, removed.into(), added.as_slice())?))
}

/// The value that `optional` holds. A guard requires that it holds one.
pub fn element(g: &mut Graph, optional: &Value) -> Result<Value> {
    let Value::Optional { value, present } = optional else {
        ensure!(*optional != Value::Absent, "the optional is empty");
        return Ok(optional.clone());
    };
    let present = g.size_from(*present, "present")?;
    g.need(present.differs(0), "the optional is empty")?;
    Ok(Value::clone(value))
}

fn concat_from_sequence(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let axis = n.required("axis", Node::int)?;
    let mut items = match n.value(0) {
        Value::Sequence(items) => items.clone(),
        Value::List(list) => return list.concat(g, axis, n.flag("new_axis")),
        _ => invalid!("input 0 must be a sequence of tensors"),
    };
    ensure!(!items.is_empty(), "the sequence is empty");
    if n.flag("new_axis") {
        let axis = g.axis(axis, g.rank(items[0]) + 1)?;
        items = items.iter().map(|&x| g.unsqueeze(x, &[axis])).collect::<Result<_, _>>()?;
    }
    concat(g, n, &items)
}

fn map(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (body, count) = (n.required("body", Node::graph)?, length(g, n.value(0))?);
    for other in Vec::from_iter(n.inputs.iter().filter_map(|input| length(g, input).ok())) {
        g.need(other.equals(&count), "its sequences differ in length")?;
    }
    let items = |g: &mut Graph, inputs: &[Value], at: &Dim| -> Result<Vec<Value>> {
        let each =
            |it: &Value| if length(g, it).is_ok() { item(g, n, it, at) } else { Ok(it.clone()) };
        inputs.iter().map(each).collect()
    };
    let appended = |g: &mut Graph, results: &[Value], outputs: Vec<Value>| -> Result<Vec<Value>> {
        let each = |(all, last): (&Value, Value)| spliced(g, n, all, &length(g, all)?, Some(&last));
        results.iter().zip(outputs).map(each).collect()
    };
    let mut results = vec![Value::Sequence(Vec::new()); body.output.len()];
    if let Some(count @ ..=MAX_LENGTH) = count.as_const() {
        for position in 0..count {
            let inputs = items(g, &n.inputs, &position.into())?;
            let outputs = n.scope.inline(g, body, inputs, Some(position))?;
            results = appended(g, &results, outputs)?;
        }
        return Ok(results);
    }
    let free = n.scope.values(g, &order::free_names(body))?;
    let bounds = [g.dim(&count)?, g.scalar(true.into())];
    body::repeat_values(g, bounds, &results, &|inner, number, results| {
        let inputs: Result<Vec<_>> = n.inputs.iter().map(|it| inner.capture_value(it)).collect();
        let (scope, g) = (n.scope.within(inner, &free)?.in_iteration(number), inner.graph());
        let position = g.size_from(number, "position")?;
        g.require(position.within(count.clone()))?;
        let inputs = items(g, &inputs?, &position)?;
        let outputs = scope.run_body(g, body, inputs)?;
        Ok(Step { again: None, carried: appended(g, results, outputs)?, stacked: Vec::new() })
    })
}

fn split_to_sequence(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let (x, split) = (n.input(0)?, n.optional(1)?);
    let (axis, keeps_axis) =
        (n.axis(g, 0, g.rank(x))?, split.is_some() || n.int("keepdims") != Some(0));
    let length = g.shape(x).swap_remove(axis);
    let sizes = match split {
        Some(sizes) if g.rank(sizes) > 0 => {
            let is_short = g.ty(sizes).count().as_const().is_some_and(|it| it <= Graph::MAX_DIMS);
            if !is_short && g.as_tensor(sizes).is_none() {
                let sizes = g.indices(sizes)?;
                return Ok(vec![Value::List(List::split(g, x, axis, sizes)?)]);
            }
            n.sizes(g, sizes, "split")?
        }
        _ => {
            let size = split.map_or(Ok(Dim::ONE), |size| g.size_from(size, "split"))?;
            g.need(size.ge(1), "the size of a piece must be positive")?;
            match even_sizes(g, &length, &size)? {
                Some(sizes) => sizes,
                None if size == 1 => {
                    return Ok(vec![Value::List(List::unbind(g, x, axis, keeps_axis)?)]);
                }
                None => {
                    let piece = |i: &Dim| Expr::Dim((&length - i * &size).min(&size));
                    let sizes = g.compute(&[length.ceil_div(&size)], |_, i| piece(&i[0]))?;
                    return Ok(vec![Value::List(List::split(g, x, axis, sizes)?)]);
                }
            }
        }
    };
    let mut items = pieces(g, x, axis, &sizes)?;
    if !keeps_axis {
        items = items.iter().map(|&x| g.squeeze(x, &[axis])).collect::<Result<_, _>>()?;
    }
    Ok(vec![Value::Sequence(items)])
}

/// Pieces of `size` that cover `length`, if their number is known. The last may be shorter.
fn even_sizes(g: &mut Graph, length: &Dim, size: &Dim) -> Result<Option<Vec<Dim>>> {
    // PyTorch's `chunk(n)` asks for pieces of `ceil(length / n)`, and then counts on having `n`.
    let is_chunk = |&count: &i64| g.facts().same(size, &length.ceil_div(count));
    let chunked = || (1..=64).find(is_chunk).filter(|_| size.as_const().is_none());
    let count = g.facts().simplify(&length.ceil_div(size)).as_const().or_else(chunked);
    let Some(count @ 0..=MAX_LENGTH) = count else { return Ok(None) };
    let mut sizes = vec![size.clone(); count as usize];
    if let Some(last) = sizes.last_mut() {
        *last = length - size * (count - 1);
        g.need(last.ge(1), "the last piece is empty")?;
    }
    Ok(Some(sizes))
}
