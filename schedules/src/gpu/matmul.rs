//! The GPU matmul template. A convolution is a matmul whose left operand is windows of an image
//! (implicit GEMM).
//!
//! A thread block has one tile of the result. While it multiplies one step of the inner axis, the
//! next steps are copied to shared memory. At the end the accumulators pass through shared memory
//! too, so the epilogue's code is short and its accesses are coalesced.
//!
//! With too few tiles to fill the device, the inner axis is split between blocks (split-K). A
//! second phase adds up their partial sums, in order, and runs the epilogue.

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, Dim};
use anyshape_graph::{Op, Physical};
use anyshape_loops::{Buf, Factors, GpuStmt, Val, WARP};
use anyshape_program::PHASE;
use anyshape_targets::Gpu;

use super::accumulators::{Accumulators, FRAGMENT, Left};
use super::compute::each_vector;
use super::mapping::Cell;
use super::operand::Operand;
use super::tile::{Tile, Window};
use super::unit::Unit;
use super::{Case, ENOUGH_BLOCKS, Variants, matvec, round_up, summary};
use crate::Processor;
use crate::kernel::{Job, Summary, is_weight};
use crate::matmul::Problem;
use crate::scope::{Scope, quotient, split};

/// The number of multiprocessors in an H100.
const MULTIPROCESSORS: i64 = 132;

/// Blocks that run together lie in this many rows of tiles, so that they share operands in the cache.
const ROWS_TOGETHER: i64 = 8;

/// The parts of a split sum that a thread loads at once.
const PARTS_AT_ONCE: i64 = 4;

#[derive(Clone, Copy)]
struct Blocking {
    unit: Unit,
    shape: [i64; 2],
    warps: [i64; 2],
    /// The length of a step along the inner axis, in bytes.
    step: i64,
    /// How many steps shared memory holds.
    stages: i64,
    /// How many products may still be running when the next one starts.
    overlap: i64,
    /// The blocks that share a multiprocessor.
    resident: i64,
    /// If the inner axis may be split: the blocks to aim for, and the fewest steps that are worth one.
    split: Option<[i64; 2]>,
}

impl Blocking {
    fn depth(self) -> i64 {
        self.step / self.unit.dtype().size() as i64
    }

    /// How many matrices there are, and how many tiles down and across each.
    fn tiles(self, problem: &Problem) -> [Dim; 3] {
        [
            problem.batch.iter().product(),
            problem.rows.ceil_div(self.shape[0]),
            problem.cols.ceil_div(self.shape[1]),
        ]
    }

    /// Whether there are this many tiles, and they are over half full.
    fn fills(self, problem: &Problem, tiles: i64) -> Cond {
        self.tiles(problem).iter().product::<Dim>().ge(tiles)
            & problem.rows.gt(self.shape[0] / 2)
            & problem.cols.gt(self.shape[1] / 2)
    }
}

/// Whether the rows are the pixels of an image, which are hardly ever few.
pub fn is_image(problem: &Problem) -> bool {
    problem.row_axes.iter().filter(|size| **size != 1).count() > 2
}

fn unit_for(Job { graph, group, target }: Job<'_>) -> Unit {
    let (head, args) = (group.head(), &graph[group.head()].args);
    let factors = match graph[head].op {
        Op::Physical(Physical::BlockMatMul { .. }) => graph.held_as(args[0]),
        _ => graph.halves_of(head).unwrap_or(graph.dtype(args[0])),
    };
    // `wgmma` would truncate a right operand, so it gets only weights, which are rounded already.
    let is_rounded =
        matches!(graph[args[1]].op, Op::Transpose(_)) && is_weight(graph, graph[args[1]].args[0]);
    match Unit::for_type(factors, target) {
        unit @ Unit::Wgmma(Factors::Tf32) if !is_rounded => unit.by_warps(),
        unit => unit,
    }
}

/// The blockings to try in turn, and last the one for any size. They were measured on an H100.
fn blockings(problem: &Problem, unit: Unit, gpu: Gpu) -> (Vec<(Blocking, Cond)>, Blocking) {
    // The columns are shared evenly between as few tiles as can hold them.
    let width = |most: i64| match problem.cols.as_const() {
        Some(cols) => round_up((cols - 1) / (round_up(cols, most) / most) + 1, 32),
        None => most,
    };
    let (shape, warps, split) = ([64, width(64)], [2, 2], Some([ENOUGH_BLOCKS, 4]));
    let small =
        Blocking { unit, shape, warps, step: 128, stages: 3, overlap: 0, resident: 2, split };
    let flat =
        Blocking { unit: unit.by_warps(), shape: [16, 64], warps: [1, 4], stages: 4, ..small };
    let large = Blocking { shape: [128, width(128)], step: 64, stages: 4, split: None, ..small };
    let mut all = vec![(flat, problem.rows.le(flat.shape[0]) & (!is_image(problem)).into())];
    let small = match unit {
        Unit::Fma => {
            // With three blocks, a few registers may spill. Only `sm_90a` was timed that way.
            let resident = if gpu == Gpu::Sm90a { 3 } else { 2 };
            let large =
                Blocking { shape: [128, width(64)], warps: [4, 1], stages: 3, resident, ..large };
            all.push((large, large.fills(problem, 6 * ENOUGH_BLOCKS)));
            Blocking { step: 64, resident, split: Some([3 * ENOUGH_BLOCKS, 4]), ..small }
        }
        Unit::Mma(_) => {
            all.push((large, large.fills(problem, ENOUGH_BLOCKS)));
            small
        }
        Unit::Wgmma(factors) => {
            // A left factor in registers must stay there until its product ends.
            let overlap = i64::from(factors != Factors::Tf32);
            // With two blocks on a multiprocessor, one's epilogue hides behind the other's products.
            let paired = Blocking { warps: [8, 1], step: 128, stages: 3, ..large };
            let deep = Blocking { stages: 5, overlap, resident: 1, ..paired };
            let wide = Blocking { shape: [128, width(256)], stages: 4, ..deep };
            let is_long = |steps: i64| problem.depth.ge(steps * deep.depth());
            let has = |tiles: i64| wide.fills(problem, tiles);
            // Just over one tile for each multiprocessor takes as long as two.
            let fills_evenly = has(3 * MULTIPROCESSORS / 4) & !has(MULTIPROCESSORS + 1)
                | has(3 * MULTIPROCESSORS / 2);
            let pays = is_long(12) & has(4 * ENOUGH_BLOCKS) | is_long(24) & fills_evenly;
            all.push((wide, pays & (wide.shape[1] > deep.shape[1]).into()));
            all.push((paired, paired.fills(problem, MULTIPROCESSORS + 1)));
            all.push((deep, is_long(8) & deep.fills(problem, ENOUGH_BLOCKS / 2)));
            Blocking { warps: [4, 1], stages: 6, overlap, split: Some([ENOUGH_BLOCKS, 8]), ..small }
        }
    };
    (all, small)
}

pub fn schedule(variants: &mut Variants<'_>) {
    let (problem, unit) = (Problem::new(variants.job), unit_for(variants.job));
    matvec::schedule(variants, &problem, unit);
    // Sizes that are not known yet get the widest copies if they turn out to allow them.
    let unknown =
        [&problem.depth, &problem.cols].into_iter().filter(|size| size.as_const().is_none());
    let aligned = Cond::all(unknown.map(|size| size.modulo(16 / unit.dtype().size()).equals(0)));
    let Processor::Gpu { gpu, .. } = variants.job.target.processor else {
        unreachable!("it is a GPU's template")
    };
    let (special, general) = blockings(&problem, unit, gpu);
    let cases = special
        .into_iter()
        .chain([(general, Cond::TRUE)])
        .map(|(it, when)| (it, when, aligned.clone()));
    for (blocking, when, aligned) in cases.chain([(general, Cond::TRUE, Cond::TRUE)]) {
        let threads = blocking.warps[0] * blocking.warps[1] * WARP;
        let case =
            Case { when, aligned, vectors_along: problem.cols.clone(), ..Case::always(threads) };
        // Stages that would stay empty only keep other blocks out.
        let steps = problem.depth.ceil_div(blocking.depth()).as_const().unwrap_or(blocking.stages);
        let stages = blocking.stages.min(steps.max(2));
        let overlap = if stages < blocking.stages { 0 } else { blocking.overlap };
        variants
            .add(case, |scope| write(scope, &problem, Blocking { stages, overlap, ..blocking }));
    }
}

fn write(scope: &Scope<'_>, problem: &Problem, blocking: Blocking) -> Summary {
    let (b, kernel, Blocking { unit, shape, .. }) = (scope.builder(), scope.kernel, blocking);
    let (counts, steps) = (blocking.tiles(problem), problem.depth.ceil_div(blocking.depth()));
    let (tiles, all) =
        (counts.iter().product::<Dim>(), kernel.graph.ty(kernel.group.head()).count());
    let parts = match blocking.split {
        Some([blocks, least]) if !scope.facts.proves(&steps.lt(2 * least)) => {
            Dim::from(blocks).floor_div(tiles.max(1)).min(steps.floor_div(least)).max(1)
        }
        _ => Dim::ONE,
    };
    let partial = (parts != 1)
        .then(|| kernel.scratch(unit.sum(), Dim::select(parts.gt(1), &parts * &all, 0)));
    let (is_first, mut finishers) = (kernel.phase(parts.min(2)).eq(0), Dim::ZERO);
    let mut schedule =
        format!("{}x{}x{} tiles in {}", shape[0], shape[1], blocking.depth(), unit.name());
    // Early blocks go wherever there is room, and so crowd the multipliers of some multiprocessors.
    b.start_early(unit != Unit::Fma || shape[0] <= FRAGMENT);

    b.tasks(|task| {
        let sizes = [&parts, &counts[0], &(&counts[1] * &counts[2])].map(|size| kernel.size(size));
        let [part, matrix, number] = split(task, &sizes)[..] else { return };
        let [down, across] = place(number, [&counts[1], &counts[2]].map(|n| kernel.size(n)));
        let (outer, (scope, batch)) = (scope, scope.unravel(&problem.batch, matrix));
        let (id, head) = (kernel.group.head(), &kernel.graph[kernel.group.head()]);
        let left = Operand::new(&scope, head.args[0], &batch, unit, (1, true));
        let right = match head.op {
            Op::Physical(Physical::BlockMatMul { format, .. }) => Operand::decoded(
                &scope,
                id,
                format,
                [problem.depth.clone(), problem.cols.clone()],
                unit,
            ),
            _ => Operand::new(&scope, head.args[1], &batch, unit, (0, true)),
        };
        schedule += &format!("; left {}; right {}", left.describe(), right.describe());

        // Narrow copies and computed elements take registers that would otherwise be spilled.
        let is_lean = left.has_wide_copies() && right.has_wide_copies();
        b.keep_resident(if is_lean { blocking.resident as u32 } else { 1 });
        let (origin, each) =
            ([down * shape[0], across * shape[1]], kernel.size(&steps.ceil_div(&parts)));
        let count = is_first.select(each.min(kernel.size(&steps) - part * each), 0);
        let result = kernel.overlaid(|| unit.result(&scope, shape));
        let pipeline =
            Pipeline::start(&scope, blocking, [left, right], origin, [part * each, count]);
        let window = Window { origin, extents: [&problem.rows, &problem.cols] };
        let finish = || {
            let index = |[row, col]: [Dim; 2]| {
                [&batch[..], &unflatten(&row, &problem.row_axes), &[col]].concat()
            };
            result.each_vector(
                &scope,
                window,
                |scope, at, sum| scope.epilogue(&index(at), sum),
                |scope, (index, value)| scope.put(&index, value),
            );
        };
        let keep = || {
            let Some(partial) = partial else { return };
            let (scope, matrix) = scope.at(&(&parts * &counts[0]), part * sizes[1] + matrix);
            let offset =
                |[row, col]: [Dim; 2]| (&matrix * &problem.rows + row) * &problem.cols + col;
            result.each_vector(
                &scope,
                window,
                |_, at, sum| (offset(at), sum),
                |scope, (at, sum)| scope.store(partial, &at, sum),
            );
        };
        let multiply = || {
            pipeline.run().store(result);
            b.barrier();
            b.branch(sizes[0].eq(1), finish, keep);
        };
        b.branch(is_first, multiply, || {
            finishers =
                partial.map_or(Dim::ZERO, |partial| add_parts(outer, task, partial, &parts));
        });
    });
    let tasks = if parts == 1 {
        tiles
    } else {
        Dim::select(Dim::from(PHASE).equals(0), tiles * &parts, finishers)
    };
    summary(schedule + if parts == 1 { "" } else { "; split if tiles are few" }, tasks)
}

/// The row and the column of the tile with this number.
fn place<'k>(number: Val<'k>, [rows, cols]: [Val<'k>; 2]) -> Cell<'k> {
    let top = quotient(number, cols * ROWS_TOGETHER) * ROWS_TOGETHER;
    let [col, row] = split(number - top * cols, &[cols, (rows - top).min(ROWS_TOGETHER)])[..]
    else {
        unreachable!()
    };
    [top + row, col]
}

/// The second phase of split-K, with a thread for each vector of the result. Returns the number of
/// blocks.
fn add_parts<'k>(scope: &Scope<'k>, block: Val<'k>, partial: Buf, parts: &Dim) -> Dim {
    let (b, shape) = (scope.builder(), scope.kernel.graph.shape(scope.kernel.group.head()));
    each_vector(scope, block, &shape, shape.len() - 1, |scope, index| {
        let sum = b.var(b.zero(b.element_type(partial)).splat(scope.lanes()));
        b.range(0, scope.int(&parts.ceil_div(PARTS_AT_ONCE)), |turn| {
            let part = |n: i64| {
                let number = turn * PARTS_AT_ONCE + n;
                let (scope, part) = scope.guarded(number.lt(scope.int(parts))).at(parts, number);
                scope.load(
                    partial,
                    &index.iter().zip(&shape).fold(part, |at, (i, size)| at * size + i),
                )
            };
            let terms: Vec<_> = (0..PARTS_AT_ONCE).map(part).collect();
            b.set(sum, terms.into_iter().fold(b.get(sum), |sum, term| sum + term));
        });
        scope.finish(&index, b.get(sum));
    })
}

/// The software pipeline that moves one tile's operands through shared memory, a step at a time.
struct Pipeline<'a, 'k> {
    scope: &'a Scope<'k>,
    blocking: Blocking,
    operands: [Operand<'a, 'k>; 2],
    tiles: [Tile<'k>; 2],
    origin: Cell<'k>,
    first: Val<'k>,
    count: Val<'k>,
}

impl<'a, 'k> Pipeline<'a, 'k> {
    /// A pipeline for `count` steps from `first` on. Constant weights start to load at once.
    fn start(
        scope: &'a Scope<'k>,
        blocking: Blocking,
        operands: [Operand<'a, 'k>; 2],
        origin: Cell<'k>,
        [first, count]: [Val<'k>; 2],
    ) -> Self {
        let (depth, Blocking { shape, stages, .. }) = (blocking.depth(), blocking);
        let tiles = [
            operands[0].tile(scope, [shape[0], depth], stages),
            operands[1].tile(scope, [depth, shape[1]], stages),
        ];
        let pipeline = Self { scope, blocking, operands, tiles, origin, first, count };
        if pipeline.operands[1].is_weight() {
            scope.builder().range(0, pipeline.ahead(), |step| pipeline.fetch(&[1], step, step));
        }
        pipeline
    }

    /// How many steps are fetched before one is multiplied.
    fn ahead(&self) -> i64 {
        self.blocking.stages - 1 - self.blocking.overlap
    }

    fn fetch(&self, operands: &[usize], step: Val<'k>, stage: Val<'k>) {
        let k = (self.first + step) * self.blocking.depth();
        self.scope.builder().when(step.lt(self.count), || {
            for &n in operands {
                let origin = [[self.origin[0], k], [k, self.origin[1]]][n];
                self.operands[n].fetch(self.scope, self.tiles[n].stage(stage), origin);
            }
        });
    }

    /// Runs all the steps and returns the accumulators. Shared memory is free afterwards.
    fn run(&self) -> Accumulators<'k> {
        let (b, [left, right], ahead) = (self.scope.builder(), self.tiles, self.ahead());
        let Blocking { unit, shape, warps, stages, overlap, .. } = self.blocking;
        b.range(0, ahead, |step| {
            self.fetch(if self.operands[1].is_weight() { &[0] } else { &[0, 1] }, step, step);
            b.gpu(GpuStmt::Commit);
        });
        let (sums, stage) = (
            Accumulators::new(unit, (shape[0], left.along), right, warps, b.thread()),
            b.var(b.index(0)),
        );
        b.range(0, self.count, |step| {
            b.gpu(GpuStmt::Wait(ahead as u16 - 1));
            // Now this step has arrived for all, and all are done with the stage that is filled next.
            b.barrier();
            let ready = b.get(stage);
            let after = |by: i64| ready.lt(stages - by).select(ready + by, ready + (by - stages));
            let fetch = || {
                self.fetch(&[0, 1], step + ahead, after(ahead));
                b.gpu(GpuStmt::Commit);
            };
            // Whichever of the copy and the multiply is asynchronous starts first.
            let is_async = matches!(unit, Unit::Wgmma(_));
            b.when(b.constant(!is_async), fetch);
            sums.add_product(Left::Tile(left.stage(ready)), right.stage(ready), false);
            b.when(b.constant(is_async), fetch);
            sums.wait(overlap);
            b.set(stage, after(1));
        });
        sums.wait(0);
        b.barrier();
        sums
    }
}
