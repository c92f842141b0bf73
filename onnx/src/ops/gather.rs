//! Operators that read at indices that come from data.

use super::prelude::*;

pub const CHECKED: &str = "An index out of range is an error.";

pub const OPERATORS: &[Operator] = &[
    one("Gather", 1, gather).note(CHECKED),
    one("GatherElements", 11, gather_elements).note(CHECKED),
    one("GatherND", 11, gather_nd).note(CHECKED),
    one("OneHot", 9, one_hot),
    one("ReverseSequence", 10, reverse_sequence),
];

fn gather(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, at] = n.inputs()?;
    let axis = n.axis(g, 0, g.rank(x))?;
    Ok(g.gather(x, axis, at)?)
}

fn gather_elements(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, at] = n.inputs()?;
    Ok(g.take_along(x, n.axis(g, 0, g.rank(x))?, at)?)
}

/// The shape of a tensor of index tuples without its last axis, and the length of a tuple.
pub fn tuples(g: &Graph, n: &Node, at: NodeId) -> Result<(Vec<Dim>, usize)> {
    let mut shape = g.shape(at);
    let Some(length) = shape.pop() else { invalid!("its indices need an axis") };
    let length = match length.as_const() {
        Some(length) => length as usize,
        None => n.known(g, at)?.shape()[shape.len()],
    };
    Ok((shape, length))
}

fn gather_nd(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, at] = n.inputs()?;
    let at = g.indices(at)?;
    let (outer, length) = tuples(g, n, at)?;
    let batch = usize::try_from(n.int("batch_dims").unwrap_or(0)).unwrap_or(usize::MAX);
    let fits = batch <= outer.len() && batch + length <= g.rank(x);
    ensure!(fits, "its indices address more axes than its data has");
    let same = Cond::all(g.shape(x).iter().zip(&outer[..batch]).map(|(a, b)| a.equals(b)));
    g.need(same, "its data and indices must agree on the batch axes")?;
    let shape = g.shape(x);
    let (extents, slice) = shape[batch..].split_at(length);
    let mut affine = Vec::new();
    for (axis, extent) in extents.iter().enumerate() {
        affine.push(g.affine_index(at, &[axis.into()], extent)?);
    }
    Ok(g.compute(&[&outer, slice].concat(), |s, i| {
        let (tuple, rest) = i.split_at(outer.len());
        let entry = |axis: usize, body: &dyn Fn(Dim) -> Expr| match &affine[axis] {
            Some(found) => body(found.clone()),
            None => {
                s.lookup(s.load(at, [tuple, &[axis.into()]].concat()), &extents[axis], true, body)
            }
        };
        with_entries(length, &entry, &[], &|found| s.load(x, [&i[..batch], found, rest].concat()))
    })?)
}

/// Passes the entry at some position of an index to an expression that reads it.
type Entry<'a> = &'a dyn Fn(usize, &dyn Fn(Dim) -> Expr) -> Expr;

/// `body` at an index of `length` entries, of which the first are `found`.
fn with_entries(length: usize, entry: Entry, found: &[Dim], body: &dyn Fn(&[Dim]) -> Expr) -> Expr {
    if found.len() == length {
        return body(found);
    }
    entry(found.len(), &|next| with_entries(length, entry, &[found, &[next]].concat(), body))
}

fn one_hot(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [at, depth, values] = n.inputs()?;
    let (depth, axis) = (g.size_from(depth, "depth")?, n.axis(g, -1, g.rank(at) + 1)?);
    let values = g.reshape(values, &[2.into()])?;
    let [off, on] = [0, 1].map(|position| g.compute(&[], |s, _| s.load(values, [position.into()])));
    let classes = g.iota(&depth)?;
    let classes = g.unsqueeze(classes, &(1..=g.rank(at) - axis).collect::<Vec<_>>())?;
    let mut at = t(g.unsqueeze(at, &[axis])?).cast(DType::I64);
    if n.opset >= 11 {
        at = at.lt(0.0).select(&at + depth, &at);
    }
    Ok(g.eval(at.equals(classes).select(on?, off?))?)
}

fn reverse_sequence(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, lengths] = n.inputs()?;
    let named = [n.int("batch_axis").unwrap_or(1), n.int("time_axis").unwrap_or(0)];
    let (axes, shape) = (g.axes(&named, g.rank(x))?, g.shape(x));
    let (batch, time) = (axes[0], axes[1]);
    let lengths = g.indices(lengths)?;
    let lengths = g.reshape(lengths, &shape[batch..=batch])?;
    Ok(g.compute(&shape, |s, i| {
        s.lookup(s.load(lengths, &i[batch..=batch]), &(&shape[time] + 1), false, |length| {
            let mirrored = s.load(x, replaced(i, time, &length - 1 - &i[time]));
            Expr::choose(i[time].lt(length), mirrored, s.load(x, i))
        })
    })?)
}
