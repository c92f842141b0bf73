//! CPU attention for many queries. A task is a block of the queries that share one head of keys and
//! values. That head is packed into panels once for a run of tasks, and both matmuls use register
//! tiles.

use anyshape_core::{DType, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Buf, Val, Var};
use anyshape_program::PANEL;
use anyshape_targets::Word;

use super::int16::{LEAST_KEYS, Rounded};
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
    /// `None` unless the products may be in int16.
    rounded: Option<Rounded>,
}

/// One group of queries at one block of keys.
struct Visit<'a, 'k> {
    /// The index of the first of the sharing heads.
    leading: &'a [Dim],
    /// The task's first query, and the group's first among those of the task.
    first: Val<'k>,
    top: Val<'k>,
    rows: Val<'k>,
    keys: [Val<'k>; 2],
    /// How many blocks the group has visited before.
    visited: Val<'k>,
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
        rounded: matches!(kernel.graph[attention.node].op, Op::Attention { int16: true, .. })
            .then(|| Rounded::new(scope, &attention, most_groups * GROUP, GROUP)),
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
    schedule
        .extend(tiled.rounded.as_ref().map(|_| format!(", in int16 from {LEAST_KEYS} keys on")));
    schedule.extend(tiled.bounds.as_ref().map(|_| ", masked keys at the ends skipped"));
    let work = &heads * (rows + 16) * keys * ((depth + width).floor_div(4) + 20);
    Summary { schedule, tasks: heads * blocks, work }
}

impl Tiled<'_> {
    /// The number of 32-bit words that `rows` rows of a matrix take in a packed column.
    fn words<'k>(&self, scope: &Scope<'k>, rows: &Dim) -> Val<'k> {
        scope.int(&rows.ceil_div(self.attention.word.parts()))
    }

    /// Emits `work` for the items that are multiplied in int16.
    fn when_rounding(&self, scope: &Scope<'_>, work: impl FnOnce(&Rounded)) {
        if let Some(rounded) = &self.rounded {
            scope.builder().when(scope.int(&self.attention.keys).ge(LEAST_KEYS), || work(rounded));
        }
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
        self.when_rounding(scope, |rounded| {
            rounded.round_keys(scope, &self.attention, self.key_panels);
            rounded.round_values(scope, &self.attention, self.value_panels);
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

    /// Scores a group against a block of keys, and sums that block's weighted values.
    fn visit<'k>(&self, scope: &Scope<'k>, visit: &Visit<'_, 'k>, rounded: Option<&Rounded>) {
        let &Visit { leading, first, top, rows, keys, visited } = visit;
        let (b, cpu, attention) = (scope.builder(), scope.kernel.target.cpu(), &self.attention);
        let [depth, padded] = [&attention.depth, &attention.padded].map(|dim| scope.int(dim));
        let (parts, query_row, first_sum) = match rounded {
            Some(rounded) => (2, b.index(rounded.query_row), b.index(0)),
            None => (attention.word.parts(), depth, top * padded),
        };
        let [queries, key_panels, products, weights, value_panels, sums] = match rounded {
            Some(it) => {
                [it.queries, it.key_panels, it.products, it.weights, it.value_panels, it.sums]
            }
            None => [
                attention.query_rows,
                self.key_panels,
                self.scores,
                self.weights,
                self.value_panels,
                attention.sums,
            ],
        };
        let [depth_words, key_words] =
            [&attention.depth, &attention.keys].map(|dim| scope.int(&dim.ceil_div(parts)));
        let (start, length) = (keys[0], keys[1] - keys[0]);
        let products = Operand { buf: products, offset: b.index(0), stride: b.index(SCORE_ROW) };
        let scoring = |[from, to]: [Val<'k>; 2]| Product {
            rows,
            cols: length,
            depth: to - from,
            accumulate: b.constant(false),
            a: Operand { buf: queries, offset: top * query_row + from, stride: query_row },
            a_step: b.index(1),
            b: Operand {
                buf: key_panels,
                offset: start * depth_words + from * (PANEL / parts),
                stride: depth_words * PANEL,
            },
            c: products,
            ahead: None,
        };
        self.products.each_block(scope, products, [rows, length], |terms| {
            scoring(terms).multiply(scope, tiles::shape_for(cpu, &attention.keys), &attention.keys);
        });
        b.range(0, rows, |row| {
            let (held, at) = (top + row, row * SCORE_ROW);
            let (scope, [_, index]) = &self.query(scope, leading, first + held);
            let Some(rounded) = rounded else {
                return attention.softmax_in_place(
                    scope,
                    (index, held),
                    [products.buf, weights],
                    at,
                    (keys, visited),
                );
            };
            let product = &|offset| rounded.product(scope, held, start + offset, at + offset);
            rounded.round_weights(scope, row, keys, |put| {
                attention.softmax_step(
                    scope,
                    &Row {
                        index,
                        held,
                        scores: rounded.scores,
                        start: b.index(0),
                        product,
                        put,
                        keys,
                        visited,
                    },
                );
            });
        });
        let mixing = Product {
            cols: scope.int(&attention.width),
            a: Operand { buf: weights, ..products },
            b: Operand {
                buf: value_panels,
                offset: start * (PANEL / parts),
                stride: key_words * PANEL,
            },
            c: Operand { buf: sums, offset: first_sum, stride: padded },
            ..scoring([b.index(0), length])
        };
        mixing.multiply(scope, tiles::shape_for(cpu, &attention.width), &attention.width);
        rounded.inspect(|rounded| rounded.scale_sums(scope, attention, top, rows));
    }

    /// `leading` is the index of the first of the sharing heads.
    fn task<'k>(&self, scope: &Scope<'k>, leading: &[Dim], [first, end]: [Val<'k>; 2]) {
        let (b, attention, count) = (scope.builder(), &self.attention, end - first);
        let groups = quotient(count + (GROUP - 1), b.index(GROUP));
        b.range(0, groups, |group| self.start_group(scope, leading, first, group, count));
        self.when_rounding(scope, |rounded| rounded.round_queries(scope, attention, count));
        b.range(0, attention.key_blocks(scope), |block| {
            b.range(0, groups, |group| {
                let (top, [low, high]) = (group * GROUP, self.key_span(group));
                let keys = [low.max(block * KEY_BLOCK), high.min((block + 1) * KEY_BLOCK)];
                let visited = block - quotient(low, b.index(KEY_BLOCK));
                let visit =
                    Visit { leading, first, top, rows: (count - top).min(GROUP), keys, visited };
                let in_floats = || self.visit(scope, &visit, None);
                b.when(keys[1].gt(keys[0]) | visited.eq(0), || match &self.rounded {
                    None => in_floats(),
                    rounded => b.branch(
                        scope.int(&attention.keys).ge(LEAST_KEYS),
                        || self.visit(scope, &visit, rounded.as_ref()),
                        in_floats,
                    ),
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
