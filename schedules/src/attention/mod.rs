//! The attention templates for CPUs, with an online softmax: the score matrix is never stored.
//!
//! A query visits the keys a block at a time, and keeps the maximum score so far, the sum of the
//! weights and the weighted sum of the values. When a later block raises the maximum, both sums are
//! rescaled. The totals of earlier blocks are `f64`.
//!
//! The tiled and decoding templates sum in the same order, so a query's bits do not depend on the
//! number of queries.

mod decode;
mod int16;
mod items;
mod masks;
mod tiled;

use self::items::Item;
use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, TensorType};
use anyshape_graph::{Expr, NodeId, Op};
use anyshape_loops::{Buf, Nest, Val};
use anyshape_program::{PANEL, Variant};
use anyshape_targets::Word;

pub use masks::{MASKED, ScoreBounds};
pub use tiled::TASK_QUERIES;

use crate::element::{Formula, rounded};
use crate::kernel::Job;
use crate::math;
use crate::reduce::Partials;
use crate::scope::{Scope, quotient};
use crate::tiles::as_left_operand;

/// With at most this many queries, packing the keys and values costs more than register tiles save.
const FEW_QUERIES: i64 = 2;

/// Keys in a block. The scores of a group of queries then take 24 KB of the first-level cache.
const KEY_BLOCK: i64 = 512;

/// The stride between rows of scores. The extra cache line keeps the rows out of one cache set.
const SCORE_ROW: i64 = KEY_BLOCK + 16;

/// Values are scaled by this and results scaled back, so that a block's weights, which may each be 1,
/// cannot overflow a sum whose mean is finite.
const VALUE_SCALE: f64 = 0.5 / KEY_BLOCK as f64;

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let mut shape = job.graph.shape(job.group.head());
    let is_padded = matches!(job.graph[job.group.head()].op, Op::Attention { packing: None, .. });
    job.either(
        last_two(&mut shape)[0].le(FEW_QUERIES) & is_padded.into(),
        decode::attention,
        tiled::attention,
    )
}

fn last_two(shape: &mut Vec<Dim>) -> [Dim; 2] {
    let matrix = shape.split_off(shape.len() - 2);
    [matrix[0].clone(), matrix[1].clone()]
}

/// The operands and sizes of an attention node, for the CPU and GPU templates.
#[derive(Clone)]
pub struct Problem<'g> {
    node: NodeId,
    /// The nodes of the queries, the keys and the values.
    pub operands: [NodeId; 3],
    types: Vec<TensorType>,
    pub score: &'g Expr,
    nan_to_zero: bool,
    pub batch: Vec<Dim>,
    /// The sizes in `[queries, depth] [depth, keys] [keys, width]`.
    pub queries: Dim,
    pub depth: Dim,
    pub keys: Dim,
    pub width: Dim,
    /// If the tokens are packed, the item that a task works on. `queries` and `keys` are then its own.
    item: Option<Item>,
}

/// The state and steps that the tiled and decoding CPU templates share.
#[derive(Clone)]
struct Attention<'g> {
    problem: Problem<'g>,
    /// The values' width, rounded up to whole panels.
    padded: Dim,
    /// Scratch for each query of a task: the query itself, its maximum score, the sum of its
    /// weights, and its weighted values in the latest block of keys.
    query_rows: Buf,
    maxima: Buf,
    totals: Buf,
    sums: Buf,
    /// Each query's weighted values in earlier blocks of keys. `None` if there is only one block.
    earlier_sums: Option<Buf>,
    /// The element format that the register tiles multiply. Softmax weights are rounded to it.
    word: Word,
}

/// One query, with a block of its products with the keys.
struct Row<'a, 'k> {
    /// The query's index in the scores, without the last axis.
    index: &'a [Dim],
    /// The query's number among those in the task's scratch.
    held: Val<'k>,
    /// Scratch for the scores, and the offset of the block's first.
    scores: Buf,
    start: Val<'k>,
    /// Gives a vector of products, from its offset in the block.
    product: &'a dyn Fn(Val<'k>) -> Val<'k>,
    /// Receives the offset in the block of each vector of softmax weights, and that vector.
    put: &'a dyn Fn(Val<'k>, Val<'k>),
    /// The keys, which lie within one block of [`KEY_BLOCK`] and begin at a multiple of two panels.
    keys: [Val<'k>; 2],
    /// How many blocks the query has visited before.
    visited: Val<'k>,
}

impl<'g> Problem<'g> {
    pub fn new(Job { graph, group, .. }: Job<'g>) -> Self {
        let node = group.head();
        let (Op::Attention { score, nan_to_zero, .. }, args) = (&graph[node].op, &graph[node].args)
        else {
            unreachable!("scheduled for attention only")
        };
        let mut batch = graph.scores_shape(node);
        let [queries, keys] = last_two(&mut batch);
        let ([_, width], [depth, _]) =
            (last_two(&mut graph.shape(node)), last_two(&mut graph.shape(args[1])));
        let (operands, nan_to_zero) = ([args[0], args[1], args[2]], *nan_to_zero);
        let mut types: Vec<TensorType> = args.iter().map(|&arg| graph.ty(arg)).collect();
        // In the score expression, argument 0 stands for the query-key product.
        types[0].dtype = DType::F32;
        Self {
            node,
            operands,
            types,
            score,
            nan_to_zero,
            batch,
            queries,
            depth,
            keys,
            width,
            item: None,
        }
    }

    pub fn formula<'k>(&self, product: Option<Val<'k>>) -> Formula<'_, 'k> {
        Formula { node: self.node, product, types: &self.types }
    }

    /// The result at `index` if all its weights are zero: NaN where a value is not finite.
    fn with_zero_weights<'k>(&self, scope: &Scope<'k>, index: &[Dim]) -> Val<'k> {
        let (b, leading) = (scope.builder(), &index[..self.batch.len()]);
        let (col, (leading, first)) = (&index[index.len() - 1], self.keys_at(leading));
        let sum = b.var(b.zero(DType::F32).splat(scope.lanes()));
        b.range(0, scope.int(&self.keys), |key| {
            let (scope, key) = scope.at(&self.keys, key);
            let value = scope
                .value(self.operands[2], &[&leading[..], &[&first + key, col.clone()]].concat());
            b.set(sum, value.fma(0.0, b.get(sum)));
        });
        b.get(sum)
    }

    /// The result at `index`, from a weighted `sum` of values and the `total` of the weights.
    pub fn normalized<'k>(
        &self,
        scope: &Scope<'k>,
        index: &[Dim],
        sum: Val<'k>,
        total: Val<'k>,
    ) -> Val<'k> {
        let b = scope.builder();
        let mean = b.var(sum * (total.like(1.0) / self.divisor(scope, total)));
        if self.nan_to_zero {
            b.when(total.is_nan(), || b.set(mean, self.with_zero_weights(scope, index)));
        }
        b.get(mean)
    }

    /// What the weighted values are divided by. Without keys the result is an empty sum, and with
    /// all of them masked it is 0 / 0.
    fn divisor<'k>(&self, scope: &Scope<'k>, total: Val<'k>) -> Val<'k> {
        let is_zero = if self.nan_to_zero { !total.gt(0.0) } else { scope.int(&self.keys).eq(0) };
        is_zero.select(total.like(1.0), total)
    }
}

impl<'g> std::ops::Deref for Attention<'g> {
    type Target = Problem<'g>;

    fn deref(&self) -> &Problem<'g> {
        &self.problem
    }
}

/// The element format that this attention's register tiles multiply.
fn word_for(scope: &Scope<'_>) -> Word {
    let kernel = scope.kernel;
    let queries = kernel.graph.ty(kernel.graph[kernel.group.head()].args[0]);
    let is_even = |depth: &Dim| scope.facts.proves(&depth.modulo(2).equals(0));
    let pairs = queries.dtype == DType::BF16 && queries.shape.last().is_some_and(is_even);
    if pairs && kernel.target.cpu().multiplies(Word::Bf16) { Word::Bf16 } else { Word::F32 }
}

impl<'g> Attention<'g> {
    /// Allocates scratch for `held` queries, whose elements are stored with the type `left`.
    fn new(scope: &Scope<'g>, held: i64, left: DType) -> Self {
        let (kernel, problem) = (scope.kernel, Problem::new(scope.kernel.job()));
        let padded = problem.width.ceil_div(PANEL) * PANEL;
        let is_short = scope.facts.proves(&problem.keys.le(KEY_BLOCK));
        Self {
            query_rows: kernel.scratch(left, &problem.depth * held),
            maxima: kernel.scratch(DType::F32, held),
            totals: kernel.scratch(DType::F64, held),
            sums: kernel.scratch(DType::F32, &padded * held),
            earlier_sums: (!is_short).then(|| kernel.scratch(DType::F64, &padded * held)),
            word: word_for(scope),
            problem,
            padded,
        }
    }

    /// The longest run of adjacent heads, up to `most`, that load the same keys and values, as in
    /// grouped-query attention.
    fn sharing(scope: &Scope<'_>, most: i64) -> i64 {
        let (job, problem) = (scope.kernel.job(), Problem::new(scope.kernel.job()));
        let mut leading = job.graph.shape(problem.operands[1]);
        last_two(&mut leading);
        let Some(heads @ 2..=4096) = leading.last().and_then(Dim::as_const) else { return 1 };
        let shares = |run: &i64| {
            let repeats = |&node| job.repeats_along(node, problem.batch.len() - 1, *run);
            problem.operands[1..].iter().all(repeats)
        };
        (2..=heads.min(most)).rev().filter(|run| heads % run == 0).find(shares).unwrap_or(1)
    }

    /// The batch shape, with each run of `sharing` heads counted as one.
    fn shared_batch(&self, sharing: i64) -> Vec<Dim> {
        let mut shared = self.batch.clone();
        shared.last_mut().into_iter().for_each(|heads| *heads = heads.floor_div(sharing));
        shared
    }

    /// The number of blocks of keys. With no keys, one empty block still clears the sums.
    fn key_blocks<'k>(&self, scope: &Scope<'k>) -> Val<'k> {
        scope.int(&scope.facts.simplify(&self.keys.ceil_div(KEY_BLOCK).max(1)))
    }

    /// Copies the query at `index` into scratch row `held`, and passes each of its vectors to
    /// `see`.
    fn start<'k>(
        &self,
        scope: &Scope<'k>,
        index: &[Dim],
        held: Val<'k>,
        see: impl Fn(&Scope<'k>, Val<'k>),
    ) {
        let b = scope.builder();
        scope.each_vector(&self.depth, |scope, col| {
            let query =
                scope.value(self.operands[0], &[index, &[col]].concat()).splat(scope.lanes());
            see(scope, query);
            b.store(
                self.query_rows,
                held * scope.int(&self.depth) + scope.first(),
                as_left_operand(query, b.element_type(self.query_rows)),
                scope.mask,
            );
        });
        b.store(self.maxima, held, b.constant(f32::NEG_INFINITY), None);
    }

    /// The offset in `sums` of the current vector of `scope`, for the query in scratch row `held`.
    fn place<'k>(&self, scope: &Scope<'k>, held: Val<'k>) -> Val<'k> {
        held * scope.int(&self.padded) + scope.first()
    }

    /// [`Self::softmax_step`] for products at `start` in `scores`, and weights at that offset in `weights`,
    /// which may be the same buffer.
    fn softmax_in_place<'k>(
        &self,
        scope: &Scope<'k>,
        (index, held): (&[Dim], Val<'k>),
        [scores, weights]: [Buf; 2],
        start: Val<'k>,
        (keys, visited): ([Val<'k>; 2], Val<'k>),
    ) {
        let b = scope.builder();
        let product = &|offset| b.load(scores, start + offset, scope.kernel.target.lanes, None);
        let put = &|offset, vector| {
            b.store(weights, start + offset, as_left_operand(vector, b.element_type(weights)), None)
        };
        self.softmax_step(scope, &Row { index, held, scores, start, product, put, keys, visited });
    }

    /// One step of the online softmax: turns a row's products into weights, and rescales the
    /// earlier blocks' sums so that `sums` is free for this block.
    fn softmax_step<'k>(&self, scope: &Scope<'k>, row: &Row<'_, 'k>) {
        let &Row { index, held, scores, start, product, put, keys, visited } = row;
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        let (earlier, lowest) = (b.load(self.maxima, held, 1, None), b.constant(f32::NEG_INFINITY));

        // The maximum may skip a NaN, which makes the total NaN anyway.
        let max = b.var(earlier.splat(lanes));
        self.each_key_vector(scope, keys, &|scope, key| {
            let at = start - keys[0] + scope.first();
            let formula = self.formula(Some(product(scope.first() - keys[0])));
            let score =
                scope.or_else(scope.eval(formula, self.score, &[index, &[key]].concat()).0, lowest);
            b.store(scores, at, score, None);
            b.set(max, b.get(max).at_least(score));
        });
        let max = b.get(max).across_lanes(Val::at_least);
        // While every key so far is masked, the weights must be 0, not `exp(-inf + inf)`.
        let shift = max.at_least(f64::from(f32::MIN));

        let partials = Partials::new(scope, b.zero(DType::F32));
        let vectors = quotient(keys[1] - keys[0] + i64::from(lanes - 1), b.index(lanes.into()));
        b.range(0, vectors, |number| {
            let offset = number * i64::from(lanes);
            let mut weights =
                math::exp_nonpositive(b.load(scores, start + offset, lanes, None) - shift);
            if self.word == Word::Bf16 {
                weights = rounded(weights, DType::BF16);
            }
            put(offset, weights);
            partials.add(|before| before + weights);
        });
        let total = b.var(partials.total(Binary::Add).cast(DType::F64));

        if let Some(earlier_sums) = self.earlier_sums {
            b.when(visited.gt(0), || {
                let decay = math::exp_nonpositive(earlier - shift.lane(0)).cast(DType::F64);
                b.set(total, b.load(self.totals, held, 1, None) * decay + b.get(total));
                scope.each_vector(&self.width, |scope, _| {
                    let at = self.place(scope, held);
                    let before = b.load(earlier_sums, at, lanes, None);
                    let latest = b.load(self.sums, at, lanes, None).cast(DType::F64);
                    let sum = visited.gt(1).select(before, 0.0) + latest;
                    b.store(earlier_sums, at, sum * decay, None);
                });
            });
        }
        b.store(self.maxima, held, max.lane(0), None);
        b.store(self.totals, held, b.get(total), None);
    }

    /// Normalises a query that has `visited` this many blocks of keys, and runs the epilogue on it.
    fn finish<'k>(&self, scope: &Scope<'k>, index: &[Dim], held: Val<'k>, visited: Val<'k>) {
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        let total = b.load(self.totals, held, 1, None).cast(DType::F32);
        let factor = b.var(total.like(1.0 / VALUE_SCALE) / self.divisor(scope, total));
        if let Some(earlier_sums) = self.earlier_sums {
            b.when(visited.gt(1), || {
                scope.each_vector(&self.width, |scope, _| {
                    let at = self.place(scope, held);
                    let [before, latest] =
                        [earlier_sums, self.sums].map(|buf| b.load(buf, at, lanes, None));
                    let mean = (before + latest.cast(DType::F64)) * b.get(factor).cast(DType::F64);
                    b.store(self.sums, at, mean.cast(DType::F32), None);
                });
                b.set(factor, total.like(1.0));
            });
        }
        if self.nan_to_zero {
            b.when(total.is_nan(), || {
                scope.each_vector(&self.width, |scope, col| {
                    let sum = self.with_zero_weights(scope, &[index, &[col]].concat()).splat(lanes);
                    b.store(self.sums, self.place(scope, held), sum, None);
                });
            });
        }
        let factor = b.get(factor);
        scope.each_vector(&self.width, |scope, col| {
            let sum = b.load(self.sums, self.place(scope, held), lanes, None);
            scope.finish(&[index, &[col]].concat(), sum * factor);
        });
    }
}
