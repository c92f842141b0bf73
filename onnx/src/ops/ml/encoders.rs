//! Encoders of categories. Every key is an `i64`, which is found by binary search.

use anyshape_graph::Scope;

use super::scores::labels;
use crate::ops::common::vector;
use crate::ops::prelude::*;

/// Which entry counts where a key is listed twice.
#[derive(Clone, Copy, PartialEq)]
enum Repeated {
    First,
    Last,
}

/// Numbers as `i64` keys. Both zeros have one key, and so do all NaNs.
fn as_keys(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    if !g.dtype(x).is_float() {
        return Ok(g.cast(x, DType::I64)?);
    }
    let bits = t(x).cast(DType::F64).map(Elementwise::Bitcast(DType::I64));
    Ok(g.eval(t(x).differs(x).select(-1.0, t(x).equals(0.0).select(0.0, bits)))?)
}

/// The position in `keys` of each element of `x`, or -1. Both are `i64`, and `keys` is a vector.
fn positions(g: &mut Graph, keys: NodeId, x: NodeId, repeated: Repeated) -> Result<NodeId> {
    let [count] = g.sizes(keys)?;
    let Some(length @ 1..) = count.as_const() else {
        return Ok(g.fill((-1i64).into(), &g.shape(x))?);
    };
    // The search ends on the last of equal keys. The sort is stable, so reversing a descending order
    // puts the first entry there.
    let mut order = g.add(Op::Sort { descending: repeated == Repeated::First }, &[keys])?;
    if repeated == Repeated::First {
        order = g.reverse(order, 0)?;
    }
    let sorted = g.gather(keys, 0, order)?;
    Ok(g.compute(&g.shape(x), |s, i| {
        let search = Search { s, sorted, order, length, wanted: s.load(x, i) };
        search.within(Dim::ZERO, length)
    })?)
}

/// Writes a binary search as one expression.
struct Search<'a> {
    s: &'a Scope,
    sorted: NodeId,
    /// The position in the node's list of each sorted key.
    order: NodeId,
    length: i64,
    wanted: Expr,
}

impl Search<'_> {
    /// Searches the `size` sorted keys from `low` on.
    fn within(&self, low: Dim, size: i64) -> Expr {
        let Self { s, sorted, order, length, wanted } = self;
        let key = |at: &Dim| s.load(*sorted, [at.min(length - 1)]);
        if size == 1 {
            let is_found = Expr::map(Compare::Eq, [key(&low), wanted.clone()]);
            return Expr::map(
                Elementwise::Select,
                [is_found, s.load(*order, [low]), Expr::Dim((-1).into())],
            );
        }
        let middle = &low + size / 2;
        let is_above = Expr::map(Compare::Le, [key(&middle), wanted.clone()]);
        let next = Expr::map(Elementwise::Select, [is_above, Expr::Dim(middle), Expr::Dim(low)]);
        s.lookup(next, &(*length).into(), false, |low| self.within(low, size - size / 2))
    }
}

/// LabelEncoder's `keys` or `values`, from whichever of its attributes has them.
fn listed(g: &mut Graph, n: &Node, role: &str) -> Result<NodeId> {
    if let Some(tensor) = n.tensor(&format!("{role}_tensor"))? {
        let list = g.constant(tensor);
        return Ok(g.flat(list)?);
    }
    match n.floats(&format!("{role}_floats")) {
        Some(floats) => vector(g, floats),
        None => vector(g, &labels(n, &format!("{role}_int64s"), &format!("{role}_strings"))?),
    }
}

pub fn label(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, keys, values) = (n.input(0)?, listed(g, n, "keys")?, listed(g, n, "values")?);
    ensure!(g.dtype(x) == g.dtype(keys), "its keys are {}", g.dtype(keys));
    ensure!(g.shape(keys) == g.shape(values), "it needs a value for each key");
    let dtype = g.dtype(values);
    let default = match n.tensor("default_tensor")? {
        Some(tensor) if (tensor.len(), tensor.dtype()) == (1, dtype) => tensor.get(0),
        Some(_) => invalid!("`default_tensor` must be one {dtype}"),
        None if dtype.is_float() => Scalar::float(dtype, n.float("default_float").unwrap_or(-0.0)),
        None => Scalar::int(dtype, n.int("default_int64").unwrap_or(-1).into()),
    };
    let (keys, x) = (as_keys(g, keys)?, as_keys(g, x)?);
    let found = positions(g, keys, x, if n.opset < 4 { Repeated::First } else { Repeated::Last })?;
    // The position -1 counts from the end, where the default is.
    let default = g.fill(default, &[Dim::ONE])?;
    let values = g.concat(&[values, default], 0)?;
    Ok(g.gather(values, 0, found)?)
}

pub fn one_hot(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let categories = labels(n, "cats_int64s", "cats_strings")?;
    let (keys, count) = (vector(g, &categories)?, Dim::from(categories.len()));
    let x = g.cast(n.input(0)?, DType::I64)?;
    let (found, last) = (positions(g, keys, x, Repeated::Last)?, g.rank(x));
    Ok(g.compute(&[g.shape(x), vec![count.clone()]].concat(), |s, i| {
        let is_hot =
            |found| Expr::map(Compare::Eq, [found, Expr::Dim(i[last].clone())]).cast(DType::F32);
        match n.int("zeros") {
            // An unknown category is then an index out of range, which fails the call.
            Some(0) => {
                s.lookup(s.load(found, &i[..last]), &count, false, |it| is_hot(Expr::Dim(it)))
            }
            _ => is_hot(s.load(found, &i[..last])),
        }
    })?)
}
