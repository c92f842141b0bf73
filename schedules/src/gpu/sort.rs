//! The GPU template for sorting: a stable merge sort in which each thread moves one element
//! straight to its place.
//!
//! The first phase stores the keys. Each later one merges sixteen sorted runs: an element's place is
//! the number that come before it, found by bisection in each run.

use anyshape_core::{DType, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Buf, Val};

use super::{each_position, summary};
use crate::kernel::Summary;
use crate::scope::{Scope, split};
use crate::serial::sorts_before;

/// Two to this power is how many runs are merged at once. A launch costs as much as many bisections.
const LEVELS: i64 = 4;

/// The buffers of a sort: rows of keys, each key with its original position.
pub struct Sorter<'k> {
    /// Each phase reads one half of these and writes the other.
    keys: Buf,
    origins: Buf,
    half: Val<'k>,
    length: Val<'k>,
    descending: bool,
    /// The phases that follow the first.
    pub merges: Dim,
}

/// Where a row is after some phase.
#[derive(Clone, Copy)]
pub struct Row<'a, 'k> {
    sorter: &'a Sorter<'k>,
    start: Val<'k>,
}

impl<'k> Sorter<'k> {
    pub fn new(
        scope: &Scope<'k>,
        dtype: DType,
        [rows, length]: [&Dim; 2],
        descending: bool,
    ) -> Self {
        let [keys, origins] =
            [dtype, DType::I64].map(|dtype| scope.kernel.scratch(dtype, rows * length * 2));
        let merges =
            (1..48 / LEVELS).map(|n| Dim::from(length.gt(1i64 << (LEVELS * n)))).sum::<Dim>() + 1;
        Self {
            keys,
            origins,
            half: scope.int(&(rows * length)),
            length: scope.int(length),
            descending,
            merges,
        }
    }

    pub fn after(&self, phase: Val<'k>, row: Val<'k>) -> Row<'_, 'k> {
        Row { sorter: self, start: (phase & 1) * self.half + row * self.length }
    }

    /// Where the element at `col` goes in this phase, with its key and its origin.
    pub fn merge(&self, phase: Val<'k>, row: Val<'k>, col: Val<'k>) -> (Val<'k>, [Val<'k>; 2]) {
        let (b, from, level) = (col.builder, self.after(phase - 1, row), (phase - 1) * LEVELS);
        let (element @ [key, _], first) = (from.get(col), (col >> level) & -(1 << LEVELS));
        let place = b.var(first << level);
        b.range(first, (first + (1 << LEVELS)).min(((self.length - 1) >> level) + 1), |run| {
            let before = from.count_while(run << level, level, |at, theirs| {
                let is_tie_won = at.lt(col) & !sorts_before(key, theirs, self.descending);
                sorts_before(theirs, key, self.descending) | is_tie_won
            });
            b.set(place, b.get(place) + before);
        });
        (b.get(place), element)
    }
}

impl<'k> Row<'_, 'k> {
    /// The key and the origin at a place.
    pub fn get(self, place: Val<'k>) -> [Val<'k>; 2] {
        [self.sorter.keys, self.sorter.origins]
            .map(|buf| place.builder.load(buf, self.start + place, 1, None))
    }

    pub fn set(self, place: Val<'k>, [key, origin]: [Val<'k>; 2]) {
        place.builder.store(self.sorter.keys, self.start + place, key, None);
        place.builder.store(self.sorter.origins, self.start + place, origin, None);
    }

    /// Once the row is sorted in ascending order: how many keys are less than `key`.
    pub fn count_below(self, scope: &Scope<'k>, key: Val<'k>) -> Val<'k> {
        self.count_while(
            key.builder.index(0),
            scope.int(&self.sorter.merges) * LEVELS,
            |_, theirs| theirs.lt(key),
        )
    }

    /// For how many places from `begin` on, and at most two to the power `level`, the place and its
    /// key pass `test`. Those that do come first.
    fn count_while(
        self,
        begin: Val<'k>,
        level: Val<'k>,
        test: impl FnOnce(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let b = begin.builder;
        let (most, count) = (b.index(1) << level, b.var(b.index(0)));
        b.range(0, level + 1, |step| {
            let tried = b.get(count) + (most >> step);
            b.when(tried.le(most.min(self.sorter.length - begin)), || {
                let at = begin + tried - 1;
                b.when(test(at, self.get(at)[0]), || b.set(count, tried));
            });
        });
        b.get(count)
    }
}

pub fn sort(scope: &Scope<'_>) -> Summary {
    let (b, kernel, node) = (scope.builder(), scope.kernel, scope.kernel.group.root());
    let Op::Sort { descending } = kernel.graph[node].op else {
        unreachable!("scheduled for sorts only")
    };
    let (arg, mut outer) = (kernel.graph[node].args[0], kernel.graph.shape(node));
    let length = outer.pop().expect("the operator has an axis");
    let rows: Dim = outer.iter().product();
    let sorter =
        Sorter::new(scope, kernel.graph.dtype(arg).widened(), [&rows, &length], descending);
    let (phase, mut tasks) = (kernel.phase(&sorter.merges + 1), Dim::ZERO);

    b.tasks(|block| {
        tasks = each_position(scope, block, &(&rows * &length), |position| {
            let [row, col] = split(position, &[&rows, &length].map(|n| scope.int(n)))[..] else {
                return;
            };
            let (scope, leading) = scope.unravel(&outer, row);
            let index = |place| {
                let (scope, at) = scope.at(&length, place);
                (scope, [&leading[..], &[at]].concat())
            };
            b.when(phase.eq(0), || {
                let (scope, index) = index(col);
                sorter.after(phase, row).set(col, [scope.value(arg, &index), col]);
            });
            b.when(phase.gt(0), || {
                let (place, element) = sorter.merge(phase, row, col);
                let deliver = || {
                    let (scope, index) = index(place);
                    scope.put(&index, element[1]);
                };
                b.branch(phase.eq(kernel.size(&sorter.merges)), deliver, || {
                    sorter.after(phase, row).set(place, element)
                });
            });
        });
    });
    summary("a thread for each element, merging sixteen runs in each phase", tasks)
}
