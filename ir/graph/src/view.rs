//! Index arithmetic through views: operators that only rearrange elements.

use anyshape_core::dim::{flatten, unflatten};
use anyshape_core::{DType, Dim};

use crate::{Elementwise, Expr, Graph, NodeId, Op};

/// How many views may lie between an f16 or bf16 value and its use as a matmul operand.
const MAX_MOVES: u32 = 8;

/// Where the elements of a matrix lie in a buffer: at `offset + row * row_step + col * col_step`.
#[derive(Clone, Debug)]
pub struct Strides {
    /// The node whose buffer holds them.
    pub base: NodeId,
    /// The offset of the first element, which depends on neither the row nor the column.
    pub offset: Dim,
    /// The distance between rows.
    pub row_step: Dim,
    /// The distance between columns.
    pub col_step: Dim,
}

/// `items` in the order of a transpose: element `n` is `items[order[n]]`. Applied to another
/// transpose's order, it composes the two.
pub fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

/// The index in the shape `to` of the element at `index` in the shape `from`.
///
/// Runs of axes that hold equally many elements are converted apart, so an axis that a reshape
/// leaves alone keeps its index without any proof.
pub fn reindex(index: &[Dim], from: &[Dim], to: &[Dim]) -> Vec<Dim> {
    let products = |shape: &[Dim]| -> Vec<Dim> {
        (1..=shape.len()).map(|end| shape[..end].iter().product()).collect()
    };
    let (ours, theirs) = (products(from), products(to));
    let (mut result, mut start) = (Vec::new(), 0);
    let convert = |ours: std::ops::Range<usize>, theirs: &[Dim]| {
        unflatten(&flatten(&index[ours.clone()], &from[ours]), theirs)
    };
    for (axis, product) in ours.iter().enumerate().filter(|(_, product)| **product != 0) {
        if let Some(last) = theirs[result.len()..].iter().position(|other| other == product) {
            result.extend(convert(start..axis + 1, &to[result.len()..][..=last]));
            start = axis + 1;
        }
    }
    let rest = convert(start..from.len(), &to[result.len()..]);
    [result, rest].concat()
}

impl Graph {
    /// If `node` only moves its argument's elements: that argument, and where `index` is in it.
    pub fn view_source(&self, node: NodeId, index: &[Dim]) -> Option<(NodeId, Vec<Dim>)> {
        let (op, &arg) = (&self[node].op, self[node].args.first()?);
        match op {
            Op::Reshape(_) => Some((arg, reindex(index, &self.shape(node), &self.shape(arg)))),
            Op::Compute(Expr::Load(position, at), _) => {
                Some((self[node].args[*position], at.iter().map(|i| i.at(index)).collect()))
            }
            Op::Transpose(_) | Op::Broadcast(_) | Op::Slice { .. } => {
                let Expr::Load(_, at) = op.formula(&[self.ty(arg)], &self.ty(node))? else {
                    return None;
                };
                Some((arg, at.iter().map(|i| i.at(index)).collect()))
            }
            _ => None,
        }
    }

    /// Whether `node` is a cast from f16 or bf16 to `f32`, which changes no value.
    pub fn widens(&self, node: NodeId) -> bool {
        self[node].op == Op::Map(Elementwise::Cast(DType::F32))
            && self.dtype(self[node].args[0]).is_half()
    }

    /// The type that `node`'s values are stored in: f16 or bf16 if it only widens, moves and
    /// zero-pads such values, and otherwise its own type.
    pub fn held_as(&self, node: NodeId) -> DType {
        self.held_within(node, MAX_MOVES)
    }

    fn held_within(&self, node: NodeId, moves: u32) -> DType {
        let (own, args) = (self.dtype(node), &self[node].args[..]);
        let is_zero = |value: anyshape_core::Scalar| value.bits() == 0;
        let sources = match &self[node].op {
            _ if moves == 0 || own != DType::F32 => return own,
            Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice { .. } => args,
            Op::Concat(_) if args.len() <= 4 => args,
            Op::Pad { .. } if self.as_fill(args[1]).is_some_and(is_zero) => &args[..1],
            Op::Compute(Expr::Load(..), _) => args,
            Op::Compute(Expr::If(_, arms), _) if matches!(**arms, [Expr::Load(..), Expr::Const(c)] if is_zero(c)) => {
                args
            }
            _ if self.widens(node) => args,
            _ => return own,
        };
        let held = sources.iter().map(|&source| self.held_within(source, moves - 1));
        held.reduce(|a, b| if a == b { a } else { own }).unwrap_or(own)
    }

    /// f16 or bf16, if both operands of a matmul are [held as](Self::held_as) that type.
    pub fn halves_of(&self, matmul: NodeId) -> Option<DType> {
        let [left, right] = [0, 1].map(|arg| self.held_as(self[matmul].args[arg]));
        (left == right && left != left.widened()).then_some(left)
    }

    /// The number of batch axes of a matmul. It is 0 if one right operand serves all, since the
    /// leading axes are then just more rows.
    pub fn batch_rank(&self, matmul: NodeId) -> usize {
        let matrix = if self[matmul].op == Op::MatMul { 2 } else { 3 };
        self.rank(self[matmul].args[1]) - matrix
    }

    /// The strides of a matmul's left operand in its own buffer, and then in each node that it is a
    /// view of, for as long as it has constant strides there. The offsets may depend on the batch
    /// indices.
    pub fn left_strides(&self, matmul: NodeId) -> Vec<Strides> {
        let (left, mut facts) = (self[matmul].args[0], self.facts.clone());
        let shape = self.shape(left);
        let (batch, matrix) = shape.split_at(self.batch_rank(matmul));
        let (rows, depth) = matrix.split_at(matrix.len() - 1);
        let batch = facts.indices(batch);
        let (row, col) = (facts.index(&rows.iter().product()), facts.index(&depth[0]));
        let index =
            facts.simplify_all(&[batch, unflatten(&row.into(), rows), vec![col.into()]].concat());
        let sources = std::iter::successors(Some((left, index)), |(node, index)| {
            self.view_source(*node, index).map(|(arg, at)| (arg, facts.simplify_all(&at)))
        });
        let strides = sources.map_while(|(base, index)| {
            let position = facts.simplify(&flatten(&index, &self.shape(base)));
            let (col_step, rest) = position.linear_in(col)?;
            let (row_step, offset) = rest.linear_in(row)?;
            (!col_step.has_index(row)).then_some(Strides { base, offset, row_step, col_step })
        });
        strides.collect()
    }
}
