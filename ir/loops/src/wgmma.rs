//! Hopper's asynchronous warpgroup matmul, `wgmma`, which four warps run together.

use crate::{Buf, Builder, Factors, Val, Value, Var};

/// The threads of a [`Wgmma`]. The first one's number is a multiple of this.
pub const WARPGROUP: i64 = 128;

/// A range of consecutively declared variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Vars {
    first: Var,
    count: u16,
}

impl Vars {
    pub(crate) fn new(first: Var, count: u16) -> Self {
        Self { first, count }
    }

    /// The number of variables.
    pub fn count(self) -> usize {
        self.count.into()
    }

    /// The variable at this position.
    pub fn get(self, position: usize) -> Var {
        assert!(position < self.count());
        Var::new(self.first.get() + position)
    }

    /// The variables in order.
    pub fn iter(self) -> impl Iterator<Item = Var> {
        (0..self.count()).map(move |position| self.get(position))
    }
}

/// A matmul operand in shared memory, with the PTX manual's 128-byte swizzle.
///
/// It is cut into panels of `lines` lines of [`Self::LINE`] bytes. Within a line, the number of
/// each 16-byte chunk is XORed with the line's number modulo 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Swizzled {
    /// The shared buffer, which starts at a multiple of [`Self::ALIGNMENT`] bytes.
    pub buf: Buf,
    /// The offset of the first element, also at such a multiple.
    pub offset: Value,
    /// The lines from one panel to the next, a multiple of 8.
    pub lines: u16,
    /// Whether lines run across the inner axis and not along it. Only f16 and bf16 allow that.
    pub transposed: bool,
}

impl Swizzled {
    /// The bytes in a line.
    pub const LINE: usize = 128;

    /// The bytes after which the swizzle repeats.
    pub const ALIGNMENT: usize = 8 * Self::LINE;

    /// The bytes from the factor's start to that of one instruction's part of the inner axis.
    pub fn bytes_to(self, step: u16) -> usize {
        let (step, lines) = (usize::from(step), usize::from(self.lines));
        if self.transposed {
            step * 16 * Self::LINE
        } else {
            step / 4 * lines * Self::LINE + step % 4 * 32
        }
    }
}

/// The left operand of a [`Wgmma`], which has 64 rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LeftFactor {
    /// In shared memory.
    Shared(Swizzled),
    /// Four `u32` for each step. Each warp has 16 rows, as [`crate::GpuOp::Mma`] takes them.
    Registers(Vars),
}

/// Starts `sums (+)= left * right`. Until a [`crate::GpuStmt::WaitWgmma`] has seen it end, nothing
/// may change the operands, and only another `wgmma` may touch the accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wgmma {
    /// The operand type. `f32` operands in shared memory are truncated to `tf32`, not rounded.
    pub factors: Factors,
    /// The accumulators: four scalars for each 8 columns. Each warp has 16 rows, as
    /// [`crate::GpuOp::Mma`] gives them.
    pub sums: Vars,
    /// See [`LeftFactor`].
    pub left: LeftFactor,
    /// The right operand, which has as many columns as the accumulators.
    pub right: Swizzled,
    /// The length of the inner axis, in units of [`Factors::depth`].
    pub steps: u16,
    /// Whether to add to the accumulators, or start them from zero.
    pub accumulates: bool,
}

impl Wgmma {
    /// The columns of the product.
    pub fn cols(self) -> usize {
        self.sums.count() * 2
    }

    /// The operands that are read from shared memory.
    pub fn shared(self) -> impl Iterator<Item = Swizzled> {
        let left = if let LeftFactor::Shared(left) = self.left { Some(left) } else { None };
        left.into_iter().chain([self.right])
    }
}

impl Builder {
    /// Declares a variable for each of `initial`, which is not empty, and sets them here.
    pub fn vars(&self, initial: &[Val<'_>]) -> Vars {
        let all: Vec<Var> = initial.iter().map(|&value| self.var(value)).collect();
        Vars { first: all[0], count: all.len() as u16 }
    }
}
