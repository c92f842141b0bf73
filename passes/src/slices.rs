//! Moves a slice before the work that it discards.
//!
//! ```text
//! slice(norm(add(matmul(x, w), x)))  =>  norm(add(matmul(slice x, w), slice x))
//! ```
//!
//! A classifier reads one token of its last layer, and a decoder the last row of its logits. From the
//! outputs backwards, each node learns the window along one axis that all its users read, and is then
//! computed only there. A row's result does not depend on the other rows, so no bit changes.

use anyshape_core::{Dim, Index};
use anyshape_graph::Physical;
use anyshape_graph::{Expr, Graph, NodeId, Op, Result, Scope, replaced};

/// A range of one axis.
#[derive(Clone, PartialEq)]
struct Window {
    axis: usize,
    start: Dim,
    size: Dim,
}

/// Computes each node only where its users read it.
pub fn hoist_slices(graph: &Graph) -> Result<Graph> {
    let windows = windows(graph);
    graph.rebuild(|new, id, args| {
        let op = &graph[id].op;
        let Some(window) = &windows[id.get()] else {
            return match graph[id].args.first().and_then(|arg| windows[arg.get()].as_ref()) {
                Some(window) => new.add(within(op, window), args).map(Some),
                None => crate::within_bodies(new, op, args, hoist_slices),
            };
        };
        let mut args = args.to_vec();
        for (position, needed) in of_arguments(graph, id, window).into_iter().flatten().enumerate()
        {
            if let Some(Window { axis, start, size }) = needed
                && windows[graph[id].args[position].get()].is_none()
            {
                args[position] = new.part(args[position], axis, &start, &size)?;
            }
        }
        new.add(restricted(op, graph.rank(id), window), &args).map(Some)
    })
}

/// For each node, the window that it is to be computed in. `None` is the whole.
fn windows(graph: &Graph) -> Vec<Option<Window>> {
    // The outer `None` stands for a node that has no user yet.
    let mut demands: Vec<Option<Option<Window>>> = vec![None; graph.len()];
    graph.roots().into_iter().for_each(|root| demands[root.get()] = Some(None));
    for id in graph.ids().rev() {
        let Some(demand) = demands[id.get()].take() else { continue };
        let passed = demand.as_ref().and_then(|window| of_arguments(graph, id, window));
        demands[id.get()] = Some(demand.filter(|_| passed.is_some()));
        let mut needed = passed.unwrap_or_else(|| vec![read_by(graph, id)]).into_iter();
        for arg in &graph[id].args {
            let (own, known) = (needed.next().flatten(), &mut demands[arg.get()]);
            *known =
                Some(own.filter(|own| known.as_ref().is_none_or(|it| it.as_ref() == Some(own))));
        }
    }
    demands.into_iter().map(Option::flatten).collect()
}

/// The window of its argument that `id` reads, if it is a slice or picks one index.
fn read_by(graph: &Graph, id: NodeId) -> Option<Window> {
    let whole = graph.shape(*graph[id].args.first()?);
    let along = |axis: usize| match &graph[id].op {
        Op::Slice { starts, steps, shape } if steps[axis] == 1 => {
            Some(Window { axis, start: starts[axis].clone(), size: shape[axis].clone() })
        }
        // With an empty result, the index need not exist.
        Op::Compute(Expr::Load(0, at), _)
            if graph.facts().proves(&at[axis].within(&whole[axis])) =>
        {
            Some(Window { axis, start: at[axis].clone(), size: Dim::ONE })
        }
        _ => None,
    };
    let is_known =
        |dim: &Dim| !dim.has_indices() && graph.facts().binds_needed(dim) <= graph.bound_at_start();
    (0..whole.len())
        .filter_map(along)
        .find(|it| it.size != whole[it.axis] && is_known(&it.start) && is_known(&it.size))
}

/// `op`, which [reads a window](read_by), for an argument that is only that window.
fn within(op: &Op, &Window { axis, .. }: &Window) -> Op {
    match op.clone() {
        Op::Slice { starts, steps, shape } => {
            Op::Slice { starts: replaced(&starts, axis, Dim::ZERO), steps, shape }
        }
        Op::Compute(Expr::Load(arg, at), shape) => {
            Op::Compute(Expr::Load(arg, replaced(&at, axis, Dim::ZERO)), shape)
        }
        _ => unreachable!("no other operator asks for a window"),
    }
}

/// The window of each argument that `window` of `id` needs. `None` if it needs all of them whole.
fn of_arguments(graph: &Graph, id: NodeId, window: &Window) -> Option<Vec<Option<Window>>> {
    let (node, axis, rank) = (&graph[id], window.axis, graph.rank(id));
    let on = |axis| Some(Window { axis, ..window.clone() });
    let whole = |count| std::iter::repeat_n(None, count);
    Some(match &node.op {
        Op::Map(_) if !graph.may_fault(id) => vec![on(axis); node.args.len()],
        Op::Softmax | Op::Norm { .. } if axis + 1 < rank => vec![on(axis)],
        Op::Reduce(_, axes) | Op::Mean(axes) if !axes.contains(&axis) => vec![on(axis)],
        Op::Physical(Physical::RoundInt16(along)) if *along != axis => vec![on(axis)],
        Op::Transpose(order) => vec![on(order[axis])],
        Op::Reshape(_) => {
            let (from, to) = (graph.shape(node.args[0]), graph.shape(id));
            let is_same = |&old: &usize| from[..=old] == to[..=axis];
            vec![on((0..from.len()).find(is_same)?)]
        }
        Op::MatMul if (graph.batch_rank(id)..rank - 1).contains(&axis) => vec![on(axis), None],
        Op::QuantizedMatMul { .. } if axis + 1 < rank => {
            [on(axis)].into_iter().chain(whole(3)).collect()
        }
        Op::Attention { packing: None, .. } if axis + 2 == rank => {
            [on(axis)].into_iter().chain(whole(node.args.len() - 1)).collect()
        }
        _ => return None,
    })
}

/// The operator that gives `window` of the result of `op`, from the [windows](of_arguments) that it needs.
fn restricted(op: &Op, rank: usize, Window { axis, start, size }: &Window) -> Op {
    match op {
        Op::Reshape(shape) => Op::Reshape(replaced(shape, *axis, size.clone())),
        Op::Attention { score, nan_to_zero, int16, .. } => {
            let query = Index::new(*axis);
            let shifted = score.map_dims(&mut |dim| dim.with(query, &(start + Dim::from(query))));
            let load = |arg, at: &[Dim]| {
                Expr::Load(arg, if arg == 0 { Scope::index(rank) } else { at.to_vec() })
            };
            Op::Attention {
                score: shifted.map_loads(&load),
                nan_to_zero: *nan_to_zero,
                int16: *int16,
                packing: None,
            }
        }
        _ => op.clone(),
    }
}
