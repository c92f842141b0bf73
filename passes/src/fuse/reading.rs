//! How often each operator reads the elements of its arguments, and which nodes only move elements.

use anyshape_core::DType;
use anyshape_core::dim::{Atom, Term};
use anyshape_core::scalar::Binary;
use anyshape_core::{Dim, Index};
use anyshape_graph::{Elementwise, Expr, Graph, NodeId, Op, Physical, Prologue};

/// How a node reads an argument.
pub enum Reading {
    /// At the consumer's own index.
    InPlace,
    /// Each element at most once.
    Once,
    /// Each element about twice, as overlapping tiles do.
    Twice,
    Repeatedly,
    /// By address, from the buffer of this node, which the argument is or is a view of.
    From(NodeId),
}

/// Whether an element costs about as little to compute as to load.
pub fn is_view(graph: &Graph, id: NodeId) -> bool {
    match &graph[id].op {
        // A transpose of a copy undoes a layout that was chosen for the reader.
        Op::Transpose(_) if matches!(graph[graph[id].args[0]].op, Op::Weight(..)) => true,
        // Read across its rows, each element would take a cache line.
        Op::Transpose(order) => {
            let shape = graph.shape(graph[id].args[0]);
            let wide = || order.iter().copied().filter(|&axis| shape[axis] != 1);
            wide().next_back() == wide().max()
        }
        // A few repeats of each element along the last axis would make every load a gather.
        Op::Reshape(shape) if let Op::Broadcast(from) = &graph[graph[id].args[0]].op => {
            let source = graph.shape(graph[graph[id].args[0]].args[0]);
            shape.last() == from.last() || source.last() == from.last()
        }
        Op::Reshape(_) | Op::Broadcast(_) | Op::Slice { .. } | Op::Fill(..) => true,
        Op::Compute(Expr::Load(..), _) => true,
        Op::Compute(expr, _) if graph[id].args.is_empty() => {
            let mut size = 0;
            expr.visit(&mut |_| size += 1);
            size <= 3 && !graph[id].op.reduces()
        }
        Op::Concat(_) | Op::Compute(..) | Op::Map(_) if crate::caches::reads_pages(graph, id) => {
            true
        }
        _ => graph.widens(id),
    }
}

/// The nearest node that is stored, or that does more than move, pad or widen elements.
fn behind_views(graph: &Graph, stored: &[bool], id: NodeId) -> NodeId {
    let moves = match &graph[id].op {
        Op::Transpose(_) | Op::Reshape(_) => true,
        Op::Compute(Expr::If(_, arms), _) => {
            matches!(**arms, [Expr::Load(..), Expr::Load(..) | Expr::Const(_)])
        }
        _ => is_view(graph, id),
    };
    let source = graph[id].args.first().filter(|_| moves && !stored[id.get()]);
    source.map_or(id, |&x| behind_views(graph, stored, x))
}

/// Whether `user` reads `x` in overlapping windows, as a depthwise convolution or a pooling does.
pub fn slides_over(graph: &Graph, user: NodeId, x: NodeId) -> bool {
    let op = &graph[user].op;
    graph[user].args[0] == x
        && (matches!(op, Op::Physical(Physical::Depthwise(_)))
            || matches!(op, Op::Compute(..)) && op.reduces() && graph[user].args.len() == 1)
}

/// Whether the node is a step of dequantising int8 for windows. Reading the bytes saves more than repeating it costs.
pub fn dequantizes_for_windows(graph: &Graph, users: &[Vec<NodeId>], id: NodeId) -> bool {
    fn from_bytes(graph: &Graph, id: NodeId, steps: u32) -> bool {
        let is_repeated = |arg: NodeId| matches!(graph[arg].op, Op::Fill(..) | Op::Broadcast(_));
        match (&graph[id].op, &graph[id].args[..]) {
            (Op::Map(Elementwise::Cast(DType::F32)), &[x]) => {
                matches!(graph.dtype(x), DType::U8 | DType::I8)
            }
            (Op::Map(Elementwise::Binary(Binary::Sub | Binary::Mul)), &[a, b]) if steps > 0 => {
                [(a, b), (b, a)]
                    .iter()
                    .any(|&(x, by)| is_repeated(by) && from_bytes(graph, x, steps - 1))
            }
            _ => false,
        }
    }
    let reads = |&user: &NodeId| {
        slides_over(graph, user, id) || dequantizes_for_windows(graph, users, user)
    };
    from_bytes(graph, id, 2) && users[id.get()].iter().any(reads)
}

/// Whether the node is a cheap map with an element for each pair of a query and a key. Attention
/// recomputes such a mask where it needs it, so that memory does not grow with the square of the
/// length.
pub fn is_square_mask(graph: &Graph, id: NodeId) -> bool {
    let slow =
        |map: Elementwise| map.divides() || matches!(map, Elementwise::Func(_) | Elementwise::Pow);
    let varies = |matrix: &[Dim; 2]| matrix.iter().all(|size| size.as_const().is_none());
    matches!(graph[id].op, Op::Map(map) if !slow(map))
        && graph.shape(id).last_chunk().is_some_and(varies)
}

pub fn reading(
    graph: &Graph,
    stored: &[bool],
    id: NodeId,
    position: usize,
    is_gpu: bool,
) -> Reading {
    let (op, arg) = (&graph[id].op, graph[id].args[position]);
    let once_if = |once: bool| if once { Reading::Once } else { Reading::Repeatedly };
    let by_expression = |mut extents: Vec<Dim>| {
        let (Op::Compute(expr, _) | Op::Attention { score: expr, .. }) = op else {
            unreachable!("only these have an expression")
        };
        let mut loads = Vec::new();
        count_loads(expr, position, &mut extents, &mut loads);
        once_if(loads == [true])
    };
    match graph.prologue(id, position, is_gpu) {
        Some(Prologue::Any) => Reading::Once,
        Some(Prologue::Views) if matches!(op, Op::Physical(Physical::Winograd(_))) => {
            Reading::Twice
        }
        Some(Prologue::Views) => Reading::Repeatedly,
        Some(Prologue::Strided) => left_reading(graph, stored, id),
        Some(Prologue::Copies) => Reading::From(behind_views(graph, stored, arg)),
        Some(Prologue::Nothing) => Reading::From(arg),
        Some(Prologue::Score) => by_expression(graph.scores_shape(id)),
        None => match (op, position) {
            (Op::Map(_), _) => Reading::InPlace,
            // With its operands at hand, the runtime can append to a buffer that is both past and present.
            (Op::Compute(..), _)
                if graph
                    .as_appended(id)
                    .is_some_and(|it| matches!(graph[it.past].op, Op::Input(_))) =>
            {
                Reading::From(arg)
            }
            (Op::Bind(_) | Op::Control(_) | Op::Result(_), _) => Reading::From(arg),
            (Op::Broadcast(_), _) | (Op::Gather(_), 1) => {
                once_if(graph.ty(arg).count() == graph.ty(id).count())
            }
            (Op::Gather(_), _) | (Op::Pad { .. }, 1) => Reading::Repeatedly,
            (Op::Compute(_, shape), _) => by_expression(shape.clone()),
            _ => Reading::Once,
        },
    }
}

/// Whether `position` is injective in the indices, as when it counts in mixed radix.
fn is_one_to_one(position: &Dim, extents: &[Dim]) -> bool {
    let digit = |term: &Term| match term.factors[..] {
        [Atom::Index(index)] => Some((term.coefficient.unsigned_abs(), &extents[index.get()])),
        _ => None,
    };
    let Some(mut digits) = position.terms().iter().map(digit).collect::<Option<Vec<_>>>() else {
        return false;
    };
    digits.sort_by_key(|(step, _)| *step);
    digits.windows(2).all(|pair| {
        let most =
            if let Some(Atom::Min(_, most)) = pair[0].1.as_atom() { most } else { pair[0].1 };
        most.as_const()
            .is_some_and(|most| pair[0].0.saturating_mul(most.unsigned_abs()) <= pair[1].0)
    })
}

/// For each load of an argument, records whether it reads no element twice.
fn count_loads(expr: &Expr, arg: usize, extents: &mut Vec<Dim>, loads: &mut Vec<bool>) {
    let (outer, inner) = match expr {
        Expr::Load(position, at) if *position == arg => {
            let has_axis =
                |n| at.iter().any(|i| i.has_index(Index::new(n)) && is_one_to_one(i, extents));
            return loads.push((0..extents.len()).all(|n| extents[n] == 1 || has_axis(n)));
        }
        Expr::Reduce(_, extent, body) => (Vec::new(), Some((extent.clone(), body))),
        Expr::Lookup { value, body, .. } => (vec![&**value], Some((Dim::ONE, body))),
        _ => (expr.parts(), None),
    };
    outer.into_iter().for_each(|part| count_loads(part, arg, extents, loads));
    if let Some((extent, body)) = inner {
        extents.push(extent);
        count_loads(body, arg, extents, loads);
        extents.pop();
    }
}

/// How a matmul reads its left operand. Register tiles read it in place through any views that
/// leave it constant strides. Other views, windows and concatenations are gathered, a block of rows
/// at a time.
fn left_reading(graph: &Graph, stored: &[bool], matmul: NodeId) -> Reading {
    let bases: Vec<NodeId> =
        graph.left_strides(matmul).iter().map(|strides| strides.base).collect();
    let furthest = *bases.last().unwrap_or(&graph[matmul].args[0]);
    let mut moves = is_view(graph, furthest) || matches!(graph[furthest].op, Op::Concat(_));
    if let Op::Compute(expr, _) = &graph[furthest].op {
        moves = true;
        expr.visit(&mut |part| {
            moves &= matches!(part, Expr::Load(..) | Expr::If(..) | Expr::Const(_))
        });
    }
    match bases.into_iter().find(|base| stored[base.get()]) {
        None if moves => Reading::Once,
        nearest => Reading::From(nearest.unwrap_or(furthest)),
    }
}
