//! Both products of the tiled attention in int16.
//!
//! Each query, key and value has a step of its own, so no masked key affects another. A value's step is
//! folded into its softmax weight, and a block of those is then rounded with one step for its query.

use anyshape_core::DType::{F32, F64, I16, I32};
use anyshape_core::scalar::Binary;
use anyshape_graph::int16::{LENGTH, VALUE_PEAK};
use anyshape_loops::{Buf, Val};
use anyshape_program::PANEL;

use super::{Attention, KEY_BLOCK, SCORE_ROW};
use crate::int16::{Part, low_bits, step};
use crate::max_abs::MaxAbs;
use crate::reduce::Partials;
use crate::scope::{Scope, quotient};
use crate::tiles::Operand;

/// With fewer keys in an item, rounding a query takes as long as int16 saves, so it keeps `f32`.
pub const LEAST_KEYS: i64 = 96;

/// The greatest sum of a block's weights before rounding. After it, their products with any values fit an
/// `i32`.
const WEIGHT_SUM: f64 = i32::MAX as f64 / (VALUE_PEAK + 1.0) - 2.0 * KEY_BLOCK as f64;

/// Scratch for the rounded factors, their steps and their integer sums.
#[derive(Clone)]
pub struct Rounded {
    pub queries: Buf,
    pub key_panels: Buf,
    pub value_panels: Buf,
    pub products: Buf,
    pub weights: Buf,
    pub sums: Buf,
    query_steps: Buf,
    key_steps: Buf,
    value_steps: Buf,
    weight_steps: Buf,
    /// One query's scores, and then its weights times the steps of their values.
    pub scores: Buf,
    /// The distance between rounded queries.
    pub query_row: i64,
}

/// One word of a panel, from the values of two rows.
fn pair<'k>([low, high]: [Val<'k>; 2]) -> Val<'k> {
    (low_bits(low) & 0xffff) | (low_bits(high) << 16)
}

impl Rounded {
    /// For `held` queries, of which `group` are scored together.
    pub fn new(scope: &Scope<'_>, attention: &Attention<'_>, held: i64, group: i64) -> Self {
        let (kernel, depth) =
            (scope.kernel, attention.depth.as_const().expect("int16 heads have fixed sizes"));
        let (keys, query_row) = (attention.keys.ceil_div(PANEL) * PANEL, (depth + 15) / 16 * 16);
        Self {
            queries: kernel.scratch(I16, held * query_row),
            key_panels: kernel.scratch(I32, &keys * ((depth + 1) / 2)),
            value_panels: kernel.scratch(I32, &attention.padded * attention.keys.ceil_div(2)),
            products: kernel.scratch(I32, group * SCORE_ROW),
            weights: kernel.scratch(I16, group * SCORE_ROW),
            sums: kernel.scratch(I32, &attention.padded * group),
            query_steps: kernel.scratch(F32, held),
            key_steps: kernel.scratch(F32, keys.clone()),
            value_steps: kernel.scratch(F32, keys + PANEL),
            weight_steps: kernel.scratch(F32, group),
            scores: kernel.scratch(F32, SCORE_ROW),
            query_row,
        }
    }

    /// Rounds a head's `f32` panels of keys. The lanes run along the keys.
    pub fn round_keys<'k>(&self, scope: &Scope<'k>, attention: &Attention<'_>, panels: Buf) {
        let (b, lanes, width) = (scope.builder(), scope.kernel.target.lanes, scope.kernel.lanes());
        let [depth, words] =
            [attention.depth.clone(), attention.depth.ceil_div(2)].map(|it| scope.int(&it));
        b.range(0, scope.int(&attention.keys.ceil_div(PANEL)) * (PANEL / width), |vector| {
            let key = vector * width;
            let at = |rows: Val<'k>, row: Val<'k>| {
                (quotient(key, b.index(PANEL)) * rows + row) * PANEL + (key & (PANEL - 1))
            };
            let load = |row: Val<'k>| b.load(panels, at(depth, row), lanes, None);
            let [peak, squares] = [I32, F64].map(|dtype| b.var(b.zero(dtype).splat(lanes)));
            b.range(0, depth, |row| {
                b.set(peak, b.get(peak).max(load(row).bitcast(I32) & i64::from(i32::MAX)));
                b.set(squares, b.get(squares) + load(row).cast(F64) * load(row).cast(F64));
            });
            let step =
                step((b.get(squares).sqrt() * LENGTH.recip()).cast(F32), b.get(peak).bitcast(F32));
            let factor = step.like(1.0) / step;
            b.store(self.key_steps, key, step, None);
            b.range(0, words, |word| {
                let value =
                    |row: Val<'k>| row.lt(depth).select(load(row.min(depth - 1)) * factor, 0.0);
                b.store(
                    self.key_panels,
                    at(words, word),
                    pair([word * 2, word * 2 + 1].map(value)),
                    None,
                );
            });
        });
    }

    /// Rounds a head's `f32` panels of values. The lanes run along each value.
    pub fn round_values<'k>(&self, scope: &Scope<'k>, attention: &Attention<'_>, panels: Buf) {
        let (b, lanes, width) = (scope.builder(), scope.kernel.target.lanes, scope.kernel.lanes());
        let [keys, words] =
            [attention.keys.clone(), attention.keys.ceil_div(2)].map(|it| scope.int(&it));
        let vectors = scope.int(&attention.padded.floor_div(width));
        let at = |rows: Val<'k>, row: Val<'k>, vector: Val<'k>| {
            (quotient(vector * width, b.index(PANEL)) * rows + row) * PANEL
                + ((vector * width) & (PANEL - 1))
        };
        let least = f64::from(f32::MIN_POSITIVE);
        b.range(0, keys, |key| {
            let peak = MaxAbs::new(scope);
            b.range(0, vectors, |vector| {
                peak.add(scope, b.load(panels, at(keys, key, vector), lanes, None))
            });
            let peak = peak.value();
            b.store(self.value_steps, key, peak * VALUE_PEAK.recip() + peak * 0.0, None);
        });
        b.store(self.value_steps, keys, b.zero(F32).splat(lanes), None);
        b.range(0, words, |word| {
            // An odd last key is repeated, and its copy gets no weight.
            let rows = [word * 2, (word * 2 + 1).min(keys - 1)];
            let factors = rows.map(|row| {
                b.constant(1f32) / b.load(self.value_steps, row, 1, None).at_least(least)
            });
            b.range(0, vectors, |vector| {
                let value =
                    |n: usize| b.load(panels, at(keys, rows[n], vector), lanes, None) * factors[n];
                b.store(self.value_panels, at(words, word, vector), pair([0, 1].map(value)), None);
            });
        });
    }

    /// Rounds the first `count` queries of the task.
    pub fn round_queries<'k>(&self, scope: &Scope<'k>, attention: &Attention<'_>, count: Val<'k>) {
        let (b, depth) = (scope.builder(), scope.int(&attention.depth));
        let part = |held: Val<'k>| Part {
            a: Operand { buf: attention.query_rows, offset: held * depth, stride: depth },
            a_step: b.index(1),
            depth: attention.depth.clone(),
            ends: [b.index(0), depth],
        };
        b.range(0, count, |held| b.store(self.query_steps, held, part(held).step(scope), None));
        b.range(0, count, |held| {
            part(held).round(
                scope,
                b.load(self.query_steps, held, 1, None),
                (self.queries, held * self.query_row),
            );
        });
    }

    /// The products of query `held` with a vector of keys from `key` on, whose integers lie `at` this offset.
    pub fn product<'k>(
        &self,
        scope: &Scope<'k>,
        held: Val<'k>,
        key: Val<'k>,
        at: Val<'k>,
    ) -> Val<'k> {
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        b.load(self.products, at, lanes, None).cast(F32)
            * b.load(self.key_steps, key, lanes, None)
            * b.load(self.query_steps, held, 1, None)
    }

    /// Rounds the weights of a group's query number `row` for this range of keys. `softmax` passes each
    /// vector of them to its argument, with its offset in the range.
    pub fn round_weights<'k>(
        &self,
        scope: &Scope<'k>,
        row: Val<'k>,
        [first, end]: [Val<'k>; 2],
        softmax: impl FnOnce(&dyn Fn(Val<'k>, Val<'k>)),
    ) {
        let (b, lanes, width) = (scope.builder(), scope.kernel.target.lanes, scope.kernel.lanes());
        let (peak, total) = (MaxAbs::new(scope), Partials::new(scope, b.zero(F32)));
        softmax(&|offset, weights| {
            let scaled = weights * b.load(self.value_steps, first + offset, lanes, None);
            b.store(self.scores, offset, scaled, None);
            peak.add(scope, scaled);
            total.add(|sum| sum + scaled);
        });
        let step = step(total.total(Binary::Add) * WEIGHT_SUM.recip(), peak.value());
        let factor = step.like(1.0) / step;
        b.store(self.weight_steps, row, step, None);
        b.range(0, quotient(end - first + (width - 1), b.index(width)), |vector| {
            let scaled = b.load(self.scores, vector * width, lanes, None) * factor;
            b.store(
                self.weights,
                row * SCORE_ROW + vector * width,
                low_bits(scaled).cast(I16),
                None,
            );
        });
    }

    /// Scales the integer sums of a group's `rows` queries, which are held from `top` on.
    pub fn scale_sums<'k>(
        &self,
        scope: &Scope<'k>,
        attention: &Attention<'_>,
        top: Val<'k>,
        rows: Val<'k>,
    ) {
        let b = scope.builder();
        b.range(0, rows, |row| {
            let step = b.load(self.weight_steps, row, 1, None);
            scope.each_vector(&attention.width, |scope, _| {
                let sum = b.load(self.sums, attention.place(scope, row), scope.lanes(), None);
                b.store(
                    attention.sums,
                    attention.place(scope, top + row),
                    sum.cast(F32) * step,
                    None,
                );
            });
        });
    }
}
