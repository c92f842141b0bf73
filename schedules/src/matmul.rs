//! The matmul template.
//!
//! A task is a block of rows times a strip of columns. The strip of the right operand stays in the
//! second-level cache while register tiles walk down the rows, and meanwhile the next strip is
//! prefetched. The left operand is read where it lies. Each tile's sums go straight through the
//! epilogue.

use anyshape_ir::dim::unflatten;
use anyshape_ir::graph::{NodeId, Op, Strides};
use anyshape_ir::loops::{Nest, PANEL, TileShape, Val};
use anyshape_ir::program::Variant;
use anyshape_ir::{DType, Dim, Index};

use crate::kernel::{Job, Summary};
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient, share, split};
use crate::tiles::{self, Operand, Product};

/// The most of the inner axis in one pass: a strip and its successor fill 400 KB of a 1 MB cache.
const DEPTH_BLOCK: i64 = 768;

/// Rows in a task. A strip of weights then takes ten times as long to use as to fetch from memory.
const ROW_BLOCK: i64 = 96;

/// The same where the task packs its strip first, which more rows pay for.
const PACKING_ROW_BLOCK: i64 = 256;

/// With one tile of rows, weights are read once and are fetched this many elements ahead.
const STREAM_AHEAD: i64 = 2048;

#[derive(Clone, Copy)]
struct Blocking {
    shape: TileShape,
    /// Columns in a strip.
    width: i64,
    /// Whether all the rows fit one tile.
    streams: bool,
}

/// The product as `batch` matrices of `rows` rows, where the rows may span several axes.
struct Problem {
    right: NodeId,
    packed: bool,
    batch: Vec<Dim>,
    row_axes: Vec<Dim>,
    rows: Dim,
    cols: Dim,
    depth: Dim,
    /// Of the left operand. Its indices are the batch's.
    strides: Strides,
}

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let (problem, cpu) = (Problem::new(job), job.target.cpu);
    let shape = tiles::shape_for(cpu, &problem.cols);
    let width = if problem.cols.as_const().is_some_and(|n| n <= PANEL) { PANEL } else { 2 * PANEL };
    let general =
        || job.write(|scope| problem.write(scope, Blocking { shape, width, streams: false }));
    let Some(shape) = tiles::panel_shape(cpu).filter(|_| problem.packed) else {
        return vec![general()];
    };

    let few = job.graph.facts().simplify_cond(&problem.rows.le(i64::from(shape.rows)));
    let mut variants = Vec::new();
    if few.as_const() != Some(false) {
        let (nest, variant) = job
            .write(|scope| problem.write(scope, Blocking { shape, width: PANEL, streams: true }));
        variants.push((nest, Variant { when: few.clone(), ..variant }));
    }
    variants.extend((few.as_const() != Some(true)).then(general));
    variants
}

impl Problem {
    fn new(job: Job<'_>) -> Self {
        let (graph, node) = (job.graph, &job.graph[job.group.head()]);
        let (left, right) = (node.args[0], node.args[1]);
        let packed = matches!(node.op, Op::PackedMatMul { .. });
        let mut leading = graph.shape(job.group.head());
        let cols = leading.pop().expect("a matrix has columns");
        let depth = graph.shape(left).pop().expect("a matrix has columns");
        // Where one right operand serves the whole batch, the batch is just more rows.
        let last = leading.len() - 1;
        let first = if packed || graph.rank(right) == 2 { 0 } else { last };
        let (axis, strides) = (first..=last)
            .find_map(|axis| {
                let mut facts = graph.facts().clone();
                let batch = facts.indices(&leading[..axis]);
                let spanned: [Index; 2] =
                    [facts.index(&leading[axis..].iter().product()), facts.index(&depth)];
                let index = [
                    batch,
                    unflatten(&spanned[0].into(), &leading[axis..]),
                    vec![spanned[1].into()],
                ];
                let mut sources =
                    graph.strides(&facts, left, facts.simplify_all(&index.concat()), spanned);
                Some((axis, sources.find(|strides| job.group.inputs.contains(&strides.base))?))
            })
            .expect("fusion stores a left operand that has no strides");
        let row_axes = leading.split_off(axis);
        let rows = row_axes.iter().product();
        Self { right, packed, batch: leading, row_axes, rows, cols, depth, strides }
    }

    fn write(&self, scope: &Scope<'_>, blocking: Blocking) -> Summary {
        let (b, kernel, Blocking { shape, width, streams }) =
            (scope.builder(), scope.kernel, blocking);
        let simple = |dim: Dim| scope.facts.simplify(&dim);
        let tile_rows = i64::from(shape.rows);
        let block_tiles = if self.packed { ROW_BLOCK } else { PACKING_ROW_BLOCK } / tile_rows;
        let tiles = if streams { Dim::ONE } else { self.rows.ceil_div(tile_rows) };
        let (blocks, strips) = (simple(tiles.ceil_div(block_tiles)), self.cols.ceil_div(width));
        let batches: Dim = self.batch.iter().product();
        // Passes over the inner axis are about equal, and whole vectors long for the packing.
        let passes =
            if streams { Dim::ONE } else { simple(self.depth.ceil_div(DEPTH_BLOCK).max(1)) };
        let step = simple(self.depth.ceil_div(&passes).ceil_div(16) * 16);

        let held_rows = if passes == 1 { tile_rows } else { block_tiles * tile_rows };
        let sums = kernel.scratch(DType::F32, held_rows * width);
        let strip = (!self.packed).then(|| kernel.scratch(DType::F32, &step * width));
        let [rows, cols, depth, step] =
            [&self.rows, &self.cols, &self.depth, &step].map(|dim| scope.int(dim));
        let row_of = |tile| share(tile, scope.int(&tiles), rows);

        b.tasks(|task| {
            let counts = [&batches, &blocks, &strips].map(|count| scope.int(count));
            let [matrix, block, number] = split(task, &counts)[..] else { return };
            let (scope, batch) = scope.unravel(&self.batch, matrix);
            let [first_tile, end_tile] =
                [block, block + 1].map(|n| share(n, counts[1], scope.int(&tiles)));
            let left = number * width;
            let whole = scope.facts.proves(&self.cols.modulo(width).equals(0));
            let count = if whole { b.index(width) } else { (cols - left).min(width) };

            b.range(0, scope.int(&passes), |pass| {
                let top = (pass * step).min(depth);
                let length = (depth - top).min(step);
                let is_last = pass.eq(scope.int(&passes) - 1);
                let right = match strip {
                    Some(into) => {
                        let leading = &batch[..kernel.graph.rank(self.right) - 2];
                        let (rows, cols) = ([top, top + length], [left, left + count]);
                        let panel_stride = step * PANEL;
                        pack(
                            &scope,
                            &Packing { node: self.right, leading, rows, cols, into, panel_stride },
                        );
                        Operand { buf: into, offset: b.index(0), stride: panel_stride }
                    }
                    None => {
                        let buf = kernel.input(self.right).expect("packed weights are stored");
                        Operand { buf, offset: left * depth + top * PANEL, stride: depth * PANEL }
                    }
                };
                // After the last strip comes the first again, for the next block of rows.
                let next_strip = (number + 1).lt(counts[2]).select((left + width) * depth, 0);
                let next = is_last.select(next_strip, right.offset + length * PANEL);

                b.range(first_tile, end_tile, |tile| {
                    let (row, end_row) = (row_of(tile), row_of(tile + 1));
                    let held = if passes == 1 {
                        b.index(0)
                    } else {
                        (tile - first_tile) * (tile_rows * width)
                    };
                    let product = Product {
                        rows: end_row - row,
                        cols: count,
                        depth: length,
                        accumulate: pass.gt(0),
                        a: self.left_operand(&scope, row, top),
                        a_step: scope.int(&self.strides.col_step),
                        b: right,
                        c: Operand { buf: sums, offset: held, stride: b.index(width) },
                    };
                    tiles::multiply(&scope, shape, &self.cols, product, |col| {
                        match (self.packed, streams) {
                            (false, _) => None,
                            (true, true) => Some(Operand {
                                offset: right.offset + STREAM_AHEAD,
                                stride: b.index(PANEL),
                                ..right
                            }),
                            (true, false) => {
                                let turn = [tile - first_tile, end_tile - first_tile];
                                Some(prefetch_share(
                                    Operand { offset: next, ..right },
                                    shape,
                                    col,
                                    turn,
                                    length,
                                ))
                            }
                        }
                    });
                    b.when(is_last, || {
                        b.range(row, end_row, |at| {
                            let (scope, flat) = scope.at(&self.rows, at);
                            let leading =
                                [batch.clone(), unflatten(&flat, &self.row_axes)].concat();
                            let start = held + (at - row) * width - left;
                            scope.vectors(&self.cols, [left, left + count], |scope, col| {
                                let sum =
                                    b.load(sums, start + scope.first(), scope.lanes(), scope.mask);
                                scope.finish(&[&leading[..], &[col]].concat(), sum);
                            });
                        });
                    });
                });
            });
        });
        // A weight costs about as much to fetch as to use on 16 rows, and a tile does four
        // multiplies in the time of one plain operation.
        let work = (&batches * (&self.rows + 16) * &self.cols * (&self.depth + 4)).floor_div(4);
        Summary { schedule: format!("{shape} tiles"), tasks: batches * blocks * strips, work }
    }

    fn left_operand<'k>(&self, scope: &Scope<'k>, row: Val<'k>, top: Val<'k>) -> Operand<'k> {
        let Strides { base, offset, row_step, col_step } = &self.strides;
        let (buf, stride) =
            (scope.kernel.input(*base).expect("found among the inputs"), scope.int(row_step));
        Operand {
            buf,
            offset: scope.int(offset) + top * scope.int(col_step) + row * stride,
            stride,
        }
    }
}

/// The part of the `next` strip that the tile at `col` fetches, in turn number `turn` of `turns`.
/// Spread like this, the fetches never outrun the memory.
fn prefetch_share<'k>(
    next: Operand<'k>,
    shape: TileShape,
    col: Val<'k>,
    [turn, turns]: [Val<'k>; 2],
    depth: Val<'k>,
) -> Operand<'k> {
    let b = col.builder;
    let per_panel = (PANEL / i64::from(shape.cols)).max(1);
    let within = quotient(col & (PANEL - 1), b.index(shape.cols.into()));
    let (turn, turns) = (turn * per_panel + within, turns * per_panel);
    let stride = quotient(turns + (PANEL - 1), turns);
    let panel = quotient(col, b.index(PANEL)) * next.stride;
    Operand { offset: next.offset + panel + quotient(turn * depth * PANEL, turns), stride, ..next }
}
