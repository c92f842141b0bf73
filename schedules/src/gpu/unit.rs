//! The GPU units that multiply matrices, and the operand layout that each needs.

use anyshape_core::DType;
use anyshape_loops::{Factors, Val};
use anyshape_program::WIDEST_ACCESS;
use anyshape_targets::GpuSpec;

use super::tile::{Layout, Tile};
use crate::scope::Scope;
use crate::{Processor, Target};

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// Plain FMA by each thread, in full `f32`.
    Fma,
    /// The tensor cores, for a warp.
    Mma(Factors),
    /// The tensor cores, for a warpgroup.
    Wgmma(Factors),
}

impl Unit {
    /// The fastest unit for operands of this type.
    pub fn for_type(dtype: DType, target: Target) -> Self {
        let Processor::Gpu { gpu, tf32 } = target.processor else { unreachable!("a CPU has none") };
        let factors = match dtype {
            DType::U8 => Some(Factors::Bytes),
            _ => Factors::half(dtype).or(tf32.then_some(Factors::Tf32)),
        };
        factors.map_or(Self::Fma, if GpuSpec::of(gpu).has_wgmma { Self::Wgmma } else { Self::Mma })
    }

    /// This unit with `mma` in place of `wgmma`.
    pub fn by_warps(self) -> Self {
        self.factors().map_or(self, Self::Mma)
    }

    pub fn factors(self) -> Option<Factors> {
        match self {
            Self::Fma => None,
            Self::Mma(factors) | Self::Wgmma(factors) => Some(factors),
        }
    }

    pub fn name(self) -> String {
        let name = self.factors().map_or("f32", Factors::name);
        if let Self::Wgmma(_) = self { format!("{name} by wgmma") } else { name.into() }
    }

    /// The type of its left operand. The right one has the same size.
    pub fn dtype(self) -> DType {
        match self.factors() {
            Some(Factors::F16) => DType::F16,
            Some(Factors::BF16) => DType::BF16,
            Some(Factors::Bytes) => DType::U8,
            _ => DType::F32,
        }
    }

    /// The type of its accumulators.
    pub fn sum(self) -> DType {
        self.factors().map_or(DType::F32, Factors::sum)
    }

    /// Whether it can read a tile whose lines run across the inner axis.
    pub fn transposes(self) -> bool {
        !matches!(self, Self::Mma(Factors::Bytes) | Self::Wgmma(Factors::Bytes | Factors::Tf32))
    }

    /// An element as a tile holds it.
    pub fn stored(self, value: Val<'_>) -> Val<'_> {
        Factors::half(self.dtype()).map_or(value, |half| value.narrow(half))
    }

    /// Room for `stages` tiles of an operand of this type.
    pub fn tile<'k>(
        self,
        scope: &Scope<'k>,
        dtype: DType,
        shape: [i64; 2],
        along: usize,
        stages: i64,
    ) -> Tile<'k> {
        let held = if self.dtype().size() == 2 { DType::U16 } else { dtype.widened() };
        let layout = if let Self::Wgmma(_) = self {
            Layout::Swizzled
        } else {
            Layout::Padded(WIDEST_ACCESS)
        };
        Tile::new(scope, held, shape, (along, layout), stages)
    }

    /// Allocates a shared tile for its accumulators. The padding is what the threads of a row store
    /// at once.
    pub fn result<'k>(self, scope: &Scope<'k>, shape: [i64; 2]) -> Tile<'k> {
        Tile::new(scope, self.sum(), shape, (1, Layout::Padded(2 * WIDEST_ACCESS)), 1)
    }
}
