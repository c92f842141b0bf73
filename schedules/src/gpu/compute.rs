//! The GPU template for any node that has an element formula. Accesses are coalesced along the
//! result, along a reduction, or through a shared-memory tile where loads and stores run along
//! different axes.

use anyshape_core::dim::unflatten;
use anyshape_core::{Cond, Dim};
use anyshape_graph::Op;
use anyshape_loops::{Val, WARP};

use super::tile::{Layout, Sharing, Tile, Window};
use super::{Case, ENOUGH_BLOCKS, LANES, THREADS, Team, Variants, each_position, summary, widest};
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
    let long = count.le(64 * ENOUGH_BLOCKS) & has_terms(4 * WARP);
    let along = Cond::from(matches!(lanes, Lanes::Reductions));
    for (size, when) in [
        (THREADS, few.clone() & has_terms(4 * THREADS)),
        (WARP, (few | along) & has_terms(WARP) | long),
    ] {
        variants.add(Case { when, ..plain.clone() }, |scope| {
            by_teams(&Team::join(scope, size), &shape)
        });
    }
    let axis = match lanes {
        // A transposed tile would be nearly empty, and the threads' own vectors transpose as well.
        Lanes::Transposed(_) if shape[shape.len() - 1].as_const().is_some_and(|n| n <= 8) => {
            shape.len() - 1
        }
        Lanes::Transposed(axis) => {
            return variants.add(plain, |scope| by_tiles(scope, &shape, axis));
        }
        Lanes::Trailing(axis) => axis,
        Lanes::Reductions => 0,
    };
    let length: Dim = shape[axis..].iter().product();
    // With reductions, vectors pay only if they leave enough threads.
    let when = Cond::from(terms == 0) | count.ge(8 * ENOUGH_BLOCKS * THREADS);
    let lanes =
        if length.as_const().is_some() { LANES } else { widest(job.graph.dtype(job.group.root())) };
    let aligned = length.modulo(i64::from(lanes)).equals(0);
    let vectors = Case { when, aligned, vectors_along: length, ..plain.clone() };
    variants.add(vectors, |scope| by_threads(scope, &shape, axis));
    if terms == 0 {
        variants
            .add(Case { when: count.ge(2 * ENOUGH_BLOCKS * THREADS), ..plain.clone() }, |scope| {
                by_strides(scope, &shape, axis)
            });
    }
    variants.add(plain, |scope| by_threads(scope, &shape, axis));
}

/// Gives each thread of `block` the index of one vector of `shape`, along the axes from `axis` on.
/// Returns the number of blocks.
pub fn each_vector<'k>(
    scope: &Scope<'k>,
    block: Val<'k>,
    shape: &[Dim],
    axis: usize,
    body: impl FnOnce(&Scope<'k>, Vec<Dim>),
) -> Dim {
    let (outer, inner) = shape.split_at(axis);
    let (rows, length): (Dim, Dim) = (outer.iter().product(), inner.iter().product());
    let vectors = length.floor_div(scope.kernel.lanes());
    each_position(scope, block, &(&rows * &vectors), |position| {
        let [row, number] = split(position, &[scope.int(&rows), scope.int(&vectors)])[..] else {
            return;
        };
        let (scope, leading) = scope.unravel(outer, row);
        let (scope, flat) = scope.vector(&length, number, None);
        body(&scope, [leading, unflatten(&flat, inner)].concat());
    })
}

fn by_threads(scope: &Scope<'_>, shape: &[Dim], axis: usize) -> Summary {
    let mut tasks = Dim::ZERO;
    scope.builder().tasks(|block| {
        tasks = each_vector(scope, block, shape, axis, |scope, index| {
            scope.put(&index, scope.value(scope.kernel.group.root(), &index));
        });
    });
    let each = if scope.kernel.lanes() > 1 { "vector" } else { "element" };
    summary(format!("a thread for each {each}"), tasks)
}

/// Where vectors would not be aligned, a thread has as many elements of a row, far apart. They share
/// the divisions that find the row, and their loads overlap.
fn by_strides(scope: &Scope<'_>, shape: &[Dim], axis: usize) -> Summary {
    let (b, (outer, inner), mut tasks) = (scope.builder(), shape.split_at(axis), Dim::ZERO);
    let length: Dim = inner.iter().product();
    let shares = [outer, &[length.ceil_div(i64::from(LANES))]].concat();
    b.tasks(|block| {
        tasks = each_vector(scope, block, &shares, axis, |scope, index| {
            let element = |n: i64| {
                let place = scope.int(&index[axis]) + scope.int(&(&shares[axis] * n));
                let (scope, flat) = scope
                    .guarded(b.constant(n == 0) | place.lt(scope.int(&length)))
                    .at(&length, place);
                let index = [&index[..axis], &unflatten(&flat, inner)].concat();
                (scope.value(scope.kernel.group.root(), &index), index, scope)
            };
            let elements: Vec<_> = (0..LANES.into()).map(element).collect();
            elements.into_iter().for_each(|(value, index, scope)| scope.put(&index, value));
        });
    });
    summary("a thread for each four elements", tasks)
}

/// The template for an in-place update, which writes only the new part.
pub fn update(scope: &Scope<'_>) -> Summary {
    let node = &scope.kernel.graph[scope.kernel.group.root()];
    let Op::Update { axis, start } = &node.op else { unreachable!("scheduled for updates only") };
    let (shape, mut tasks) = (scope.kernel.graph.shape(node.args[1]), Dim::ZERO);
    scope.builder().tasks(|block| {
        tasks = each_vector(scope, block, &shape, shape.len() - 1, |scope, mut index| {
            let value = scope.value(node.args[1], &index);
            index[*axis] = &index[*axis] + start;
            scope.put(&index, value);
        });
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

/// A thread block computes a square tile with its threads along `axis`, and stores it with them
/// along the last axis.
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
        let tile =
            Tile::new(&scope, dtype, [WARP, WARP], (1, Layout::Padded(dtype.size().max(4))), 1);
        let sharing = Sharing { run: [1, 1], axis: 0, beside: WARP, batch: WARP * WARP / THREADS };
        tile.compute(&scope, window, (b.thread(), sharing), |scope, at| {
            scope.value(root, &index(at))
        });
        b.barrier();
        tile.each_vector(
            &scope,
            window,
            |_, at, value| (at, value),
            |scope, (at, value)| scope.put(&index(at), value),
        );
    });
    summary(format!("threads along axis {axis}, transposed in tiles"), counts.iter().product())
}
