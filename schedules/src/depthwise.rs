//! The template for depthwise convolution. A task is one row of outputs.
//!
//! Vectors run along the channels. Several adjacent outputs are accumulated at once, so that each
//! weight and each element of the image is loaded once for all of them. In a group of several
//! channels, a shuffle brings each of the others to an output's lane.

use anyshape_core::dim::flatten;
use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::NodeId;
use anyshape_graph::{Conv, Op, Physical};
use anyshape_loops::Val;
use anyshape_loops::Var;
use rustc_hash::FxHashMap;

use crate::accesses::Sweep;
use crate::kernel::Summary;
use crate::scope::{Scope, quotient};

/// Outputs that are accumulated at once: enough to keep two FMA units busy, and a divisor of common
/// image widths.
const RUN: i64 = 7;

pub fn depthwise(scope: &Scope<'_>) -> Summary {
    let (b, kernel, graph) = (scope.builder(), scope.kernel, scope.kernel.graph);
    let node = kernel.group.head();
    let Op::Physical(Physical::Depthwise(conv)) = &graph[node].op else {
        unreachable!("scheduled for depthwise only")
    };
    let shape = graph.shape(node);
    let [rows @ .., width, channels] = &shape[..] else { unreachable!("an image has an axis") };
    let held = channels.ceil_div(16) * 16;
    let sums = kernel.scratch(DType::F32, &held * RUN);

    b.tasks(|task| {
        let (scope, row) = scope.unravel(rows, task);
        b.range(0, quotient(scope.int(width) + (RUN - 1), b.index(RUN)), |number| {
            let (scope, run) = scope.at(&width.ceil_div(RUN), number);
            let first = &run * RUN;
            let accumulate = |is_interior| {
                scope.each_vector(channels, |scope, channel| {
                    let totals =
                        [(); RUN as usize].map(|()| b.var(b.zero(DType::F32).splat(scope.lanes())));
                    add_window(scope, conv, &row, [&first, &channel], &totals, is_interior);
                    for (output, total) in (0i64..).zip(totals) {
                        b.store(
                            sums,
                            scope.int(&(&held * output)) + scope.first(),
                            b.get(total),
                            None,
                        );
                    }
                });
            };
            let [image, filter] = [0, 1].map(|arg| graph.shape(graph[node].args[arg]));
            let last = rows.len() - 1;
            let left = &first * conv.strides[last] - &conv.before[last];
            let span =
                (&filter[last] - 1) * conv.dilations[last] + (RUN - 1) * conv.strides[last] as i64;
            let is_interior = scope.flag(&(left.ge(0) & (&left + span).lt(&image[last + 1])));
            b.branch(is_interior, || accumulate(true), || accumulate(false));
            b.range(0, (scope.int(width) - number * RUN).min(RUN), |output| {
                let (scope, col) = scope.at(width, number * RUN + output);
                scope.each_vector(channels, |scope, channel| {
                    let sum = b.load(
                        sums,
                        output * scope.int(&held) + scope.first(),
                        scope.lanes(),
                        None,
                    );
                    scope.finish(&[&row[..], &[col.clone(), channel]].concat(), sum);
                });
            });
        });
        kernel.group.pooled.inspect(|&pooled| pool_row(&scope, pooled, &row));
    });
    kernel.sweep.set(Some(Sweep { axes: rows.len(), maps: Vec::new() }));
    let schedule = format!("vectors of channels, {RUN} outputs at once");
    Summary { schedule, tasks: rows.iter().product(), work: graph.flops(node).floor_div(2) }
}

/// Writes `pooled`, the sum of the root's `row`, which this task has just stored and still has in cache.
fn pool_row<'k>(scope: &Scope<'k>, pooled: NodeId, row: &[Dim]) {
    let shape = scope.kernel.graph.shape(scope.kernel.group.root());
    scope.each_vector(&shape[row.len() + 1], |scope, channel| {
        let step = |scope: &Scope<'k>, col, total: Val<'k>| {
            let index = [row, &[col, channel.clone()]].concat();
            scope.load(scope.kernel.outputs[0], &flatten(&index, &shape)) + total
        };
        let total = scope.reduce(Binary::Add, &shape[row.len()], DType::F32, true, &step);
        scope.write(pooled, &[row, &[Dim::ZERO, channel.clone()]].concat(), total);
    });
}

/// Adds every tap to the `totals` of the outputs of `row` from column `first` on. If those are
/// `interior`, all their columns lie within the image.
pub fn add_window<'k>(
    scope: &Scope<'k>,
    conv: &Conv,
    row: &[Dim],
    [first, channel]: [&Dim; 2],
    totals: &[Var],
    is_interior: bool,
) {
    let (b, graph) = (scope.builder(), scope.kernel.graph);
    let [x, w] = [0, 1].map(|position| graph[scope.kernel.group.head()].args[position]);
    let (image, filter, last) = (graph.shape(x), graph.shape(w), row.len() - 1);
    let source = |axis: usize, place: &Dim, tap: &Dim| {
        place * conv.strides[axis] + tap * conv.dilations[axis] - &conv.before[axis]
    };
    let taps = filter[last].as_const().expect("checked when the node was added");
    let channels = &image[last + 2];
    let members = filter[last + 1].floor_div(channels).as_const().unwrap_or(1);
    let weights = || (0..members).flat_map(|member| (0..taps).map(move |across| [member, across]));

    b.range(0, scope.int(&filter[..last].iter().product()), |outer| {
        let (scope, tap) = scope.unravel(&filter[..last], outer);
        let above: Vec<Dim> =
            (0..last).map(|axis| source(axis, &row[axis + 1], &tap[axis])).collect();
        let inside = Cond::all(above.iter().zip(&image[1..]).map(|(at, size)| at.within(size)));
        let flag = scope.flag(&inside);
        let weight = |scope: &Scope<'k>, [member, across]: [i64; 2]| {
            scope.value(w, &[&tap[..], &[across.into(), channels * member + channel]].concat())
        };
        // Padding times a weight that is not finite is NaN.
        b.when(!flag, || {
            let zero = b.zero(DType::F32);
            let sum = weights().fold(zero, |sum, at| weight(&scope.clone(), at).fma(zero, sum));
            totals.iter().for_each(|&total| b.set(total, b.get(total) + sum));
        });
        b.when(flag, || {
            let scope = scope.given(&inside, flag);
            let (lanes, mut elements) = (i64::from(scope.lanes()), FxHashMap::default());
            let load = |col: &Dim, is_across: bool| {
                // A group may span two vectors.
                let across = channel + lanes - channel.floor_div(lanes).modulo(2) * (2 * lanes);
                let channel = if is_across { across } else { channel.clone() };
                let index = [&row[..1], &above, &[col.clone(), channel]].concat();
                let arm = |scope: &Scope<'k>, inside| {
                    if inside { scope.value(x, &index) } else { b.zero(DType::F32) }
                };
                let inside = col.within(&image[last + 1]) | is_interior.into();
                scope.choose_cheap(&inside, DType::F32, arm)
            };
            for at @ [member, across] in weights() {
                for (output, &total) in totals.iter().enumerate() {
                    let key = (source(last, &(first + output), &across.into()), member >= lanes);
                    let element =
                        *elements.entry(key).or_insert_with_key(|(col, far)| load(col, *far));
                    let element = match (member % lanes) as u16 {
                        0 => element,
                        distance => element.splat(scope.lanes()).butterfly(distance),
                    };
                    b.set(total, element.fma(weight(&scope, at), b.get(total)));
                }
            }
        });
    });
}
