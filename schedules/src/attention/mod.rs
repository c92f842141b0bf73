//! The attention templates. The score matrix is never stored.
//!
//! A query meets the keys a block at a time, and keeps the greatest score so far, the sum of the
//! weights and the weighted sum of the values. When a later block raises the greatest score, the two
//! sums are scaled down to match.

mod decode;
mod masks;
mod tiled;

use anyshape_ir::graph::{Expr, NodeId, Op, TensorType};
use anyshape_ir::loops::{Buf, Nest, PANEL, Val, Word};
use anyshape_ir::program::Variant;
use anyshape_ir::{DType, Dim};

pub use tiled::TASK_QUERIES;

use crate::element::{Formula, rounded};
use crate::kernel::{Job, Kernel};
use crate::math;
use crate::scope::{Scope, quotient};
use crate::tiles::as_factor;

/// Up to this many queries, packing the keys and values costs more than tiles save.
const FEW_QUERIES: i64 = 2;

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let mut shape = job.graph.shape(job.group.head());
    job.either(last_two(&mut shape)[0].le(FEW_QUERIES), decode::attention, tiled::attention)
}

fn last_two(shape: &mut Vec<Dim>) -> [Dim; 2] {
    let matrix = shape.split_off(shape.len() - 2);
    [matrix[0].clone(), matrix[1].clone()]
}

/// The operator, as every template sees it.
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
}

/// What both templates for CPUs have in common.
struct Attention<'g> {
    problem: Problem<'g>,
    /// The width in whole panels.
    padded: Dim,
    /// For each query that is held: the query itself, its greatest score, the sum of its weights,
    /// and its weighted values.
    query_rows: Buf,
    peaks: Buf,
    totals: Buf,
    sums: Buf,
}

/// One query, with a block of its products with the keys.
struct Row<'a, 'k> {
    /// Without the last axis.
    index: &'a [Dim],
    /// Its number among those that are held.
    held: Val<'k>,
    scores: Buf,
    /// Gets the weights, at the same offsets. It may be `scores`.
    weights: Buf,
    /// Where the block's first product is.
    start: Val<'k>,
    keys: [Val<'k>; 2],
}

impl<'g> Problem<'g> {
    pub fn new(Job { graph, group, .. }: Job<'g>) -> Self {
        let node = group.head();
        let (Op::Attention { score, nan_to_zero }, args) = (&graph[node].op, &graph[node].args)
        else {
            unreachable!("scheduled for attention only")
        };
        let mut batch = graph.shape(node);
        let ([queries, width], [depth, keys]) =
            (last_two(&mut batch), last_two(&mut graph.shape(args[1])));
        let (operands, nan_to_zero) = ([args[0], args[1], args[2]], *nan_to_zero);
        let mut types: Vec<TensorType> = args.iter().map(|&arg| graph.ty(arg)).collect();
        // In the score, this stands for the product.
        types[0].dtype = DType::F32;
        Self { node, operands, types, score, nan_to_zero, batch, queries, depth, keys, width }
    }

    pub fn formula<'k>(&self, product: Option<Val<'k>>) -> Formula<'_, 'k> {
        Formula { node: self.node, product, types: &self.types }
    }

    /// A result, from a weighted `sum` of values and the `total` of the weights.
    pub fn normalized<'k>(&self, scope: &Scope<'k>, sum: Val<'k>, total: Val<'k>) -> Val<'k> {
        // Without keys the result is an empty sum. With all of them masked it is 0 / 0.
        let is_zero = if self.nan_to_zero { !total.gt(0.0) } else { scope.int(&self.keys).eq(0) };
        is_zero.select(sum.like(0.0), sum * (total.like(1.0) / total))
    }
}

impl<'g> std::ops::Deref for Attention<'g> {
    type Target = Problem<'g>;

    fn deref(&self) -> &Problem<'g> {
        &self.problem
    }
}

impl<'g> Attention<'g> {
    /// With scratch for `held` queries, as the left factors of `word`.
    fn new(kernel: &Kernel<'g>, held: i64, word: Word) -> Self {
        let problem = Problem::new(kernel.job());
        let padded = problem.width.ceil_div(PANEL) * PANEL;
        let query_rows = kernel.scratch(word.left(), &problem.depth * held);
        let [peaks, totals, sums] =
            [&Dim::ONE, &Dim::ONE, &padded].map(|each| kernel.scratch(DType::F32, each * held));
        Self { problem, padded, query_rows, peaks, totals, sums }
    }

    /// Starts to hold the query at `index`.
    fn start<'k>(&self, scope: &Scope<'k>, index: &[Dim], held: Val<'k>) {
        let b = scope.builder();
        scope.each_vector(&self.depth, |scope, col| {
            let query =
                scope.value(self.operands[0], &[index, &[col]].concat()).splat(scope.lanes());
            b.store(
                self.query_rows,
                held * scope.int(&self.depth) + scope.first(),
                as_factor(query, b.element_type(self.query_rows)),
                scope.mask,
            );
        });
        b.store(self.peaks, held, b.constant(f32::NEG_INFINITY), None);
    }

    /// Turns a row's products into weights. `later` says whether a block came before.
    fn weigh<'k>(&self, scope: &Scope<'k>, row: &Row<'_, 'k>, later: Val<'k>) {
        let &Row { index, held, scores, weights: into, start, keys } = row;
        let (b, lanes) = (scope.builder(), scope.kernel.target.lanes);
        let (earlier, lowest) = (b.load(self.peaks, held, 1, None), b.constant(f32::NEG_INFINITY));

        // The peak may skip a NaN, which then spoils the total anyway.
        let peak = b.var(earlier.splat(lanes));
        scope.vectors(&self.keys, keys, |scope, key| {
            let at = start - keys[0] + scope.first();
            let formula = self.formula(Some(b.load(scores, at, lanes, None)));
            let score =
                scope.or_else(scope.eval(formula, self.score, &[index, &[key]].concat()).0, lowest);
            b.store(scores, at, score, None);
            b.set(peak, b.get(peak).at_least(score));
        });
        let peak = b.get(peak).across_lanes(Val::at_least);
        // While every key so far is masked, the weights must be 0, not `exp(-inf + inf)`.
        let shift = peak.at_least(f64::from(f32::MIN));

        let total = b.var(b.zero(DType::F32).splat(lanes));
        let vectors = quotient(keys[1] - keys[0] + i64::from(lanes - 1), b.index(lanes.into()));
        b.range(0, vectors, |number| {
            let at = start + number * i64::from(lanes);
            let mut weights = math::exp_nonpositive(b.load(scores, at, lanes, None) - shift);
            if b.element_type(into) == DType::U16 {
                weights = rounded(weights, DType::BF16);
            }
            b.store(into, at, as_factor(weights, b.element_type(into)), None);
            b.set(total, b.get(total) + weights);
        });
        let total = b.var(b.get(total).across_lanes(|x, y| x + y).lane(0));

        b.when(later, || {
            let decay = math::exp_nonpositive(earlier - shift.lane(0));
            b.set(total, b.load(self.totals, held, 1, None).fma(decay, b.get(total)));
            scope.each_vector(&self.width, |scope, _| {
                let at = held * scope.int(&self.padded) + scope.first();
                b.store(self.sums, at, b.load(self.sums, at, lanes, None) * decay, None);
            });
        });
        b.store(self.peaks, held, peak.lane(0), None);
        b.store(self.totals, held, b.get(total), None);
    }

    /// Takes a query that has met all its keys through the epilogue.
    fn finish<'k>(&self, scope: &Scope<'k>, index: &[Dim], held: Val<'k>) {
        let b = scope.builder();
        let total = b.load(self.totals, held, 1, None);
        scope.each_vector(&self.width, |scope, col| {
            let at = held * scope.int(&self.padded) + scope.first();
            let sum = b.load(self.sums, at, scope.lanes(), None);
            scope.finish(&[index, &[col]].concat(), self.normalized(scope, sum, total));
        });
    }
}
