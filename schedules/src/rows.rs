//! The templates for softmax, layer norm and RMS norm. A row is computed once and kept in scratch.
//! On a CPU a task is a run of rows, and on a GPU a row has a team of threads.

use anyshape_core::scalar::{Binary, Func};
use anyshape_core::{DType, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Buf, Val};

use crate::compute::{CHUNK, in_runs};
use crate::kernel::Summary;
use crate::math;
use crate::scope::Scope;

/// One row of the anchor's argument.
struct Row<'k> {
    scope: Scope<'k>,
    leading: Vec<Dim>,
    length: Dim,
    dtype: DType,
    held: Buf,
    /// The offset of the row in `held`.
    start: Val<'k>,
}

fn each_row<'k>(scope: &Scope<'k>, steps: i64, body: impl FnOnce(&Row<'k>)) -> Summary {
    let (graph, anchor) = (scope.kernel.graph, scope.kernel.group.head());
    let (mut outer, dtype) = (graph.shape(anchor), graph.dtype(anchor).widened());
    let length = outer.pop().expect("the anchor has an axis");
    let (b, rows) = (scope.builder(), outer.iter().product::<Dim>());
    let work = &rows * &length * steps;
    let run = |(scope, leading), (held, start)| {
        body(&Row { scope, leading, length: length.clone(), dtype, held, start });
    };
    if let Some(team) = scope.team {
        let tasks = team.tasks(scope, &rows, |row| {
            let held = team.hold(scope, dtype, [&rows, &length], row);
            run(scope.unravel(&outer, row), held)
        });
        return Summary { schedule: format!("{} for each row", team.name()), tasks, work };
    }
    let held = scope.kernel.scratch(dtype, &length + scope.kernel.lanes());
    let most = length.as_const().map_or(1, |length| (CHUNK / length.max(1)).max(1));
    let tasks = in_runs(scope, &outer, most, |scope, leading| {
        run((scope.clone(), leading.to_vec()), (held, b.index(0)))
    });
    Summary { schedule: "a row at a time, held in scratch".into(), tasks, work }
}

impl<'k> Row<'k> {
    fn argument(&self, scope: &Scope<'k>, col: Dim) -> Val<'k> {
        let arg = scope.kernel.graph[scope.kernel.group.head()].args[0];
        scope.value(arg, &[&self.leading[..], &[col]].concat())
    }

    fn get(&self, scope: &Scope<'k>) -> Val<'k> {
        scope.builder().load(self.held, self.start + scope.first(), scope.lanes(), None)
    }

    /// Stores a whole vector, since a load just after a masked store stalls.
    fn keep(&self, scope: &Scope<'k>, value: Val<'k>) -> Val<'k> {
        scope.builder().store(
            self.held,
            self.start + scope.first(),
            value.splat(scope.lanes()),
            None,
        );
        value
    }

    /// The greatest `term` of the row, in every lane. It may skip a NaN.
    fn peak(&self, term: impl Fn(&Scope<'k>, Dim) -> Val<'k>) -> Val<'k> {
        let b = self.scope.builder();
        let lowest = b.zero(self.dtype).like(f64::NEG_INFINITY);
        let peak = b.var(lowest.splat(self.scope.kernel.target.lanes));
        self.scope.each_vector(&self.length, |scope, col| {
            let next = scope.or_else(term(scope, col), lowest);
            b.set(peak, b.get(peak).at_least(next));
        });
        self.scope.across(b.get(peak), Val::at_least)
    }

    fn sum(&self, term: impl Fn(&Scope<'k>, Dim) -> Val<'k>) -> Val<'k> {
        let step = |scope: &Scope<'k>, col, total: Val<'k>| total + term(scope, col);
        self.scope.reduce_in_vectors(Binary::Add, &self.length, self.dtype, &step)
    }

    fn finish_scaled(&self, factor: Val<'k>) {
        self.scope.each_vector(&self.length, |scope, col| {
            scope.finish(&[&self.leading[..], &[col]].concat(), self.get(scope) * factor);
        });
    }
}

pub fn softmax(scope: &Scope<'_>) -> Summary {
    each_row(scope, 20, |row| {
        // A NaN that the maximum skips makes the sum NaN anyway.
        let peak = row.peak(|s, col| row.keep(s, row.argument(s, col)));
        let total = row.sum(|s, _| {
            let shifted = row.get(s) - peak;
            let single = row.dtype == DType::F32;
            row.keep(
                s,
                if single {
                    math::exp_nonpositive(shifted)
                } else {
                    math::apply(Func::Exp, shifted)
                },
            )
        });
        row.finish_scaled(total.like(1.0) / total);
    })
}

pub fn norm(scope: &Scope<'_>) -> Summary {
    let Op::Norm { center, epsilon } = scope.kernel.graph[scope.kernel.group.head()].op else {
        unreachable!("scheduled for norms only")
    };
    each_row(scope, 8, |row| {
        let count = row.scope.int(&row.length).cast(row.dtype);
        // The variance comes from the centred values: from the raw ones it would cancel.
        let mean = center.then(|| row.sum(|s, col| row.keep(s, row.argument(s, col))) / count);
        let power = row.sum(|s, col| {
            let x =
                row.keep(s, mean.map_or_else(|| row.argument(s, col), |mean| row.get(s) - mean));
            x * x
        });
        let deviation = (power / count + epsilon.to_f64()).sqrt();
        row.finish_scaled(deviation.like(1.0) / deviation);
    })
}
