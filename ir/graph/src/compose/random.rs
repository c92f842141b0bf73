//! Random numbers. Each element is a hash of a key and its position, so threads cannot change it.

use std::f64::consts::TAU;

use anyshape_core::dim::flatten;
use anyshape_core::scalar::{Binary, Func, Unary};
use anyshape_core::{DType, Dim, Scalar};

use super::{Term, t};
use crate::{Expr, Graph, NodeId, Result};

/// The outputs of SplitMix64 from one key.
#[derive(Clone)]
pub struct Stream(Term);

impl Stream {
    /// The stream of this seed.
    pub fn new(seed: u64) -> Self {
        Self(t(Scalar::from(seed)))
    }

    fn bits(&self, g: &mut Graph, position: NodeId) -> Result<Term> {
        let fold = |z: Term, shift: f64| z.with(Binary::Xor, z.with(Binary::Shr, shift));
        let z =
            (t(position).cast(DType::U64) + 1.0) * Scalar::from(0x9e37_79b9_7f4a_7c15u64) + &self.0;
        let z = fold(z, 30.0) * Scalar::from(0xbf58_476d_1ce4_e5b9u64);
        let z = fold(t(g.eval(z)?), 27.0) * Scalar::from(0x94d0_49bb_1331_11ebu64);
        Ok(fold(t(g.eval(z)?), 31.0))
    }

    /// Derives an independent stream for each value of `number`, an integer scalar.
    pub fn split(&self, g: &mut Graph, number: NodeId) -> Result<Self> {
        self.bits(g, number).map(Self)
    }

    /// Values in `[0, 1)`, of `f32` or `f64`.
    pub fn uniform(&self, g: &mut Graph, shape: &[Dim], dtype: DType) -> Result<Term> {
        let positions = g.compute(shape, |_, i| Expr::Dim(flatten(i, shape)))?;
        let (digits, whole) = if dtype == DType::F64 { (53, DType::I64) } else { (24, DType::I32) };
        let kept = self.bits(g, positions)?.with(Binary::Shr, f64::from(64 - digits));
        Ok(kept.cast(whole).cast(dtype) * 0.5f64.powi(digits))
    }

    /// Standard normal values, by the Box-Muller transform of two streams.
    pub fn normal(
        [radii, angles]: [Self; 2],
        g: &mut Graph,
        shape: &[Dim],
        dtype: DType,
    ) -> Result<Term> {
        let squared = (t(1.0) - radii.uniform(g, shape, dtype)?).map(Func::Log) * -2.0;
        Ok(squared.map(Unary::Sqrt) * (angles.uniform(g, shape, dtype)? * TAU).map(Func::Cos))
    }
}
