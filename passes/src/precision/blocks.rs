//! Weight-only quantisation, with a scale and a zero point for each short block of weights.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{
    Blockwise, Expr, Graph, NodeId, Op, Result, Term, Windows, channels_first, t,
};

/// The block length for weights of this many bits. With a `bf16` scale and a byte for the zero
/// point, a weight takes 4.75 or 8.2 bits.
fn block_for(bits: usize) -> usize {
    if bits < 8 { 32 } else { 128 }
}

/// The shares of a block's range that codes of 4 bits may cover. The one with the least squared error is
/// taken: clipping the extremes leaves finer steps for the rest, and moves the grid.
const SHARES: [f64; 4] = [1.0, 0.96, 0.92, 0.88];

/// Quantises a matrix in blocks down its columns. Returns the quantised values, the scales and the
/// zero points.
fn quantize(g: &mut Graph, w: NodeId, bits: usize) -> Result<[NodeId; 3]> {
    let ([depth, cols], block) = (g.sizes(w)?, block_for(bits));
    let (blocks, zero) = (depth.ceil_div(block), g.scalar(0f32.into()));
    let shape = vec![&blocks * block, cols.clone()];
    let padded = g.add(Op::Pad { before: vec![Dim::ZERO; 2], shape: shape.clone() }, &[w, zero])?;
    let w = g.reshape(padded, &[blocks.clone(), block.into(), cols.clone()])?;

    let [low, high] =
        [Binary::Min, Binary::Max].map(|op| g.reduce(op, w, &[1]).map(|end| t(end).with(op, 0.0)));
    let (low, high, top) = (low?, high?, f64::from((1 << bits) - 1));
    // The scales, the zero points and the codes that cover this share of each block's range.
    let covering = |g: &mut Graph, share: Term| -> Result<[NodeId; 3]> {
        let scales = (&high - &low) * &share / top;
        let scales = g.eval(scales.max(f64::from(f32::MIN_POSITIVE)).cast(DType::BF16))?;
        let step = t(scales).cast(DType::F32);
        let zeros = g.eval((-(&low * share) / &step).map(Unary::Round).min(top).cast(DType::U8))?;
        let codes = (t(w) / step).map(Unary::Round) + t(zeros).cast(DType::F32);
        Ok([scales, zeros, g.eval(codes.max(0.0).min(top))?])
    };
    let (mut best, mut least) = (t(1.0), None::<Term>);
    for share in SHARES.into_iter().filter(|_| bits < 8) {
        let [scales, zeros, codes] = covering(g, t(share))?;
        let error = (t(codes) - t(zeros).cast(DType::F32)) * t(scales).cast(DType::F32) - w;
        let squares = g.eval(&error * &error)?;
        let error = t(g.reduce(Binary::Add, squares, &[1])?);
        if let Some(least) = &least {
            best = error.lt(least).select(Scalar::from(share as f32), best);
        }
        least = Some(least.map_or(error.clone(), |least| least.min(error)));
    }
    let [scales, zeros, codes] = covering(g, best)?;
    let codes = g.cast(codes, DType::U8)?;
    let (codes, per_block) = (g.reshape(codes, &shape)?, [blocks, cols]);
    Ok([
        g.part(codes, 0, &Dim::ZERO, &depth)?,
        g.reshape(scales, &per_block)?,
        g.reshape(zeros, &per_block)?,
    ])
}

/// A matmul or a convolution, as `op` says, of `x` and the block-quantised `w`.
pub fn layer(
    g: &mut Graph,
    op: &Op,
    [x, w]: [NodeId; 2],
    bits: usize,
    int8_activations: bool,
) -> Result<NodeId> {
    let multiply = |g: &mut Graph, x, w| {
        let parts = quantize(g, w, bits)?;
        g.quantized_matmul(x, parts, Blockwise { bits, block: block_for(bits) }, int8_activations)
    };
    let Op::Conv(conv) = op else { return multiply(g, x, w) };
    let zero = g.scalar(0f32.into());
    let Windows { rows, filters } = g.windows(conv, [x, w, zero])?;
    let y = multiply(g, rows, filters)?;
    g.transpose(y, &channels_first(g.rank(x)))
}

/// An embedding lookup in the block-quantised `table`. Only the rows at `indices` are dequantised.
pub fn table(g: &mut Graph, [table, indices]: [NodeId; 2], bits: usize) -> Result<NodeId> {
    let ([rows, cols], table) = (g.sizes(table)?, g.widen(table)?);
    let columns = g.transpose(table, &[1, 0])?;
    let [codes, scales, zeros] = quantize(g, columns, bits)?;
    // A byte packs values that lie `width` apart, so that packing and unpacking both use contiguous
    // vectors.
    let (planes, byte) =
        (8 / bits as i64, |value: i64| Expr::Const(Scalar::int(DType::U8, value.into())));
    let width = cols.ceil_div(planes);
    let packed = g.compute(&[rows, width.clone()], |s, i| {
        let plane = |plane: i64| {
            let col = &width * plane + &i[1];
            let code = Expr::choose(col.lt(&cols), s.load(codes, [col, i[0].clone()]), byte(0));
            Expr::map(Binary::Shl, [code, byte(plane * bits as i64)])
        };
        (1..planes).fold(plane(0), |all, next| Expr::map(Binary::Or, [all, plane(next)]))
    })?;
    let [scales, zeros] = [g.transpose(scales, &[1, 0])?, g.transpose(zeros, &[1, 0])?];
    let [packed, scales, zeros] = [packed, scales, zeros].map(|part| g.gather(part, 0, indices));
    let (packed, scales, zeros, last) = (packed?, scales?, zeros?, g.rank(indices));
    g.compute(&[g.shape(indices), vec![cols]].concat(), |s, i| {
        let (row, col) = (&i[..last], &i[last]);
        let load = |part, col: Dim| s.load(part, [row, &[col]].concat());
        let shift = Expr::Dim(col.floor_div(&width) * bits).cast(DType::U8);
        let code = Expr::map(Binary::Shr, [load(packed, col.modulo(&width)), shift]);
        let code = Expr::map(Binary::And, [code, byte((1 << bits) - 1)]).cast(DType::F32);
        let of_block = |part| load(part, col.floor_div(block_for(bits))).cast(DType::F32);
        (code - of_block(zeros)) * of_block(scales)
    })
}
