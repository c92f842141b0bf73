//! The GPU template for scans. A thread block takes one part of a row, one element for each thread
//! at a time.
//!
//! If a row has several parts, a first phase finds the total of each.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Val, WARP};

use super::{THREADS, Team, summary};
use crate::kernel::Summary;
use crate::scope::{Scope, quotient, split};

/// Elements in a part. A million of them then make two blocks for each multiprocessor.
const PART: i64 = 16 * THREADS;

pub fn scan(scope: &Scope<'_>) -> Summary {
    let (b, kernel, node) = (scope.builder(), scope.kernel, scope.kernel.group.root());
    let Op::Scan(op) = kernel.graph[node].op else { unreachable!("scheduled for scans only") };
    let (mut outer, dtype) = (kernel.graph.shape(node), kernel.graph.dtype(node).widened());
    let length = outer.pop().expect("the operator has an axis");
    // Floats accumulate in `f64`, so that rounding errors do not grow with the length.
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    let (rows, parts) = (outer.iter().product::<Dim>(), length.ceil_div(PART));
    let (totals, phases) = (kernel.scratch(wide, &rows * &parts), parts.min(2).max(1));
    let is_last = kernel.phase(phases.clone()).eq(kernel.size(&phases) - 1);
    let identity = b.constant(op.identity(wide).expect("the graph was verified"));

    b.tasks(|task| {
        let [row, part] = split(task, &[&rows, &parts].map(|n| kernel.size(n)))[..] else { return };
        let ((scope, leading), team) = (scope.unravel(&outer, row), Team::new(scope, THREADS));
        let carry = b.var(identity);
        b.when(is_last & part.gt(0), || {
            team.each(part, |earlier| {
                b.set(
                    carry,
                    b.get(carry).binary(op, b.load(totals, task - part + earlier, 1, None)),
                );
            });
            b.set(carry, team.combine(&scope, b.get(carry), |x, y| x.binary(op, y)));
        });
        let count = (kernel.size(&length) - part * PART).min(PART);
        b.range(0, quotient(count + (THREADS - 1), b.index(THREADS)), |turn| {
            let within = turn * THREADS + team.member();
            let ((inner, at), own) = (scope.at(&length, part * PART + within), b.var(identity));
            let index = [&leading[..], &[at]].concat();
            b.when(within.lt(count), || {
                b.set(own, inner.clone().value(kernel.graph[node].args[0], &index).cast(wide));
            });
            let [running, all] =
                over_block(&scope, team, op, b.get(own)).map(|x| b.get(carry).binary(op, x));
            b.when(is_last & within.lt(count), || inner.put(&index, running.cast(dtype)));
            b.set(carry, all);
        });
        b.store(totals, task, b.get(carry), Some(!is_last & team.member().eq(0)));
    });
    summary("a block for each part of a row", rows * parts)
}

/// A block-wide inclusive scan of `value`: the result up to this thread, and the result over all
/// threads.
fn over_block<'k>(scope: &Scope<'k>, team: Team<'k>, op: Binary, value: Val<'k>) -> [Val<'k>; 2] {
    let (b, warps) = (scope.builder(), team.size / WARP);
    let (lane, warp) = (team.member() & (WARP - 1), quotient(team.member(), b.index(WARP)));
    let running = |value: Val<'k>, width: i64| {
        (0..width.ilog2()).map(|level| 1i64 << level).fold(value, |x, distance| {
            lane.ge(distance).select(x.shuffle(lane - distance).binary(op, x), x)
        })
    };
    let in_warp = running(value, WARP);
    let of_warps = running(team.exchange(scope, in_warp, lane & (warps - 1)), warps);
    let with_earlier = of_warps.shuffle(warp - 1).binary(op, in_warp);
    [warp.gt(0).select(with_earlier, in_warp), of_warps.shuffle(b.index(warps - 1))]
}
