//! The CPU template for any node that has an element formula: maps, views, gathers and reductions.
//!
//! It tries a few choices of vector axis, and keeps the first whose loads are contiguous.

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, Dim};
use anyshape_graph::{Expr, Op};
use anyshape_loops::Nest;
use anyshape_program::{RangeMap, Variant};

use crate::Target;
use crate::accesses::Sweep;
use crate::kernel::{Job, Summary, block_count};
use crate::pack::transposed;
use crate::scope::{Scope, quotient, share, split};

/// Elements of a row in one task: 16 KB of `f32`, which dwarfs the cost of finding the task.
pub const CHUNK: i64 = 4096;

/// Elements of a row in one task, where each element is a reduction.
const REDUCING_CHUNK: i64 = 256;

#[derive(Clone, Copy)]
pub enum Lanes {
    /// Along the axes from this one on, taken as one.
    Trailing(usize),
    /// Along each reduction, one output at a time.
    Reductions,
    /// Along this axis for loads, and along the last for stores.
    Transposed(usize),
}

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let shape = job.graph.shape(job.group.root());
    let nodes = job.group.nodes.iter().copied();
    let reduces = nodes.clone().any(|id| job.graph[id].op.reduces());
    let work = nodes.map(|id| job.graph.flops(id)).sum::<Dim>() + shape.iter().product::<Dim>() * 2;
    let lanes = choose_lanes(job, &shape, reduces);
    let job = if let Lanes::Trailing(_) = lanes { widened(job) } else { job };
    let write = |scope: &Scope<'_>, lanes| {
        let tasks = match lanes {
            Lanes::Trailing(axis) => {
                by_chunks(scope, &shape, axis, if reduces { REDUCING_CHUNK } else { CHUNK })
            }
            Lanes::Reductions => in_runs(scope, &shape, REDUCING_CHUNK, |scope, index| {
                scope.put(index, scope.value(job.group.root(), index));
            }),
            Lanes::Transposed(axis) => by_tiles(scope, &shape, axis),
        };
        let schedule = match lanes {
            Lanes::Trailing(axis) => format!("vectors along the axes from {axis} on"),
            Lanes::Reductions => "one element at a time, with vectors along reductions".into(),
            Lanes::Transposed(axis) => format!("vectors along axis {axis}, transposed in tiles"),
        };
        Summary { schedule, tasks, work: work.clone() }
    };
    // Where either choice gathers, as in a walk down trees, the better one is that which fills vectors.
    let gathers = |axes| job.irregularity_along(job.group.root(), axes) > 0;
    let is_short = match lanes {
        Lanes::Trailing(axis) if reduces && looks_up(job) && gathers(axis..shape.len()) => {
            shape[axis..].iter().product::<Dim>().lt(i64::from(job.target.lanes))
        }
        _ => Cond::FALSE,
    };
    job.either(is_short, |scope| write(scope, Lanes::Reductions), |scope| write(scope, lanes))
}

/// Doubles the lanes of a reduction whose terms look up an index, as in a sparse matmul, since the
/// lookup is repeated for each vector. The back end must be able to split a vector over two
/// registers.
fn widened(job: Job<'_>) -> Job<'_> {
    let lanes = if looks_up(job) && job.target.lanes == 8 { 16 } else { job.target.lanes };
    Job { target: Target { lanes, ..job.target }, ..job }
}

/// Whether the terms of a reduction look up an index.
fn looks_up(job: Job<'_>) -> bool {
    let mut looks_up = false;
    for &id in &job.group.nodes {
        let Op::Compute(expr, _) = &job.graph[id].op else { continue };
        expr.visit(&mut |part| {
            if let Expr::Reduce(_, _, term) = part {
                term.visit(&mut |part| looks_up |= matches!(part, Expr::Lookup { .. }));
            }
        });
    }
    looks_up
}

pub fn choose_lanes(job: Job<'_>, shape: &[Dim], reduces: bool) -> Lanes {
    let (rank, cost) = (shape.len(), |axes| job.irregularity_along(job.group.root(), axes));
    let wide: Vec<usize> = (0..rank).filter(|&axis| shape[axis] != 1).collect();
    let Some((&last, others)) = wide.split_last() else { return Lanes::Reductions };
    let narrowest = cost(last..rank);
    let merged = others.iter().copied().find(|&axis| cost(axis..rank) <= narrowest).unwrap_or(last);
    let length: Dim = shape[merged..].iter().product();
    let short = length.as_const().is_some_and(|n| 2 * n <= job.target.lanes.into());
    if reduces && (narrowest > 0 || short) && cost(0..0) < narrowest + usize::from(short) {
        return Lanes::Reductions;
    }
    let shuffles = job.graph.dtype(job.group.root()).widened().size() >= 4 && last == rank - 1;
    let plain = |&axis: &usize| narrowest > 0 && shuffles && cost(axis..axis + 1) == 0;
    others.iter().copied().rfind(plain).map_or(Lanes::Trailing(merged), Lanes::Transposed)
}

fn by_chunks<'k>(scope: &Scope<'k>, shape: &[Dim], axis: usize, chunk: i64) -> Dim {
    let (outer, inner) = shape.split_at(axis);
    let (rows, length): (Dim, Dim) = (outer.iter().product(), inner.iter().product());
    let write = |scope: &Scope<'k>, leading: &[Dim], span| {
        scope.vectors(&length, span, |scope, flat| {
            let index = [leading, &unflatten(&flat, inner)].concat();
            scope.put(&index, scope.value(scope.kernel.group.root(), &index));
        });
    };
    if let Some(short) = length.as_const().filter(|short| (1..=chunk / 2).contains(short)) {
        let span = [0, short].map(|end| scope.builder().index(end));
        return in_runs(scope, outer, chunk / short, |scope, leading| write(scope, leading, span));
    }
    let chunks = length.ceil_div(chunk);
    scope.builder().tasks(|task| {
        let [row, part] = split(task, &[scope.int(&rows), scope.int(&chunks)])[..] else { return };
        let (scope, leading) = scope.unravel(outer, row);
        write(&scope, &leading, [part * chunk, (part * chunk + chunk).min(scope.int(&length))]);
    });
    let maps = vec![RangeMap::chunks(&chunks, &length, chunk)];
    scope.kernel.sweep.set(Some(Sweep { axes: shape.len(), maps }));
    rows * chunks
}

/// The template for an in-place update. It writes only the new part, and a task is one row of that.
pub fn update(scope: &Scope<'_>) -> Summary {
    let (graph, root) = (scope.kernel.graph, scope.kernel.group.root());
    let (Op::Update { axis, start }, part) = (&graph[root].op, graph[root].args[1]) else {
        unreachable!("scheduled for updates only")
    };
    let mut rows = graph.shape(part);
    let length = rows.pop().expect("an update has an axis");
    scope.builder().tasks(|task| {
        let (scope, row) = scope.unravel(&rows, task);
        scope.each_vector(&length, |scope, col| {
            let mut index = [&row[..], &[col]].concat();
            let value = scope.value(part, &index);
            index[*axis] = &index[*axis] + start;
            scope.put(&index, value);
        });
    });
    let tasks: Dim = rows.iter().product();
    Summary { schedule: "in place, a row at a time".into(), work: &tasks * length * 4, tasks }
}

/// Runs `body` at each index of `shape`, the leading axes of the kernel's head, and gives the number of tasks. A
/// task is a run of at most `most` along the last axis, since finding an index takes divisions.
pub fn in_runs<'k>(
    scope: &Scope<'k>,
    shape: &[Dim],
    most: i64,
    body: impl FnOnce(&Scope<'k>, &[Dim]),
) -> Dim {
    let b = scope.builder();
    let mut wide = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let (Some(last), Some(_)) = (wide.next_back(), wide.next()) else {
        b.tasks(|task| {
            let (scope, index) = scope.unravel(shape, task);
            body(&scope, &index);
        });
        scope.kernel.sweep.set(Some(Sweep { axes: shape.len(), maps: Vec::new() }));
        return shape.iter().product();
    };
    let (outer, length) = (&shape[..last], &shape[last]);
    let rows: Dim = outer.iter().product();
    let runs = block_count(length, most, &rows);
    b.tasks(|task| {
        let [row, run] = split(task, &[scope.int(&rows), scope.kernel.size(&runs)])[..] else {
            return;
        };
        let [start, end] =
            [run, run + 1].map(|run| share(run, scope.kernel.size(&runs), scope.int(length)));
        let (scope, mut index) = scope.unravel(outer, row);
        b.range(start, end, |position| {
            let (scope, at) = scope.at(length, position);
            index.push(at);
            index.resize(shape.len(), Dim::ZERO);
            body(&scope, &index);
        });
    });
    let maps = vec![RangeMap::shares(&runs, length)];
    scope.kernel.sweep.set(Some(Sweep { axes: last + 1, maps }));
    rows * runs
}

/// A task is one vector's worth of rows along `axis`, at every column of the last axis.
fn by_tiles(scope: &Scope<'_>, shape: &[Dim], axis: usize) -> Dim {
    let (b, root, lanes) = (scope.builder(), scope.kernel.group.root(), scope.kernel.lanes());
    let last = shape.len() - 1;
    let mut outer = shape[..last].to_vec();
    outer[axis] = shape[axis].ceil_div(lanes);
    b.tasks(|task| {
        let (scope, leading) = scope.unravel(&outer, task);
        let index =
            |row: Dim, col: Dim| [&leading[..axis], &[row], &leading[axis + 1..], &[col]].concat();
        let (rows, cols) = (&shape[axis], &shape[last]);
        let row_block = scope.int(&leading[axis]);
        let blocks = quotient(scope.int(cols) + (lanes - 1), b.index(lanes));
        b.range(0, blocks, |col_block| {
            let dtype = scope.kernel.graph.dtype(root).widened();
            transposed(
                &scope,
                dtype,
                [(rows, row_block), (cols, col_block)],
                |scope, row, col| scope.value(root, &index(row, col)),
                |row, vector| {
                    let (scope, row) = scope.at(rows, row);
                    let left = scope.int(cols) - col_block * lanes;
                    let count = (!scope.fills_vectors(cols)).then_some(left);
                    let (scope, col) = scope.vector(cols, col_block, count);
                    scope.put(&index(row, col), vector);
                },
            );
        });
    });
    outer.iter().product()
}
