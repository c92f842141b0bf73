//! Matmuls with block-quantised weights: integers of 2, 4 or 8 bits, with a scale and a zero point for
//! each block of a column.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim};

use crate::{Elementwise, Expr, Graph, NodeId, Op, Result, replaced, t};

/// The format of block-quantised weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blockwise {
    /// The width of a code: 2, 4 or 8.
    pub bits: usize,
    /// The rows that share a scale. Their codes fill whole 32-bit words.
    pub block: usize,
}

impl Blockwise {
    /// How many codes a 32-bit word holds.
    pub fn parts(self) -> i64 {
        32 / self.bits.max(1) as i64
    }

    pub(crate) fn is_valid(self) -> bool {
        [2, 4, 8].contains(&self.bits)
            && self.block > 0
            && self.block.is_multiple_of(32 / self.bits)
    }
}

impl Expr {
    /// An `i32` constant.
    pub fn int(value: i64) -> Expr {
        Expr::Const((value as i32).into())
    }

    /// An `i32` whose low 8 bits are the `f32` value `self / step`, rounded to the nearest int8.
    pub fn quantized_to_int8(self, step: Expr) -> Expr {
        // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
        let moved =
            self * (Expr::Const(1f32.into()) / step) + Expr::Const((1.5 * 2f32.powi(23)).into());
        Expr::map(Elementwise::Bitcast(DType::I32), [moved])
    }

    /// Byte `number` of an `i32`, counted from the lowest, as a signed value.
    pub fn signed_byte(self, number: Dim) -> Expr {
        let top = Expr::map(Binary::Shl, [self, Expr::Dim((-number + 3) * 8).cast(DType::I32)]);
        Expr::map(Binary::Shr, [top, Expr::int(24)])
    }
}

impl Graph {
    /// The quantisation step at which the largest magnitude along `axes` is `steps`. It is never 0.
    pub fn step(&mut self, x: NodeId, axes: &[usize], steps: f64) -> Result<NodeId> {
        let sizes = self.map(Unary::Abs, &[x])?;
        let peak = self.reduce(Binary::Max, sizes, axes)?;
        self.eval((t(peak) / steps).max(f64::from(f32::MIN_POSITIVE)))
    }

    /// `x`, of any float type, times `(codes - zeros) * scales`. It is an [`Op::QuantizedMatMul`] if
    /// the sizes let the codes stay packed, and otherwise a matmul with dequantised weights.
    pub fn quantized_matmul(
        &mut self,
        x: NodeId,
        [codes, scales, zeros]: [NodeId; 3],
        format: Blockwise,
        int8_activations: bool,
    ) -> Result<NodeId> {
        let (dtype, sizes) = (self.dtype(x), self.ty(codes).fixed_shape());
        let packs = format.is_valid() && dtype.widened() == DType::F32 && self.rank(x) > 0;
        let depth = match sizes.as_deref() {
            Some(&[depth @ (1..), _]) if packs && depth.is_multiple_of(format.parts() as usize) => {
                depth
            }
            _ => {
                let weights = self.dequantized([codes, scales, zeros], format.block, dtype)?;
                return self.matmul(x, weights);
            }
        };
        // The kernel needs a fixed length, which `x` may have only at run time.
        let mut rows = self.shape(x);
        let length = rows.pop().expect("its rank is not 0");
        self.require(length.equals(depth))?;
        let x = self.reshape(x, &[rows, vec![depth.into()]].concat())?;
        let narrow = |g: &mut Self, part| match g.dtype(part) {
            DType::U8 | DType::F16 | DType::BF16 => Ok(part),
            _ => g.cast(part, DType::F32),
        };
        let args = [self.widen(x)?, codes, narrow(self, scales)?, narrow(self, zeros)?];
        let int8_activations = int8_activations && depth.is_multiple_of(format.block);
        let product = self.add(Op::QuantizedMatMul { format, int8_activations }, &args)?;
        self.demote(product, dtype)
    }

    fn dequantized(
        &mut self,
        [codes, scales, zeros]: [NodeId; 3],
        block: usize,
        dtype: DType,
    ) -> Result<NodeId> {
        self.compute(&self.shape(codes), |s, i| {
            let of_block =
                |node| s.load(node, [i[0].floor_div(block), i[1].clone()]).cast(dtype.widened());
            let code = s.load(codes, i).cast(dtype.widened());
            ((code - of_block(zeros)) * of_block(scales)).cast(dtype)
        })
    }

    /// `x` as `[.., blocks, block]`, and the int8 quantisation step of each block, `[.., blocks, 1]`.
    pub fn in_int8_blocks(&mut self, x: NodeId, block: usize) -> Result<[NodeId; 2]> {
        let (last, mut shape) = (self.rank(x) - 1, self.shape(x));
        shape[last] = shape[last].floor_div(block);
        shape.push(block.into());
        let x = self.reshape(x, &shape)?;
        Ok([x, self.step(x, &[last + 1], 127.0)?])
    }

    pub(crate) fn define_quantized_matmul(
        &mut self,
        format: Blockwise,
        int8_activations: bool,
        args: &[NodeId],
    ) -> Result<NodeId> {
        let (mut x, weights) =
            (args[0], self.dequantized([args[1], args[2], args[3]], format.block, DType::F32)?);
        if int8_activations {
            let [blocks, steps] = self.in_int8_blocks(x, format.block)?;
            let rounded = self.compute(&self.shape(blocks), |s, i| {
                let step = || s.load(steps, replaced(i, i.len() - 1, Dim::ZERO));
                s.load(blocks, i).quantized_to_int8(step()).signed_byte(Dim::ZERO).cast(DType::F32)
                    * step()
            })?;
            x = self.reshape(rounded, &self.shape(x))?;
        }
        self.matmul(x, weights)
    }
}
