//! Proves that requests can be joined into a batch: that an item's results depend neither on the other
//! items, nor on how many zeros are appended to its inputs.
//!
//! Packed nodes see one token at a time, so only the others are checked. None of those may use the size of
//! the batch or the padded length as a value or an index, or combine elements along either.

use anyshape_core::dim::{Atom, Index};
use anyshape_core::scalar::Binary;
use anyshape_core::{Dim, TensorType};
use anyshape_graph::{Expr, NodeId, Op};

use super::demand::{Plan, is_statistic};
use super::proofs::{Drops, Proofs};

pub fn items_are_independent(proofs: &Proofs<'_>, plan: &Plan) -> bool {
    let (batch, graph) = (proofs.batch, proofs.batch.graph);
    let check = Check { proofs, plan };
    // A batcher finds the items and the positions as the first two axes.
    let can_be_cut = |id: NodeId, is_input: bool| match &graph.shape(id)[..] {
        [items, rest @ ..] if *items == batch.sizes[0] => {
            let has_positions = rest.first() == Some(&batch.sizes[1]);
            let are_plain =
                |size: &Dim| !check.varies(size) && (!is_input || size.as_const().is_some());
            rest[usize::from(has_positions)..].iter().all(are_plain)
        }
        _ => false,
    };
    batch.sizes.iter().all(|size| size.as_sym().is_some())
        && batch.sizes[0] != batch.sizes[1]
        && graph.inputs().iter().all(|&(_, id)| can_be_cut(id, true) && !batch.is_checked(id))
        && graph.outputs().iter().all(|&(_, id)| can_be_cut(id, false))
        && graph.ids().all(|id| plan.0[id.get()].is_none() || check.node(id))
}

struct Check<'a> {
    proofs: &'a Proofs<'a>,
    plan: &'a Plan,
}

impl Check<'_> {
    /// Whether `dim` mentions the size of the batch or the padded length.
    fn varies(&self, dim: &Dim) -> bool {
        dim.mentions(|atom| self.proofs.batch.sizes.iter().any(|size| size.as_atom() == Some(atom)))
    }

    fn node(&self, id: NodeId) -> bool {
        let (batch, graph, form) = (self.proofs.batch, self.proofs.batch.graph, self.plan.of(id));
        let (node, shape) = (&graph[id], graph.shape(id));
        let types: Vec<TensorType> = node.args.iter().map(|&arg| graph.ty(arg)).collect();
        let last_varies =
            |position: usize| types[position].shape.last().is_some_and(|size| self.varies(size));
        match &node.op {
            Op::Input(_) | Op::Constant(_) | Op::Map(_) | Op::Transpose(_) => true,
            Op::Attention { score, .. } if matches!(form.drops, Some(Drops::Always)) => {
                let scores = graph.scores_shape(id);
                let types =
                    [&[TensorType::new(graph.dtype(id), scores.clone())], &types[1..]].concat();
                self.expr(score, &types, &scores)
            }
            Op::Attention { .. } | Op::Define(..) => false,
            // Each of the two sizes keeps its place among the elements.
            Op::Reshape(_) => {
                form.packed.is_some()
                    || batch.sizes.iter().all(|size| {
                        place(&types[0].shape, size) == place(&shape, size)
                            && place(&shape, size).is_some()
                    })
            }
            _ if is_statistic(graph, id) && form.args[0].is_some() => false,
            Op::Reduce(Binary::Add, axes)
                if let [axis] = axes[..]
                    && types[0].shape[axis] == batch.sizes[1] =>
            {
                let layout = batch.layout_of(node.args[0]).filter(|it| it.seq.axis == axis);
                layout
                    .and_then(|it| self.proofs.at_padding(node.args[0], &it))
                    .is_some_and(|it| it.to_f64() == 0.0)
            }
            Op::Softmax
            | Op::Norm { .. }
            | Op::MatMul
            | Op::QuantizedMatMul { .. }
            | Op::Sort { .. } => !last_varies(0),
            Op::Scan(_) => !last_varies(0) || types[0].shape.last() == Some(&batch.sizes[1]),
            op => op
                .formula(&types, &graph.ty(id))
                .is_some_and(|formula| self.expr(&formula, &types, &shape)),
        }
    }

    /// Whether `expr`, whose indices have these `extents`, reads only its own item, and there only its own
    /// position or a fixed one.
    fn expr(&self, expr: &Expr, types: &[TensorType], extents: &[Dim]) -> bool {
        let [batch, seq] = &self.proofs.batch.sizes;
        let of_batch = |atom: &Atom| matches!(atom, Atom::Index(i) if extents[i.get()].exactly_over(batch).is_some());
        let is_free = |dim: &Dim| !self.varies(dim) && !dim.mentions(of_batch);
        let is_own =
            |at: &Dim, size: &Dim| at.as_index().is_some_and(|i: Index| extents[i.get()] == *size);
        let within = |extent: &Dim, body| {
            !self.varies(extent)
                && self.expr(body, types, &[extents, std::slice::from_ref(extent)].concat())
        };
        match expr {
            Expr::Const(_) => true,
            Expr::Dim(dim) => is_free(dim),
            Expr::Load(arg, at) => {
                at.iter().zip(&types[*arg].shape).all(|(at, size)| match self.varies(size) {
                    true => is_own(at, size) || size == seq && (*at == 0 || is_own(at, &Dim::ONE)),
                    false => is_free(at),
                })
            }
            Expr::If(cond, _) if !is_free(&cond.clone().into()) => false,
            Expr::Map(..) | Expr::If(..) => {
                expr.parts().into_iter().all(|part| self.expr(part, types, extents))
            }
            Expr::Reduce(_, extent, body) => within(extent, body),
            Expr::Lookup { value, extent, body, .. } => {
                self.expr(value, types, extents) && within(extent, body)
            }
        }
    }
}

/// For each axis of `shape` that is a multiple of `size`, the elements before it, if no axis has more of it.
fn place(shape: &[Dim], size: &Dim) -> Option<Vec<Dim>> {
    let mentions = |own: &Dim| own.mentions(|atom| Some(atom) == size.as_atom());
    let axes = (0..shape.len()).filter(|&axis| mentions(&shape[axis]));
    axes.map(|axis| {
        shape[axis]
            .exactly_over(size)
            .filter(|rest| !mentions(rest) && (rest.as_const().is_some() || *rest == 1))
            .map(|_| shape[..axis].iter().product())
    })
    .collect()
}
