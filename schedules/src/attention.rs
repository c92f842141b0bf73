//! The attention template. The score matrix is never stored.
//!
//! A task is a block of one head's queries. It meets the keys a block at a time, and keeps for each
//! query the greatest score so far, the sum of the weights and the weighted sum of the values.
//! When a later block raises the greatest score, the two sums are scaled down to match.

use anyshape_ir::graph::{Expr, NodeId, Op, TensorType};
use anyshape_ir::loops::{Buf, PANEL, TileShape, Val};
use anyshape_ir::{DType, Dim};

use crate::element::Formula;
use crate::kernel::Summary;
use crate::math;
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient, share, split};
use crate::tiles::{self, Operand, Product};

/// Queries that are scored together: whole register tiles, of 6 rows or of up to 14.
const GROUP: i64 = 12;

/// Groups in a task. Few enough to balance the threads on a single head.
const TASK_GROUPS: i64 = 8;

/// Keys in a block. A group's scores then take half of a 48 KB first-level cache.
const KEY_BLOCK: i64 = 512;

/// The distance between rows of scores. The extra line keeps them out of one cache set.
const SCORE_ROW: i64 = KEY_BLOCK + 16;

struct Attention<'a> {
    node: NodeId,
    score: &'a Expr,
    nan_to_zero: bool,
    /// The sizes in `[queries, depth] [depth, keys] [keys, width]`.
    queries: Dim,
    depth: Dim,
    keys: Dim,
    width: Dim,
    /// The width in whole panels.
    padded: Dim,
    query_rows: Buf,
    key_panels: Buf,
    value_panels: Buf,
    scores: Buf,
    /// For each query of the task: the greatest score, the sum of weights, and the weighted values.
    peaks: Buf,
    totals: Buf,
    sums: Buf,
}

pub fn attention(scope: &Scope<'_>) -> Summary {
    let (b, kernel, graph) = (scope.builder(), scope.kernel, scope.kernel.graph);
    let node = kernel.group.head();
    let Op::Attention { score, nan_to_zero } = &graph[node].op else {
        unreachable!("scheduled for attention only")
    };
    let mut batch = graph.shape(node);
    let [queries, width] = last_two(&mut batch);
    let [depth, keys] = last_two(&mut graph.shape(graph[node].args[1]));
    let (task_rows, padded) = (TASK_GROUPS * GROUP, width.ceil_div(PANEL) * PANEL);
    let scratch = |length: Dim| kernel.scratch(DType::F32, length);
    let attention = Attention {
        query_rows: scratch(&depth * task_rows),
        key_panels: scratch(keys.ceil_div(PANEL) * PANEL * &depth),
        value_panels: scratch(&padded * &keys),
        scores: scratch((GROUP * SCORE_ROW).into()),
        peaks: scratch(task_rows.into()),
        totals: scratch(task_rows.into()),
        sums: scratch(&padded * task_rows),
        node,
        score,
        nan_to_zero: *nan_to_zero,
        queries: queries.clone(),
        depth: depth.clone(),
        keys: keys.clone(),
        width: width.clone(),
        padded,
    };

    let (heads, blocks) = (batch.iter().product::<Dim>(), queries.ceil_div(task_rows));
    let packed_head = b.var(b.index(-1));
    b.tasks(|task| {
        let [head, block] = split(task, &[scope.int(&heads), scope.int(&blocks)])[..] else {
            return;
        };
        let (scope, leading) = scope.unravel(&batch, head);
        b.when(b.get(packed_head).ne(head), || {
            attention.pack_head(&scope, &leading);
            b.set(packed_head, head);
        });
        // Blocks are cut at whole groups, so that only the last has a short one.
        let groups = scope.int(&queries.ceil_div(GROUP));
        let edge = |n| (share(n, scope.int(&blocks), groups) * GROUP).min(scope.int(&queries));
        attention.task(&scope, &leading, [edge(block), edge(block + 1)]);
    });
    let work = &heads * (queries + 16) * keys * ((depth + width).floor_div(4) + 20);
    Summary { schedule: String::new(), tasks: heads * blocks, work }
}

fn last_two(shape: &mut Vec<Dim>) -> [Dim; 2] {
    let matrix = shape.split_off(shape.len() - 2);
    [matrix[0].clone(), matrix[1].clone()]
}

impl Attention<'_> {
    fn pack_head<'k>(&self, scope: &Scope<'k>, leading: &[Dim]) {
        let (zero, args) = (scope.builder().index(0), &scope.kernel.graph[self.node].args);
        for (node, into, rows, cols) in [
            (args[1], self.key_panels, &self.depth, &self.keys),
            (args[2], self.value_panels, &self.keys, &self.width),
        ] {
            let (rows, cols) = ([zero, scope.int(rows)], [zero, scope.int(cols)]);
            pack(
                scope,
                &Packing { node, leading, rows, cols, into, panel_stride: rows[1] * PANEL },
            );
        }
    }

    fn task<'k>(&self, scope: &Scope<'k>, leading: &[Dim], [first, end]: [Val<'k>; 2]) {
        let (b, cpu) = (scope.builder(), scope.kernel.target.cpu);
        let [depth, keys, padded] =
            [&self.depth, &self.keys, &self.padded].map(|dim| scope.int(dim));
        let (count, zero, one) = (end - first, b.index(0), b.index(1));
        // Gives the scope and the index, without its last axis, of the task's query number `row`.
        let query = |row: Val<'k>| {
            let (scope, at) = scope.at(&self.queries, first + row);
            (scope, [leading, &[at]].concat())
        };

        b.range(0, count, |row| {
            let (scope, index) = query(row);
            scope.each_vector(&self.depth, |scope, col| {
                let q = scope
                    .value(scope.kernel.graph[self.node].args[0], &[&index[..], &[col]].concat());
                b.store(
                    self.query_rows,
                    row * depth + scope.first(),
                    q.splat(scope.lanes()),
                    scope.mask,
                );
            });
            b.store(self.peaks, row, b.constant(f32::NEG_INFINITY), None);
            b.store(self.totals, row, b.zero(DType::F32), None);
        });

        // With no keys, one empty block still clears the sums.
        let key_blocks = scope.facts.simplify(&self.keys.ceil_div(KEY_BLOCK).max(1));
        b.range(0, scope.int(&key_blocks), |block| {
            let (start, later) = (block * KEY_BLOCK, block.gt(0));
            let length = (keys - start).min(KEY_BLOCK);
            b.range(0, quotient(count + (GROUP - 1), b.index(GROUP)), |group| {
                let top = group * GROUP;
                let rows = (count - top).min(GROUP);
                let scores = Operand { buf: self.scores, offset: zero, stride: b.index(SCORE_ROW) };
                let scoring = Product {
                    rows,
                    cols: length,
                    depth,
                    accumulate: b.constant(false),
                    a: Operand { buf: self.query_rows, offset: top * depth, stride: depth },
                    a_step: one,
                    b: Operand {
                        buf: self.key_panels,
                        offset: start * depth,
                        stride: depth * PANEL,
                    },
                    c: scores,
                };
                multiply_group(scope, tiles::shape_for(cpu, &self.keys), &self.keys, scoring);
                b.range(0, rows, |row| {
                    let (scope, index) = query(top + row);
                    self.weigh(&scope, &index, [row, top + row], [start, start + length], later);
                });
                let mixing = Product {
                    cols: scope.int(&self.width),
                    depth: length,
                    accumulate: later,
                    a: scores,
                    b: Operand {
                        buf: self.value_panels,
                        offset: start * PANEL,
                        stride: keys * PANEL,
                    },
                    c: Operand { buf: self.sums, offset: top * padded, stride: padded },
                    ..scoring
                };
                multiply_group(scope, tiles::shape_for(cpu, &self.width), &self.width, mixing);
            });
        });

        b.range(0, count, |row| {
            let (scope, index) = query(row);
            let total = b.load(self.totals, row, 1, None);
            let inverse = total.like(1.0) / total;
            // Without keys the result is an empty sum. With all of them masked it is 0 / 0.
            let is_zero = if self.nan_to_zero { !total.gt(0.0) } else { keys.eq(0) };
            scope.each_vector(&self.width, |scope, col| {
                let mean =
                    b.load(self.sums, row * padded + scope.first(), scope.lanes(), scope.mask)
                        * inverse;
                scope.finish(&[&index[..], &[col]].concat(), is_zero.select(mean.like(0.0), mean));
            });
        });
    }

    /// Turns one query's products with a block of keys into weights.
    /// The query is number `row` of its group and number `held` of its task.
    fn weigh<'k>(
        &self,
        scope: &Scope<'k>,
        index: &[Dim],
        [row, held]: [Val<'k>; 2],
        span: [Val<'k>; 2],
        later: Val<'k>,
    ) {
        let (b, graph, lanes) = (scope.builder(), scope.kernel.graph, scope.kernel.target.lanes);
        let types: Vec<TensorType> =
            graph[self.node].args.iter().map(|&arg| graph.ty(arg)).collect();
        let at = |scope: &Scope<'k>| row * SCORE_ROW - span[0] + scope.first();
        let (earlier, lowest) = (b.load(self.peaks, held, 1, None), b.constant(f32::NEG_INFINITY));

        // The peak may skip a NaN, which then spoils the total anyway.
        let peak = b.var(earlier.splat(lanes));
        scope.vectors(&self.keys, span, |scope, key| {
            let product = Some(b.load(self.scores, at(scope), lanes, scope.mask));
            let formula = Formula { node: self.node, product, types: &types };
            let score =
                scope.or_else(scope.eval(formula, self.score, &[index, &[key]].concat()).0, lowest);
            b.store(self.scores, at(scope), score, None);
            b.set(peak, b.get(peak).at_least(score));
        });
        let peak = b.get(peak).across_lanes(Val::at_least);
        // While every key so far is masked, the weights must be 0, not `exp(-inf + inf)`.
        let shift = peak.at_least(f64::from(f32::MIN));

        let total = b.var(b.zero(DType::F32).splat(lanes));
        let vectors = quotient(span[1] - span[0] + i64::from(lanes - 1), b.index(lanes.into()));
        b.range(0, vectors, |number| {
            let at = row * SCORE_ROW + number * i64::from(lanes);
            let weights = math::exp_nonpositive(b.load(self.scores, at, lanes, None) - shift);
            b.store(self.scores, at, weights, None);
            b.set(total, b.get(total) + weights);
        });
        let total = b.var(b.get(total).across_lanes(|x, y| x + y).lane(0));

        b.when(later, || {
            let decay = math::exp_nonpositive(earlier - shift.lane(0));
            b.set(total, b.load(self.totals, held, 1, None).fma(decay, b.get(total)));
            scope.each_vector(&self.width, |scope, _| {
                let at = held * scope.int(&self.padded) + scope.first();
                b.store(
                    self.sums,
                    at,
                    b.load(self.sums, at, lanes, scope.mask) * decay,
                    scope.mask,
                );
            });
        });
        b.store(self.peaks, held, peak.lane(0), None);
        b.store(self.totals, held, b.get(total), None);
    }
}

/// Multiplies the rows of a group, which may be more than one tile's.
fn multiply_group<'k>(scope: &Scope<'k>, shape: TileShape, all_cols: &Dim, product: Product<'k>) {
    let (b, height) = (scope.builder(), i64::from(shape.rows));
    let count = if height >= GROUP {
        b.index(1)
    } else {
        quotient(product.rows + (height - 1), b.index(height))
    };
    b.range(0, count, |tile| {
        let top = tile * height;
        let below = |x: Operand<'k>| Operand { offset: x.offset + top * x.stride, ..x };
        let rows = (product.rows - top).min(height);
        let part = Product { rows, a: below(product.a), c: below(product.c), ..product };
        tiles::multiply(scope, shape, all_cols, part, |_| None);
    });
}
