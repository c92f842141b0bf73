//! What a nest can do on a GPU, where a task is a block of threads that each run the body.
//!
//! Three things differ from a CPU:
//!
//! - An access with a scalar offset and no mask is one instruction, so it must be aligned to its
//!   size, up to [`WIDEST_ACCESS`]. Buffers start on such a boundary.
//! - Scratch belongs to the whole launch, and keeps its contents from one phase to the next.
//! - [`Stmt::Fail`] records the failure and goes on, since other threads may be waiting for this one.

use anyshape_core::{DType, named_enum};
use anyshape_program::Block;

use crate::{Access, Buf, Builder, Nest, Op, Role, Stmt, Type, Val, Value, Vars, Wgmma};

/// The threads that shuffle and multiply matrices together.
pub const WARP: i64 = 32;

/// The type of a fragment: the four registers in which a thread holds its part of a warp's matrix.
pub(super) const FRAGMENT: Type = Type { dtype: DType::U32, lanes: 4 };

named_enum! {
    /// The operand type of a [`GpuOp::Mma`].
    Factors {
        F16 = "f16",
        BF16 = "bf16",
        /// An `f32` whose last 13 bits are ignored.
        Tf32 = "tf32",
        /// `u8` on the left and `i8` on the right.
        Bytes = "bytes",
    }
}

impl Factors {
    /// The operand type for `dtype`, if that is f16 or bf16.
    pub fn half(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            _ => None,
        }
    }

    /// The length of the sums in one [`GpuOp::Mma`].
    pub fn depth(self) -> i64 {
        match self {
            Self::Tf32 => 8,
            Self::F16 | Self::BF16 => 16,
            Self::Bytes => 32,
        }
    }

    /// The size of one operand element in bytes.
    pub fn bytes(self) -> usize {
        32 / self.depth() as usize
    }

    /// The accumulator type. Integers wrap.
    pub fn sum(self) -> DType {
        if self == Self::Bytes { DType::I32 } else { DType::F32 }
    }
}

/// Computes a value on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GpuOp {
    /// The thread's number in its block.
    Thread,
    /// A warp shuffle: the first operand, a `u32`, read from the lane that the second names. The
    /// whole warp runs it.
    Shuffle(Value, Value),
    /// The `f32` equal to the `f16` or `bf16` that a `u16` holds.
    Widen(Factors, Value),
    /// Rounds an `f32` to the operand type, and gives its bits: a `u16`, or for `tf32` a `u32`.
    /// Ties go to even for f16 and bf16, and away from zero for `tf32`.
    Narrow(Factors, Value),
    /// Two `f32` rounded to f16 or bf16 as by [`GpuOp::Narrow`] and packed in a `u32`, with the
    /// first in the low bits.
    NarrowPair(Factors, Value, Value),
    /// A vector of four scalars, or of the first two.
    Join([Value; 4]),
    /// The larger of two `f32`. If just one is NaN, it is the other.
    MaxNumber(Value, Value),
    /// `ex2.approx.ftz`: two to the power of an `f32`, within 2 ULP. Subnormal numbers count as 0.
    Exp2(Value),
    /// `ldmatrix.x4`: four 8x8 matrices of `u16` from shared memory, transposed if the flag is set.
    /// Thread `8 * m + r` of the warp gives the offset of row `r` of matrix `m`. A buffer of another
    /// type is read as its bits, and is never transposed.
    LoadMatrices(Buf, Value, bool),
    /// `mma.sync.m16n8`: `a * b + c` over a whole warp. `a` and `b` are `u32`, and `c` is four sums.
    Mma(Factors, [Value; 4], [Value; 2], Value),
}

/// A statement that only a GPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GpuStmt {
    /// Waits for the whole block, and orders its accesses to memory.
    Barrier,
    /// `cp.async`: starts to copy this many elements, of 4, 8 or 16 bytes together, to shared memory
    /// from an input. If the source's scalar mask is off, it writes zeros.
    Copy(Access, Access, u16),
    /// `cp.async.commit_group`: groups the copies that were started since the last commit. The
    /// whole block runs it.
    Commit,
    /// `cp.async.wait_group`: waits until at most this many of the thread's groups are unfinished.
    /// The whole block runs it.
    Wait(u16),
    /// An atomic maximum on an `i64` in scratch.
    Raise(Access, Value),
    /// See [`Wgmma`]. The whole block runs it.
    Wgmma(Wgmma),
    /// Waits until at most this many [`Wgmma`] are unfinished. The given accumulators may then be
    /// read again.
    WaitWgmma(u16, Vars),
}

impl GpuOp {
    pub(super) fn operands(self) -> [Option<Value>; 7] {
        let first = |a, b| [a, b, None, None, None, None, None];
        match self {
            Self::Thread => first(None, None),
            Self::Widen(_, a)
            | Self::Narrow(_, a)
            | Self::Exp2(a)
            | Self::LoadMatrices(_, a, _) => first(Some(a), None),
            Self::Shuffle(a, b) | Self::NarrowPair(_, a, b) | Self::MaxNumber(a, b) => {
                first(Some(a), Some(b))
            }
            Self::Join([a, b, c, d]) => [Some(a), Some(b), Some(c), Some(d), None, None, None],
            Self::Mma(_, [a, b, c, d], [e, f], g) => [a, b, c, d, e, f, g].map(Some),
        }
    }

    /// Whether the operation depends on its operands alone, and so may be moved.
    pub fn is_pure(self) -> bool {
        !matches!(self, Self::Thread | Self::Shuffle(..) | Self::LoadMatrices(..) | Self::Mma(..))
    }
}

impl GpuStmt {
    pub(super) fn operands(self) -> Vec<Value> {
        match self {
            Self::Barrier | Self::Commit | Self::Wait(_) | Self::WaitWgmma(..) => Vec::new(),
            Self::Wgmma(product) => product.shared().map(|factor| factor.offset).collect(),
            Self::Copy(to, from, _) => {
                [to.offset, from.offset].into_iter().chain(from.mask).collect()
            }
            Self::Raise(at, value) => vec![at.offset, value],
        }
    }
}

impl Nest {
    /// The launch configuration of this nest: its threads and shared memory.
    pub fn block(&self) -> Block {
        let ends = self.buffers.iter().map(|buffer| match buffer.role {
            Role::Shared { start, length } => start + length * buffer.dtype.size() as u32,
            _ => 0,
        });
        Block {
            threads: self.threads,
            shared_bytes: ends.max().unwrap_or(0),
            starts_early: self.starts_early,
        }
    }

    /// The buffers that a launch passes, in order: all but the shared ones.
    pub fn parameters(&self) -> impl Iterator<Item = Buf> {
        let is_given = |&n: &usize| !matches!(self.buffers[n].role, Role::Shared { .. });
        (0..self.buffers.len()).filter(is_given).map(Buf::new)
    }

    /// Whether `stmt` or its blocks touch memory that another kernel may be using.
    pub fn depends_on_others(&self, stmt: &Stmt) -> bool {
        let is_common = |at: &Access| {
            !matches!(self.buffers[at.buf.get()].role, Role::Shared { .. })
                && !self.weights.contains(&at.buf)
        };
        let mut found = false;
        stmt.walk(&mut |stmt| {
            found |= match stmt {
                Stmt::Let(_, Op::Load(at))
                | Stmt::Store(at, _)
                | Stmt::Gpu(GpuStmt::Copy(_, at, _) | GpuStmt::Raise(at, _)) => is_common(at),
                other => matches!(other, Stmt::Fail(..)),
            }
        });
        found
    }

    /// The number of dims that the nest needs from a call.
    pub fn dim_count(&self) -> usize {
        let mut count = 0;
        self.walk(|stmt| {
            if let Stmt::Let(_, Op::Dim(position)) = stmt {
                count = count.max(*position as usize + 1);
            }
        });
        count
    }
}

impl Builder {
    /// The thread's number. What is computed from it stays in the open block, so asking again
    /// keeps a later stage's addresses from taking up registers during an earlier one.
    pub fn thread(&self) -> Val<'_> {
        self.op(Type::INDEX, Op::Gpu(GpuOp::Thread))
    }

    /// See [`GpuStmt::Barrier`].
    pub fn barrier(&self) {
        self.gpu(GpuStmt::Barrier);
    }

    /// Adds a GPU statement.
    pub fn gpu(&self, stmt: GpuStmt) {
        self.push(Stmt::Gpu(stmt));
    }

    /// A vector of one, two or four scalars.
    pub fn join<'b>(&'b self, lanes: &[Val<'b>]) -> Val<'b> {
        if let [only] = lanes {
            return *only;
        }
        let ty = Type { lanes: lanes.len() as u16, ..lanes[0].ty };
        self.op(ty, Op::Gpu(GpuOp::Join(std::array::from_fn(|n| lanes[n % lanes.len()].id))))
    }

    /// See [`GpuOp::LoadMatrices`].
    pub fn load_matrices(&self, buf: Buf, offset: Val<'_>, transposed: bool) -> [Val<'_>; 4] {
        let all = self.op(FRAGMENT, Op::Gpu(GpuOp::LoadMatrices(buf, offset.id, transposed)));
        [0, 1, 2, 3].map(|matrix| all.lane(matrix))
    }

    /// See [`GpuOp::Mma`].
    pub fn mma(&self, factors: Factors, a: [Val<'_>; 4], b: [Val<'_>; 2], c: Val<'_>) -> Val<'_> {
        self.op(c.ty, Op::Gpu(GpuOp::Mma(factors, a.map(|x| x.id), b.map(|x| x.id), c.id)))
    }
}

impl<'b> Val<'b> {
    /// This scalar, of any type, from the thread of the warp that `source` names.
    pub fn shuffle(self, source: Val<'b>) -> Self {
        let word = |bits: Self| {
            let op = GpuOp::Shuffle(bits.cast(DType::U32).id, source.id);
            self.builder.op(Type::scalar(DType::U32), Op::Gpu(op))
        };
        match self.ty.dtype.size() {
            8 => {
                let bits = self.bitcast(DType::U64);
                let [low, high] = [bits, bits >> 32].map(|half| word(half).cast(DType::U64));
                (low | high << 32).bitcast(self.ty.dtype)
            }
            4 => word(self.bitcast(DType::U32)).bitcast(self.ty.dtype),
            _ => word(self).cast(self.ty.dtype),
        }
    }

    /// See [`GpuOp::NarrowPair`].
    pub fn narrow_pair(self, high: Self, to: Factors) -> Self {
        self.builder.op(Type::scalar(DType::U32), Op::Gpu(GpuOp::NarrowPair(to, self.id, high.id)))
    }

    /// See [`GpuOp::MaxNumber`].
    pub fn max_number(self, other: Self) -> Self {
        self.builder.op(self.ty, Op::Gpu(GpuOp::MaxNumber(self.id, other.id)))
    }

    /// See [`GpuOp::Exp2`].
    pub fn exp2(self) -> Self {
        self.builder.op(self.ty, Op::Gpu(GpuOp::Exp2(self.id)))
    }

    /// See [`GpuOp::Widen`].
    pub fn widen(self, from: Factors) -> Self {
        self.builder.op(Type { dtype: DType::F32, ..self.ty }, Op::Gpu(GpuOp::Widen(from, self.id)))
    }

    /// See [`GpuOp::Narrow`]. It undoes a widening without an instruction.
    pub fn narrow(self, to: Factors) -> Self {
        let ty =
            Type { dtype: if to == Factors::Tf32 { DType::U32 } else { DType::U16 }, ..self.ty };
        match self.definition() {
            Some(Op::Gpu(GpuOp::Widen(from, id))) if from == to => Val { id, ty, ..self },
            _ => self.builder.op(ty, Op::Gpu(GpuOp::Narrow(to, self.id))),
        }
    }
}
