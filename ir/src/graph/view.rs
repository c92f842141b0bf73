//! Follows an index through the operators that only rearrange elements.

use super::{Expr, Graph, NodeId, Op};
use crate::dim::{flatten, unflatten};
use crate::{Dim, Facts, Index};

/// Where the elements of a matrix lie in a buffer: at `offset + row * row_step + col * col_step`.
#[derive(Clone, Debug)]
pub struct Strides {
    /// The node whose buffer holds them.
    pub base: NodeId,
    /// Depends on neither the row nor the column.
    pub offset: Dim,
    /// The distance between rows.
    pub row_step: Dim,
    /// The distance between columns.
    pub col_step: Dim,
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
            Op::Transpose(_) | Op::Broadcast(_) | Op::Slice { .. } => {
                let Expr::Load(_, at) = op.formula(&[self.ty(arg)], &self.ty(node))? else {
                    return None;
                };
                Some((arg, at.iter().map(|i| i.at(index)).collect()))
            }
            _ => None,
        }
    }

    /// The strides in `node`'s buffer of the matrix that `row` and `col` span within `index`.
    /// Then the same for each node that it is a view of, for as long as there are such strides.
    pub fn strides<'g>(
        &'g self,
        facts: &'g Facts,
        node: NodeId,
        index: Vec<Dim>,
        [row, col]: [Index; 2],
    ) -> impl Iterator<Item = Strides> + 'g {
        let sources = std::iter::successors(Some((node, index)), |(node, index)| {
            self.view_source(*node, index).map(|(arg, at)| (arg, facts.simplify_all(&at)))
        });
        sources.map_while(move |(base, index)| {
            let position = facts.simplify(&flatten(&index, &self.shape(base)));
            let (col_step, rest) = position.linear_in(col)?;
            let (row_step, offset) = rest.linear_in(row)?;
            (!col_step.has_index(row)).then_some(Strides { base, offset, row_step, col_step })
        })
    }
}
