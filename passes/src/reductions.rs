//! Cuts a long sum over outer axes into two stages.
//!
//! ```text
//! mean x[n, h, w, c] axes [1, 2]  =>  sum(sum of each 128 pixels) / (h*w)
//! ```
//!
//! Summed in one go, each vector of columns walks the whole tensor, on one thread, and rounding
//! errors grow with the length. The parts have a fixed size, so the threads do not change the order.

use anyshape_ir::graph::{Expr, Graph, Op, Result};
use anyshape_ir::scalar::Binary;
use anyshape_ir::{DType, Dim};

/// Rows in a part. With up to a thousand columns, a part stays in the second-level cache.
const PART: i64 = 128;

/// Runs the pass.
pub fn split_long_sums(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let op = &graph[id].op;
        let (Op::Mean(axes) | Op::Reduce(Binary::Add, axes), DType::F32) = (op, graph.dtype(id))
        else {
            return crate::within_bodies(new, op, args, split_long_sums);
        };
        let (shape, Some((&first, &last))) = (new.shape(args[0]), axes.first().zip(axes.last()))
        else {
            return Ok(None);
        };
        let [outer, rows, inner] = [&shape[..first], &shape[first..=last], &shape[last + 1..]]
            .map(|sizes| sizes.iter().product::<Dim>());
        if last - first + 1 != axes.len() || inner == 1 || new.facts().proves(&rows.le(4 * PART)) {
            return Ok(None);
        }
        let x = new.reshape(args[0], &[outer.clone(), rows.clone(), inner.clone()])?;
        let parts = new.compute(&[outer, rows.ceil_div(PART), inner], |s, i| {
            let length = (&rows - &i[1] * PART).min(PART);
            s.reduce(Binary::Add, &length, |row| {
                s.load(x, [i[0].clone(), &i[1] * PART + row, i[2].clone()])
            })
        })?;
        let mut total = new.add(Op::Reduce(Binary::Add, vec![1]), &[parts])?;
        if let Op::Mean(_) = op {
            let count = new.compute(&[], |_, _| Expr::Dim(rows.clone()).cast(DType::F32))?;
            total = new.map(Binary::Div, &[total, count])?;
        }
        new.reshape(total, &graph.shape(id)).map(Some)
    })
}
