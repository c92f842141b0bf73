//! The attention template. The score matrix is never stored.
//!
//! A block has a tile of queries, and meets the keys a tile at a time. Their products go to shared
//! memory, where a few threads for each query turn them into weights. As on a CPU, the sums so far
//! are scaled down when the greatest score rises.

use anyshape_ir::loops::{Buf, GpuStmt, Val, Var, WARP};
use anyshape_ir::{Cond, DType, Dim};

use super::operand::Operand;
use super::sums::{Sums, Unit};
use super::tile::{Tile, Window};
use super::{Case, ENOUGH_BLOCKS, THREADS, Team, Variants, decode, summary};
use crate::attention::Problem;
use crate::kernel::{Job, Summary};
use crate::math;
use crate::scope::{Scope, split};

/// With up to this many queries a tile is nearly empty, and would walk the keys alone.
const FEW_QUERIES: i64 = 2;

const WARPS: [i64; 2] = [2, 2];

/// A head up to this size is taken whole. A larger or an unknown one is cut into halves of that.
const WIDEST_HEAD: i64 = 128;

pub fn schedule(variants: &mut Variants<'_>) {
    let problem = Problem::new(variants.job);
    let when = problem.queries.le(FEW_QUERIES);
    let case = Case { when, vectors_along: problem.width.clone(), ..Case::always(THREADS) };
    variants.add(case, |scope| decode::attention(scope, &problem));
    let heads: Dim = problem.batch.iter().product();
    let many = (heads * problem.queries.floor_div(64)).ge(2 * ENOUGH_BLOCKS);
    for (queries, when) in [(64, many), (32, Cond::TRUE)] {
        let threads = WARPS[0] * WARPS[1] * WARP;
        let case = Case { when, vectors_along: problem.width.clone(), ..Case::always(threads) };
        variants.add(case, |scope| write(scope, &problem, queries));
    }
}

/// Weights are rounded to a half if the operands are halves, or were the half that the result will be.
fn unit_for(job: Job<'_>, problem: &Problem<'_>) -> Unit {
    let result = job.graph.dtype(job.group.root());
    let agree = problem.operands.iter().all(|&node| job.graph.held_as(node) == result);
    Unit::for_type(if agree { result } else { job.graph.dtype(problem.operands[0]) }, job.target)
}

/// The side of a tile along an axis of a head, and how many such tiles cover the axis.
fn cut(extent: &Dim, multiple: u64) -> (i64, Dim) {
    match extent.as_const() {
        Some(size @ ..=WIDEST_HEAD) => {
            ((size.max(1) as u64).next_multiple_of(multiple) as i64, Dim::ONE)
        }
        _ => (WIDEST_HEAD / 2, extent.ceil_div(WIDEST_HEAD / 2).max(1)),
    }
}

fn write(scope: &Scope<'_>, problem: &Problem<'_>, queries: i64) -> Summary {
    let (b, kernel, unit) = (scope.builder(), scope.kernel, unit_for(scope.kernel.job(), problem));
    let ((depth, passes), (width, strips)) = (cut(&problem.depth, 16), cut(&problem.width, 32));
    // Either way, the tiles take under 80 KB.
    let keys = if depth.max(width) > WIDEST_HEAD / 2 { 32 } else { 64 };
    let counts = [problem.batch.iter().product(), problem.queries.ceil_div(queries), strips];

    let mut schedule =
        format!("{queries} queries against {keys} keys at a time, in {}", unit.name());

    b.tasks(|task| {
        let [head, down, across] = split(task, &counts.each_ref().map(|n| kernel.size(n)))[..]
        else {
            return;
        };
        let (scope, batch) = scope.unravel(&problem.batch, head);
        let (top, left) = (down * queries, across * width);
        let [q, k, v] = [(0, 1), (1, 0), (2, 0)]
            .map(|(n, inner)| Operand::new(&scope, problem.operands[n], &batch, unit, inner));
        schedule += &format!("; keys {}; values {}", k.describe(), v.describe());
        let softmax = Softmax::new(&scope, unit, [queries, keys]);
        let result = kernel.overlaid(|| Tile::new(&scope, DType::F32, [queries, width], 1, 1));
        let factors = [q.tile(&scope, [queries, depth], 1), k.tile(&scope, [depth, keys], 1)];
        let values = v.tile(&scope, [keys, width], 1);
        let sums = Sums::new(unit, [softmax.weights, values], WARPS, b);

        b.range(0, kernel.size(&problem.keys.ceil_div(keys)), |block| {
            v.fetch(&scope, values, [block * keys, left]);
            let products = Sums::new(unit, factors, WARPS, b);
            b.range(0, kernel.size(&passes), |pass| {
                b.when(pass.gt(0), || b.barrier());
                let is_stale = block.eq(0) | kernel.size(&passes).gt(1);
                b.when(is_stale, || q.fetch(&scope, factors[0], [top, pass * depth]));
                k.fetch(&scope, factors[1], [pass * depth, block * keys]);
                b.gpu(GpuStmt::Commit);
                b.gpu(GpuStmt::Wait(0));
                b.barrier();
                products.add_product(factors[0], factors[1]);
            });
            products.store(softmax.scores);
            b.barrier();
            let window =
                Window { origin: [top, block * keys], extents: [&problem.queries, &problem.keys] };
            softmax.weigh(&scope, problem, &batch, window);
            b.barrier();
            sums.scale_rows(|row| b.load(softmax.by_row, row, 1, None));
            sums.add_product(softmax.weights, values);
            b.barrier();
        });

        softmax.publish(softmax.team.combine(&scope, b.get(softmax.total), |x, y| x + y));
        sums.store(result);
        b.barrier();
        let window = Window { origin: [top, left], extents: [&problem.queries, &problem.width] };
        result.each_vector(&scope, window, |scope, at, cell| {
            let total = b.load(softmax.by_row, cell[0], 1, None);
            let (index, sum) = ([&batch[..], &at].concat(), result.load(cell, scope.lanes()));
            scope.finish(&index, problem.normalized(scope, &index, sum, total));
        });
    });
    summary(schedule, counts.iter().product())
}

/// Turns a tile of products into weights. A team has one query from start to end.
struct Softmax<'k> {
    unit: Unit,
    team: Team<'k>,
    scores: Tile<'k>,
    weights: Tile<'k>,
    /// One number from each team for the whole block.
    by_row: Buf,
    peak: Var,
    /// The sum of this thread's share of the weights.
    total: Var,
}

impl<'k> Softmax<'k> {
    fn new(scope: &Scope<'k>, unit: Unit, shape: [i64; 2]) -> Self {
        let (b, scores) = (scope.builder(), Tile::new(scope, DType::F32, shape, 1, 1));
        Self {
            unit,
            team: Team::new(scope, b.threads() / shape[0]),
            scores,
            weights: if unit.dtype() == DType::F32 {
                scores
            } else {
                unit.tile(scope, unit.dtype(), shape, 1, 1)
            },
            by_row: scope.kernel.shared(DType::F32, shape[0]),
            peak: b.var(b.constant(f32::NEG_INFINITY)),
            total: b.var(b.zero(DType::F32)),
        }
    }

    fn publish(&self, value: Val<'k>) {
        value.builder.store(self.by_row, self.team.number(), value, Some(self.team.member().eq(0)));
    }

    /// Also publishes the factor by which the query's earlier sums shrink.
    fn weigh(
        &self,
        scope: &Scope<'k>,
        problem: &Problem<'_>,
        batch: &[Dim],
        window: Window<'_, 'k>,
    ) {
        let (b, row, shape) = (scope.builder(), self.team.number(), self.scores.shape);
        let earlier = b.get(self.peak);
        self.team.each(b.index(shape[1]), |col| {
            let score = b.var(b.constant(f32::NEG_INFINITY));
            b.when(window.contains(scope, shape, [row, col]), || {
                let (scope, at) = window.index(scope, [row, col]);
                let formula = problem.formula(Some(self.scores.load([row, col], 1)));
                b.set(score, scope.eval(formula, problem.score, &[batch, &at].concat()).0);
            });
            self.scores.store([row, col], b.get(score));
            // The peak may skip a NaN, which then spoils the total anyway.
            b.set(self.peak, b.get(self.peak).at_least(b.get(score)));
        });
        let peak = self.team.combine(scope, b.get(self.peak), Val::at_least);
        // While every key so far is masked, the weights must be 0, not `exp(-inf + inf)`.
        let shift = peak.at_least(f64::from(f32::MIN));
        let decay = math::exp_nonpositive(earlier - shift);
        b.set(self.peak, peak);
        b.set(self.total, b.get(self.total) * decay);
        self.team.each(b.index(shape[1]), |col| {
            let weight = math::exp_nonpositive(self.scores.load([row, col], 1) - shift);
            self.weights.store([row, col], self.unit.stored(weight));
            b.set(self.total, b.get(self.total) + weight);
        });
        self.publish(decay);
    }
}
