//! Rounding to int16 with no calibration.
//!
//! Each row of a left factor, and each column of a right one, is scaled to a Euclidean length of at most
//! [`LENGTH`]. By the Cauchy-Schwarz inequality their dot product then fits an `i32`, and so does each
//! partial sum. A long axis is cut into blocks, each with a scale of its own.

use anyshape_core::scalar::{Binary, Unary};
use anyshape_core::{DType, Dim, Scalar};

use crate::{Graph, NodeId, Op, Result, replaced, t};

/// The greatest length of a block before rounding, which adds at most `sqrt(MOST_TERMS) / 2`. The square
/// of their sum is below 2^31.
pub const LENGTH: f64 = 46_000.0;

/// The greatest magnitude of an element, with room for the rounding of its scale.
pub const PEAK: f64 = 32_766.0;

/// The greatest magnitude of an attention's values. Each key has its own scale, so that a masked one affects
/// no other. The remaining bits of a sum go to the softmax.
pub const VALUE_PEAK: f64 = 4096.0;

/// The most elements in a block. A longer one would leave each element fewer bits.
pub const MOST_TERMS: i64 = 768;

/// The number of blocks along an axis of this `length`, and the length of each but the last.
pub fn blocks(length: i64) -> [i64; 2] {
    let count = ((length + MOST_TERMS - 1) / MOST_TERMS).max(1);
    [count, ((length + count - 1) / count + 15) / 16 * 16]
}

impl Graph {
    /// `x`, which is `f32`, in blocks along `axis`: its whole numbers, still as `f32`, and the step of each
    /// block. Both have `axis` split in two. A step is NaN if its block is not finite.
    fn in_int16_blocks(&mut self, x: NodeId, axis: usize) -> Result<[NodeId; 2]> {
        let (shape, zero) = (self.shape(x), self.scalar(Scalar::from(0f32)));
        let [count, each] = blocks(shape[axis].as_const().expect("its type was inferred"));
        let pad = Op::Pad {
            before: vec![Dim::ZERO; shape.len()],
            shape: replaced(&shape, axis, (count * each).into()),
        };
        let padded = self.add(pad, &[x, zero])?;
        let x = self.reshape(
            padded,
            &[&shape[..axis], &[count.into(), each.into()], &shape[axis + 1..]].concat(),
        )?;
        // In `f64`, no square overflows or underflows.
        let wide = t(x).cast(DType::F64);
        let (squares, sizes) = (self.eval(&wide * &wide)?, self.map(Unary::Abs, &[x])?);
        let length = t(self.reduce(Binary::Add, squares, &[axis + 1])?).map(Unary::Sqrt);
        let peak = t(self.reduce(Binary::Max, sizes, &[axis + 1])?);
        let step =
            (length / LENGTH).cast(DType::F32).max(&peak / PEAK).max(f64::from(f32::MIN_POSITIVE));
        let steps = self.eval(step + peak * 0.0)?;
        Ok([self.eval((t(x) * (t(1.0) / steps)).map(Unary::Round))?, steps])
    }

    /// `x` with its blocks along `axis` joined again, in `shape`.
    fn without_blocks(&mut self, x: NodeId, axis: usize, shape: &[Dim]) -> Result<NodeId> {
        let length = self.shape(x)[axis..axis + 2].iter().product();
        let joined = self.reshape(x, &replaced(shape, axis, length))?;
        self.part(joined, axis, &Dim::ZERO, &shape[axis])
    }

    pub(super) fn define_round_int16(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let [numbers, steps] = self.in_int16_blocks(x, axis)?;
        let rounded = self.map(Binary::Mul, &[numbers, steps])?;
        self.without_blocks(rounded, axis, &self.shape(x))
    }

    /// The queries, keys and values of an attention, rounded for each token.
    pub(crate) fn int16_attention_factors(
        &mut self,
        [q, k, v]: [NodeId; 3],
    ) -> Result<[NodeId; 3]> {
        let (last, sizes) = (self.rank(q) - 1, self.map(Unary::Abs, &[v])?);
        let peak = t(self.reduce(Binary::Max, sizes, &[last])?);
        let step =
            self.eval((&peak / VALUE_PEAK).max(f64::from(f32::MIN_POSITIVE)) + peak * 0.0)?;
        let values = self.eval((t(v) * (t(1.0) / step)).map(Unary::Round) * step)?;
        Ok([self.define_round_int16(q, last)?, self.define_round_int16(k, last - 1)?, values])
    }

    /// The `i16` of weights `[k, n]`, and their steps, `[blocks, n]`.
    pub fn int16_weights(&mut self, w: NodeId) -> Result<[NodeId; 2]> {
        let [numbers, steps] = self.in_int16_blocks(w, 0)?;
        let numbers = self.cast(numbers, DType::I16)?;
        Ok([self.without_blocks(numbers, 0, &self.shape(w))?, self.squeeze(steps, &[1])?])
    }

    /// The weights that `numbers` and `steps` from [`Graph::int16_weights`] stand for.
    pub(super) fn dequantized_int16(&mut self, numbers: NodeId, steps: NodeId) -> Result<NodeId> {
        let shape = self.shape(numbers);
        let [_, each] = blocks(shape[0].as_const().expect("its type was inferred"));
        self.compute(&shape, |s, i| {
            s.load(numbers, i).cast(DType::F32)
                * s.load(steps, replaced(i, 0, i[0].floor_div(each)))
        })
    }
}
