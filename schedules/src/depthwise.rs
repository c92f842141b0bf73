//! The template for depthwise convolution. A task is one row of outputs.
//!
//! Vectors run along the channels. Several adjacent outputs are accumulated at once, so that each
//! weight and each element of the image is loaded once for all of them.

use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::{Conv, Op, Physical};
use anyshape_loops::{Val, Var};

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
            scope.each_vector(channels, |scope, channel| {
                let totals =
                    [(); RUN as usize].map(|()| b.var(b.zero(DType::F32).splat(scope.lanes())));
                add_window(scope, conv, &row, [&(&run * RUN), &channel], &totals);
                for (output, total) in (0i64..).zip(totals) {
                    b.store(sums, scope.int(&(&held * output)) + scope.first(), b.get(total), None);
                }
            });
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
    });
    let schedule = format!("vectors of channels, {RUN} outputs at once");
    Summary { schedule, tasks: rows.iter().product(), work: graph.flops(node).floor_div(2) }
}

/// Adds every tap to the `totals` of the outputs of `row` from column `first` on.
pub fn add_window<'k>(
    scope: &Scope<'k>,
    conv: &Conv,
    row: &[Dim],
    [first, channel]: [&Dim; 2],
    totals: &[Var],
) {
    let (b, graph) = (scope.builder(), scope.kernel.graph);
    let [x, w] = [0, 1].map(|position| graph[scope.kernel.group.head()].args[position]);
    let (image, filter, last) = (graph.shape(x), graph.shape(w), row.len() - 1);
    let source = |axis: usize, place: &Dim, tap: &Dim| {
        place * conv.strides[axis] + tap * conv.dilations[axis] - &conv.before[axis]
    };
    let taps = filter[last].as_const().expect("checked when the node was added");

    b.range(0, scope.int(&filter[..last].iter().product()), |outer| {
        let (scope, tap) = scope.unravel(&filter[..last], outer);
        let above: Vec<Dim> =
            (0..last).map(|axis| source(axis, &row[axis + 1], &tap[axis])).collect();
        let inside = Cond::all(above.iter().zip(&image[1..]).map(|(at, size)| at.within(size)));
        let flag = scope.flag(&inside);
        let weight = |scope: &Scope<'k>, across: i64| {
            scope.value(w, &[&tap[..], &[across.into(), channel.clone()]].concat())
        };
        // Padding times a weight that is not finite is NaN.
        b.when(!flag, || {
            let zero = b.zero(DType::F32);
            let sum =
                (0..taps).fold(zero, |sum, across| weight(&scope.clone(), across).fma(zero, sum));
            totals.iter().for_each(|&total| b.set(total, b.get(total) + sum));
        });
        b.when(flag, || {
            let scope = scope.given(&inside, flag);
            let mut elements: Vec<(Dim, Val<'k>)> = Vec::new();
            for (across, output) in
                (0..taps).flat_map(|across| (0..totals.len()).map(move |n| (across, n)))
            {
                let col = source(last, &(first + output), &across.into());
                let element = elements
                    .iter()
                    .find(|(known, _)| *known == col)
                    .map(|(_, value)| *value)
                    .unwrap_or_else(|| {
                        let index = [&row[..1], &above, &[col.clone(), channel.clone()]].concat();
                        let arm = |scope: &Scope<'k>, inside| {
                            if inside { scope.value(x, &index) } else { b.zero(DType::F32) }
                        };
                        scope.choose_cheap(&col.within(&image[last + 1]), DType::F32, arm)
                    });
                elements.push((col, element));
                b.set(totals[output], element.fma(weight(&scope, across), b.get(totals[output])));
            }
        });
    });
}
