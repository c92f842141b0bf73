//! Attention for many queries. A task is a block of the queries that share a head of keys and values.
//! That head is packed into panels once for a run of tasks, and both products are register tiles.

use anyshape_ir::loops::{Buf, PANEL, Val, Word};
use anyshape_ir::{DType, Dim};

use super::{Attention, Problem, Row, masks};
use crate::kernel::{Summary, block_count};
use crate::pack::{Packing, pack};
use crate::scope::{Scope, quotient, share, split};
use crate::tiles::{self, Operand, Product};

/// Queries that are scored together: whole register tiles, of 6 rows or of up to 14.
const GROUP: i64 = 12;

/// The most queries in a task.
pub const TASK_QUERIES: u16 = 96;

/// Keys in a block. A group's scores then take 24 KB of the first-level cache.
const KEY_BLOCK: i64 = 512;

/// The distance between rows of scores. The extra line keeps them out of one cache set.
const SCORE_ROW: i64 = KEY_BLOCK + 16;

struct Tiled<'g> {
    attention: Attention<'g>,
    /// How many neighbouring heads have the same keys and values.
    sharing: i64,
    word: Word,
    key_panels: Buf,
    value_panels: Buf,
    scores: Buf,
    weights: Buf,
    /// For each group of a task, where the keys end that it does not mask out.
    reaches: Buf,
}

pub fn attention(scope: &Scope<'_>) -> Summary {
    let (b, kernel) = (scope.builder(), scope.kernel);
    let most_groups =
        (i64::from(kernel.target.blocks.map_or(TASK_QUERIES, |it| it.rows)) / GROUP).clamp(1, 64);
    let queries = kernel.graph.ty(kernel.graph[kernel.group.head()].args[0]);
    let is_even = |depth: &Dim| scope.facts.proves(&depth.modulo(2).equals(0));
    let pairs = queries.dtype == DType::BF16 && queries.shape.last().is_some_and(is_even);
    let word = if pairs && Word::Bf16.needs(kernel.target.cpu()).is_some() {
        Word::Bf16
    } else {
        Word::F32
    };
    let attention = Attention::new(kernel, most_groups * GROUP, word);
    let panels = |rows: &Dim, cols: &Dim| {
        kernel.scratch(word.right(), cols.ceil_div(PANEL) * PANEL * rows.ceil_div(word.parts()))
    };
    let (key_panels, value_panels) =
        (panels(&attention.depth, &attention.keys), panels(&attention.keys, &attention.width));
    let scores = kernel.scratch(DType::F32, GROUP * SCORE_ROW);
    let tiled = Tiled {
        sharing: sharing(scope, &attention),
        word,
        key_panels,
        value_panels,
        scores,
        weights: if word == Word::F32 {
            scores
        } else {
            kernel.scratch(word.left(), GROUP * SCORE_ROW)
        },
        reaches: kernel.scratch(DType::I64, most_groups),
        attention,
    };
    let Problem { batch, queries, depth, keys, width, score, .. } = &tiled.attention.problem;
    let mut shared = batch.clone();
    shared.last_mut().into_iter().for_each(|heads| *heads = heads.floor_div(tiled.sharing));
    let (heads, rows) = (shared.iter().product::<Dim>(), queries * tiled.sharing);
    let blocks = block_count(&rows.ceil_div(GROUP), most_groups, &heads);

    let packed_head = b.var(b.index(-1));
    b.tasks(|task| {
        let [head, block] = split(task, &[scope.int(&heads), kernel.size(&blocks)])[..] else {
            return;
        };
        let (scope, mut leading) = scope.unravel(&shared, head);
        leading.last_mut().into_iter().for_each(|head| *head = &*head * tiled.sharing);
        b.when(b.get(packed_head).ne(head), || {
            tiled.pack_head(&scope, &leading);
            b.set(packed_head, head);
        });
        // Blocks are cut at whole groups, so that only the last has a short one.
        let groups = scope.int(&rows.ceil_div(GROUP));
        let edge = |n| (share(n, kernel.size(&blocks), groups) * GROUP).min(scope.int(&rows));
        tiled.task(&scope, &leading, [edge(block), edge(block + 1)]);
    });
    let mut schedule = format!(
        "tiles{} over blocks of {KEY_BLOCK} keys",
        if word == Word::F32 { "" } else { " of bf16" }
    );
    schedule
        .extend((tiled.sharing > 1).then(|| format!(", packed once for {} heads", tiled.sharing)));
    schedule.extend(masks::mask_of(score).map(|_| ", masked keys at the end skipped"));
    let work = &heads * (rows + 16) * keys * ((depth + width).floor_div(4) + 20);
    Summary { schedule, tasks: heads * blocks, work }
}

/// The longest runs of heads within which no load of a key or a value depends on the head.
fn sharing(scope: &Scope<'_>, attention: &Attention<'_>) -> i64 {
    let Some(heads @ 2..=4096) = attention.batch.last().and_then(Dim::as_const) else { return 1 };
    let axis = attention.batch.len() - 1;
    let shares = |run: &i64| {
        attention.operands[1..]
            .iter()
            .all(|&node| scope.kernel.job().repeats_along(node, axis, *run))
    };
    (2..=heads).rev().filter(|run| heads % run == 0).find(shares).unwrap_or(1)
}

impl Tiled<'_> {
    /// The rows of a panel that hold so many of a matrix.
    fn words<'k>(&self, scope: &Scope<'k>, rows: &Dim) -> Val<'k> {
        scope.int(&rows.ceil_div(self.word.parts()))
    }

    fn pack_head<'k>(&self, scope: &Scope<'k>, leading: &[Dim]) {
        let (zero, Problem { operands, depth, keys, width, .. }) =
            (scope.builder().index(0), &self.attention.problem);
        for (node, into, rows, cols) in [
            (operands[1], self.key_panels, depth, keys),
            (operands[2], self.value_panels, keys, width),
        ] {
            let panel_stride = self.words(scope, rows) * PANEL;
            let (rows, cols) = ([zero, scope.int(rows)], [zero, scope.int(cols)]);
            pack(scope, &Packing { node, leading, rows, cols, into, panel_stride });
        }
    }

    /// `leading` is the index of the first of the sharing heads.
    fn task<'k>(&self, scope: &Scope<'k>, leading: &[Dim], [first, end]: [Val<'k>; 2]) {
        let (b, cpu, attention) = (scope.builder(), scope.kernel.target.cpu(), &self.attention);
        let [depth, padded] = [&attention.depth, &attention.padded].map(|dim| scope.int(dim));
        let [depth_words, key_words] =
            [&attention.depth, &attention.keys].map(|dim| self.words(scope, dim));
        let (count, zero, one) = (end - first, b.index(0), b.index(1));
        let groups = quotient(count + (GROUP - 1), b.index(GROUP));
        // The heads of one query are neighbours, so that a group's rows have nearly one mask.
        let query = |held: Val<'k>| {
            let (scope, at) =
                scope.unravel(&[attention.queries.clone(), self.sharing.into()], first + held);
            let mut index = leading.to_vec();
            index
                .last_mut()
                .into_iter()
                .for_each(|head| *head = scope.facts.simplify(&(&*head + &at[1])));
            (scope, [index, vec![at[0].clone()]].concat())
        };

        b.range(0, groups, |group| {
            let reach = b.var(zero);
            b.range(group * GROUP, (group * GROUP + GROUP).min(count), |held| {
                let (scope, index) = query(held);
                attention.start(&scope, &index, held);
                b.set(reach, masks::reach(&scope, attention, &index).max(b.get(reach)));
            });
            b.store(self.reaches, group, b.get(reach), None);
        });

        // With no keys, one empty block still clears the sums.
        let key_blocks = scope.facts.simplify(&attention.keys.ceil_div(KEY_BLOCK).max(1));
        b.range(0, scope.int(&key_blocks), |block| {
            let (start, later) = (block * KEY_BLOCK, block.gt(0));
            b.range(0, groups, |group| {
                let (top, length) =
                    (group * GROUP, (b.load(self.reaches, group, 1, None) - start).min(KEY_BLOCK));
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
                    accumulate: later,
                    a: Operand { buf: self.weights, ..scores },
                    b: Operand {
                        buf: self.value_panels,
                        offset: start * (PANEL / self.word.parts()),
                        stride: key_words * PANEL,
                    },
                    c: Operand { buf: attention.sums, offset: top * padded, stride: padded },
                    ..scoring
                };
                b.when(length.gt(0) | !later, || {
                    scoring.multiply(
                        scope,
                        tiles::shape_for(cpu, &attention.keys),
                        &attention.keys,
                    );
                    b.range(0, scoring.rows, |row| {
                        let ((scope, index), keys) = (query(top + row), [start, start + length]);
                        let row = Row {
                            index: &index,
                            held: top + row,
                            scores: self.scores,
                            weights: self.weights,
                            start: row * SCORE_ROW,
                            keys,
                        };
                        attention.weigh(&scope, &row, later);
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
            let (scope, index) = query(held);
            attention.finish(&scope, &index, held);
        });
    }
}
