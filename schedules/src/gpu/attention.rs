//! The GPU attention template, in the manner of FlashAttention: the score matrix is never stored.
//!
//! A thread block has a tile of queries, and visits the keys a tile at a time while the next tile
//! is copied. A warp owns whole rows of the scores, so the softmax runs in its registers. The
//! running sums are rescaled when the maximum score rises.
//!
//! With packed tokens, a block has queries of one item and visits only that item's keys. With many
//! keys, it [skips the tiles that are masked](super::masks).

use std::f64::consts::LOG2_E;

use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Buf, Factors, GpuStmt, Val, Var, WARP};
use anyshape_program::PHASE;

use super::accumulators::{Accumulators, FRAGMENT, Left};
use super::masks::Skipping;
use super::operand::Operand;
use super::tile::Window;
use super::unit::Unit;
use super::{Case, ENOUGH_BLOCKS, Team, Variants, decode, round_up, summary};
use crate::attention::{MASKED, Problem, ScoreBounds};
use crate::kernel::{Job, Summary};
use crate::math;
use crate::scope::{Scope, split};

/// A thread block is one warpgroup, and each warp has 16 of its queries.
const WARPS: i64 = 4;
const QUERIES: i64 = WARPS * FRAGMENT;

/// A head dimension up to this size fits one tile. A larger or unknown one is cut into tiles of
/// half this size.
const WIDEST_HEAD: i64 = 128;

/// With this much shared memory, two blocks fit a multiprocessor of an H100, and one of any other.
const SHARED_BYTES: i64 = 99 << 10;
/// The fewest queries and keys for which masked tiles are skipped. That costs a launch, one more
/// pass over the keys and values, and a look at two tiles of the mask: an estimate, not a measurement.
const WORTH_SKIPPING: [i64; 2] = [512, 1024];

#[derive(Clone, Copy)]
struct Blocking {
    unit: Unit,
    queries: i64,
}

pub fn schedule(variants: &mut Variants<'_>) {
    let problem = Problem::new(variants.job);
    let Job { graph, group, .. } = variants.job;
    if matches!(graph[group.head()].op, Op::Attention { packing: None, .. }) {
        decode::schedule(variants, &problem);
    }

    let unit = unit_for(variants.job, &problem);
    let heads: Dim = problem.batch.iter().product();
    let case =
        |when| Case { when, vectors_along: problem.width.clone(), ..Case::always(WARPS * WARP) };
    // A head of unknown size leaves no registers for skipping.
    let is_known = problem.depth.as_const().and(problem.width.as_const()).is_some();
    if let Some(bounds) = ScoreBounds::of(problem.score).filter(|_| is_known) {
        let many = problem.queries.ge(WORTH_SKIPPING[0]) & problem.keys.ge(WORTH_SKIPPING[1]);
        let blocking = Blocking { unit, queries: QUERIES };
        variants.add(case(many), |scope| write(scope, &problem, blocking, Some(&bounds)));
    }
    // Only plain FMA is slow enough for smaller tiles to pay.
    let few = (heads * problem.queries.ceil_div(QUERIES)).lt(ENOUGH_BLOCKS / 2)
        & (unit == Unit::Fma).into();
    for (queries, when) in [(QUERIES / 2, few), (QUERIES, Cond::TRUE)] {
        variants.add(case(when), |scope| write(scope, &problem, Blocking { unit, queries }, None));
    }
}

/// Chooses the multiplier. Softmax weights are rounded to f16 or bf16 if the operands have that
/// type, or were widened from the result's type.
fn unit_for(job: Job<'_>, problem: &Problem<'_>) -> Unit {
    let result = job.graph.dtype(job.group.root());
    let agree = problem.operands.iter().all(|&node| job.graph.held_as(node) == result);
    match Unit::for_type(
        if agree { result } else { job.graph.dtype(problem.operands[0]) },
        job.target,
    ) {
        unit @ Unit::Wgmma(Factors::Tf32) => unit.by_warps(),
        unit => unit,
    }
}

/// The side of a tile along an axis of a head, and how many such tiles cover the axis.
fn cut(extent: &Dim) -> (i64, Dim) {
    match extent.as_const() {
        Some(size @ ..=WIDEST_HEAD) => (round_up(size, FRAGMENT), Dim::ONE),
        _ => (WIDEST_HEAD / 2, extent.ceil_div(WIDEST_HEAD / 2).max(1)),
    }
}

impl Blocking {
    /// The most keys in a tile for which all tiles fit, with their padding.
    fn keys(self, [depth, width]: [i64; 2], is_whole: bool) -> i64 {
        let size = self.unit.dtype().size() as i64;
        let area = |rows: i64, cols: i64| match self.unit {
            Unit::Wgmma(_) => round_up(rows, 64) * round_up(cols, 64) * size,
            _ => rows * cols * size + rows.max(cols) * 16,
        };
        let weights = |keys| if self.unit == Unit::Fma { area(self.queries, keys + 4) } else { 0 };
        let bytes = |keys| {
            area(self.queries, depth) + 2 * (area(keys, depth) + area(keys, width)) + weights(keys)
        };
        // A head that is cut takes more registers for its addresses, which leaves fewer for scores.
        [64, 32]
            .into_iter()
            .find(|&keys| (is_whole || keys < 64) && bytes(keys) <= SHARED_BYTES)
            .unwrap_or(FRAGMENT)
    }
}

fn write(
    scope: &Scope<'_>,
    problem: &Problem<'_>,
    blocking: Blocking,
    bounds: Option<&ScoreBounds>,
) -> Summary {
    let (b, kernel, Blocking { unit, queries }) = (scope.builder(), scope.kernel, blocking);
    let ((depth, passes), (width, strips)) = (cut(&problem.depth), cut(&problem.width));
    let keys = blocking.keys([depth, width], passes == 1);
    let counts = [problem.batch.iter().product(), problem.queries.ceil_div(queries), strips];
    let skipping = bounds.map(|bounds| Skipping::new(scope, problem, bounds, [queries, keys]));
    let tiling = Tiling { unit, queries, keys, depth, width, passes, skipping };
    let mut schedule =
        format!("{queries} queries against {keys} keys at a time, in {}", unit.name());
    let mut tasks: Dim = counts.iter().product();
    let phase = bounds.map(|_| kernel.phase(2));

    b.start_early(unit != Unit::Fma);
    b.tasks(|task| {
        let mut attend = || {
            let sizes = counts.each_ref().map(|n| kernel.size(n));
            let [head, down, across] = split(task, &sizes)[..] else { return };
            // Under a causal mask the last queries take longest, so they start first.
            let down = if bounds.is_some() { sizes[1] - 1 - down } else { down };
            let ((scope, batch), mut own) = (scope.unravel(&problem.batch, head), problem.clone());
            let (scope, top) = (own.enter_item(&scope, &batch), down * queries);
            let is_item = own.queries.has_indices();
            b.when(b.constant(!is_item) | top.lt(scope.int(&own.queries)), || {
                schedule += &tiling.attend(&scope, &own, (head, &batch), [top, across * width]);
            });
        };
        let Some((skipping, phase)) = tiling.skipping.as_ref().zip(phase) else { return attend() };
        let bound_keys = || {
            let blocks = skipping.bound_keys(scope, problem, task);
            tasks = Dim::select(Dim::from(PHASE).equals(0), blocks, tasks.clone());
        };
        b.branch(phase.eq(0), bound_keys, attend);
    });
    schedule.extend(bounds.map(|_| "; masked keys at the ends skipped"));
    summary(schedule, tasks)
}

/// The sides of a block's tiles.
struct Tiling<'a> {
    unit: Unit,
    queries: i64,
    keys: i64,
    depth: i64,
    width: i64,
    /// How many tiles cover the depth.
    passes: Dim,
    skipping: Option<Skipping<'a>>,
}

impl Tiling<'_> {
    /// Computes the tile of the result at `top` and `left`, for `head`, whose index is `batch`.
    /// Returns a description of how the keys and values are fetched.
    fn attend<'k>(
        &self,
        scope: &Scope<'k>,
        problem: &Problem<'_>,
        (head, batch): (Val<'k>, &[Dim]),
        [top, left]: [Val<'k>; 2],
    ) -> String {
        let &Self { unit, queries, keys, depth, width, ref passes, ref skipping } = self;
        let (b, kernel, is_whole) = (scope.builder(), scope.kernel, *passes == 1);
        let (thread, blocks) = (b.thread(), scope.int(&problem.keys.ceil_div(keys)));
        let (of_queries, of_keys) = (problem.queries_at(batch), problem.keys_at(batch));
        let [q, k, v] = [
            (0, &of_queries, (0, &problem.queries), (1, false)),
            (1, &of_keys, (1, &problem.keys), (0, true)),
            (2, &of_keys, (0, &problem.keys), (0, true)),
        ]
        .map(|(n, (leading, start), (axis, length), inner)| {
            Operand::part(
                scope,
                problem.operands[n],
                leading,
                Some((axis, [start, length])),
                unit,
                inner,
            )
        });

        // Steps before `end` are taken. They start at the first tile that is needed, and wrap around.
        let span = skipping.as_ref().map(|it| it.span(scope, problem, (head, batch), top));
        let end = span.map(|[_, count]| b.var(count));
        let first_key = |step: Val<'k>| match span {
            Some([first, _]) => {
                (first + step - (first + step).lt(blocks).select(b.index(0), blocks)) * keys
            }
            None => step * keys,
        };

        let totals = kernel.shared(DType::F32, queries);
        let result = kernel.overlaid(|| unit.result(scope, [queries, width]));
        let (v_tiles, k_tiles) = (v.tile(scope, [keys, width], 2), k.tile(scope, [depth, keys], 2));
        let q_tile = q.tile(scope, [queries, depth], 1);
        // The tensor cores take the weights from the registers that had the scores.
        let weights = (unit == Unit::Fma).then(|| unit.result(scope, [queries, keys]));

        let fetch = |step: Val<'k>| {
            b.when(step.lt(end.map_or(blocks, |end| b.get(end))), || {
                if is_whole {
                    k.fetch(scope, k_tiles.stage(step & 1), [b.index(0), first_key(step)]);
                }
                v.fetch(scope, v_tiles.stage(step & 1), [first_key(step), left]);
            });
            b.gpu(GpuStmt::Commit);
        };
        let arrive = || {
            b.gpu(GpuStmt::Wait(0));
            b.barrier();
        };
        if is_whole {
            q.fetch(scope, q_tile, [top, b.index(0)]);
        }
        fetch(b.index(0));

        let sums = Accumulators::new(unit, (queries, 1), v_tiles, [WARPS, 1], thread);
        let softmax = Softmax::new(scope, problem, unit, batch, &sums, top);
        let visit = |step: Val<'k>| {
            let scores = Accumulators::new(unit, (queries, 1), k_tiles, [WARPS, 1], thread);
            b.range(0, kernel.size(passes), |pass| {
                if !is_whole {
                    b.barrier();
                    q.fetch(scope, q_tile, [top, pass * depth]);
                    k.fetch(scope, k_tiles.stage(step & 1), [pass * depth, first_key(step)]);
                    b.gpu(GpuStmt::Commit);
                }
                arrive();
                b.when(pass.eq(0), || fetch(step + 1));
                scores.add_product(Left::Tile(q_tile), k_tiles.stage(step & 1), is_whole);
                scores.wait(0);
            });
            let first = first_key(step);
            b.branch(
                (first + keys).le(scope.int(&problem.keys)),
                || softmax.score(&scores, first, true),
                || softmax.score(&scores, first, false),
            );
            softmax.softmax_step(&scores, &sums);
            if let Some(weights) = weights {
                scores.store(weights);
                b.barrier();
            }
            sums.add_product(
                weights.map_or(Left::Accumulators(&scores), Left::Tile),
                v_tiles.stage(step & 1),
                false,
            );
            sums.wait(0);
        };
        match span.zip(end) {
            None => b.range(0, blocks, visit),
            // A masked key has no weight only beside a far higher score. If a query found none,
            // a second round visits the tiles that were skipped.
            Some(([_, count], end)) => b.range(0, 2, |round| {
                b.range(round * count, b.get(end), visit);
                b.when(b.get(end).lt(blocks) & round.eq(0), || {
                    b.set(end, softmax.has_masked_query().select(blocks, count));
                    fetch(count);
                });
            }),
        }

        softmax.publish(&sums, totals);
        arrive();
        sums.store(result);
        b.barrier();
        result.each_vector(
            scope,
            Window { origin: [top, left], extents: [&problem.queries, &problem.width] },
            |scope, [row, col], sum| {
                let total = b.load(totals, scope.int(&row) - top, 1, None);
                let index = [&of_queries.0[..], &[row + &of_queries.1, col]].concat();
                scope.epilogue(&index, problem.normalized(scope, &index, sum, total))
            },
            |scope, (index, value)| scope.put(&index, value),
        );
        format!("; keys {}; values {}", k.describe(), v.describe())
    }
}

/// The online softmax of one thread, which turns its products into weights.
struct Softmax<'a, 'k> {
    problem: &'a Problem<'a>,
    unit: Unit,
    /// A scope with an index for each of the thread's queries.
    scope: Scope<'k>,
    queries: Vec<Query>,
}

struct Query {
    index: Vec<Dim>,
    peak: Var,
    /// The sum of this thread's share of the weights.
    total: Var,
}

impl<'a, 'k> Softmax<'a, 'k> {
    fn new(
        scope: &Scope<'k>,
        problem: &'a Problem<'a>,
        unit: Unit,
        batch: &[Dim],
        sums: &Accumulators<'k>,
        top: Val<'k>,
    ) -> Self {
        let (b, mut scope, mut queries) = (scope.builder(), scope.clone(), Vec::new());
        for down in sums.offsets(0) {
            // A row beyond the last query reads that one's mask, and is never stored.
            let (row, query) = (top + sums.first()[0] + down, &problem.queries);
            let (inner, row) = scope.at(query, row.min(scope.int(query) - 1));
            let (inner, [_, index]) = problem.query_at(inner, batch, &row);
            let [peak, total] = [f32::NEG_INFINITY, 0.0].map(|start| b.var(b.constant(start)));
            scope = inner;
            queries.push(Query { index, peak, total });
        }
        Self { problem, unit, scope, queries }
    }

    /// Replaces the products with the keys from `first` on by their scores.
    fn score(&self, scores: &Accumulators<'k>, first: Val<'k>, is_full: bool) {
        let (b, keys) = (self.scope.builder(), &self.problem.keys);
        let rows: Vec<_> = (0..self.queries.len()).map(|row| scores.row(row)).collect();
        for (col, across) in scores.offsets(1).into_iter().enumerate() {
            let key = first + scores.first()[1] + across;
            let exists = b.constant(is_full) | key.lt(self.scope.int(keys));
            let (scope, key) = self.problem.key_at(&self.scope.guarded(exists), key);
            for (query, row) in self.queries.iter().zip(&rows) {
                let formula = self.problem.formula(Some(b.get(row[col])));
                let score = scope
                    .eval(
                        formula,
                        self.problem.score,
                        &[&query.index[..], std::slice::from_ref(&key)].concat(),
                    )
                    .0;
                b.set(row[col], exists.select(score, f64::NEG_INFINITY));
            }
        }
    }

    /// `exp(x) * 2^power`. The hardware's approximate `exp2` serves the tensor cores, which round a
    /// weight to far fewer digits.
    fn exp(&self, x: Val<'k>, power: Val<'k>) -> Val<'k> {
        match self.unit {
            Unit::Fma => math::exp_nonpositive(x) * exp2_int(power),
            _ => x.fma(LOG2_E, power.cast(DType::F32)).exp2(),
        }
    }

    /// Replaces scores by weights, and scales the earlier `sums` to match.
    fn softmax_step(&self, scores: &Accumulators<'k>, sums: &Accumulators<'k>) {
        let b = self.scope.builder();
        // Values of `f16` cannot overflow a sum, and weights of it have no range to spare.
        let is_f16 = self.unit.dtype() == DType::F16;
        let power = if is_f16 { b.zero(DType::I32) } else { headroom(&self.scope, self.problem) };
        for (row, query) in self.queries.iter().enumerate() {
            // The maximum skips a NaN, which makes the total NaN anyway.
            let earlier = b.get(query.peak);
            let own = pairwise(
                scores.row(row).into_iter().map(|var| b.get(var)).collect(),
                Val::max_number,
            );
            let peak = scores.across_row(own, Val::max_number).max_number(earlier);
            // While every key so far is masked, the weights must be 0, not `exp(-inf + inf)`.
            let shift = peak.max_number(b.constant(f32::MIN));
            let decay = self.exp(earlier - shift, b.zero(DType::I32));
            let weight = |var| {
                b.set(var, self.exp(b.get(var) - shift, power));
                b.get(var)
            };
            let added = pairwise(scores.row(row).into_iter().map(weight).collect(), |x, y| x + y);
            b.set(query.peak, peak);
            b.set(query.total, b.get(query.total).fma(decay, added));
            sums.row(row).into_iter().for_each(|var| b.set(var, b.get(var) * decay));
        }
    }

    /// Whether a query of the block has no score yet that outweighs a masked one. The whole block
    /// must get here.
    fn has_masked_query(&self) -> Val<'k> {
        let b = self.scope.builder();
        let own = pairwise(self.queries.iter().map(|it| b.get(it.peak)).collect(), Val::min);
        Team::new(&self.scope, b.threads()).combine(&self.scope, own, Val::min).lt(MASKED / 2.0)
    }

    /// Stores the total of each query's weights.
    fn publish(&self, sums: &Accumulators<'k>, totals: Buf) {
        let (b, [row, col]) = (self.scope.builder(), sums.first());
        for (query, down) in self.queries.iter().zip(sums.offsets(0)) {
            b.store(
                totals,
                row + down,
                sums.across_row(b.get(query.total), |x, y| x + y),
                Some(col.eq(0)),
            );
        }
    }
}

/// The power of two that keeps the total of the weights under 1, and so a sum from overflowing where
/// the mean is finite.
pub fn headroom<'k>(scope: &Scope<'k>, problem: &Problem<'_>) -> Val<'k> {
    let exponent = (scope.int(&problem.keys) + 1).cast(DType::F32).bitcast(DType::I32) >> 23;
    -exponent + 126
}

pub fn exp2_int(power: Val<'_>) -> Val<'_> {
    ((power + 127) << 23).bitcast(DType::F32)
}

/// Combines `values` in a balanced tree, which shortens the dependency chain.
pub fn pairwise<'k>(
    mut values: Vec<Val<'k>>,
    combine: impl Fn(Val<'k>, Val<'k>) -> Val<'k>,
) -> Val<'k> {
    while values.len() > 1 {
        values =
            values.chunks(2).filter_map(|pair| pair.iter().copied().reduce(&combine)).collect();
    }
    values[0]
}
