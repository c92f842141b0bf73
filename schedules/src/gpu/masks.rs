//! Finds the tiles of keys at either end that are masked for all of a block's queries.
//!
//! As on a CPU, nothing is assumed of the mask or the data. A first phase bounds each tile of keys
//! and values. A block then evaluates [bounds on the scores](ScoreBounds), which takes no product.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val};

use super::Team;
use crate::attention::{MASKED, Problem, ScoreBounds};
use crate::scope::{Scope, quotient, split};

/// The queries whose masks a thread reads together, so that the loads overlap.
const AT_ONCE: i64 = 8;

pub struct Skipping<'a> {
    bounds: &'a ScoreBounds,
    /// The queries and the keys in a tile.
    shape: [i64; 2],
    /// The tiles of keys in a head, with any padding.
    tiles: Dim,
    /// For each tile of each head, a number that bounds its products when it is multiplied by a
    /// query's largest magnitude. It is NaN or infinite unless the keys and values are finite.
    key_bounds: Buf,
}

impl<'a> Skipping<'a> {
    pub fn new(
        scope: &Scope<'_>,
        problem: &Problem<'_>,
        bounds: &'a ScoreBounds,
        shape: [i64; 2],
    ) -> Self {
        let tiles = problem.keys.ceil_div(shape[1]);
        let count = problem.batch.iter().product::<Dim>() * &tiles;
        Self { bounds, shape, tiles, key_bounds: scope.kernel.scratch(DType::F32, count) }
    }

    /// The first phase, with a block for each tile of keys. Returns the number of blocks.
    pub fn bound_keys<'k>(&self, scope: &Scope<'k>, problem: &Problem<'_>, task: Val<'k>) -> Dim {
        let (b, keys, mut problem) = (scope.builder(), self.shape[1], problem.clone());
        let counts = [problem.batch.iter().product(), self.tiles.clone()];
        let place = split(task, &counts.each_ref().map(|n| scope.int(n)));
        let (scope, batch) = scope.unravel(&problem.batch, place[0]);
        let scope = problem.enter_item(&scope, &batch);
        let ((leading, start), first) = (problem.keys_at(&batch), place[1] * keys);
        let [of_keys, of_values] =
            [(1, &problem.depth), (2, &problem.width)].map(|(operand, size)| {
                largest(&scope, (&problem.keys, first, keys), size, |scope, key, col| {
                    let at = if operand == 1 { [col, &start + key] } else { [&start + key, col] };
                    scope.value(problem.operands[operand], &[&leading[..], &at].concat())
                })
            });
        // Twice the terms leaves room for their rounding.
        let terms = (scope.int(&problem.depth) * 2).cast(DType::F32);
        b.store(self.key_bounds, task, of_keys * terms + of_values * 0.0, Some(b.thread().eq(0)));
        counts.iter().product()
    }

    /// The tiles outside which the queries from `top` on have only masked keys: the first, and how
    /// many. `batch` is the index of `head`. The whole block must get here.
    pub fn span<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem<'_>,
        (head, batch): (Val<'k>, &[Dim]),
        top: Val<'k>,
    ) -> [Val<'k>; 2] {
        let (b, [queries, keys]) = (scope.builder(), self.shape);
        let (leading, start) = problem.queries_at(batch);
        let of_queries =
            largest(scope, (&problem.queries, top, queries), &problem.depth, |scope, row, col| {
                scope.value(problem.operands[0], &[&leading[..], &[&start + row, col]].concat())
            });
        // A thread has one key of a tile, and some of the queries. Past the last, it repeats that.
        let (thread, apart) = (b.thread(), b.threads() / keys);
        let is_needed = |tile: Val<'k>| {
            let bound =
                of_queries * b.load(self.key_bounds, head * scope.int(&self.tiles) + tile, 1, None);
            let key = (tile * keys + (thread & (keys - 1))).min(scope.int(&problem.keys) - 1);
            let (scope, key) = problem.key_at(scope, key);
            let is_masked = |all, n: Val<'k>| {
                let row = top + quotient(thread, b.index(keys)) + n * apart;
                let (scope, row) =
                    scope.at(&problem.queries, row.min(scope.int(&problem.queries) - 1));
                let (scope, [_, query]) = problem.query_at(scope, batch, &row);
                let [x, y] =
                    self.bounds.at(&scope, problem, &[query, vec![key.clone()]].concat(), bound);
                x.le(MASKED) & y.le(MASKED) & all
            };
            let (all, at_once) = (b.var(bound.lt(f64::INFINITY)), AT_ONCE.min(queries / apart));
            b.range(0, queries / apart / at_once, |turn| {
                b.set(all, (0..at_once).map(|n| turn * at_once + n).fold(b.get(all), is_masked));
            });
            !b.get(all)
        };
        // Each thread counts the tiles that it does not need, from one end and then from the other.
        let (count, block) =
            (scope.int(&problem.keys.ceil_div(keys)), Team::new(scope, b.threads()));
        let masked_run = |most: Val<'k>, tile: &dyn Fn(Val<'k>) -> Val<'k>| {
            let run = b.var(b.index(0));
            b.range(0, most, |n| {
                b.when(b.get(run).eq(n), || b.set(run, is_needed(tile(n)).select(n, n + 1)));
            });
            block.combine(scope, b.get(run).cast(DType::I32), Val::min).cast(DType::I64)
        };
        let end = count - masked_run(count, &|n| count - 1 - n);
        let first = masked_run(end, &|n| n);
        [first, end - first]
    }
}

/// The largest magnitude in up to `most` rows of a matrix, from `first` on, or NaN if they have one.
/// The whole block must get here.
fn largest<'k>(
    scope: &Scope<'k>,
    (rows, first, most): (&Dim, Val<'k>, i64),
    cols: &Dim,
    element: impl Fn(&Scope<'k>, Dim, Dim) -> Val<'k>,
) -> Val<'k> {
    let (b, width) = (scope.builder(), scope.int(cols));
    let (block, count) =
        (Team::new(scope, b.threads()), (scope.int(rows) - first).max(0).min(most));
    // As integers, magnitudes keep their order, and NaN is above infinity.
    let bits = b.var(b.zero(DType::I32));
    block.each(count * width, |position| {
        let row = quotient(position, width);
        let (scope, row_index) = scope.at(rows, first + row);
        let (scope, col) = scope.at(cols, position - row * width);
        let magnitude = element(&scope, row_index, col).bitcast(DType::I32) & i64::from(i32::MAX);
        b.set(bits, b.get(bits).max(magnitude));
    });
    block.combine(scope, b.get(bits), Val::max).bitcast(DType::F32)
}
