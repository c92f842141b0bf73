//! The template for order statistics, which finds the k-th least element without sorting.
//!
//! Each float becomes an unsigned key of the same order. The wanted key is found a bit at a time,
//! from the top, by counting the keys below a trial: a pass of plain vector loads with no branches.
//! It stops once exactly `rank` keys lie below, since the least of the others is then the answer.

use anyshape_core::{DType, Dim, Scalar};
use anyshape_loops::{Buf, Val};

use crate::kernel::Summary;
use crate::keys::{key_type, to_float, to_key, width};
use crate::scope::Scope;
use crate::serial::each_row;

/// About how many passes a row takes.
const PASSES: i64 = 24;

pub fn kth(scope: &Scope<'_>) -> Summary {
    let (b, graph, node) = (scope.builder(), scope.kernel.graph, scope.kernel.group.root());
    let (x, ranks) = (graph[node].args[0], graph[node].args[1]);
    let length = graph.shape(x).pop().expect("the operator has an axis");
    let float = graph.dtype(x).widened();
    let unsigned = key_type(float);
    let summary = each_row(scope, 0, |scope, leading, count| {
        let keys = Keys { scope, buf: scope.kernel.scratch(unsigned, &length), length: &length };
        scope.each_vector(&length, |scope, at| {
            let value = scope.value(x, &[leading, std::slice::from_ref(&at)].concat());
            scope.store(keys.buf, &at, to_key(value));
        });
        let found = b.var(b.zero(unsigned));
        b.range(0, scope.int(count), |position| {
            let (scope, at) = scope.at(count, position);
            let rank = scope.value(ranks, std::slice::from_ref(&at));
            let rank = scope.check_index(node, rank, &length, false);
            // Ranks often come in runs, as in a quantile. Then the first guess is right.
            let key = keys.select(rank, b.get(found) + 1);
            b.set(found, key);
            scope.put(&[leading, &[at]].concat(), to_float(key, float));
        });
    });
    let work = &summary.tasks * length * PASSES;
    Summary { schedule: "a row at a time, by bisection".into(), work, ..summary }
}

/// One row's keys.
struct Keys<'a, 'k> {
    scope: &'a Scope<'k>,
    buf: Buf,
    length: &'a Dim,
}

impl<'k> Keys<'_, 'k> {
    /// The key of this rank.
    fn select(&self, rank: Val<'k>, guess: Val<'k>) -> Val<'k> {
        let (b, zero) = (self.scope.builder(), guess.like(0));
        let right = self.count_below(guess).eq(rank);
        let (low, done) = (b.var(right.select(guess, zero)), b.var(right));
        b.range(0, width(guess), |round| {
            b.when(!b.get(done), || {
                let bit = (b.index(width(guess) - 1) - round).cast(guess.ty.dtype);
                let trial = b.get(low) | guess.like(1) << bit;
                let below = self.count_below(trial);
                b.set(low, below.le(rank).select(trial, b.get(low)));
                b.set(done, below.eq(rank));
            });
        });
        let low = b.get(low);
        let least = self.fold(!zero, |least, keys| keys.lt(low).select(least, least.min(keys)));
        least.across_lanes(Val::min).lane(0)
    }

    fn count_below(&self, bound: Val<'k>) -> Val<'k> {
        let b = self.scope.builder();
        b.when(self.scope.int(self.length).gt(1 << 14), || b.poll());
        let zero = b.constant(Scalar::int(bound.ty.dtype, 0));
        let counts = self.fold(zero, |count, keys| keys.lt(bound).select(count + 1, count));
        counts.cast(DType::I64).across_lanes(|a, b| a + b).lane(0)
    }

    /// Folds `step` over the row's keys, with one total for each lane.
    fn fold(&self, start: Val<'k>, step: impl Fn(Val<'k>, Val<'k>) -> Val<'k>) -> Val<'k> {
        let b = self.scope.builder();
        let total = b.var(start.splat(self.scope.kernel.target.lanes));
        self.scope.each_vector(self.length, |scope, at| {
            let before = b.get(total);
            b.set(total, scope.or_else(step(before, scope.load(self.buf, &at)), before));
        });
        b.get(total)
    }
}
