//! The template for everything that has a formula. Neighbouring threads read neighbouring memory:
//! along the result, along a reduction, or through a tile where the two disagree.

use anyshape_ir::dim::unflatten;
use anyshape_ir::graph::Op;
use anyshape_ir::loops::WARP;
use anyshape_ir::{Cond, Dim};

use super::tile::{Tile, Window};
use super::{Case, ENOUGH_BLOCKS, LANES, THREADS, Team, Variants, each_position, summary};
use crate::compute::{Lanes, choose_lanes};
use crate::kernel::Summary;
use crate::scope::{Scope, split};

pub fn schedule(variants: &mut Variants<'_>) {
    let (job, plain) = (variants.job, Case::always(THREADS));
    let shape = job.graph.shape(job.group.root());
    let reducing = job.group.nodes.iter().filter(|&&id| job.graph[id].op.reduces());
    let terms: Dim = reducing.map(|&id| job.graph.flops(id)).sum();
    let (count, lanes) = (shape.iter().product::<Dim>(), choose_lanes(job, &shape, terms != 0));
    let has_terms =
        |least: i64| if count == 0 { Cond::FALSE } else { terms.floor_div(&count).ge(least) };

    // With few results, even loads that are not coalesced beat leaving the device idle.
    let few = count.le(8 * ENOUGH_BLOCKS);
    let along = Cond::from(matches!(lanes, Lanes::Reductions));
    for (size, when) in
        [(THREADS, few.clone() & has_terms(4 * THREADS)), (WARP, (few | along) & has_terms(WARP))]
    {
        variants.add(Case { when, ..plain.clone() }, |scope| {
            by_teams(&Team::join(scope, size), &shape)
        });
    }
    let axis = match lanes {
        Lanes::Transposed(axis) => {
            return variants.add(plain, |scope| by_tiles(scope, &shape, axis));
        }
        Lanes::Trailing(axis) => axis,
        Lanes::Reductions => 0,
    };
    let length: Dim = shape[axis..].iter().product();
    // A thread with a reduction has enough to do without vectors.
    let aligned = length.modulo(i64::from(LANES)).equals(0) & (terms == 0).into();
    let vectors = Case { aligned, vectors_along: length, ..plain.clone() };
    variants.add(vectors, |scope| by_threads(scope, &shape, axis));
    variants.add(plain, |scope| by_threads(scope, &shape, axis));
}

/// Gives each thread the index of one vector of `shape`, along the axes from `axis` on.
fn each_vector<'k>(
    scope: &Scope<'k>,
    shape: &[Dim],
    axis: usize,
    body: impl FnOnce(&Scope<'k>, Vec<Dim>),
) -> Dim {
    let ((outer, inner), mut tasks) = (shape.split_at(axis), Dim::ZERO);
    let (rows, length): (Dim, Dim) = (outer.iter().product(), inner.iter().product());
    let vectors = length.floor_div(scope.kernel.lanes());
    scope.builder().tasks(|block| {
        tasks = each_position(scope, block, &(&rows * &vectors), |position| {
            let [row, number] = split(position, &[scope.int(&rows), scope.int(&vectors)])[..]
            else {
                return;
            };
            let (scope, leading) = scope.unravel(outer, row);
            let (scope, flat) = scope.vector(&length, number, None);
            body(&scope, [leading, unflatten(&flat, inner)].concat());
        });
    });
    tasks
}

fn by_threads(scope: &Scope<'_>, shape: &[Dim], axis: usize) -> Summary {
    let tasks = each_vector(scope, shape, axis, |scope, index| {
        scope.put(&index, scope.value(scope.kernel.group.root(), &index));
    });
    let each = if scope.kernel.lanes() > 1 { "vector" } else { "element" };
    summary(format!("a thread for each {each}"), tasks)
}

/// Writes only the new part.
pub fn update(scope: &Scope<'_>) -> Summary {
    let node = &scope.kernel.graph[scope.kernel.group.root()];
    let Op::Update { axis, start } = &node.op else { unreachable!("scheduled for updates only") };
    let shape = scope.kernel.graph.shape(node.args[1]);
    let tasks = each_vector(scope, &shape, shape.len() - 1, |scope, mut index| {
        let value = scope.value(node.args[1], &index);
        index[*axis] = &index[*axis] + start;
        scope.put(&index, value);
    });
    summary("in place, a thread for each element", tasks)
}

fn by_teams(scope: &Scope<'_>, shape: &[Dim]) -> Summary {
    let team = scope.team.expect("the caller has formed teams");
    let tasks = team.tasks(scope, &shape.iter().product(), |position| {
        let (scope, index) = scope.unravel(shape, position);
        let value = scope.value(scope.kernel.group.root(), &index);
        scope.builder().when(team.member().eq(0), || scope.put(&index, value));
    });
    summary(format!("{} for each element, along its reductions", team.name()), tasks)
}

/// A block computes a square with its threads along `axis`, and stores it with them along the last.
fn by_tiles(scope: &Scope<'_>, shape: &[Dim], axis: usize) -> Summary {
    let (b, root, last) = (scope.builder(), scope.kernel.group.root(), shape.len() - 1);
    let mut counts = shape.to_vec();
    for n in [axis, last] {
        counts[n] = shape[n].ceil_div(WARP);
    }
    b.tasks(|task| {
        let (scope, corner) = scope.unravel(&counts, task);
        let index = |[row, col]: [Dim; 2]| {
            [&corner[..axis], &[row], &corner[axis + 1..last], &[col]].concat()
        };
        let origin = [axis, last].map(|n| scope.int(&corner[n]) * WARP);
        let window = Window { origin, extents: [&shape[axis], &shape[last]] };
        // One word of padding spreads a column over all the banks.
        let dtype = scope.kernel.graph.dtype(root).widened();
        let tile = Tile::padded(&scope, dtype, [WARP, WARP], (1, 1), 1);
        tile.compute(&scope, window, 0, |scope, at| scope.value(root, &index(at)));
        b.barrier();
        tile.each_vector(&scope, window, |scope, at, cell| {
            scope.put(&index(at), tile.load(cell, 1))
        });
    });
    summary(format!("threads along axis {axis}, transposed in squares"), counts.iter().product())
}
