//! Makes a graph read its caches through a table of pages, and give only their new positions.
//!
//! ```text
//! past     =>  compute pool[table[b, p] + h * 1024 + d]
//! present  =>  the new positions, and where they go
//! ```
//!
//! The graph stays a pure function: the runtime appends once the call has succeeded. Readers of the past are not
//! changed, and fusion treats the lookup as a view, so any attention reads the pages in place.

use std::sync::Arc;

use anyshape_core::{DType, Dim, Scalar, TensorType};
use anyshape_graph::{Control, Elementwise, Expr, Graph, NodeId, Op, Result, replaced, t};
use anyshape_program::Kind;
use rustc_hash::FxHashMap;

use super::Link;
use super::growth::{Change, Growth, Place, Start, inside};

/// The positions in a block. One head of 64 floats then fills a page, and a row that forks copies little.
const BLOCK: usize = 16;

/// Caches of one type that always grow alike.
pub struct PagedFamily {
    /// Their positions among the caches that were given.
    pub members: Vec<usize>,
    /// The positions in a block.
    pub block: usize,
    /// The elements from each index to the next within a block, along each axis.
    pub strides: Vec<usize>,
    /// Whether calls append.
    pub grows: bool,
    /// The length after a call, unless a branch decides it.
    pub length: Option<Dim>,
    ty: TensorType,
    axis: usize,
    rows: Option<usize>,
    place: Place,
}

/// One cache within a graph or a branch.
#[derive(Clone, Copy)]
struct Cache<'c> {
    family: &'c PagedFamily,
    is_first: bool,
    past: Option<NodeId>,
    /// Its position among the outputs.
    output: usize,
    change: &'c Change,
}

/// Pages `caches`. The inputs and the outputs of the result are as the runtime's `Bindings` describe.
pub fn page_caches(
    graph: &Graph,
    caches: &[(Link, Growth)],
    batch: Option<&Dim>,
) -> Result<(Graph, Vec<PagedFamily>)> {
    let mut families: Vec<PagedFamily> = Vec::new();
    for (number, (link, Growth { axis, change })) in caches.iter().enumerate() {
        let (ty, place, axis) = (graph.ty(graph.inputs()[link.input].1), change.place(), *axis);
        if let Some(family) =
            families.iter_mut().find(|it| it.ty == ty && it.axis == axis && it.place == place)
        {
            family.members.push(number);
            continue;
        }
        // A block has the positions of each head side by side, whichever axis they are in the cache.
        let rows = ty.shape.iter().position(|size| Some(size) == batch);
        let mut order = Vec::from_iter(
            (0..ty.shape.len()).rev().filter(|&own| own != axis && Some(own) != rows),
        );
        order.insert(order.len().min(1), axis);
        let (mut strides, mut next) = (vec![0; ty.shape.len()], 1);
        for own in order {
            strides[own] = next;
            next *= ty.shape[own].as_const().map_or(BLOCK, |size| size as usize);
        }
        let length =
            if let Place::Write { length, .. } = &place { Some(length.clone()) } else { None };
        families.push(PagedFamily {
            members: vec![number],
            block: BLOCK,
            strides,
            grows: place.grows(),
            length,
            ty,
            axis,
            rows,
            place,
        });
    }
    let mut all = Vec::new();
    for family in &families {
        all.extend(family.members.iter().map(|&number| {
            let (link, Growth { change, .. }) = &caches[number];
            Cache {
                family,
                is_first: number == family.members[0],
                past: Some(graph.inputs()[link.input].1),
                output: link.output,
                change,
            }
        }));
    }
    let (mut paged, mut outputs, news, places) = paged(graph, &all)?;
    all.iter().zip(news).for_each(|(cache, new)| outputs[cache.output] = new);
    graph.outputs().iter().zip(outputs).for_each(|((name, _), id)| paged.output(name, id));
    places
        .into_iter()
        .enumerate()
        .for_each(|(number, id)| paged.output(&format!("state.{number}"), id));
    Ok((paged, families))
}

/// A copy of `graph` that reads `caches` from pages, with its outputs still to be set. Also gives the copies of the
/// old outputs, the new positions of each cache, and the place of each family.
#[expect(clippy::type_complexity)]
fn paged(
    graph: &Graph,
    caches: &[Cache<'_>],
) -> Result<(Graph, Vec<NodeId>, Vec<NodeId>, Vec<NodeId>)> {
    let (mut new, mut copies) = (graph.without_nodes(), vec![NodeId::new(0); graph.len()]);
    for (port, id) in graph.inputs() {
        let mut ty = port.ty.clone();
        ty.shape.extend(caches.iter().any(|cache| cache.past == Some(*id)).then_some(Dim::ZERO));
        copies[id.get()] = new.input(&port.name, ty);
    }
    // For each cache that is read: its input that has only sizes, its pool and its table.
    let mut inputs: FxHashMap<NodeId, [NodeId; 3]> = FxHashMap::default();
    for members in caches.chunk_by(|a, b| std::ptr::eq(a.family, b.family)) {
        let (PagedFamily { ty, axis, rows, .. }, pasts) =
            (members[0].family, Vec::from_iter(members.iter().filter_map(|it| it.past)));
        let Some(first) = pasts.first() else { continue };
        let name = |id: NodeId| {
            graph.inputs().iter().find(|(_, own)| *own == id).map_or("", |(port, _)| &port.name)
        };
        let size = Dim::from(new.symbol("pool"));
        let pools = Vec::from_iter(
            pasts
                .iter()
                .map(|&past| new.input(name(past), TensorType::new(ty.dtype, [size.clone()]))),
        );
        let shape = [rows.map_or(Dim::ONE, |rows| ty.shape[rows].clone()), ty.shape[*axis].clone()];
        let table = new.input(name(*first), TensorType::new(DType::I64, shape));
        inputs.extend(
            pasts.iter().zip(pools).map(|(&past, pool)| (past, [copies[past.get()], pool, table])),
        );
    }
    for (cache, past) in caches.iter().filter_map(|it| Some((it, it.past?))) {
        copies[past.get()] = read(&mut new, cache.family, inputs[&past])?;
    }

    let (uses, mut branched) = (graph.use_counts(), FxHashMap::default());
    for id in graph.ids().filter(|id| uses[id.get()] > 0 && !matches!(graph[*id].op, Op::Input(_)))
    {
        let args = Vec::from_iter(graph[id].args.iter().map(|arg| copies[arg.get()]));
        new.set_origin(graph[id].origin.clone());
        let own = Vec::from_iter(
            caches
                .iter()
                .filter(|it| matches!(it.change, Change::Branch { control, .. } if *control == id))
                .copied(),
        );
        copies[id.get()] = if own.is_empty() {
            new.add(graph[id].op.clone(), &args)?
        } else {
            let (control, results) = branch(graph, id, &own, (&mut new, &args), &inputs)?;
            branched.extend(own.iter().map(|cache| cache.output).zip(results));
            control
        };
    }

    let (mut news, mut places) = (Vec::new(), Vec::new());
    for cache in caches {
        let (added, place) = match cache.change {
            Change::Branch { .. } => branched[&cache.output],
            Change::Write { new: (expr, args, shape), place } => {
                let Place::Write { start, length, .. } = place else {
                    unreachable!("a write has such a place")
                };
                let args = Vec::from_iter(args.iter().map(|arg| copies[arg.get()]));
                let start = match start {
                    Start::None => new.dim(&Dim::ZERO)?,
                    Start::All(start) => new.dim(start)?,
                    Start::PerItem(starts) => copies[starts.get()],
                };
                let rows = cache.family.rows.filter(|_| {
                    cache.family.place.any(&|start, _| matches!(start, Start::PerItem(_)))
                });
                let column =
                    [rows.map_or(Dim::ONE, |rows| cache.family.ty.shape[rows].clone()), Dim::ONE];
                let (start, length) =
                    (new.reshape(start, &[new.ty(start).count(), Dim::ONE])?, new.dim(length)?);
                let is_start = new.iota(&2.into())?;
                let place = new.eval(t(is_start).equals(0.0).select(start, length))?;
                let place = new.broadcast(place, &replaced(&column, 1, 2.into()))?;
                (new.add(Op::Compute(expr.clone(), shape.clone()), &args)?, Some(place))
            }
        };
        news.push(added);
        places.extend(place.filter(|_| cache.is_first));
    }
    let outputs = graph.outputs().iter().map(|(_, id)| copies[id.get()]).collect();
    Ok((new, outputs, news, places))
}

/// The past of a cache, from its pool and its table.
fn read(graph: &mut Graph, family: &PagedFamily, [_, pool, table]: [NodeId; 3]) -> Result<NodeId> {
    let PagedFamily { ty, axis, rows, strides, .. } = family;
    let within = |index: &[Dim]| -> Dim {
        (0..index.len()).filter(|own| own != axis).map(|own| &index[own] * strides[own]).sum()
    };
    let extent =
        graph.ty(pool).count() - within(&Vec::from_iter(ty.shape.iter().map(|size| size - 1)));
    graph.compute(&ty.shape, |s, i| {
        let start =
            s.load(table, [rows.map_or(Dim::ZERO, |rows| i[rows].clone()), i[*axis].clone()]);
        s.lookup(start, &extent, false, |start| s.load(pool, [start + within(i)]))
    })
}

/// Adds a copy of the If `id` whose branches page `caches`. Gives it, and each cache's new positions and place.
#[expect(clippy::type_complexity)]
fn branch(
    graph: &Graph,
    id: NodeId,
    caches: &[Cache<'_>],
    (new, args): (&mut Graph, &[NodeId]),
    inputs: &FxHashMap<NodeId, [NodeId; 3]>,
) -> Result<(NodeId, Vec<(NodeId, Option<NodeId>)>)> {
    let Op::Control(control) = &graph[id].op else { unreachable!("a branch is an If") };
    let Kind::If(cond) = &control.kind else { unreachable!("a branch is an If") };
    let (mut bodies, mut all_args, mut given) =
        (Vec::new(), Vec::new(), graph[id].args.iter().zip(args));
    let mut results = control.results.clone();
    for (side, body) in control.bodies.iter().enumerate() {
        let inner = Vec::from_iter(caches.iter().map(|cache| cache.within(graph, id, side)));
        for (old, &copy) in given.by_ref().take(body.inputs().len()) {
            let is_paged = caches.iter().any(|cache| cache.past == Some(*old));
            all_args.push(if is_paged { inputs[old][0] } else { copy });
        }
        let read = Vec::from_iter(
            caches
                .iter()
                .zip(&inner)
                .filter(|(_, inner)| inner.past.is_some())
                .map(|(outer, _)| outer),
        );
        for members in read.chunk_by(|a, b| std::ptr::eq(a.family, b.family)) {
            let own = Vec::from_iter(members.iter().filter_map(|cache| inputs.get(&cache.past?)));
            all_args.extend(own.iter().map(|[_, pool, _]| *pool).chain([own[0][2]]));
        }
        let (mut paged, mut outputs, news, places) = paged(body, &inner)?;
        // The old result stays, without elements, since it may bind a size.
        for cache in &inner {
            let shape = [body.shape(body.outputs()[cache.output].1), vec![Dim::ZERO]].concat();
            outputs[cache.output] = paged.fill(Scalar::int(cache.family.ty.dtype, 0), &shape)?;
            results[cache.output].shape.extend((side == 0).then_some(Dim::ZERO));
        }
        for (number, output) in outputs.into_iter().chain(news).chain(places).enumerate() {
            paged.output(&format!("result{number}"), output);
        }
        bodies.push(paged.tidied()?);
    }
    let first = results.len();
    for position in first..bodies[0].outputs().len() {
        let [then, otherwise] =
            [0, 1].map(|side| bodies[side].ty(bodies[side].outputs()[position].1));
        let size = |(a, b): (&Dim, &Dim)| {
            if bodies[0].facts().same(a, b) { b.clone() } else { Dim::select(cond.clone(), a, b) }
        };
        results.push(TensorType::new(
            then.dtype,
            Vec::from_iter(then.shape.iter().zip(&otherwise.shape).map(size)),
        ));
    }
    let control =
        Control { kind: control.kind.clone(), bodies, results, binds: control.binds.clone() };
    let (control, mut next_place) =
        (new.add(Op::Control(Arc::new(control)), &all_args)?, first + caches.len()..);
    let mut parts = Vec::new();
    for (position, cache) in (first..).zip(caches) {
        let place = cache
            .is_first
            .then(|| next_place.next())
            .flatten()
            .map(|place| new.add(Op::Result(place), &[control]));
        parts.push((new.add(Op::Result(position), &[control])?, place.transpose()?));
    }
    Ok((control, parts))
}

impl Cache<'_> {
    /// The same cache within one branch of the If `control`.
    fn within(&self, graph: &Graph, control: NodeId, side: usize) -> Self {
        let Change::Branch { result, changes, .. } = self.change else {
            unreachable!("the If decides it")
        };
        Self {
            past: inside(graph, control, self.past)[side].first().copied(),
            output: *result,
            change: &changes[side],
            ..*self
        }
    }
}

/// Whether `node` looks up a cache's pages, or only moves and converts elements of which some come from them.
pub fn reads_pages(graph: &Graph, node: NodeId) -> bool {
    fn within(graph: &Graph, node: NodeId, moves: u32) -> bool {
        let (op, args) = (&graph[node].op, &graph[node].args);
        let is_input = |arg: &usize| matches!(graph[args[*arg]].op, Op::Input(_));
        let mut is_move = matches!(
            op,
            Op::Concat(_)
                | Op::Reshape(_)
                | Op::Transpose(_)
                | Op::Slice { .. }
                | Op::Map(Elementwise::Cast(_))
        );
        if let Op::Compute(expr, _) = op {
            if let Expr::Lookup { value, body, .. } = expr
                && let (Expr::Load(table, _), Expr::Load(pool, at)) = (&**value, &**body)
                && at.len() == 1
            {
                return is_input(table) && is_input(pool);
            }
            is_move = true;
            expr.visit(&mut |part| is_move &= !matches!(part, Expr::Map(..) | Expr::Reduce(..)));
        }
        is_move && moves > 0 && args.iter().take(4).any(|&arg| within(graph, arg, moves - 1))
    }
    within(graph, node, 6)
}
