//! The CPU matmul for `f64` and for wide integers, which the back ends have no register tile for.
//! Its tile is written in the loop IR. Each sum takes its terms in order.

use anyshape_core::Dim;
use anyshape_core::dim::unflatten;
use anyshape_loops::{Buf, Val};

use super::Problem;
use crate::kernel::{Summary, block_count};
use crate::scope::{Scope, share, split};

/// Rows in a register tile. Its sums take three quarters of the registers.
const TILE_ROWS: i64 = 6;

/// The most register tiles in a task, which share one packed strip.
const TILES: i64 = 32;

/// The rows of a packed strip. It takes at most 64 KB.
const DEPTH: i64 = 256;

/// The part of a product that one pass covers.
struct Pass<'a, 'k> {
    batch: &'a [Dim],
    /// The range of the inner axis.
    terms: [Val<'k>; 2],
    strip: Buf,
    sums: Buf,
    /// Vectors in a row of the strip and of the sums.
    vectors: i64,
}

pub fn write(scope: &Scope<'_>, problem: &Problem) -> Summary {
    let (b, kernel, head) = (scope.builder(), scope.kernel, scope.kernel.group.head());
    let (dtype, lanes) = (kernel.graph.dtype(head), kernel.lanes());
    // A vector has `lanes` elements of any type, so one of 64 bits takes two registers.
    let vectors = if lanes == 16 { 16 } else { 8 } / dtype.size() as i64;
    let width = vectors * lanes;
    let [strip, sums] = [DEPTH, TILES * TILE_ROWS].map(|rows| kernel.scratch(dtype, rows * width));
    let (batches, strips) = (problem.batch.iter().product::<Dim>(), problem.cols.ceil_div(width));
    let tiles = problem.rows.ceil_div(TILE_ROWS);
    let blocks = block_count(&tiles, TILES, &(&batches * &strips));
    let [rows, cols, depth] =
        [&problem.rows, &problem.cols, &problem.depth].map(|it| scope.int(it));

    b.tasks(|task| {
        let counts = [&batches, &blocks, &strips].map(|count| kernel.size(count));
        let [matrix, block, number] = split(task, &counts)[..] else { return };
        let (scope, batch) = scope.unravel(&problem.batch, matrix);
        let [first, end] = [block, block + 1].map(|n| share(n, counts[1], scope.int(&tiles)));
        let span = [number * width, (number * width + width).min(cols)];
        let zeros = b.zero(dtype).splat(kernel.target.lanes);
        let clear = |buf, rows: Val<'_>| {
            b.range(0, rows * vectors, |vector| b.store(buf, vector * lanes, zeros, None));
        };
        clear(sums, (end - first) * TILE_ROWS);
        // Columns past the last would hold leftover bits, which could be subnormal and slow.
        b.when((span[1] - span[0]).lt(width), || clear(strip, depth.min(DEPTH)));
        b.range(0, scope.int(&problem.depth.ceil_div(DEPTH)), |number| {
            let terms = [number * DEPTH, (number * DEPTH + DEPTH).min(depth)];
            let pass = Pass { batch: &batch, terms, strip, sums, vectors };
            pass.pack(&scope, problem, span);
            b.range(first, end, |tile| {
                pass.multiply(&scope, problem, tile * TILE_ROWS, (tile - first) * TILE_ROWS);
            });
        });
        let own = [first * TILE_ROWS, (end * TILE_ROWS).min(rows)];
        problem.finish(&scope, &batch, own, span, (sums, b.index(0), width));
    });
    Summary {
        schedule: format!("{TILE_ROWS}x{width} tiles of {dtype}"),
        work: (&batches * (&problem.rows + 16) * &problem.cols * (&problem.depth + 4)).floor_div(2),
        tasks: batches * blocks * strips,
    }
}

impl<'k> Pass<'_, 'k> {
    fn pack(&self, scope: &Scope<'k>, problem: &Problem, span: [Val<'k>; 2]) {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let right = kernel.graph[kernel.group.head()].args[1];
        b.range(self.terms[0], self.terms[1], |term| {
            let (scope, k) = scope.at(&problem.depth, term);
            let start = (term - self.terms[0]) * (self.vectors * kernel.lanes()) - span[0];
            scope.vectors(&problem.cols, span, |scope, col| {
                let value = scope.value(right, &[self.batch, &[k.clone(), col]].concat());
                b.store(self.strip, start + scope.first(), value.splat(scope.lanes()), scope.mask);
            });
        });
    }

    /// Adds to the sums from row `held` on the products of the rows from `top` on.
    fn multiply(&self, scope: &Scope<'k>, problem: &Problem, top: Val<'k>, held: Val<'k>) {
        let (b, kernel) = (scope.builder(), scope.kernel);
        let (left, lanes) = (kernel.graph[kernel.group.head()].args[0], kernel.target.lanes);
        let offsets = |row: Val<'k>| {
            (0..self.vectors).map(move |vector| (row * self.vectors + vector) * kernel.lanes())
        };
        let places: Vec<_> = (0..TILE_ROWS).flat_map(|row| offsets(held + row)).collect();
        let sums: Vec<_> =
            places.iter().map(|&at| b.var(b.load(self.sums, at, lanes, None))).collect();
        b.range(self.terms[0], self.terms[1], |term| {
            let weights =
                offsets(term - self.terms[0]).map(|at| b.load(self.strip, at, lanes, None));
            let weights: Vec<_> = weights.collect();
            for (row, sums) in (0..).zip(sums.chunks(weights.len())) {
                // A tile that overhangs the matrix repeats its last row.
                let row = (top + row).min(scope.int(&problem.rows) - 1);
                let (scope, flat) = scope.at(&problem.rows, row);
                let (scope, k) = scope.at(&problem.depth, term);
                let index = [self.batch, &unflatten(&flat, &problem.row_axes), &[k]].concat();
                let factor = scope.value(left, &index);
                for (&sum, weight) in sums.iter().zip(&weights) {
                    b.set(sum, weight.fma(factor, b.get(sum)));
                }
            }
        });
        places.into_iter().zip(sums).for_each(|(at, sum)| b.store(self.sums, at, b.get(sum), None));
    }
}
