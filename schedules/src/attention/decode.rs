//! CPU attention for one or two queries, as in a language model's decoding step. A task is one
//! query of a few heads that share keys and values, which it reads in place without packing. It
//! sums in the same order as the tiled template.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val, Var};
use anyshape_targets::Word;

use super::{Attention, KEY_BLOCK, Problem, SCORE_ROW, VALUE_SCALE};
use crate::kernel::Summary;
use crate::pack::{is_transposed, transposed};
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;
use crate::totals::Totals;

/// The most heads in a task. With two vectors of columns, their accumulators take half of AVX2's
/// registers.
const AT_ONCE: i64 = 4;

struct Decode<'g> {
    attention: Attention<'g>,
    heads: i64,
    /// One row of scores for each head. The softmax weights overwrite it.
    scores: Buf,
    products: Totals,
}

pub fn attention(scope: &Scope<'_>) -> Summary {
    let (b, heads) = (scope.builder(), Attention::sharing(scope, AT_ONCE));
    let attention = Attention::new(scope, heads, DType::F32);
    let decode = Decode {
        heads,
        scores: scope.kernel.scratch(DType::F32, heads * SCORE_ROW),
        products: Totals::new(scope, &attention.depth, heads * SCORE_ROW),
        attention,
    };
    let Problem { queries, depth, keys, width, .. } = &decode.attention.problem;
    let rows = [decode.attention.shared_batch(heads), vec![queries.clone()]].concat();
    b.tasks(|task| {
        let (scope, mut leading) = scope.unravel(&rows, task);
        let query = leading.pop().expect("it was just added");
        leading.last_mut().into_iter().for_each(|head| *head = &*head * heads);
        decode.task(&scope, &leading, &query);
    });
    let tasks: Dim = rows.iter().product();
    let mut schedule = String::from("one query at a time, with nothing packed");
    schedule.extend((heads > 1).then(|| format!(", for {heads} heads at once")));
    Summary { schedule, work: &tasks * keys * (depth + width + 20) * (heads + 1), tasks }
}

impl Decode<'_> {
    /// `leading` is the index of the first of the heads.
    fn task<'k>(&self, scope: &Scope<'k>, leading: &[Dim], query: &Dim) {
        let (b, attention, lanes) = (scope.builder(), &self.attention, scope.kernel.lanes());
        let each_head = |body: &dyn Fn(&Scope<'k>, &[Dim], Val<'k>)| {
            b.range(0, self.heads, |held| {
                let ((scope, at), mut index) =
                    (scope.at(&self.heads.into(), held), leading.to_vec());
                index
                    .last_mut()
                    .into_iter()
                    .for_each(|head| *head = scope.facts.simplify(&(&*head + &at)));
                body(&scope, &[index, vec![query.clone()]].concat(), held);
            });
        };
        let (all_keys, scores) = (scope.int(&attention.keys), self.scores);
        each_head(&|scope, index, held| attention.start(scope, index, held, |_, _| {}));
        b.range(0, attention.key_blocks(scope), |block| {
            let keys = [block, block + 1].map(|block| (block * KEY_BLOCK).min(all_keys));
            let vectors = keys.map(|key| quotient(key + (lanes - 1), b.index(lanes)));
            let rows = Operand { buf: scores, offset: b.index(0), stride: b.index(SCORE_ROW) };
            self.products.each_block(
                scope,
                rows,
                [b.index(self.heads), keys[1] - keys[0]],
                |span| {
                    b.range(vectors[0], vectors[1], |vector| {
                        for (head, sum) in
                            (0..).zip(self.multiply_keys(scope, leading, vector, span))
                        {
                            b.store(
                                scores,
                                vector * lanes - keys[0] + head * SCORE_ROW,
                                b.get(sum),
                                None,
                            );
                        }
                    });
                },
            );
            each_head(&|scope, index, held| {
                attention.softmax_in_place(
                    scope,
                    (index, held),
                    [scores; 2],
                    held * SCORE_ROW,
                    (keys, block),
                );
            });
            self.accumulate_values(scope, leading, keys);
        });
        each_head(&|scope, index, held| {
            attention.finish(scope, index, held, attention.key_blocks(scope))
        });
    }

    /// The index of the term that a register tile adds at `step`. A `bf16` dot product adds the
    /// second element of each pair first.
    fn term<'k>(&self, step: Val<'k>) -> Val<'k> {
        if self.attention.word == Word::Bf16 { step ^ 1 } else { step }
    }

    fn zeros(&self, scope: &Scope<'_>) -> Vec<Var> {
        let zero = scope.builder().zero(DType::F32).splat(scope.kernel.target.lanes);
        (0..self.heads).map(|_| scope.builder().var(zero)).collect()
    }

    /// Each head's dot products of the query with vector number `vector` of the keys, over a span
    /// of the head dimension.
    fn multiply_keys<'k>(
        &self,
        scope: &Scope<'k>,
        leading: &[Dim],
        vector: Val<'k>,
        [top, bottom]: [Val<'k>; 2],
    ) -> Vec<Var> {
        let (b, lanes, sums) = (scope.builder(), scope.kernel.lanes(), self.zeros(scope));
        let Problem { operands: [_, node, _], depth, keys, .. } = &self.attention.problem;
        let element = |scope: &Scope<'k>, row: Dim, key: Dim| {
            scope.value(*node, &[leading, &[row, key]].concat())
        };
        let add = |step: Val<'k>, of_keys: Val<'k>| {
            for (head, &sum) in (0i64..).zip(&sums) {
                let at = scope.int(depth) * head + self.term(step);
                b.set(sum, of_keys.fma(b.load(self.attention.query_rows, at, 1, None), b.get(sum)));
            }
        };
        if is_transposed(scope, *node) {
            let in_order = |scope: &Scope<'k>, row, key| {
                let along_depth = element(scope, row, key).splat(scope.lanes());
                if self.attention.word == Word::Bf16 {
                    along_depth.butterfly(1)
                } else {
                    along_depth
                }
            };
            let [first, end] = [top, bottom].map(|row| quotient(row + (lanes - 1), b.index(lanes)));
            b.range(first, end, |rows| {
                transposed(scope, DType::F32, [(depth, rows), (keys, vector)], in_order, add);
            });
        } else {
            let count = (scope.int(keys) - vector * lanes).min(lanes);
            let (scope, key) = scope.vector(keys, vector, Some(count));
            b.range(top, bottom, |step| {
                let (scope, row) = scope.at(depth, self.term(step));
                add(step, element(&scope, row, key));
            });
        }
        sums
    }

    /// Leaves each head's weighted sum of the values of `keys` in the attention's `sums`.
    fn accumulate_values<'k>(&self, scope: &Scope<'k>, leading: &[Dim], keys: [Val<'k>; 2]) {
        let (lanes, width) = (scope.kernel.lanes(), &self.attention.width);
        let most = if lanes == 16 || self.heads <= 2 { 4 } else { 2 };
        let divides = |count: &i64| scope.facts.proves(&width.modulo(count * lanes).equals(0));
        match (2..=most).rev().find(divides) {
            Some(count) => {
                scope.builder().range(0, scope.int(&width.floor_div(count * lanes)), |strip| {
                    let vectors = (0..count).map(|n| scope.vector(width, strip * count + n, None));
                    self.accumulate_strip(leading, keys, &Vec::from_iter(vectors));
                })
            }
            None => scope.each_vector(width, |scope, col| {
                self.accumulate_strip(leading, keys, &[(scope.clone(), col)])
            }),
        }
    }

    /// Accumulates the weighted values for some vectors of columns, in registers.
    fn accumulate_strip<'k>(
        &self,
        leading: &[Dim],
        [first, end]: [Val<'k>; 2],
        vectors: &[(Scope<'k>, Dim)],
    ) {
        let (b, attention) = (first.builder, &self.attention);
        let sums: Vec<_> = vectors.iter().map(|(scope, _)| self.zeros(scope)).collect();
        let is_paired = attention.word == Word::Bf16;
        b.range(first, if is_paired { (end + 1) & -2 } else { end }, |step| {
            let key = self.term(step);
            b.when(if is_paired { key.lt(end) } else { b.constant(true) }, || {
                let weight =
                    |head: i64| b.load(self.scores, key - first + head * SCORE_ROW, 1, None);
                let weights: Vec<_> = (0..self.heads).map(weight).collect();
                for ((scope, col), sums) in vectors.iter().zip(&sums) {
                    let (scope, key) = scope.at(&attention.keys, key);
                    let index = [leading, &[key, col.clone()]].concat();
                    let value = scope.value(attention.operands[2], &index) * VALUE_SCALE;
                    for (&sum, &weight) in sums.iter().zip(&weights) {
                        b.set(sum, value.fma(weight, b.get(sum)));
                    }
                }
            });
        });
        for ((scope, _), sums) in vectors.iter().zip(sums) {
            for (head, sum) in (0..).zip(sums) {
                b.store(attention.sums, attention.place(scope, b.index(head)), b.get(sum), None);
            }
        }
    }
}
