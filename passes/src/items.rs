//! Finds the kernels that treat the items of a batch apart, so that the runtime may run one for several requests.
//!
//! The proof is local. If each input holds its items one after another, so does each output, and an item's results
//! are those of a batch of just that item.

use anyshape_core::dim::Atom;
use anyshape_core::{Dim, Facts, Index, Sym};
use anyshape_graph::{Expr, Fused, Graph, Group, NodeId, Op, Physical, Stage, replaced};

/// The numbers of those kernels, counted in order. There are none in a graph with an If or a Loop.
pub fn joint_kernels(Fused { graph, stages }: &Fused, batch: Sym) -> Vec<usize> {
    if stages.iter().any(|stage| matches!(stage, Stage::Control(..))) {
        return Vec::new();
    }
    let mut sizes = vec![batch];
    for id in graph.ids() {
        if let Op::Define(sym, size) = &graph[id].op {
            sizes.extend(
                size.mentions(|atom| matches!(atom, Atom::Sym(own) if sizes.contains(own)))
                    .then_some(*sym),
            );
        }
    }
    let check = Check { graph, batch: batch.into(), sizes };
    let groups = stages
        .iter()
        .filter_map(|stage| if let Stage::Kernel(group) = stage { Some(group) } else { None });
    groups
        .enumerate()
        .filter(|(_, group)| check.group(group).is_some())
        .map(|(number, _)| number)
        .collect()
}

struct Check<'g> {
    graph: &'g Graph,
    batch: Dim,
    /// The symbols that depend on the size of the batch.
    sizes: Vec<Sym>,
}

/// The axis whose outer part is the items, and the size of its inner part.
type Items = (usize, Dim);

impl Check<'_> {
    fn varies(&self, dim: &Dim) -> bool {
        dim.mentions(|atom| matches!(atom, Atom::Sym(sym) if self.sizes.contains(sym)))
    }

    /// Where the items of `node` lie, if it has any. The outer `None` is a shape that is not understood.
    fn items(&self, node: NodeId) -> Option<Option<Items>> {
        let shape = self.graph.shape(node);
        match Vec::from_iter((0..shape.len()).filter(|&axis| self.varies(&shape[axis])))[..] {
            [] => Some(None),
            [axis] => Some(Some((
                axis,
                shape[axis].exactly_over(&self.batch).filter(|rest| !self.varies(rest))?,
            ))),
            _ => None,
        }
    }

    fn group(&self, group: &Group) -> Option<()> {
        let is_outermost = |node: NodeId, (axis, _): Items| {
            self.graph.shape(node)[..axis].iter().all(|size| *size == 1)
        };
        for &input in &group.inputs {
            self.items(input)?.is_none_or(|items| is_outermost(input, items)).then_some(())?;
        }
        for store in &group.stores {
            let (whole, part) = (self.items(store.buffer)??, self.items(store.value)??);
            (whole == part
                && is_outermost(store.buffer, whole)
                && !store.start.iter().any(|start| self.varies(start)))
            .then_some(())?;
        }
        group.pooled.is_none().then_some(())?;
        group.nodes.iter().try_for_each(|&node| self.node(node))
    }

    fn node(&self, node: NodeId) -> Option<()> {
        let (graph, own) = (self.graph, self.items(node)?);
        let (op, args, shape) = (&graph[node].op, &graph[node].args, graph.shape(node));
        let theirs: Vec<Option<Items>> =
            args.iter().map(|&arg| self.items(arg)).collect::<Option<_>>()?;
        let is_by_rows = matches!(
            op,
            Op::MatMul
                | Op::Softmax
                | Op::Norm { .. }
                | Op::Physical(Physical::PackedMatMul { .. } | Physical::BlockMatMul { .. })
        );
        if is_by_rows {
            // Weights with leading axes of their own would differ from item to item.
            let is_shared = |position: usize| {
                theirs[position].is_none() && (position != 1 || graph.batch_rank(node) == 0)
            };
            let fits =
                own.as_ref().is_some_and(|(axis, _)| axis + 1 < shape.len()) && theirs[0] == own;
            return (fits
                && (1..args.len()).all(|position| {
                    is_shared(position) || position > 1 && theirs[position] == own
                }))
            .then_some(());
        } else if let Op::Map(_) = op {
            return Some(());
        }
        let (mut facts, rank) = (graph.facts().clone(), shape.len());
        let (mut index, item) =
            (
                facts.indices(&own.iter().fold(shape.clone(), |shape, (axis, rest)| {
                    replaced(&shape, *axis, rest.clone())
                })),
                facts.index(&self.batch),
            );
        own.iter().for_each(|(axis, rest)| index[*axis] = Dim::from(item) * rest + &index[*axis]);
        let walk = Walk { check: self, theirs: &theirs, item };
        if let (Op::Reshape(_), Some((_, at))) = (op, graph.view_source(node, &index)) {
            return walk.load(0, &at, &facts).then_some(());
        }
        let types = Vec::from_iter(args.iter().map(|&arg| graph.ty(arg)));
        let expr = op.formula(&types, &graph.ty(node))?;
        // The item has taken the next index, so the expression's own inner ones move up.
        let moved = |atom: &Atom| {
            if let Atom::Index(i) = atom {
                Some(
                    index
                        .get(i.get())
                        .filter(|_| i.get() < rank)
                        .cloned()
                        .unwrap_or(Index::new(i.get() + 1).into()),
                )
            } else {
                None
            }
        };
        walk.expr(&expr.map_dims(&mut |dim| dim.substitute(&moved)), &facts).then_some(())
    }
}

struct Walk<'w> {
    check: &'w Check<'w>,
    /// Where the items of each argument lie.
    theirs: &'w [Option<Items>],
    item: Index,
}

impl Walk<'_> {
    /// Whether `dim` is the same for every item of any batch.
    fn is_free(&self, dim: &Dim, facts: &Facts) -> bool {
        let dim = facts.simplify(dim);
        !dim.has_index(self.item) && !self.check.varies(&dim)
    }

    fn load(&self, arg: usize, at: &[Dim], facts: &Facts) -> bool {
        let within = self.theirs[arg].iter().fold(at.to_vec(), |at, (axis, rest)| {
            replaced(&at, *axis, &at[*axis] - Dim::from(self.item) * rest)
        });
        within.iter().all(|at| self.is_free(at, facts))
    }

    fn expr(&self, expr: &Expr, facts: &Facts) -> bool {
        let within = |extent: &Dim, body| {
            let mut inner = facts.clone();
            inner.index(extent);
            self.is_free(extent, facts) && self.expr(body, &inner)
        };
        match expr {
            Expr::Const(_) => true,
            Expr::Dim(dim) => self.is_free(dim, facts),
            Expr::Load(arg, at) => self.load(*arg, at, facts),
            Expr::If(cond, _) if !self.is_free(&cond.clone().into(), facts) => false,
            Expr::Map(..) | Expr::If(..) => {
                expr.parts().into_iter().all(|part| self.expr(part, facts))
            }
            Expr::Reduce(_, extent, body) => within(extent, body),
            Expr::Lookup { value, extent, body, .. } => {
                self.expr(value, facts) && within(extent, body)
            }
        }
    }
}
