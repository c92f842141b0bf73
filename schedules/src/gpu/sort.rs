//! A stable merge sort in which each thread moves one element straight to its place.
//!
//! The first phase stores the keys. Each later one merges sixteen sorted runs: an element's place is
//! the number that come before it, found by bisection in each run.

use anyshape_ir::graph::Op;
use anyshape_ir::loops::{Buf, Val};
use anyshape_ir::{DType, Dim};

use super::{each_position, summary};
use crate::kernel::Summary;
use crate::scope::{Scope, split};
use crate::serial::sorts_before;

/// Two to this power is how many runs are merged at once. A launch costs as much as many bisections.
const LEVELS: i64 = 4;

pub fn sort(scope: &Scope<'_>) -> Summary {
    let (b, kernel, node) = (scope.builder(), scope.kernel, scope.kernel.group.root());
    let Op::Sort { descending } = kernel.graph[node].op else {
        unreachable!("scheduled for sorts only")
    };
    let (arg, mut outer) = (kernel.graph[node].args[0], kernel.graph.shape(node));
    let length = outer.pop().expect("the operator has an axis");
    let rows: Dim = outer.iter().product();
    let count = &rows * &length;
    // Each phase reads one half of these and writes the other.
    let keys = kernel.scratch(kernel.graph.dtype(arg).widened(), &count * 2);
    let order = kernel.scratch(DType::I64, &count * 2);
    let merges =
        (1..48 / LEVELS).map(|n| Dim::from(length.gt(1i64 << (LEVELS * n)))).sum::<Dim>() + 1;
    let (phase, size, mut tasks) = (kernel.phase(&merges + 1), scope.int(&length), Dim::ZERO);

    b.tasks(|block| {
        tasks = each_position(scope, block, &count, |position| {
            let [row, col] = split(position, &[scope.int(&rows), size])[..] else { return };
            let (scope, leading) = scope.unravel(&outer, row);
            let index = |place| {
                let (scope, at) = scope.at(&length, place);
                (scope, [&leading[..], &[at]].concat())
            };
            let [from, to] = [phase + 1, phase].map(|n| (n & 1) * scope.int(&count) + row * size);
            let keep = |place: Val<'_>, key, origin| {
                b.store(keys, to + place, key, None);
                b.store(order, to + place, origin, None);
            };
            b.when(phase.eq(0), || {
                let (scope, index) = index(col);
                keep(col, scope.value(arg, &index), col);
            });
            b.when(phase.gt(0), || {
                let [key, origin] = [keys, order].map(|buf| b.load(buf, from + col, 1, None));
                let place =
                    merged(keys, [from, size], (col, key), (phase - 1) * LEVELS, descending);
                let deliver = || {
                    let (scope, index) = index(place);
                    scope.put(&index, origin);
                };
                b.branch(phase.eq(kernel.size(&merges)), deliver, || keep(place, key, origin));
            });
        });
    });
    summary("a thread for each element, merging sixteen runs in each phase", tasks)
}

/// Where the `key` at `col` belongs, in the row of `size` keys at `start` whose runs of two to the
/// power `level` are sorted.
fn merged<'k>(
    keys: Buf,
    [start, size]: [Val<'k>; 2],
    (col, key): (Val<'k>, Val<'k>),
    level: Val<'k>,
    descending: bool,
) -> Val<'k> {
    let (b, own) = (col.builder, col >> level);
    let (first, run) = (own & -(1 << LEVELS), b.index(1) << level);
    let place = b.var(first << level);
    b.range(first, (first + (1 << LEVELS)).min(((size - 1) >> level) + 1), |other| {
        let (begin, before) = (other << level, b.var(b.index(0)));
        b.range(0, level + 1, |step| {
            let tried = b.get(before) + (run >> step);
            b.when(tried.le(run.min(size - begin)), || {
                let at = begin + tried - 1;
                let theirs = b.load(keys, start + at, 1, None);
                let is_tie_won = at.lt(col) & !sorts_before(key, theirs, descending);
                b.when(sorts_before(theirs, key, descending) | is_tie_won, || b.set(before, tried));
            });
        });
        b.set(place, b.get(place) + b.get(before));
    });
    b.get(place)
}
