//! The GPU template for depthwise convolution. A thread has a vector of channels at a few adjacent
//! outputs, and loads each weight and each element of the image once for all of them.

use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::{Op, Physical};

use super::compute::each_vector;
use super::{Case, ENOUGH_BLOCKS, THREADS, Variants, summary};
use crate::depthwise::add_window;
use crate::kernel::Summary;
use crate::scope::Scope;

/// The outputs of a thread, if that leaves enough threads.
const RUN: i64 = 4;

pub fn schedule(variants: &mut Variants<'_>) {
    let shape = variants.job.graph.shape(variants.job.group.head());
    let many = shape.iter().product::<Dim>().ge(16 * ENOUGH_BLOCKS * THREADS);
    for (run, when) in [(RUN, many), (1, Cond::TRUE)] {
        let case = Case {
            when,
            vectors_along: shape[shape.len() - 1].clone(),
            ..Case::always(THREADS / 2)
        };
        variants.add(case, |scope| write(scope, &shape, run));
    }
}

fn write(scope: &Scope<'_>, shape: &[Dim], run: i64) -> Summary {
    let (b, mut tasks) = (scope.builder(), Dim::ZERO);
    let Op::Physical(Physical::Depthwise(conv)) = &scope.kernel.graph[scope.kernel.group.head()].op
    else {
        unreachable!("scheduled for depthwise only")
    };
    let [rows @ .., width, channels] = shape else { unreachable!("an image has an axis") };
    let runs = [rows, &[width.ceil_div(run), channels.clone()]].concat();
    b.tasks(|block| {
        tasks = each_vector(scope, block, &runs, runs.len() - 1, |scope, index| {
            let [row @ .., number, channel] = &index[..] else { unreachable!() };
            let totals: Vec<_> =
                (0..run).map(|_| b.var(b.zero(DType::F32).splat(scope.lanes()))).collect();
            add_window(scope, conv, row, [&(number * run), channel], &totals, false);
            let output = |(n, total): (i64, _)| {
                let col = scope.int(number) * run + n;
                let (scope, col) =
                    scope.guarded(b.constant(n == 0) | col.lt(scope.int(width))).at(width, col);
                (scope.epilogue(&[row, &[col, channel.clone()]].concat(), b.get(total)), scope)
            };
            let outputs: Vec<_> = (0..).zip(totals).map(output).collect();
            outputs.into_iter().for_each(|((index, value), scope)| scope.put(&index, value));
        });
    });
    summary(format!("a thread for each vector of channels, {run} outputs at once"), tasks)
}
