//! GPU matmuls of one row or a few, as in a language model's decoding step. The weights are read
//! once, straight into registers, and no sum is split between blocks.
//!
//! A thread issues the loads of all its weights before it reads the row, so they overlap the kernel
//! that produces the row.

use anyshape_core::dim::unflatten;
use anyshape_core::{DType, Dim};
use anyshape_graph::{Blockwise, Op, Physical};
use anyshape_loops::{Val, WARP};
use anyshape_program::PANEL;

use super::mapping::{common_power, spatial};
use super::matmul::is_image;
use super::tile::{Layout, Spot, Tile};
use super::unit::Unit;
use super::{Case, ENOUGH_BLOCKS, LANES, THREADS, Team, Variants, power_of_two, summary, widest};
use crate::kernel::Summary;
use crate::matmul::Problem;
use crate::scope::{Scope, split};

/// Each row reads the weights again, from the cache. Up to this many rows, that can beat a tile.
const FEW_ROWS: i64 = 4;

/// For weights that are not quantised, several rows beat a tile only up to this many multiply-adds.
const LITTLE_WORK: i64 = 8 << 20;

/// The vectors of weights that a thread loads at once.
const AT_ONCE: i64 = 8;

pub fn schedule(variants: &mut Variants<'_>, problem: &Problem, unit: Unit) {
    let job = variants.job;
    let (head, few) = (&job.graph[job.group.head()], problem.rows.le(FEW_ROWS));
    let (Some(depth @ 1..), Some(cols @ 1..), false) =
        (problem.depth.as_const(), problem.cols.as_const(), is_image(problem))
    else {
        return;
    };
    let plain = |threads| Case { vectors_along: problem.depth.clone(), ..Case::always(threads) };
    if let Op::Physical(Physical::BlockMatMul { format, .. }) = head.op {
        if depth % format.parts() == 0 {
            let case = Case { when: few, lanes: Some(LANES), ..plain(THREADS) };
            variants.add(case, |scope| of_quantized(scope, problem, format, [depth, cols]));
        }
        return;
    }
    let inner = job.graph.rank(head.args[1]) - 2;
    if job.irregularity_along(head.args[1], inner..inner + 1) > 0 {
        return;
    }
    let (lanes, enough) = (widest(unit.dtype()), ENOUGH_BLOCKS * THREADS);
    let vectors = depth / i64::from(lanes);
    let size =
        power_of_two((vectors / AT_ONCE).max((enough / cols).min(vectors / 2)).max(4)).min(THREADS);
    let when = problem.rows.le(1) | few & problem.rows.le(LITTLE_WORK / depth / cols);
    let case =
        Case { when, lanes: Some(lanes), ..plain(if size > WARP { size } else { THREADS / 2 }) };
    variants.add(case, |scope| by_teams(scope, problem, Team::new(scope, size), unit.sum(), depth));
}

/// Gives `body` a block's row, with the index of its matrix first, and its first column.
fn each_block<'k>(
    scope: &Scope<'k>,
    problem: &Problem,
    cols: i64,
    body: impl FnOnce(&Scope<'k>, &[Dim], Val<'k>),
) -> Dim {
    let counts =
        [problem.batch.iter().product(), problem.cols.ceil_div(cols), problem.rows.clone()];
    scope.builder().tasks(|task| {
        let [matrix, strip, row] = split(task, &counts.each_ref().map(|n| scope.int(n)))[..] else {
            return;
        };
        let (scope, batch) = scope.unravel(&problem.batch, matrix);
        let (scope, row) = scope.at(&problem.rows, row);
        body(&scope, &[batch, unflatten(&row, &problem.row_axes)].concat(), strip * cols);
    });
    counts.iter().product()
}

/// Distributes `count` items among `workers`, and passes `body` those of `worker`, at most `most`
/// at a time. Each item is its number and whether it exists.
fn distribute<'k>(
    worker: Val<'k>,
    [count, workers]: [i64; 2],
    most: i64,
    body: impl FnOnce(Vec<[Val<'k>; 2]>),
) {
    let (b, turns) = (worker.builder, (count + workers - 1) / workers);
    let rounds = (turns + most - 1) / most;
    let batch = (turns + rounds - 1) / rounds;
    b.range(0, rounds, |round| {
        let item = |n: i64| {
            let number = round * (batch * workers) + worker + n * workers;
            let is_sure = ((rounds - 1) * batch + n + 1) * workers <= count;
            [number, b.constant(is_sure) | number.lt(count)]
        };
        body((0..batch).map(item).collect());
    });
}

/// A team has one column, whose weights are adjacent.
fn by_teams<'k>(
    scope: &Scope<'k>,
    problem: &Problem,
    team: Team<'k>,
    dtype: DType,
    depth: i64,
) -> Summary {
    let (b, args) = (scope.builder(), &scope.kernel.graph[scope.kernel.group.head()].args);
    let tasks = each_block(scope, problem, b.threads() / team.size, |scope, row, first| {
        // Teams beyond the last column repeat it, since a whole warp must shuffle.
        let (wanted, cols) = (first + team.number(), scope.int(&problem.cols));
        let (scope, col) = scope.at(&problem.cols, wanted.min(cols - 1));
        let sum = b.var(b.zero(dtype).splat(scope.kernel.target.lanes));
        distribute(team.member(), [depth / scope.kernel.lanes(), team.size], AT_ONCE, |items| {
            let weights = |[number, exists]: [Val<'k>; 2]| {
                let (scope, k) = scope.guarded(exists).vector(&problem.depth, number, None);
                let weights = scope.value(
                    args[1],
                    &[&row[..problem.batch.len()], &[k.clone(), col.clone()]].concat(),
                );
                (scope, k, weights, exists)
            };
            let all: Vec<_> = items.into_iter().map(weights).collect();
            let total = all.into_iter().fold(b.get(sum), |sum, (scope, k, weights, exists)| {
                let x = scope.value(args[0], &[row, &[k]].concat());
                exists.select(x.cast(dtype).fma(weights.cast(dtype), sum), sum)
            });
            b.set(sum, total);
        });
        let total =
            team.combine(&scope, b.get(sum).across_lanes(|x, y| x + y).lane(0), |x, y| x + y);
        b.when(team.member().eq(0) & wanted.lt(cols), || {
            scope.finish(&[row, &[col]].concat(), total)
        });
    });
    summary(format!("{} threads for each element, along the weights", team.size), tasks)
}

/// The kernel for block-quantised weights. A thread has four columns of a panel, and a share of
/// their packed words.
fn of_quantized<'k>(
    scope: &Scope<'k>,
    problem: &Problem,
    format: Blockwise,
    [depth, cols]: [i64; 2],
) -> Summary {
    let (b, args, lanes) = (
        scope.builder(),
        &scope.kernel.graph[scope.kernel.group.head()].args,
        scope.kernel.lanes(),
    );
    let width = power_of_two(cols / ENOUGH_BLOCKS).clamp(2 * lanes, PANEL);
    let (shares, words, in_block) =
        (THREADS * lanes / width, depth / format.parts(), format.block as i64 / format.parts());
    // A thread takes this many words in a row, which share their scale.
    let run = [words, in_block]
        .into_iter()
        .fold(power_of_two(words / shares).min(4), |run, n| common_power(n, run));
    let tasks = each_block(scope, problem, width, |scope, row, first| {
        let [share, vector] = spatial([shares, width / lanes]).first(b.thread());
        let (in_panel, panel) = scope.at(&problem.cols.ceil_div(PANEL), first / PANEL);
        let (in_panel, col) =
            in_panel.vector(&PANEL.into(), (first & (PANEL - 1)) / lanes + vector, None);
        let sum = b.var(b.zero(DType::F32).splat(LANES));
        distribute(share, [words / run, shares], AT_ONCE / run, |items| {
            let weights = |&[number, exists]: &[Val<'k>; 2]| {
                let (scope, number) = in_panel.guarded(exists).at(&(words / run).into(), number);
                let read =
                    |arg: usize, at| scope.value(args[arg], &[panel.clone(), at, col.clone()]);
                let packed: Vec<_> = (0..run).map(|n| read(1, &number * run + n)).collect();
                (
                    packed,
                    [2, 3].map(|arg| read(arg, number.floor_div(in_block / run)).cast(DType::F32)),
                )
            };
            let all: Vec<_> = items.iter().map(weights).collect();
            for ([number, exists], (packed, [scale, zero])) in items.into_iter().zip(all) {
                let (bias, mut dot) = (zero + (1i64 << format.bits), b.zero(DType::F32));
                let quads = run * format.parts() / lanes;
                for quad in 0..quads {
                    let (scope, k) =
                        scope.guarded(exists).vector(&problem.depth, number * quads + quad, None);
                    let x = scope.value(args[0], &[row, &[k]].concat());
                    for (lane, k) in (0..LANES).zip(quad * lanes..) {
                        let weight = biased(
                            packed[(k / format.parts()) as usize],
                            format,
                            k % format.parts(),
                        );
                        dot = (weight - bias).fma(x.lane(lane), dot);
                    }
                }
                b.set(sum, exists.select(dot.fma(scale, b.get(sum)), b.get(sum)));
            }
        });

        let sums = Tile::new(scope, DType::F32, [shares, width], (1, Layout::Padded(16)), 1);
        sums.store(Spot([share, vector * lanes], [0, 0]), b.get(sum));
        b.barrier();
        let team = Team::new(scope, THREADS / width);
        let part = |n| sums.load(Spot([team.member(), team.number()], [n * team.size, 0]), 1);
        let total =
            team.combine(scope, (1..lanes).fold(part(0), |sum, n| sum + part(n)), |x, y| x + y);
        b.when(team.member().eq(0) & (first + team.number()).lt(cols), || {
            let (scope, col) = scope.at(&problem.cols, first + team.number());
            scope.finish(&[row, &[col]].concat(), total);
        });
    });
    summary(format!("a block for each {width} elements, decoding in registers"), tasks)
}

/// Quantised weight number `part` of `word`, plus `2^bits`. That is an `f32` whose leading mantissa
/// bits are the weight, which is quicker to build than a conversion.
fn biased(word: Val<'_>, format: Blockwise, part: i64) -> Val<'_> {
    let (bits, word) = (format.bits as i64, word.bitcast(DType::U32));
    let by = 23 - bits - format.shift(part);
    let moved = if by < 0 { word >> -by } else { word << by };
    (moved & (((1 << bits) - 1) << (23 - bits)) | ((127 + bits) << 23)).bitcast(DType::F32)
}
