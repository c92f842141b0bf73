//! CPU attention for many queries. A task is a block of the queries that share one head of keys and
//! values. That head is packed into panels once for a run of tasks, and both matmuls use register
//! tiles.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val, Var};
use anyshape_program::PANEL;
use anyshape_targets::Word;

use super::masks::ScoreBounds;
use super::{Attention, KEY_BLOCK, Problem, Row, SCORE_ROW, VALUE_SCALE, word_for};
use crate::kernel::{Summary, block_count};
use crate::max_abs::MaxAbs;
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient, share, split};
use crate::tiles::{self, Operand, Product};
use crate::totals::Totals;

/// Queries that are scored together: whole register tiles, of 6 rows or of up to 14.
const GROUP: i64 = 12;

/// The most queries in a task.
pub const TASK_QUERIES: u16 = 96;

#[derive(Clone)]
struct Tiled<'g> {
    attention: Attention<'g>,
    /// How many neighbouring heads have the same keys and values.
    sharing: i64,
    key_panels: Buf,
    value_panels: Buf,
    scores: Buf,
    weights: Buf,
    /// For each group of queries in a task, the range of keys that it cannot skip.
    key_spans: Buf,
    /// Bounds on the score. `None` if no key is ever skipped.
    bounds: Option<ScoreBounds>,
    /// The packed head's products are at most this times a query's largest magnitude.
    /// It is NaN or infinite unless its keys and values are finite.
    key_bound: Var,
    products: Totals,
}

pub fn attention(scope: &Scope<'_>) -> Summary {
    let (b, kernel) = (scope.builder(), scope.kernel);
    let most_groups =
        (i64::from(kernel.target.blocks.map_or(TASK_QUERIES, |it| it.rows)) / GROUP).clamp(1, 64);
    let word = word_for(scope);
    let attention = Attention::new(scope, most_groups * GROUP, word.left());
    let panels = |rows: &Dim, cols: &Dim| {
        kernel.scratch(word.right(), cols.ceil_div(PANEL) * PANEL * rows.ceil_div(word.parts()))
    };
    let (key_panels, value_panels) =
        (panels(&attention.depth, &attention.keys), panels(&attention.keys, &attention.width));
    let scores = kernel.scratch(DType::F32, GROUP * SCORE_ROW);
    let tiled = Tiled {
        sharing: Attention::sharing(scope, i64::MAX),
        key_panels,
        value_panels,
        scores,
        weights: if word == Word::F32 {
            scores
        } else {
            kernel.scratch(word.left(), GROUP * SCORE_ROW)
        },
        key_spans: kernel.scratch(DType::I64, 2 * most_groups),
        bounds: ScoreBounds::of(attention.score),
        key_bound: b.var(b.zero(DType::F32)),
        products: Totals::new(scope, &attention.depth, GROUP * SCORE_ROW),
        attention,
    };
    let Problem { queries, depth, keys, width, .. } = &tiled.attention.problem;
    let shared = tiled.attention.shared_batch(tiled.sharing);
    let (heads, rows) = (shared.iter().product::<Dim>(), queries * tiled.sharing);
    let blocks = block_count(&rows.ceil_div(GROUP), most_groups, &heads);

    let packed_head = b.var(b.index(-1));
    b.tasks(|task| {
        let [head, block] = split(task, &[scope.int(&heads), kernel.size(&blocks)])[..] else {
            return;
        };
        let (scope, mut leading) = scope.unravel(&shared, head);
        leading.last_mut().into_iter().for_each(|head| *head = &*head * tiled.sharing);
        let mut own = tiled.clone();
        let scope = own.attention.problem.enter_item(&scope, &leading);
        // Blocks are cut at whole groups, so that only the last has a short one.
        let rows = scope.int(&own.attention.queries) * own.sharing;
        let groups = quotient(rows + (GROUP - 1), b.index(GROUP));
        let [first, end] =
            [block, block + 1].map(|n| (share(n, kernel.size(&blocks), groups) * GROUP).min(rows));
        b.when(first.lt(end), || {
            b.when(b.get(packed_head).ne(head), || {
                own.pack_head(&scope, &leading);
                b.set(packed_head, head);
            });
            own.task(&scope, &leading, [first, end]);
        });
    });
    let mut schedule = format!(
        "tiles{} over blocks of {KEY_BLOCK} keys",
        if word == Word::F32 { "" } else { " of bf16" }
    );
    schedule
        .extend((tiled.sharing > 1).then(|| format!(", packed once for {} heads", tiled.sharing)));
    schedule.extend(tiled.bounds.as_ref().map(|_| ", masked keys at the ends skipped"));
    let work = &heads * (rows + 16) * keys * ((depth + width).floor_div(4) + 20);
    Summary { schedule, tasks: heads * blocks, work }
}

impl Tiled<'_> {
    /// The number of 32-bit words that `rows` rows of a matrix take in a packed column.
    fn words<'k>(&self, scope: &Scope<'k>, rows: &Dim) -> Val<'k> {
        scope.int(&rows.ceil_div(self.attention.word.parts()))
    }

    fn pack_head<'k>(&self, scope: &Scope<'k>, leading: &[Dim]) {
        let (b, Problem { operands, depth, keys, width, .. }) =
            (scope.builder(), &self.attention.problem);
        let (leading, first) = self.attention.keys_at(leading);
        let leading = &scope.facts.simplify_all(&leading);
        let maxima = [
            (operands[1], self.key_panels, [Dim::ZERO, first.clone()], depth, keys, None),
            (operands[2], self.value_panels, [first, Dim::ZERO], keys, width, Some(VALUE_SCALE)),
        ]
        .map(|(node, into, origin, rows, cols, scale)| {
            let window = Some([origin, [rows.clone(), cols.clone()]]);
            let (panel_stride, max) =
                (self.words(scope, rows) * PANEL, self.bounds.as_ref().map(|_| MaxAbs::new(scope)));
            let map = &|vector: Val<'k>| {
                max.inspect(|max| max.add(scope, vector));
                scale.map_or(vector, |scale| vector * scale)
            };
            let [rows, cols] = [rows, cols].map(|extent| [b.index(0), scope.int(extent)]);
            let word = self.attention.word;
            pack(
                scope,
                &Packing { node, leading, window, rows, cols, into, word, panel_stride, map },
            );
            max
        });
        if let [Some(of_keys), Some(of_values)] = maxima {
            // Twice the terms leaves room for their rounding.
            let terms = (scope.int(depth) * 2).cast(DType::F32);
            b.set(self.key_bound, of_keys.value() * terms + of_values.value() * 0.0);
        }
    }

    /// The [indices](Problem::query_at) of query number `row` of the heads that share keys. The heads of one position are
    /// adjacent, so that the rows of a group have nearly the same mask.
    fn query<'k>(
        &self,
        scope: &Scope<'k>,
        leading: &[Dim],
        row: Val<'k>,
    ) -> (Scope<'k>, [Vec<Dim>; 2]) {
        let (scope, at) =
            scope.unravel(&[self.attention.queries.clone(), self.sharing.into()], row);
        let mut index = leading.to_vec();
        if let Some(head) = index.last_mut() {
            *head = scope.facts.simplify(&(&*head + &at[1]));
        }
        self.attention.query_at(scope, &index, &at[0])
    }

    /// Loads one group of a task's `count` queries, which begin at `first`, and records which
    /// keys the group needs.
    fn start_group<'k>(
        &self,
        scope: &Scope<'k>,
        leading: &[Dim],
        first: Val<'k>,
        group: Val<'k>,
        count: Val<'k>,
    ) {
        let (b, attention) = (scope.builder(), &self.attention);
        let (top, bottom) = (group * GROUP, (group * GROUP + GROUP).min(count));
        let skipping = self.bounds.as_ref().map(|bounds| (bounds, MaxAbs::new(scope)));
        b.range(top, bottom, |held| {
            let (scope, [index, _]) = self.query(scope, leading, first + held);
            attention.start(&scope, &index, held, |scope, query| {
                skipping.inspect(|(_, max)| max.add(scope, query));
            });
        });
        let keys = scope.int(&attention.keys);
        let span = skipping.map_or([b.index(0), keys], |(bounds, max)| {
            let (bound, span) =
                (max.value() * b.get(self.key_bound), [b.var(keys), b.var(b.index(0))]);
            b.range(top, bottom, |back| {
                // The last query of a group is the likeliest to need every key.
                b.when(b.get(span[0]).gt(0) | b.get(span[1]).lt(keys), || {
                    let (scope, [_, index]) =
                        self.query(scope, leading, first + (bottom - 1 - (back - top)));
                    bounds.widen(&scope, attention, &index, bound, span);
                });
            });
            span.map(|end| b.get(end))
        });
        (0..).zip(span).for_each(|(end, key)| b.store(self.key_spans, group * 2 + end, key, None));
    }

    /// The range of keys that a group visits.
    fn key_span<'k>(&self, group: Val<'k>) -> [Val<'k>; 2] {
        [0, 1].map(|end| group.builder.load(self.key_spans, group * 2 + end, 1, None))
    }

    /// `leading` is the index of the first of the sharing heads.
    fn task<'k>(&self, scope: &Scope<'k>, leading: &[Dim], [first, end]: [Val<'k>; 2]) {
        let (b, cpu, attention) = (scope.builder(), scope.kernel.target.cpu(), &self.attention);
        let [depth, padded] = [&attention.depth, &attention.padded].map(|dim| scope.int(dim));
        let [depth_words, key_words] =
            [&attention.depth, &attention.keys].map(|dim| self.words(scope, dim));
        let (count, zero, one) = (end - first, b.index(0), b.index(1));
        let groups = quotient(count + (GROUP - 1), b.index(GROUP));
        b.range(0, groups, |group| {
            self.start_group(scope, leading, first, group, count);
        });

        b.range(0, attention.key_blocks(scope), |block| {
            let parts = attention.word.parts();
            b.range(0, groups, |group| {
                let (top, [low, high]) = (group * GROUP, self.key_span(group));
                let start = low.max(block * KEY_BLOCK);
                let (length, visited) = (
                    high.min((block + 1) * KEY_BLOCK) - start,
                    block - quotient(low, b.index(KEY_BLOCK)),
                );
                let scores = Operand { buf: self.scores, offset: zero, stride: b.index(SCORE_ROW) };
                let scoring = Product {
                    rows: (count - top).min(GROUP),
                    cols: length,
                    depth,
                    accumulate: b.constant(false),
                    a: Operand { buf: attention.query_rows, offset: top * depth, stride: depth },
                    a_step: one,
                    b: Operand {
                        buf: self.key_panels,
                        offset: start * depth_words,
                        stride: depth_words * PANEL,
                    },
                    c: scores,
                    ahead: None,
                };
                let mixing = Product {
                    cols: scope.int(&attention.width),
                    depth: length,
                    a: Operand { buf: self.weights, ..scores },
                    b: Operand {
                        buf: self.value_panels,
                        offset: start * (PANEL / parts),
                        stride: key_words * PANEL,
                    },
                    c: Operand { buf: attention.sums, offset: top * padded, stride: padded },
                    ..scoring
                };
                b.when(length.gt(0) | visited.eq(0), || {
                    let shape = [scoring.rows, length];
                    self.products.each_block(scope, scores, shape, |[from, to]| {
                        let part = Product {
                            depth: to - from,
                            a: Operand { offset: scoring.a.offset + from, ..scoring.a },
                            b: Operand {
                                offset: scoring.b.offset + from * (PANEL / parts),
                                ..scoring.b
                            },
                            ..scoring
                        };
                        part.multiply(
                            scope,
                            tiles::shape_for(cpu, &attention.keys),
                            &attention.keys,
                        );
                    });
                    b.range(0, scoring.rows, |row| {
                        let ((scope, [_, index]), keys) = (
                            self.query(scope, leading, first + (top + row)),
                            [start, start + length],
                        );
                        let row = Row {
                            index: &index,
                            held: top + row,
                            scores: self.scores,
                            weights: self.weights,
                            start: row * SCORE_ROW,
                            keys,
                            visited,
                        };
                        attention.softmax_step(&scope, &row);
                    });
                    mixing.multiply(
                        scope,
                        tiles::shape_for(cpu, &attention.width),
                        &attention.width,
                    );
                });
            });
        });

        b.range(0, count, |held| {
            let (scope, [index, _]) = self.query(scope, leading, first + held);
            let [low, high] = self.key_span(quotient(held, b.index(GROUP)));
            let blocks = [low, high + (KEY_BLOCK - 1)].map(|key| quotient(key, b.index(KEY_BLOCK)));
            attention.finish(&scope, &index, held, blocks[1] - blocks[0]);
        });
    }
}
