//! Measures constants. Each loop here reads a model's weights, so it is written to be vectorised.

use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::{Elementwise, Graph, NodeId, Op};

use super::{Bound, Interval};

/// A larger constant is bounded by its greatest magnitude alone.
const SMALL: usize = 4096;

/// Calls `visit` with each row of a tensor of `f32`, f16 or bf16. `None` for other types.
fn each_row(tensor: &Tensor, mut visit: impl FnMut(&[f32])) -> Option<()> {
    let (dtype, columns) = (tensor.dtype(), tensor.shape().last().map_or(1, |&size| size.max(1)));
    let halves = match dtype {
        DType::F32 => Vec::new(),
        _ if dtype.is_half() => {
            Vec::from_iter((0..=0xffff).map(|bits| Scalar::from_bits(dtype, bits).to_f64() as f32))
        }
        _ => return None,
    };
    let mut row = Vec::new();
    for bytes in tensor.as_bytes().chunks(columns * dtype.size()) {
        row.clear();
        match dtype {
            DType::F32 => {
                row.extend(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)))
            }
            _ => row.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&half| halves[usize::from(u16::from_le_bytes(half))]),
            ),
        }
        visit(&row);
    }
    Some(())
}

/// The greatest magnitude in `tensor`, or NaN. `None` unless it has `f32`, f16 or bf16.
fn peak(tensor: &Tensor) -> Option<f64> {
    let (dtype, bytes) = (tensor.dtype(), tensor.as_bytes());
    // As integers, magnitudes keep their order, and NaN is the greatest.
    let bits = match dtype {
        DType::F32 => bytes
            .as_chunks()
            .0
            .iter()
            .fold(0, |most, &word| (i32::from_le_bytes(word) & i32::MAX).max(most)),
        _ if dtype.is_half() => bytes
            .as_chunks()
            .0
            .iter()
            .fold(0, |most, &half| (i16::from_le_bytes(half) & i16::MAX).max(most))
            .into(),
        _ => return None,
    };
    Some(Scalar::from_bits(dtype, bits as u64).to_f64())
}

pub(super) fn bound(tensor: &Tensor) -> Bound {
    if tensor.len() > SMALL {
        let signed = |most: f64| Interval::around([-most, most]);
        return Bound {
            values: peak(tensor).map_or(Interval::of_type(tensor.dtype()), signed),
            length: f64::NAN,
        };
    }
    let values = || tensor.scalars().map(Scalar::to_f64);
    Bound {
        values: Interval::around(values()).rounded(tensor.dtype()),
        length: values().map(|x| x * x).sum::<f64>().sqrt(),
    }
}

/// The constant that `node` widens or transposes, and whether it is transposed.
fn source(graph: &Graph, node: NodeId) -> Option<(&Tensor, bool)> {
    match &graph[node].op {
        Op::Constant(tensor) => Some((tensor, false)),
        Op::Map(Elementwise::Cast(_)) if graph.widens(node) => source(graph, graph[node].args[0]),
        Op::Transpose(_) => source(graph, graph[node].args[0])
            .map(|(tensor, is_transposed)| (tensor, !is_transposed)),
        _ => None,
    }
}

/// For a constant matrix, the greatest Euclidean length of a column, and that of the whole.
pub(super) fn of_matrix(graph: &Graph, node: NodeId) -> Option<[f64; 2]> {
    let (tensor, is_transposed) =
        source(graph, node).filter(|(it, _)| it.shape().len() == 2 && it.len() > SMALL)?;
    let mut squares = vec![0f32; if is_transposed { 0 } else { tensor.shape()[1] }];
    each_row(tensor, |row| {
        let add = |sums: &mut [f32], row: &[f32]| {
            sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x)
        };
        if is_transposed {
            let mut sums = [0.0; 32];
            row.chunks(32).for_each(|part| add(&mut sums, part));
            squares.push(sums.iter().sum());
        } else {
            add(&mut squares, row);
        }
    })?;
    // A square that underflows adds less than this.
    let all = || squares.iter().map(|&sum| f64::from(sum) + 1e-30);
    Some([Interval::around(all()).high.sqrt(), all().sum::<f64>().sqrt()])
}

/// Whether `node` is a constant of floats, perhaps widened or transposed, with no NaN or infinity.
pub fn is_finite_constant(graph: &Graph, node: NodeId) -> bool {
    let is_moved =
        matches!(graph[node].op, Op::Reshape(_) | Op::Transpose(_)) || graph.widens(node);
    match &graph[node].op {
        Op::Constant(tensor) => peak(tensor).is_some_and(f64::is_finite),
        _ => is_moved && is_finite_constant(graph, graph[node].args[0]),
    }
}
