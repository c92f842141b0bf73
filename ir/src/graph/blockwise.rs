//! A matmul whose weights are small integers, with a scale and a zero point for each block of a column.

use super::{Expr, Graph, NodeId, Op, Result};
use crate::loops::PANEL;
use crate::scalar::Binary;
use crate::{DType, Dim, Scalar};

/// `x` times weights that are `(code - zero) * scale`, in `f32`.
///
/// The arguments are `x` of `[.., k]`, the codes as `i32[panels, k / parts, PANEL]` with the rows
/// of a word from its low bits up, and the scales and the zeros as `f32[blocks, panels * PANEL]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blockwise {
    /// The columns that the panels cover.
    pub cols: usize,
    /// Of a code: 2, 4 or 8.
    pub bits: usize,
    /// The rows that share a scale: whole words.
    pub block: usize,
}

impl Blockwise {
    /// The codes in a word.
    pub fn parts(self) -> i64 {
        32 / self.bits.max(1) as i64
    }

    pub(super) fn is_valid(self) -> bool {
        [2, 4, 8].contains(&self.bits)
            && self.block > 0
            && self.block.is_multiple_of(32 / self.bits)
    }
}

impl Graph {
    /// `x` times `(codes - zeros) * scales`. The codes are `[k, n]` integers that fit `bits` bits
    /// without a sign, and the others have a row for each `block` of those. The codes stay packed
    /// where their sizes allow it.
    pub fn block_matmul(
        &mut self,
        x: NodeId,
        [codes, scales, zeros]: [NodeId; 3],
        bits: usize,
        block: usize,
    ) -> Result<NodeId> {
        let (dtype, sizes) = (self.dtype(x), self.ty(codes).fixed_shape());
        let op = sizes.as_deref().and_then(|sizes| {
            let &[depth @ (1..), cols] = sizes else { return None };
            let op = Blockwise { cols, bits, block };
            let fits = op.is_valid() && depth.is_multiple_of(op.parts() as usize);
            (fits && dtype.widened() == DType::F32 && self.rank(x) > 0).then_some((op, depth))
        });
        let Some((op, depth)) = op else {
            let weights = self.dequantized([codes, scales, zeros], block, dtype.widened())?;
            let weights = self.cast(weights, dtype)?;
            return self.matmul(x, weights);
        };
        let (panels, parts) = (Dim::from(op.cols).ceil_div(PANEL), op.parts());
        let mut padded = |matrix, dtype| {
            let (matrix, zero) = (self.cast(matrix, dtype)?, self.scalar(Scalar::int(dtype, 0)));
            let shape = vec![self.shape(matrix).swap_remove(0), &panels * PANEL];
            self.add(Op::Pad { before: vec![Dim::ZERO; 2], shape }, &[matrix, zero])
        };
        let (codes, scales, zeros) =
            (padded(codes, DType::I32)?, padded(scales, DType::F32)?, padded(zeros, DType::F32)?);
        let words =
            self.compute(&[panels, Dim::from(depth).floor_div(parts), PANEL.into()], |s, i| {
                let part = |part: i64| {
                    let code = s.load(codes, [&i[1] * parts + part, &i[0] * PANEL + &i[2]]);
                    Expr::map(Binary::Shl, [code, Expr::Const((part as i32 * bits as i32).into())])
                };
                (1..parts).fold(part(0), |word, next| Expr::map(Binary::Or, [word, part(next)]))
            })?;
        let x = self.cast(x, DType::F32)?;
        let product = self.add(Op::BlockMatMul(op), &[x, words, scales, zeros])?;
        self.cast(product, dtype)
    }

    fn dequantized(
        &mut self,
        [codes, scales, zeros]: [NodeId; 3],
        block: usize,
        dtype: DType,
    ) -> Result<NodeId> {
        self.compute(&self.shape(codes), |s, i| {
            let of_block = |node| s.load(node, [i[0].floor_div(block), i[1].clone()]).cast(dtype);
            (s.load(codes, i).cast(dtype) - of_block(zeros)) * of_block(scales)
        })
    }

    pub(super) fn define_block_matmul(&mut self, op: Blockwise, args: &[NodeId]) -> Result<NodeId> {
        let (parts, words) = (op.parts(), self.shape(args[1]).swap_remove(1));
        let codes = self.compute(&[words * parts, op.cols.into()], |s, i| {
            let word =
                s.load(args[1], [i[1].floor_div(PANEL), i[0].floor_div(parts), i[1].modulo(PANEL)]);
            let shift = Expr::Dim(i[0].modulo(parts) * op.bits).cast(DType::I32);
            let mask = Expr::Const(((1i32 << op.bits) - 1).into());
            Expr::map(Binary::And, [Expr::map(Binary::Shr, [word, shift]), mask])
        })?;
        let weights = self.dequantized([codes, args[2], args[3]], op.block, DType::F32)?;
        self.add(Op::MatMul, &[args[0], weights])
    }
}
