//! Attention for a query or two, as when a language model takes one step. A task is one query of one
//! head, and reads the keys and the values where they lie.

use anyshape_ir::loops::{Val, Word};
use anyshape_ir::{DType, Dim};

use super::{Attention, Problem, Row};
use crate::kernel::Summary;
use crate::pack::is_transposed;
use crate::scope::{Scope, quotient};

pub fn attention(scope: &Scope<'_>) -> Summary {
    let (b, kernel, lanes) = (scope.builder(), scope.kernel, scope.kernel.target.lanes);
    let attention = Attention::new(kernel, 1, Word::F32);
    let (Problem { batch, queries, depth, keys, width, .. }, sums) =
        (&attention.problem, &attention.sums);
    let scores = kernel.scratch(DType::F32, keys + kernel.lanes());
    let (rows, zero) =
        ([batch, std::slice::from_ref(queries)].concat(), b.zero(DType::F32).splat(lanes));

    b.tasks(|task| {
        let (scope, index) = scope.unravel(&rows, task);
        let (leading, held) = (&index[..batch.len()], b.index(0));
        attention.start(&scope, &index, held);
        let blocks = quotient(scope.int(keys) + (kernel.lanes() - 1), b.index(kernel.lanes()));
        b.range(0, blocks, |block| {
            b.store(
                scores,
                block * kernel.lanes(),
                products(&scope, &attention, leading, block),
                None,
            )
        });
        let row = Row {
            index: &index,
            held,
            scores,
            weights: scores,
            start: b.index(0),
            keys: [b.index(0), scope.int(keys)],
        };
        attention.weigh(&scope, &row, b.constant(false));

        scope.each_vector(width, |scope, _| b.store(*sums, scope.first(), zero, None));
        b.range(0, scope.int(keys), |key| {
            let ((scope, at), weight) = (scope.at(keys, key), b.load(scores, key, 1, None));
            scope.each_vector_unrolled(width, |scope, col| {
                let value =
                    scope.value(attention.operands[2], &[leading, &[at.clone(), col]].concat());
                b.store(
                    *sums,
                    scope.first(),
                    value.fma(weight, b.load(*sums, scope.first(), lanes, None)),
                    None,
                );
            });
        });
        attention.finish(&scope, &index, held);
    });
    let tasks: Dim = rows.iter().product();
    Summary {
        schedule: "one query at a time, with nothing packed".into(),
        work: &tasks * keys * (depth + width + 20) * 2,
        tasks,
    }
}

/// The held query's products with vector number `block` of the keys.
fn products<'k>(
    scope: &Scope<'k>,
    attention: &Attention<'_>,
    leading: &[Dim],
    block: Val<'k>,
) -> Val<'k> {
    let (b, lanes, width) = (scope.builder(), scope.kernel.lanes(), scope.kernel.target.lanes);
    let Attention {
        problem: Problem { operands: [_, node, _], depth, keys, .. }, query_rows, ..
    } = attention;
    let element = |scope: &Scope<'k>, row: Dim, key: &Dim| {
        scope.value(*node, &[leading, &[row, key.clone()]].concat())
    };
    let (zero, count) =
        (b.zero(DType::F32).splat(width), (scope.int(keys) - block * lanes).min(lanes));
    if !is_transposed(scope, *node) {
        let ((scope, key), sum) = (scope.vector(keys, block, Some(count)), b.var(zero));
        b.range(0, scope.int(depth), |row| {
            let (scope, at) = scope.at(depth, row);
            b.set(
                sum,
                element(&scope, at, &key).fma(b.load(*query_rows, row, 1, None), b.get(sum)),
            );
        });
        return b.get(sum);
    }

    // Each key leaves a vector of partial sums, and a tree adds up all those vectors at once.
    let partial = scope.kernel.scratch(DType::F32, lanes * lanes);
    b.range(0, count, |offset| {
        let ((scope, key), sum) = (scope.at(keys, block * lanes + offset), b.var(zero));
        scope.each_vector_unrolled(depth, |scope, row| {
            let query = b.load(*query_rows, scope.first(), width, scope.mask);
            b.set(sum, scope.or_else(element(scope, row, &key), zero).fma(query, b.get(sum)));
        });
        b.store(partial, offset * lanes, b.get(sum), None);
    });
    b.range(count, lanes, |offset| b.store(partial, offset * lanes, zero, None));
    let mut vectors: Vec<Val<'k>> =
        (0..lanes).map(|n| b.load(partial, b.index(n * lanes), width, None)).collect();
    for distance in (0..width.ilog2()).map(|level| 1 << level) {
        let upper = (b.iota(DType::I32, width) & i64::from(distance)).ne(0);
        let join = |pair: &[Val<'k>]| {
            upper.select(pair[1], pair[0]) + upper.select(pair[0], pair[1]).butterfly(distance)
        };
        vectors = vectors.chunks(2).map(join).collect();
    }
    vectors[0]
}
