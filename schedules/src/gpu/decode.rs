//! Attention for a query or two, as when a language model takes one step. A block has one query of
//! one head, and its threads share the keys, which they read where they lie.

use anyshape_ir::loops::{Buf, Val};
use anyshape_ir::{DType, Dim};

use super::mapping::spatial;
use super::tile::Tile;
use super::{THREADS, Team, summary};
use crate::attention::Problem;
use crate::kernel::Summary;
use crate::math;
use crate::scope::{Scope, quotient};

/// Columns of the values that are summed at once: a usual head.
const STRIP: i64 = 64;

/// One query. Its weights are in scratch from `start` on.
struct Query<'a, 'k> {
    problem: &'a Problem<'a>,
    index: &'a [Dim],
    weights: Buf,
    start: Val<'k>,
}

pub fn attention(scope: &Scope<'_>, problem: &Problem<'_>) -> Summary {
    let rows = [&problem.batch[..], std::slice::from_ref(&problem.queries)].concat();
    let count: Dim = rows.iter().product();
    let weights = scope.kernel.scratch(DType::F32, &count * &problem.keys);
    scope.builder().tasks(|task| {
        let (scope, index) = scope.unravel(&rows, task);
        let query =
            Query { problem, index: &index, weights, start: task * scope.int(&problem.keys) };
        query.mix(&scope, query.weigh(&scope));
    });
    summary("a block for each query", count)
}

impl<'k> Query<'_, 'k> {
    fn element(&self, scope: &Scope<'k>, operand: usize, at: [Dim; 2]) -> Val<'k> {
        scope.value(
            self.problem.operands[operand],
            &[&self.index[..self.problem.batch.len()], &at].concat(),
        )
    }

    /// Gives the total of the weights, once every thread can read them.
    fn weigh(&self, scope: &Scope<'k>) -> Val<'k> {
        let (b, team, Problem { keys, depth, .. }) =
            (scope.builder(), Team::new(scope, THREADS), self.problem);
        let (zero, peak) = (b.zero(DType::F32), b.var(b.constant(f32::NEG_INFINITY)));
        team.each(scope.int(keys), |number| {
            let ((scope, key), sum) =
                (scope.at(keys, number), b.var(zero.splat(scope.kernel.target.lanes)));
            scope.each_vector(depth, |scope, k| {
                let ours = scope.value(
                    self.problem.operands[0],
                    &[self.index, std::slice::from_ref(&k)].concat(),
                );
                let before = b.get(sum);
                b.set(
                    sum,
                    scope.or_else(
                        ours.fma(self.element(scope, 1, [k, key.clone()]), before),
                        before,
                    ),
                );
            });
            let formula =
                self.problem.formula(Some(scope.across(b.get(sum), |x, y| x + y).lane(0)));
            let score = scope.eval(formula, self.problem.score, &[self.index, &[key]].concat()).0;
            b.store(self.weights, self.start + number, score, None);
            // The peak may skip a NaN, which then spoils the total anyway.
            b.set(peak, b.get(peak).at_least(score));
        });
        let (peak, total) = (team.combine(scope, b.get(peak), Val::at_least), b.var(zero));
        team.each(scope.int(keys), |number| {
            let weight =
                math::exp_nonpositive(b.load(self.weights, self.start + number, 1, None) - peak);
            b.store(self.weights, self.start + number, weight, None);
            b.set(total, b.get(total) + weight);
        });
        team.combine(scope, b.get(total), |x, y| x + y)
    }

    /// Each row of threads sums a share of the values, and the first adds up those sums.
    fn mix(&self, scope: &Scope<'k>, total: Val<'k>) {
        let (b, lanes, Problem { keys, width, .. }) =
            (scope.builder(), scope.kernel.lanes(), self.problem);
        let shares = THREADS * lanes / STRIP;
        let [share, vector] = spatial([shares, STRIP / lanes]).first(b.thread());
        let sums = Tile::new(scope, DType::F32, [shares, STRIP], 1, 1);
        b.range(0, scope.int(&width.ceil_div(STRIP)), |strip| {
            let (scope, col) = scope.vector(width, strip * (STRIP / lanes) + vector, None);
            let (is_inside, zero) =
                (scope.first().lt(scope.int(width)), b.zero(DType::F32).splat(scope.lanes()));
            let (sum, count) =
                (b.var(zero), quotient(scope.int(keys) + (shares - 1) - share, b.index(shares)));
            b.range(0, is_inside.select(count, 0), |turn| {
                let (scope, key) = scope.at(keys, turn * shares + share);
                let weight = b.load(self.weights, self.start + scope.int(&key), 1, None);
                b.set(sum, self.element(&scope, 2, [key, col.clone()]).fma(weight, b.get(sum)));
            });
            sums.store([share, vector * lanes], b.get(sum));
            b.barrier();
            b.when(is_inside & share.eq(0), || {
                let part = |n| sums.load([b.index(n), vector * lanes], scope.lanes());
                let sum = (0..shares).fold(zero, |all, n| all + part(n));
                let index = [self.index, &[col]].concat();
                scope.finish(&index, self.problem.normalized(&scope, &index, sum, total));
            });
            b.barrier();
        });
    }
}
