//! Products of dense and sparse matrices.

use anyshape_core::DType;
use anyshape_graph::{NodeId, Result, ensure};

use super::operand::Argument;
use super::promote::promote;
use super::state::State;
use super::{Dim, Expr, Graph, Operand, Value};

/// Applies `product` to operands of one type. For bools, the result is whether any term is true.
fn product_of(
    g: &mut State,
    operands: Vec<NodeId>,
    product: impl FnOnce(&mut State, &[NodeId]) -> Result<NodeId>,
) -> Result<NodeId> {
    let dtype = g.dtype(operands[0]);
    let wide = if dtype == DType::Bool { DType::I64 } else { dtype };
    let operands: Result<Vec<_>> = operands.into_iter().map(|x| g.cast(x, wide)).collect();
    let result = product(g, &operands?)?;
    g.cast(result, dtype)
}

impl Value {
    /// The matrix product. Vectors count as one row or column, and leading axes broadcast.
    #[track_caller]
    pub fn matmul(&self, other: impl Operand) -> Value {
        self.graph.build(|g| {
            let operands = g.promoted(&[Argument::of(self), Argument::of(other)])?;
            product_of(g, operands, |g, x| g.matmul(x[0], x[1]))
        })
    }

    /// The product of each element of this with each of `other`, as a matrix.
    #[track_caller]
    pub fn outer(&self, other: impl Operand) -> Value {
        self.ravel().expand_dims(1) * self.graph.constant(other).ravel()
    }

    /// The sums of the main diagonals of the matrices in the last two axes.
    #[track_caller]
    pub fn trace(&self) -> Value {
        self.diagonal().sum(-1)
    }
}

impl Graph {
    /// NumPy's `einsum`, as in `g.einsum("bij,bjk->bik", [&a, &b])`. Operands are multiplied from left
    /// to right.
    #[track_caller]
    pub fn einsum(&self, equation: &str, operands: impl IntoIterator<Item: Operand>) -> Value {
        self.join(operands, |g, operands| product_of(g, operands, |g, x| g.einsum(equation, x)))
    }
}

/// A sparse matrix in compressed rows, as in SciPy. Its rows and its non-zeros may be of any number.
#[derive(Clone, Debug)]
pub struct Csr {
    data: Value,
    indices: Value,
    indptr: Value,
}

impl Csr {
    /// Row `i` has the values `data[indptr[i]..indptr[i + 1]]`, in the columns that `indices` has there.
    #[track_caller]
    pub fn new(data: &Value, indices: &Value, indptr: &Value) -> Self {
        let ([values], [columns], [bounds]) = (data.dims(), indices.dims(), indptr.dims());
        data.graph.require(values.eq(columns) & bounds.ge(1));
        data.graph.attempt(|g| {
            for positions in g.nodes(&[indices.clone(), indptr.clone()])? {
                g.indices(positions)?;
            }
            Ok(())
        });
        Self { data: data.clone(), indices: indices.clone(), indptr: indptr.clone() }
    }

    /// The number of rows.
    #[track_caller]
    pub fn rows(&self) -> Dim {
        self.indptr.size() - 1
    }

    /// The number of values that are stored.
    #[track_caller]
    pub fn nnz(&self) -> Dim {
        self.data.size()
    }

    /// This times a dense vector or matrix. The call fails if `indptr` decreases or leaves `data`,
    /// or if a column is not a row of `dense`.
    #[track_caller]
    pub fn matmul(&self, dense: impl Operand) -> Value {
        let Self { data, indices, indptr } = self;
        let dense = data.graph.constant(dense);
        let (mut shape, depth, nnz) = (dense.shape(), dense.dim(0), self.nnz());
        data.graph.attempt(|g| {
            ensure!(g, shape.len() <= 2, "a sparse matrix multiplies a vector or a matrix");
            Ok(())
        });
        shape.splice(..shape.len().min(1), [self.rows()]);
        let dtype = promote(data.dtype(), dense.dtype());
        let element = |i: &[Dim]| {
            let (row, column) = (&i[0], &i[1..]);
            let term = |k: Dim| {
                let of_dense = |at: &Dim| dense.at([std::slice::from_ref(at), column].concat());
                data.at([&k]) * indices.at([&k]).as_index(&depth, of_dense)
            };
            indptr.at([row]).as_index(&nnz + 1, |start| {
                let count = indptr.at([row + 1]).astype(DType::I64) - start;
                count.as_index(&nnz - start + 1, |count| Expr::sum(count, |k| term(start + k)))
            })
        };
        data.graph.compute(shape, element).astype(dtype)
    }
}
