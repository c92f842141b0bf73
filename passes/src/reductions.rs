//! Cuts a long reduction into two stages.
//!
//! ```text
//! mean x[n, h, w, c] axes [1, 2]  =>  sum(sum of each 128 pixels) / (h*w)
//! reduce x[n] with add axes [0]   =>  sum(sum of each 8192 elements)
//! ```
//!
//! Reduced in one go, each vector of results walks the whole tensor, on one thread, and rounding
//! errors grow with the length. The parts have a fixed size, so the threads do not change the order.

use anyshape_ir::graph::{Graph, NodeId, Op, Result, replaced, t};
use anyshape_ir::scalar::Binary;
use anyshape_ir::{DType, Dim};

/// Rows in a part. With up to a thousand columns, a part stays in the second-level cache.
const ROWS: i64 = 128;

/// Elements in a part of the last axis, which dwarf the cost of finding a task.
const RUN: i64 = 8192;

/// Up to this many results are too few to share between threads.
const FEW: i64 = 8;

/// Runs the pass.
pub fn split_long_reductions(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let (op, ty) = (&graph[id].op, graph.ty(id));
        let (combine, axes) = match op {
            Op::Mean(axes) => (Binary::Add, axes),
            Op::Reduce(combine, axes) => (*combine, axes),
            _ => return crate::within_bodies(new, op, args, split_long_reductions),
        };
        let (shape, Some((&first, &last))) = (new.shape(args[0]), axes.first().zip(axes.last()))
        else {
            return Ok(None);
        };
        let [outer, rows, inner] = [&shape[..first], &shape[first..=last], &shape[last + 1..]]
            .map(|sizes| sizes.iter().product::<Dim>());
        let is_long = |part: i64| !new.facts().proves(&rows.le(4 * part));
        let is_sum = (combine, ty.dtype) == (Binary::Add, DType::F32);
        let total = if last - first + 1 != axes.len() {
            return Ok(None);
        } else if inner != 1 && is_sum && is_long(ROWS) {
            let x = new.reshape(args[0], &[outer, rows.clone(), inner])?;
            let parts = in_parts(new, combine, x, 1, ROWS)?;
            new.reduce(combine, parts, &[1])?
        } else if inner == 1 && new.facts().proves(&outer.le(FEW)) && is_long(RUN) {
            let x = new.widen(args[0])?;
            let mut parts = in_parts(new, combine, x, last, RUN)?;
            if combine == Binary::Add && ty.dtype.is_float() {
                parts = new.cast(parts, DType::F64)?;
            }
            let count = new.shape(parts)[first..].iter().product();
            let parts = new.reshape(parts, &[outer, count])?;
            new.reduce(combine, parts, &[1])?
        } else {
            return Ok(None);
        };
        let total = if let Op::Mean(_) = op { t(total) / rows } else { t(total) };
        let total = new.eval(total.cast(ty.dtype))?;
        new.reshape(total, &ty.shape).map(Some)
    })
}

/// Reduces each run of `length` elements along `axis`.
fn in_parts(g: &mut Graph, op: Binary, x: NodeId, axis: usize, length: i64) -> Result<NodeId> {
    let shape = g.shape(x);
    g.compute(&replaced(&shape, axis, shape[axis].ceil_div(length)), |s, i| {
        let start = &i[axis] * length;
        let count = (&shape[axis] - &start).min(length);
        s.reduce(op, &count, |k| s.load(x, replaced(i, axis, &start + k)))
    })
}
