//! Splits a long reduction into two stages, so that threads can share it.
//!
//! ```text
//! mean x[n, h, w, c] axes [1, 2]  =>  sum(sum of each 256 pixels) / (h*w)
//! reduce x[n] with max axes [0]   =>  max(max of each 8192 elements)
//! ```
//!
//! Reduced in one stage, each vector of results walks the whole tensor, on one thread. The parts of
//! a sum are the blocks of [`anyshape_core::sums`], so splitting it changes no bit. For the same
//! reason, adjacent reduced axes of a sum are merged whether or not it is split.

use anyshape_core::scalar::Binary;
use anyshape_core::sums::{BLOCK, is_ordered};
use anyshape_core::{DType, Dim};
use anyshape_graph::Physical;
use anyshape_graph::{Graph, NodeId, Op, Result, replaced, t};

use crate::Device;

/// The elements in a part of a reduction whose order does not matter. That many dwarf the cost of
/// dispatching a task.
const RUN: i64 = 8192;

/// Up to this many results are too few to share between threads.
const FEW: i64 = 8;

/// Splits each long reduction into partial reductions and a final one.
pub fn split_long_reductions(graph: &Graph, device: Device) -> Result<Graph> {
    graph.rebuild(|new, id, args| {
        let (op, ty) = (&graph[id].op, graph.ty(id));
        let (combine, axes) = match op {
            Op::Mean(axes) => (Binary::Add, axes),
            Op::Reduce(combine, axes) => (*combine, axes),
            _ => {
                return crate::within_bodies(new, op, args, |body| {
                    split_long_reductions(body, device)
                });
            }
        };
        let (mut x, shape) = (args[0], new.shape(args[0]));
        let Some((&first, &last)) = axes.first().zip(axes.last()) else { return Ok(None) };
        if last - first + 1 != axes.len() {
            return Ok(None);
        }
        if device == Device::Cpu && combine == Binary::Add && pools_depthwise(new, x, axes) {
            let rows = new.reduce(combine, x, &[last])?;
            let rows = new.cast(rows, DType::F64)?;
            let total = t(new.reduce(combine, rows, &axes[..axes.len() - 1])?).cast(ty.dtype);
            let count: Dim = shape[first..=last].iter().product();
            return new.eval(if let Op::Mean(_) = op { total / count } else { total }).map(Some);
        }
        let [outer, rows, inner] = [&shape[..first], &shape[first..=last], &shape[last + 1..]]
            .map(|sizes| sizes.iter().product::<Dim>());
        let is_ordered = is_ordered(combine, ty.dtype);
        let is_long = |part: i64| !new.facts().proves(&rows.le(4 * part));
        let is_few = inner == 1 && new.facts().proves(&outer.le(FEW));
        let part = match ty.dtype {
            DType::F32 if is_ordered && (is_few || inner != 1) && is_long(BLOCK) => Some(BLOCK),
            _ if !is_ordered && is_few && is_long(RUN) => Some(RUN),
            _ if is_ordered && first < last => None,
            _ => return Ok(None),
        };
        let mut axes = axes.clone();
        if is_ordered {
            let merged = [&shape[..first], std::slice::from_ref(&rows), &shape[last + 1..]];
            (x, axes) = (new.reshape(x, &merged.concat())?, vec![first]);
        }
        if let Some(length) = part {
            x = new.widen(x)?;
            x = in_parts(new, combine, x, axes[axes.len() - 1], length)?;
            x = if is_ordered { new.cast(x, DType::F64)? } else { x };
        }
        let total = t(new.reduce(combine, x, &axes)?).cast(ty.dtype);
        let total = new.eval(if let Op::Mean(_) = op { total / rows } else { total })?;
        new.reshape(total, &ty.shape).map(Some)
    })
}

/// Whether `axes` are all those of an image that a depthwise convolution and a few maps compute. Its
/// kernel can then sum each row as it stores it.
fn pools_depthwise(g: &Graph, x: NodeId, axes: &[usize]) -> bool {
    fn follows(g: &Graph, x: NodeId, steps: u32) -> bool {
        match g[x].op {
            Op::Map(_) if steps > 0 => g[x].args.iter().any(|&arg| follows(g, arg, steps - 1)),
            ref op => matches!(op, Op::Physical(Physical::Depthwise(_))),
        }
    }
    let is_image = axes.len() > 1 && axes[0] == 1 && axes.len() + 2 == g.rank(x);
    is_image && g.dtype(x) == DType::F32 && follows(g, x, 6)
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
