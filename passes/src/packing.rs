//! Packs weights into the layouts that the matmul templates read.
//!
//! ```text
//! quantized_matmul x, codes, scales, zeros  =>  block_matmul x, words(panels(codes)), panels(scales), panels(zeros)
//! ```
//!
//! Packing is written as ordinary operators on constants, so it moves to the set-up and runs once at load.
//! With `int8_activations` the left operand is quantised too, in each call.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{Blockwise, Expr, Graph, NodeId, Op, Physical, Result, replaced};
use anyshape_program::PANEL;

/// Replaces each [`Op::QuantizedMatMul`] by its physical form.
pub fn pack_quantized_weights(graph: &Graph) -> Result<Graph> {
    graph.rebuild(|new, id, args| match graph[id].op {
        Op::QuantizedMatMul { format, int8_activations } => {
            block_matmul(new, format, int8_activations, args).map(Some)
        }
        ref op => crate::within_bodies(new, op, args, pack_quantized_weights),
    })
}

fn block_matmul(
    g: &mut Graph,
    format: Blockwise,
    int8_activations: bool,
    args: &[NodeId],
) -> Result<NodeId> {
    let (block, cols) =
        (format.block, g.ty(args[1]).fixed_shape().expect("its type was inferred")[1]);
    let (codes, scales, zeros) = (panels(g, args[1])?, panels(g, args[2])?, panels(g, args[3])?);
    let mut shape = g.shape(codes);
    shape[1] = shape[1].floor_div(format.parts());
    let words = g.compute(&shape, |s, i| {
        word(format.parts(), |part| {
            let mut row = &i[1] * format.parts() + part;
            if int8_activations {
                // This is the order in which `quantize_activations` leaves a block.
                let within = row.modulo(block);
                row = row - &within + within.floor_div(4) + within.modulo(4) * (block / 4);
            }
            (s.load(codes, replaced(i, 1, row)).cast(DType::I32), format.shift(part))
        })
    })?;
    let mut packed = vec![args[0], words, scales, zeros];
    if int8_activations {
        let [activations, block_scales, sums] = quantize_activations(g, args[0], block)?;
        packed = vec![activations, words, scales, zeros, block_scales, sums];
    }
    g.add(Physical::BlockMatMul { cols, format }.into(), &packed)
}

/// `x` as words of four int8, with the scale and the sum of each block. A word takes one value from each
/// quarter of its block, so that it is made of contiguous vector loads.
fn quantize_activations(g: &mut Graph, x: NodeId, block: usize) -> Result<[NodeId; 3]> {
    let [x, block_scales] = g.in_int8_blocks(x, block)?;
    let (last, shape) = (g.rank(x) - 1, g.shape(x));
    let words = g.compute(&replaced(&shape, last, (block / 4).into()), |s, i| {
        let scale = s.load(block_scales, replaced(i, last, Dim::ZERO));
        word(4, |quarter| {
            let value = s.load(x, replaced(i, last, &i[last] + quarter * (block / 4) as i64));
            (
                Expr::map(Binary::And, [value.quantized_to_int8(scale.clone()), Expr::int(0xff)]),
                8 * quarter,
            )
        })
    })?;
    let sums = g.compute(&shape[..last], |s, i| {
        let of_word = |k| {
            let byte = |number: i64| {
                s.load(words, [i, std::slice::from_ref(&k)].concat()).signed_byte(number.into())
            };
            (1..4).fold(byte(0), |sum, number| sum + byte(number))
        };
        s.reduce(Binary::Add, &(block / 4).into(), of_word).cast(DType::F32)
    })?;
    let row = replaced(&shape[..last], last - 1, &shape[last - 1] * (block / 4));
    Ok([g.reshape(words, &row)?, g.reshape(block_scales, &shape[..last])?, sums])
}

/// A 32-bit word of `count` fields. `field` gives the value of each, and its lowest bit.
fn word(count: i64, field: impl Fn(i64) -> (Expr, i64)) -> Expr {
    let placed =
        (0..count).map(field).map(|(value, bit)| Expr::map(Binary::Shl, [value, Expr::int(bit)]));
    placed.reduce(|word, next| Expr::map(Binary::Or, [word, next])).expect("a word has fields")
}

/// Cuts matrices `[.., depth, cols]` into panels of columns, `[.., panels, depth, PANEL]`.
pub fn panels(g: &mut Graph, matrices: NodeId) -> Result<NodeId> {
    let mut shape = g.shape(matrices);
    let (last, zero) = (shape.len() - 1, g.scalar(Scalar::int(g.dtype(matrices), 0)));
    let count = shape[last].ceil_div(PANEL);
    shape[last] = &count * PANEL;
    let before = vec![Dim::ZERO; last + 1];
    let padded = g.add(Op::Pad { before, shape: shape.clone() }, &[matrices, zero])?;
    let split = g.reshape(padded, &[&shape[..last], &[count, PANEL.into()]].concat())?;
    g.transpose(split, &(0..last - 1).chain([last, last - 1, last + 1]).collect::<Vec<_>>())
}

/// Converts `panels` to the type `held`, with as many rows of a column side by side as fill 32 bits.
pub fn in_words(graph: &mut Graph, panels: NodeId, held: DType) -> Result<NodeId> {
    let (mut shape, parts) = (graph.shape(panels), 4 / held.size() as i64);
    if parts == 1 {
        return Ok(panels);
    }
    let (rows, zero) = (shape.len() - 2, graph.scalar(Scalar::int(graph.dtype(panels), 0)));
    let words = shape[rows].ceil_div(parts);
    shape[rows] = &words * parts;
    let before = vec![Dim::ZERO; rows + 2];
    let padded = graph.add(Op::Pad { before, shape: shape.clone() }, &[panels, zero])?;
    let split = [&shape[..rows], &[words.clone(), parts.into(), PANEL.into()]].concat();
    let split = graph.reshape(padded, &split)?;
    let sides =
        graph.transpose(split, &(0..=rows).chain([rows + 2, rows + 1]).collect::<Vec<_>>())?;
    let joined =
        graph.reshape(sides, &[&shape[..rows], &[words, (PANEL * parts).into()]].concat())?;
    graph.cast(joined, held)
}
