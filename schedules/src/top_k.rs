//! The CPU template for the first few positions of a sorted row.
//!
//! A binary heap holds the best so far, with the worst of them at its root. Most vectors of a long row
//! have nothing better than that, and cost one comparison. In a short row most elements would move the
//! heap, at a mispredicted branch each, so there the best are selected one after another.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Nest, Val};
use anyshape_program::Variant;

use crate::kernel::{Job, Summary};
use crate::keys::key_type;
use crate::radix::{self, key_at};
use crate::scope::Scope;
use crate::serial::{each_row, put_positions};

/// The position of a place in the heap that no element has taken yet.
const VACANT: i64 = i64::MAX;

/// The longest row, and the most results, for which selection beats the heap.
const SHORT_ROW: i64 = 256;
const FEW_RESULTS: i64 = 16;

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let (graph, root) = (job.graph, job.group.root());
    let last = |node| graph.shape(node).pop().expect("the operator has an axis");
    let (count, length) = (last(root), last(graph[root].args[0]));
    let fits_word = key_type(graph.dtype(graph[root].args[0])) != DType::U64;
    let is_short = count.le(FEW_RESULTS) & length.le(SHORT_ROW) & fits_word.into();
    // Where sizes are open, the heap serves short rows too, which saves compiling a third variant.
    if graph.facts().proves(&is_short) {
        return vec![job.write(|scope| by_selection(scope, &length))];
    }
    job.either(count.le(32) | (count * 32).le(length), by_heap, radix::sort)
}

/// Joins each key with its position into one distinct number. Each result is then the least of those above the last.
fn by_selection(scope: &Scope<'_>, length: &Dim) -> Summary {
    let (b, entries) = (scope.builder(), scope.kernel.scratch(DType::I64, length));
    let summary = each_row(scope, 8, |scope, leading, count| {
        scope.each_vector(length, |scope, at| {
            let key = key_at(scope, leading, &at).cast(DType::I64);
            scope.store(entries, &at, key * SHORT_ROW + scope.int(&at));
        });
        let last = b.var(b.index(-1));
        b.range(0, scope.int(count), |rank| {
            let (before, (scope, rank)) = (b.get(last), scope.at(count, rank));
            let next =
                scope.reduce_in_vectors(Binary::Min, length, DType::I64, &|scope, at, least| {
                    let entry = scope.load(entries, &at);
                    entry.gt(before).select(least.min(entry), least)
                });
            b.set(last, next);
            scope.put(&[leading, &[rank]].concat(), next & (SHORT_ROW - 1));
        });
    });
    let work = summary.work * (length + 16).floor_div(4);
    Summary { schedule: "a row at a time, by repeated selection".into(), work, ..summary }
}

fn by_heap(scope: &Scope<'_>) -> Summary {
    let (b, kernel) = (scope.builder(), scope.kernel);
    let x = kernel.graph[kernel.group.root()].args[0];
    let length = kernel.graph.shape(x).pop().expect("the operator has an axis");
    let dtype = key_type(kernel.graph.dtype(x));
    let summary = each_row(scope, 256, |scope, leading, count| {
        let (heap, size) = (Heap::vacant(scope, dtype, count), scope.int(count));
        let staged = kernel.scratch(dtype, kernel.lanes());
        b.when(size.gt(0), || {
            scope.each_vector(&length, |scope, at| {
                let (keys, worst) = (key_at(scope, leading, &at), heap.get(b.index(0)));
                b.when(scope.any(keys.lt(worst.key)) | worst.position.eq(VACANT), || {
                    // Only a row whose keys keep improving is slow, and then this is reached often enough.
                    b.poll_every(1 << 16, scope.first() + (kernel.lanes() - 1));
                    b.store(staged, b.index(0), keys, None);
                    let lanes = (scope.int(&length) - scope.first()).min(kernel.lanes());
                    b.range(0, lanes, |lane| {
                        let key = b.load(staged, lane, 1, None);
                        let entry = Entry { key, position: scope.first() + lane };
                        let is_better = heap.get(b.index(0)).is_after(entry);
                        b.when(is_better, || heap.replace_root(entry, size));
                    });
                });
            });
        });
        // Heapsort: the worst moves to the end of a heap that shrinks.
        b.range(1, size, |round| {
            b.poll_every(1 << 16, round);
            let (worst, last) = (heap.get(b.index(0)), heap.get(size - round));
            heap.replace_root(last, size - round);
            heap.set(size - round, worst);
        });
        put_positions(scope, (leading, count), heap.positions, b.index(0));
    });
    let work = summary.work + &summary.tasks * length * 8;
    Summary { schedule: "a row at a time, with a heap".into(), work, ..summary }
}

#[derive(Clone, Copy)]
struct Entry<'k> {
    key: Val<'k>,
    position: Val<'k>,
}

impl<'k> Entry<'k> {
    fn is_after(self, other: Self) -> Val<'k> {
        self.key.gt(other.key) | self.key.eq(other.key) & self.position.gt(other.position)
    }

    fn select(flag: Val<'k>, then: Self, otherwise: Self) -> Self {
        Self {
            key: flag.select(then.key, otherwise.key),
            position: flag.select(then.position, otherwise.position),
        }
    }
}

struct Heap<'k> {
    keys: Buf,
    positions: Buf,
    /// How many levels lie below the root.
    levels: Val<'k>,
}

impl<'k> Heap<'k> {
    fn vacant(scope: &Scope<'k>, dtype: DType, count: &Dim) -> Self {
        let b = scope.builder();
        let [keys, positions] = [dtype, DType::I64].map(|it| scope.kernel.scratch(it, count));
        scope.each_vector(count, |scope, at| {
            scope.store(keys, &at, !b.zero(dtype));
            scope.store(positions, &at, b.index(VACANT));
        });
        // The exponent of a float is its logarithm.
        let levels = (scope.int(count).cast(DType::F64).bitcast(DType::I64) >> 52) - 1023;
        Self { keys, positions, levels }
    }

    fn get(&self, at: Val<'k>) -> Entry<'k> {
        let [key, position] =
            [self.keys, self.positions].map(|it| at.builder.load(it, at, 1, None));
        Entry { key, position }
    }

    fn set(&self, at: Val<'k>, entry: Entry<'k>) {
        at.builder.store(self.keys, at, entry.key, None);
        at.builder.store(self.positions, at, entry.position, None);
    }

    /// Drops the root of the first `size` places, and sifts `entry` down from there.
    fn replace_root(&self, entry: Entry<'k>, size: Val<'k>) {
        let b = size.builder;
        let hole = b.var(b.index(0));
        b.range(0, self.levels, |_| {
            let at = b.get(hole);
            // A child that does not exist is read at a place that does, and is not taken.
            let [left, right] = [1, 2].map(|child| (at * 2 + child).min(size - 1));
            let (first, second) = (self.get(left), self.get(right));
            let takes_right = second.is_after(first);
            let child = Entry::select(takes_right, second, first);
            let rises = (at * 2 + 1).lt(size) & child.is_after(entry);
            self.set(at, child);
            b.set(hole, rises.select(takes_right.select(right, left), at));
        });
        self.set(b.get(hole), entry);
    }
}
