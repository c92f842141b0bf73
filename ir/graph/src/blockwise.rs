//! A matmul whose weights are small integers, with a scale and a zero point for each block of a column.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Scalar};
use anyshape_program::PANEL;

use crate::{Expr, Graph, NodeId, Op, Result, Scope, replaced, t};

/// The weights of an [`Op::BlockMatMul`], each of which is `(code - zero) * scale`.
///
/// Its arguments are `x`, an `f32[.., k]`; the codes as `i32[panels, k / parts, PANEL]`; and the scales
/// and the zeros as `[panels, blocks, PANEL]`, in any types that `f32` holds. The result is `f32`.
///
/// `x` may be quantised too. It is then `i32[.., k / 4]`, with four `i8` in a word from its low bits
/// up, and two more arguments of `f32[.., blocks]` give the scale and the sum of each block of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blockwise {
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

    /// The lowest bit of a word's `part`th code. One shift and one mask give four rows as bytes.
    pub fn shift(self, part: i64) -> i64 {
        part % 4 * 8 + part / 4 * self.bits as i64
    }

    pub(super) fn is_valid(self) -> bool {
        [2, 4, 8].contains(&self.bits)
            && self.block > 0
            && self.block.is_multiple_of(32 / self.bits)
    }

    /// The weight at a row and a column, from the operator's second to fourth arguments.
    pub fn weight(self, [row, col]: [&Dim; 2], load: impl Fn(usize, [Dim; 3]) -> Expr) -> Expr {
        let load = |arg, each: i64| {
            load(arg, [col.floor_div(PANEL), row.floor_div(each), col.modulo(PANEL)])
        };
        let shift = row.modulo(4) * 8 + row.modulo(self.parts()).floor_div(4) * self.bits;
        let code =
            Expr::map(Binary::Shr, [load(1, self.parts()), Expr::Dim(shift).cast(DType::I32)]);
        let code = Expr::map(Binary::And, [code, int((1 << self.bits) - 1)]).cast(DType::F32);
        let [scale, zero] = [2, 3].map(|arg| load(arg, self.block as i64).cast(DType::F32));
        (code - zero) * scale
    }
}

fn int(value: i64) -> Expr {
    Expr::Const((value as i32).into())
}

/// One word of `count` fields, each with its lowest bit.
fn word(count: i64, field: impl Fn(i64) -> (Expr, i64)) -> Expr {
    let placed =
        (0..count).map(field).map(|(value, bit)| Expr::map(Binary::Shl, [value, int(bit)]));
    placed.reduce(|word, next| Expr::map(Binary::Or, [word, next])).expect("a word has fields")
}

/// The `number`th `i8` of a word.
fn byte(word: Expr, number: Dim) -> Expr {
    let top = Expr::map(Binary::Shl, [word, Expr::Dim((-number + 3) * 8).cast(DType::I32)]);
    Expr::map(Binary::Shr, [top, int(24)])
}

impl Graph {
    /// The scale at which the largest magnitude along `axes` is `steps`. It is never 0.
    pub fn step(&mut self, x: NodeId, axes: &[usize], steps: f64) -> Result<NodeId> {
        let sizes = self.map(Unary::Abs, &[x])?;
        let peak = self.reduce(Binary::Max, sizes, axes)?;
        self.eval((t(peak) / steps).max(f64::from(f32::MIN_POSITIVE)))
    }

    /// `x` times `(codes - zeros) * scales`. The codes are `[k, n]` integers that fit their bits
    /// without a sign, and the others have a row for each block of those. The codes stay packed
    /// where their sizes allow it. `by_bytes` lets each block of `x` be rounded to bytes.
    pub fn block_matmul(
        &mut self,
        x: NodeId,
        [codes, scales, zeros]: [NodeId; 3],
        format: Blockwise,
        by_bytes: bool,
    ) -> Result<NodeId> {
        let (dtype, sizes, block) = (self.dtype(x), self.ty(codes).fixed_shape(), format.block);
        let packs = format.is_valid() && dtype.widened() == DType::F32 && self.rank(x) > 0;
        let (depth, cols) = match sizes.as_deref() {
            Some(&[depth @ (1..), cols])
                if packs && depth.is_multiple_of(format.parts() as usize) =>
            {
                (depth, cols)
            }
            _ => {
                let weights = self.compute(&self.shape(codes), |s, i| {
                    let of_block = |node| {
                        s.load(node, [i[0].floor_div(block), i[1].clone()]).cast(dtype.widened())
                    };
                    let code = s.load(codes, i).cast(dtype.widened());
                    ((code - of_block(zeros)) * of_block(scales)).cast(dtype)
                })?;
                return self.matmul(x, weights);
            }
        };
        // The kernel needs a fixed length, which `x` may have only at run time.
        let mut rows = self.shape(x);
        let length = rows.pop().expect("its rank is not 0");
        self.require(length.equals(depth))?;
        let x = self.reshape(x, &[rows, vec![depth.into()]].concat())?;
        let (x, by_bytes) = (self.widen(x)?, by_bytes && depth.is_multiple_of(block));
        let narrow = |g: &mut Self, part| match g.dtype(part) {
            DType::U8 | DType::F16 | DType::BF16 => Ok(part),
            _ => g.cast(part, DType::F32),
        };
        let (scales, zeros) = (narrow(self, scales)?, narrow(self, zeros)?);
        let (codes, scales, zeros) =
            (self.panels(codes)?, self.panels(scales)?, self.panels(zeros)?);
        let mut shape = self.shape(codes);
        shape[1] = shape[1].floor_div(format.parts());
        let words = self.compute(&shape, |s, i| {
            word(format.parts(), |part| {
                let mut row = &i[1] * format.parts() + part;
                if by_bytes {
                    // The order in which `blocks_as_bytes` leaves a block.
                    let within = row.modulo(block);
                    row = row - &within + within.floor_div(4) + within.modulo(4) * (block / 4);
                }
                (s.load(codes, replaced(i, 1, row)).cast(DType::I32), format.shift(part))
            })
        })?;
        let mut args = vec![x, words, scales, zeros];
        if by_bytes {
            let [bytes, steps, sums] = self.blocks_as_bytes(x, depth / block, block)?;
            args = vec![bytes, words, scales, zeros, steps, sums];
        }
        let product = self.add(Op::BlockMatMul { cols, format }, &args)?;
        self.demote(product, dtype)
    }

    /// The words, the scales and the sums of `x` when it is quantised. A word takes one byte from each
    /// quarter of its block, so that it is made of plain loads.
    fn blocks_as_bytes(&mut self, x: NodeId, blocks: usize, block: usize) -> Result<[NodeId; 3]> {
        let (last, mut rows) = (self.rank(x) - 1, self.shape(x));
        rows.pop();
        let with = |more: &[usize]| {
            rows.iter().cloned().chain(more.iter().map(|&n| n.into())).collect::<Vec<Dim>>()
        };
        let x = self.reshape(x, &with(&[blocks, block]))?;
        let steps = self.step(x, &[last + 1], 127.0)?;
        let words = self.compute(&with(&[blocks, block / 4]), |s, i| {
            let factor = Expr::Const(1f32.into()) / s.load(steps, replaced(i, last + 1, Dim::ZERO));
            word(4, |quarter| {
                let value =
                    s.load(x, replaced(i, last + 1, &i[last + 1] + quarter * (block / 4) as i64));
                // Adding this rounds, and leaves the integer in the low bits.
                let moved = value * factor.clone() + Expr::Const((1.5 * 2f32.powi(23)).into());
                let bits = Expr::map(crate::Elementwise::Bitcast(DType::I32), [moved]);
                (Expr::map(Binary::And, [bits, int(0xff)]), 8 * quarter)
            })
        })?;
        let sums = self.compute(&with(&[blocks]), |s, i| {
            let of_word = |k| {
                let word = s.load(words, [i, &[k]].concat());
                (1..4).fold(byte(word.clone(), Dim::ZERO), |sum, n| {
                    sum + byte(word.clone(), n.into())
                })
            };
            s.reduce(Binary::Add, &(block / 4).into(), of_word).cast(DType::F32)
        })?;
        Ok([
            self.reshape(words, &with(&[blocks * block / 4]))?,
            self.reshape(steps, &with(&[blocks]))?,
            sums,
        ])
    }

    /// The `f32` operand that the words and the scales of a quantised one stand for.
    pub fn bytes_as_floats(
        &mut self,
        words: NodeId,
        steps: NodeId,
        block: usize,
    ) -> Result<NodeId> {
        let (last, shape) = (self.rank(words) - 1, self.shape(words));
        self.compute(&replaced(&shape, last, &shape[last] * 4), |s, i| {
            let load = |node, each: usize| s.load(node, replaced(i, last, i[last].floor_div(each)));
            byte(load(words, 4), i[last].modulo(4)).cast(DType::F32) * load(steps, block)
        })
    }

    /// `[.., depth, cols]` as `[.., panels, depth, PANEL]`.
    pub fn panels(&mut self, matrices: NodeId) -> Result<NodeId> {
        let mut shape = self.shape(matrices);
        let (last, zero) = (shape.len() - 1, self.scalar(Scalar::int(self.dtype(matrices), 0)));
        let count = shape[last].ceil_div(PANEL);
        shape[last] = &count * PANEL;
        let before = vec![Dim::ZERO; last + 1];
        let padded = self.add(Op::Pad { before, shape: shape.clone() }, &[matrices, zero])?;
        let split = self.reshape(padded, &[&shape[..last], &[count, PANEL.into()]].concat())?;
        self.transpose(split, &(0..last - 1).chain([last, last - 1, last + 1]).collect::<Vec<_>>())
    }

    pub(super) fn define_block_matmul(
        &mut self,
        cols: usize,
        format: Blockwise,
        args: &[NodeId],
    ) -> Result<NodeId> {
        let depth = self.shape(args[1]).swap_remove(1) * format.parts();
        let weight =
            |s: &Scope, i: &[Dim]| format.weight([&i[0], &i[1]], |arg, at| s.load(args[arg], at));
        let weights = self.compute(&[depth, cols.into()], weight)?;
        let x = match *args {
            [words, _, _, _, steps, _] => self.bytes_as_floats(words, steps, format.block)?,
            _ => args[0],
        };
        self.add(Op::MatMul, &[x, weights])
    }
}
