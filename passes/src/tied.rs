//! Stores tied embeddings once: a table that is also the weights of a matmul is read from their packed panels.

use anyshape_core::{Dim, Tensor};
use anyshape_graph::{Graph, NodeId, Op, Result};
use anyshape_program::PANEL;

/// The fewest elements of a table that is worth it. A row of it then takes a cache line for each element.
const LEAST_ELEMENTS: i64 = 1 << 20;

/// The constant that `node` is, or widens.
fn constant(graph: &Graph, node: NodeId) -> Option<&Tensor> {
    match &graph[node].op {
        Op::Constant(tensor) => Some(tensor),
        _ if graph.widens(node) => constant(graph, graph[node].args[0]),
        _ => None,
    }
}

/// Whether the matrix `weights` is the transpose of the constant `table`.
fn is_transpose(graph: &Graph, weights: NodeId, table: &Tensor) -> bool {
    let (node, &[rows, cols]) = (&graph[weights], table.shape()) else { return false };
    match &node.op {
        Op::Transpose(order) => order == &[1, 0] && constant(graph, node.args[0]) == Some(table),
        _ if graph.widens(weights) => is_transpose(graph, node.args[0], table),
        Op::Constant(own) if own.shape() == [cols, rows] && own.dtype() == table.dtype() => {
            match table.dtype().size() {
                2 => holds_transpose::<2>(own, table),
                _ => holds_transpose::<4>(own, table),
            }
        }
        _ => false,
    }
}

fn holds_transpose<const SIZE: usize>(weights: &Tensor, table: &Tensor) -> bool {
    /// A band of this many rows of the table stays in the cache while it is read by columns.
    const BAND: usize = 64;
    let (rows, cols) = (table.shape()[0], table.shape()[1]);
    let [weights, table] = [weights, table].map(|tensor| tensor.as_bytes().as_chunks::<SIZE>().0);
    table.chunks(BAND * cols).enumerate().all(|(number, band)| {
        (0..cols).all(|col| {
            band[col..]
                .iter()
                .step_by(cols)
                .zip(&weights[col * rows + number * BAND..])
                .all(|(a, b)| a == b)
        })
    })
}

/// The `f32` matmul whose constant weights are the transpose of the table that `gather` takes rows from.
pub fn matmul_tied_to(graph: &Graph, uses: &[usize], gather: NodeId) -> Option<NodeId> {
    let table = *graph[gather].args.first().filter(|_| graph[gather].op == Op::Gather(0))?;
    let table = constant(graph, table).filter(|it| {
        it.len() as i64 >= LEAST_ELEMENTS
            && it.dtype().is_float()
            && [2, 4].contains(&it.dtype().size())
    })?;
    let is_tied = |&id: &NodeId| {
        uses[id.get()] > 0
            && graph[id].op == Op::MatMul
            && graph.dtype(id) == anyshape_core::DType::F32
            && is_transpose(graph, graph[id].args[1], table)
    };
    graph.ids().find(is_tied)
}

/// The rows at `indices` of a table of this `shape`, from the `packed` panels of its transpose.
pub fn gather_from_panels(
    graph: &mut Graph,
    packed: NodeId,
    shape: &[Dim],
    indices: NodeId,
) -> Result<NodeId> {
    let (parts, rank) = (4 / graph.dtype(packed).size() as i64, graph.rank(indices));
    graph.compute(&[graph.shape(indices), shape[1..].to_vec()].concat(), |s, i| {
        s.lookup(s.load(indices, &i[..rank]), &shape[0], true, |row| {
            s.load(
                packed,
                [
                    row.floor_div(PANEL),
                    i[rank].floor_div(parts),
                    row.modulo(PANEL) * parts + i[rank].modulo(parts),
                ],
            )
        })
    })
}
