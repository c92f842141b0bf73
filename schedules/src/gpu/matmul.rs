//! The matmul template. A convolution is one whose left operand is windows of an image.
//!
//! A block has one tile of the result. While it multiplies a step of the inner axis, the next steps
//! are on their way to shared memory. At the end the sums pass through shared memory too, so the
//! epilogue is there once and its accesses are coalesced.
//!
//! With too few tiles to fill the device, the inner axis is split between blocks. A second phase
//! adds up their sums, in order, and runs the epilogue.

use anyshape_ir::dim::unflatten;
use anyshape_ir::graph::Op;
use anyshape_ir::loops::{GpuStmt, Val, WARP};
use anyshape_ir::{Cond, Dim};

use super::mapping::Cell;
use super::operand::Operand;
use super::sums::{Sums, Unit};
use super::tile::{Tile, Window};
use super::{Case, ENOUGH_BLOCKS, Variants, summary};
use crate::kernel::Summary;
use crate::matmul::Problem;
use crate::scope::{Scope, quotient, split};

/// The fewest steps that are worth a block of their own, and the phase that follows.
const STEPS_PER_PART: i64 = 4;

/// The rows that a block finishes at once.
const BAND: i64 = 8;

#[derive(Clone, Copy)]
struct Blocking {
    unit: Unit,
    shape: [i64; 2],
    warps: [i64; 2],
    /// The length of a step along the inner axis, in bytes.
    step: i64,
    /// How many steps shared memory holds.
    stages: i64,
    splits: bool,
}

pub fn schedule(variants: &mut Variants<'_>) {
    let (job, problem) = (variants.job, Problem::new(variants.job));
    let head = job.group.head();
    let factors = job.graph.halves_of(head).unwrap_or(job.graph.dtype(job.graph[head].args[0]));
    let unit = Unit::for_type(factors, job.target);
    let medium =
        Blocking { unit, shape: [64, 64], warps: [2, 2], step: 128, stages: 3, splits: true };
    let flat = Blocking { shape: [16, 64], warps: [1, 4], stages: 4, ..medium };
    // A thread has 64 sums, or on the tensor cores 128. Two or three blocks fit a multiprocessor.
    let large = match unit {
        Unit::Fma => {
            Blocking { shape: [128, 64], warps: [4, 1], step: 64, splits: false, ..medium }
        }
        Unit::Mma(_) => {
            Blocking { shape: [128, 128], step: 64, stages: 4, splits: false, ..medium }
        }
    };

    // Sizes that are not known yet get the widest copies if they turn out to allow them.
    let unknown =
        [&problem.depth, &problem.cols].into_iter().filter(|size| size.as_const().is_none());
    let aligned = Cond::all(unknown.map(|size| size.modulo(16 / unit.dtype().size()).equals(0)));
    // Rows that are windows of an image are hardly ever few.
    let few = problem.rows.le(flat.shape[0]) & (problem.row_axes.len() <= 2).into();
    let many = tiles(&problem, large).iter().product::<Dim>().ge(ENOUGH_BLOCKS)
        & problem.rows.gt(large.shape[0] / 2)
        & problem.cols.gt(large.shape[1] / 2);
    for (blocking, when, aligned) in [
        (flat, few, aligned.clone()),
        (large, many, aligned.clone()),
        (medium, Cond::TRUE, aligned),
        (medium, Cond::TRUE, Cond::TRUE),
    ] {
        let threads = blocking.warps[0] * blocking.warps[1] * WARP;
        let case = Case { when, aligned, threads, vectors_along: problem.cols.clone() };
        variants.add(case, |scope| write(scope, &problem, blocking));
    }
}

/// How many matrices there are, and how many tiles down and across each.
fn tiles(problem: &Problem, Blocking { shape, .. }: Blocking) -> [Dim; 3] {
    [
        problem.batch.iter().product(),
        problem.rows.ceil_div(shape[0]),
        problem.cols.ceil_div(shape[1]),
    ]
}

impl Blocking {
    fn depth(self) -> i64 {
        self.step / self.unit.dtype().size() as i64
    }
}

fn write(scope: &Scope<'_>, problem: &Problem, blocking: Blocking) -> Summary {
    let (b, kernel, Blocking { unit, shape, .. }) = (scope.builder(), scope.kernel, blocking);
    let (counts, steps) = (tiles(problem, blocking), problem.depth.ceil_div(blocking.depth()));
    let (all, area) = (counts.iter().product::<Dim>(), shape[0] * shape[1]);
    let parts = if blocking.splits && !scope.facts.proves(&steps.lt(2 * STEPS_PER_PART)) {
        Dim::from(ENOUGH_BLOCKS).floor_div(all.max(1)).min(steps.floor_div(STEPS_PER_PART)).max(1)
    } else {
        Dim::ONE
    };
    let partial = (parts != 1)
        .then(|| kernel.scratch(unit.sum(), Dim::select(parts.gt(1), &parts * &all * area, 0)));
    let is_first = kernel.phase(parts.min(2)).eq(0);
    let mut schedule =
        format!("{}x{}x{} tiles in {}", shape[0], shape[1], blocking.depth(), unit.name());

    b.tasks(|task| {
        let sizes = [&parts, &all].map(|size| kernel.size(size));
        let [part, number] = split(task, &sizes)[..] else { return };
        let [matrix, down, across] = split(number, &counts.each_ref().map(|n| kernel.size(n)))[..]
        else {
            return;
        };
        let (scope, batch) = scope.unravel(&problem.batch, matrix);
        let origin = [down * shape[0], across * shape[1]];
        let (id, head) = (kernel.group.head(), &kernel.graph[kernel.group.head()]);
        let right = match head.op {
            Op::BlockMatMul { format, .. } => {
                Operand::decoded(id, format, [problem.depth.clone(), problem.cols.clone()], unit)
            }
            _ => Operand::new(&scope, head.args[1], &batch, unit, 0),
        };
        let operands = [Operand::new(&scope, head.args[0], &batch, unit, 1), right];
        schedule += &format!("; left {}; right {}", operands[0].describe(), operands[1].describe());

        let result = kernel.overlaid(|| Tile::new(&scope, unit.sum(), shape, 1, 1));
        b.when(is_first, || {
            let each = kernel.size(&steps.ceil_div(&parts));
            let count = each.min(kernel.size(&steps) - part * each);
            multiply(&scope, blocking, &operands, origin, [part * each, count]).store(result);
            b.barrier();
        });

        let window = Window { origin, extents: [&problem.rows, &problem.cols] };
        result.each_vector(&scope, window, |scope, [row, col], cell| {
            let sum = b.var(b.zero(unit.sum()).splat(scope.lanes()));
            b.when(is_first, || b.set(sum, result.load(cell, scope.lanes())));
            let mut finishes = b.constant(true);
            if let Some(partial) = partial {
                let kept = |part| (number * sizes[0] + part) * area + cell[0] * shape[1] + cell[1];
                let is_kept = is_first & sizes[0].gt(1);
                b.when(is_kept, || b.store(partial, kept(part), b.get(sum), None));
                // In the second phase, the blocks of a tile take turns at its rows.
                let band = quotient(cell[0], b.index(BAND));
                finishes = !is_kept & (band % sizes[0]).eq(part);
                b.range(0, (finishes & !is_first).select(sizes[0], 0), |part| {
                    b.set(sum, b.get(sum) + b.load(partial, kept(part), scope.lanes(), None));
                });
            }
            let index = [&batch[..], &unflatten(&row, &problem.row_axes), &[col]].concat();
            b.when(finishes, || scope.finish(&index, b.get(sum)));
        });
    });
    summary(schedule + if parts == 1 { "" } else { "; split if tiles are few" }, all * parts)
}

/// The sums of a tile over `count` steps from `first` on. Shared memory is free afterwards.
fn multiply<'k>(
    scope: &Scope<'k>,
    blocking: Blocking,
    [left, right]: &[Operand<'_>; 2],
    [row, col]: Cell<'k>,
    [first, count]: [Val<'k>; 2],
) -> Sums<'k> {
    let (b, depth, Blocking { unit, shape, stages, .. }) =
        (scope.builder(), blocking.depth(), blocking);
    let tiles =
        [left.tile(scope, [shape[0], depth], stages), right.tile(scope, [depth, shape[1]], stages)];
    let (sums, stage) = (Sums::new(unit, tiles, blocking.warps, b), b.var(b.index(0)));
    // Each turn fetches one step and multiplies an earlier one. The first turns only fetch.
    b.range(0, count + (stages - 1), |turn| {
        b.gpu(GpuStmt::Wait(stages as u16 - 2));
        // Now the step to multiply has arrived for all, and all are done with the one before it.
        b.barrier();
        let free = b.get(stage);
        let ready = free.eq(stages - 1).select(b.index(0), free + 1);
        b.when(turn.lt(count), || {
            left.fetch(scope, tiles[0].stage(free), [row, (first + turn) * depth]);
            right.fetch(scope, tiles[1].stage(free), [(first + turn) * depth, col]);
        });
        b.gpu(GpuStmt::Commit);
        b.when(turn.ge(stages - 1), || {
            sums.add_product(tiles[0].stage(ready), tiles[1].stage(ready))
        });
        b.set(stage, ready);
    });
    b.barrier();
    sums
}
