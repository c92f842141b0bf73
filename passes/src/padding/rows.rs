//! Which operators work on each token alone, and where the tokens lie in their arguments.

use anyshape_core::{Dim, Index};
use anyshape_graph::{Expr, Layout, NodeId, Op, Scope};

use super::Batch;

/// For each argument, the layout of its tokens. One with none is read whole.
pub type Arguments = Vec<Option<Layout>>;

impl Batch<'_> {
    /// The layouts of the arguments of `id`, if each of its tokens in `layout` needs only that token of them.
    pub fn row_wise(&self, id: NodeId, layout: &Layout) -> Option<Arguments> {
        let (graph, node, shape) = (self.graph, &self.graph[id], self.graph.shape(id));
        let only = |position: usize, own: Layout| {
            Vec::from_iter((0..node.args.len()).map(|at| (at == position).then(|| own.clone())))
        };
        let (source, rank) = (graph.shape(*node.args.first()?), shape.len());
        let keeps = |is_same: &dyn Fn(usize) -> bool| {
            layout.places().all(|it| is_same(it.axis) && source[it.axis] == shape[it.axis])
        };
        Some(match &node.op {
            Op::Map(_) => vec![Some(layout.clone()); node.args.len()],
            Op::Concat(axis) if !layout.uses(*axis) => vec![Some(layout.clone()); node.args.len()],
            Op::Reshape(_) => only(0, layout.reshaped(&shape, &source, &self.sizes)?),
            Op::Transpose(order) => only(0, layout.moved(|axis| Some(order[axis]))?),
            Op::Broadcast(_) => {
                let own = |axis: usize| {
                    (axis + source.len())
                        .checked_sub(rank)
                        .filter(|&own| source[own] == shape[axis])
                };
                only(0, layout.moved(own)?)
            }
            Op::Softmax | Op::Norm { .. } | Op::QuantizedMatMul { .. }
                if !layout.uses(rank - 1) =>
            {
                only(0, layout.clone())
            }
            Op::MatMul if graph.rank(node.args[1]) == 2 && !layout.uses(rank - 1) => {
                only(0, layout.clone())
            }
            Op::Reduce(_, axes) | Op::Mean(axes) if keeps(&|axis| !axes.contains(&axis)) => {
                only(0, layout.clone())
            }
            Op::Slice { starts, steps, .. }
                if keeps(&|axis| starts[axis] == 0 && steps[axis] == 1) =>
            {
                only(0, layout.clone())
            }
            Op::Pad { before, .. } if keeps(&|axis| before[axis] == 0) => only(0, layout.clone()),
            &Op::Gather(along) => {
                let count = graph.rank(node.args[1]);
                let in_data = |axis: usize| {
                    if axis < along {
                        Some(axis)
                    } else {
                        (axis >= along + count).then(|| axis + 1 - count)
                    }
                };
                match layout.moved(|axis| axis.checked_sub(along).filter(|&axis| axis < count)) {
                    Some(own) => only(1, own),
                    None => only(0, layout.moved(in_data)?),
                }
            }
            Op::Compute(..) if self.is_plain(id, layout) => self.reads(id, layout),
            _ => return None,
        })
    }

    /// For each argument, its layout if a token of `id` in `layout` reads only that token of it. Unlike
    /// [`Batch::row_wise`], this does not mean that `id` can be packed.
    pub fn reads(&self, id: NodeId, layout: &Layout) -> Arguments {
        let (node, rank) = (&self.graph[id], self.graph.rank(id));
        match &node.op {
            Op::Compute(expr, _) | Op::Attention { score: expr, .. } => Vec::from_iter(
                (0..node.args.len()).map(|position| self.at_own_token(id, expr, position, layout)),
            ),
            Op::MatMul if self.graph.rank(node.args[1]) == rank => Vec::from(
                [1, 2].map(|back| Some(layout.clone()).filter(|it| !it.uses(rank - back))),
            ),
            _ => self.row_wise(id, layout).unwrap_or_default(),
        }
    }

    /// Whether the items and the positions of `id` have axes of their own.
    pub fn is_plain(&self, id: NodeId, layout: &Layout) -> bool {
        let shape = self.graph.shape(id);
        shape[layout.seq.axis] == self.sizes[1]
            && layout.batch.iter().all(|it| shape[it.axis] == self.sizes[0])
    }

    /// The layout of an argument, if `expr` reads it only at the token that it is computing.
    fn at_own_token(
        &self,
        id: NodeId,
        expr: &Expr,
        position: usize,
        layout: &Layout,
    ) -> Option<Layout> {
        let (arg, mut found) = (self.graph[id].args[position], Vec::new());
        expr.visit(&mut |part| match part {
            Expr::Load(own, at) if *own == position => {
                found.push(
                    layout.moved(|axis| at.iter().position(|i| *i == Dim::from(Index::new(axis)))),
                );
            }
            _ => {}
        });
        let first = found.first()?.clone()?;
        let is_attention = matches!(self.graph[id].op, Op::Attention { .. });
        let (ours, theirs) = (
            if is_attention { self.graph.scores_shape(id) } else { self.graph.shape(id) },
            self.graph.shape(arg),
        );
        let has_same_sizes =
            layout.places().zip(first.places()).all(|(a, b)| ours[a.axis] == theirs[b.axis]);
        (has_same_sizes && found.iter().all(|it| it.as_ref() == Some(&first))).then_some(first)
    }

    /// Which positions `id` picks from its argument at `position`, if it only picks a few.
    pub fn picks(&self, id: NodeId, position: usize, layout: &Layout) -> Option<Picks> {
        let (graph, node, axis) = (self.graph, &self.graph[id], layout.seq.axis);
        let others_are_light =
            (0..node.args.len()).all(|at| at == position || !self.is_heavy[node.args[at].get()]);
        let is_plain = self.is_plain(node.args[position], layout);
        match &node.op {
            Op::Slice { starts, steps, shape } if is_plain && steps[axis] == 1 => {
                let count = shape[axis].as_const().filter(|_| shape[axis] != self.sizes[1]);
                count.map(|count| Picks::Window(starts[axis].clone(), count))
            }
            &Op::Gather(along) if position == 0 && along == axis && others_are_light => {
                Some(Picks::ByData)
            }
            Op::Compute(expr, _) if others_are_light => {
                let mut inner = expr;
                while let Expr::Lookup { value, body, .. } = inner {
                    let mut reads_it = false;
                    value.visit(&mut |part| {
                        reads_it |= matches!(part, Expr::Load(own, _) if *own == position)
                    });
                    inner = Some(body).filter(|_| !reads_it)?;
                }
                let Expr::Load(own, at) = inner else { return None };
                let follows_result = Scope::index(graph.rank(id))
                    .iter()
                    .filter_map(Dim::as_index)
                    .any(|i| at.get(axis).is_some_and(|at| at.has_index(i)));
                let is_inside = || graph.facts().proves(&at[axis].within(&self.sizes[1]));
                match *own == position && !follows_result {
                    true if is_plain && !at[axis].has_indices() && is_inside() => {
                        Some(Picks::Window(at[axis].clone(), 1))
                    }
                    true => Some(Picks::ByData),
                    false => None,
                }
            }
            _ => None,
        }
    }
}

/// The positions that a node picks. An item in which one of them is padding is irregular.
#[derive(Clone)]
pub enum Picks {
    /// This many from a start, in every item.
    Window(Dim, i64),
    /// Those at indices that come from data.
    ByData,
}
