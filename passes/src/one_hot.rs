//! Turns a product of one-hot rows and a table into a gather, which is how JAX and TensorFlow often
//! write an embedding.
//!
//! ```text
//! matmul(cast(eq(broadcast x, broadcast [0, 1, 2..])), table)  =>  gather(pad table, x)
//! ```
//!
//! The table must be finite, since zero times infinity is NaN.

use anyshape_core::scalar::Compare;
use anyshape_core::{DType, Dim, Index, Scalar};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Result, t};

/// Replaces each matmul of one-hot rows and a finite constant by a gather.
pub fn gather_one_hot(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let (Op::MatMul, &[rows, table]) = (&graph[id].op, args) else {
            return crate::within_bodies(new, &graph[id].op, args, gather_one_hot);
        };
        let Some(classes) = classes(new, rows) else { return Ok(None) };
        let is_finite = |it: Scalar| it.to_f64().is_finite();
        let is_plain = new.as_tensor(table).is_some_and(|it| it.scalars().all(is_finite));
        let ([count, cols], true) = (&new.shape(table)[..], is_plain) else { return Ok(None) };
        // A class outside the table has no hot element, and takes a last row of zeros.
        let zero = new.scalar(Scalar::int(new.dtype(table), 0));
        let pad = Op::Pad { before: vec![Dim::ZERO; 2], shape: vec![count + 1, cols.clone()] };
        let (padded, class) = (new.add(pad, &[table, zero])?, t(classes).cast(DType::I64));
        let at = new.eval((class.lt(0.0) | class.ge(count)).select(count, &class))?;
        let at = new.squeeze(at, &[new.rank(at) - 1])?;
        let found = new.gather(padded, 0, at)?;
        let found = new.cast(found, graph.dtype(id))?;
        new.broadcast(found, &graph.shape(id)).map(Some)
    })
}

/// If each row of `rows` is 1 at one index and 0 elsewhere, those indices, with a last axis of size 1.
fn classes(graph: &Graph, rows: NodeId) -> Option<NodeId> {
    let is = |x, number: f64| graph.as_fill(x).is_some_and(|fill| fill.to_f64() == number);
    let mask = match (&graph[rows].op, &graph[rows].args[..]) {
        (Op::Map(Elementwise::Cast(_)), &[mask]) => mask,
        (Op::Map(Elementwise::Select), &[mask, on, off]) if is(on, 1.0) && is(off, 0.0) => mask,
        _ => return None,
    };
    let (Op::Map(Elementwise::Compare(Compare::Eq)), &[a, b]) =
        (&graph[mask].op, &graph[mask].args[..])
    else {
        return None;
    };
    let source = |x: NodeId| matches!(graph[x].op, Op::Broadcast(_)).then(|| graph[x].args[0]);
    let (a, b, length) = (source(a)?, source(b)?, graph.shape(rows).pop()?);
    let fits = |&(classes, range): &(NodeId, NodeId)| {
        let is_vector =
            graph.ty(range).count() == length && graph.shape(range).last() == Some(&length);
        let is_column = graph.shape(classes).ends_with(&[Dim::ONE]);
        graph.dtype(classes).is_int() && is_column && is_vector && counts_up(graph, range)
    };
    [(a, b), (b, a)].into_iter().find(fits).map(|(classes, _)| classes)
}

/// Whether the elements of `x` are 0, 1, 2 and so on.
fn counts_up(graph: &Graph, x: NodeId) -> bool {
    match &graph[x].op {
        Op::Reshape(_) => counts_up(graph, graph[x].args[0]),
        Op::Compute(Expr::Dim(dim), shape) => {
            shape.len().checked_sub(1).is_some_and(|last| *dim == Dim::from(Index::new(last)))
        }
        _ => {
            graph.as_tensor(x).is_some_and(|it| it.scalars().zip(0..).all(|(x, n)| x.to_int() == n))
        }
    }
}
