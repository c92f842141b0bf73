//! The loop IR: one kernel as structured loops over vectors.
//!
//! A [`Value`] is defined once and is visible from there to the end of its block. What changes from
//! one iteration to the next lives in a [`Var`] or a buffer. Offsets are `i64` and count elements.
//! f16 and bf16 do not appear: schedules store them as `u16` and convert.
//!
//! For a CPU, a nest is compiled to a function with the signature [`anyshape_program::KernelFn`].
//! [`GpuOp`] and [`GpuStmt`] add what a block of GPU threads can do.

mod build;
mod dot;
mod gpu;
mod interpret;
mod parse;
mod print;
mod val;
mod verify;
mod wgmma;

pub use build::Builder;
pub use dot::Dot;
pub use gpu::{Factors, GpuOp, GpuStmt, WARP};
pub use interpret::lane_of;
pub use print::Printer;
pub use val::{Operand, Val};
pub use wgmma::{LeftFactor, Swizzled, Vars, WARPGROUP, Wgmma};

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Scalar, id};
use anyshape_targets::{TileShape, Word};

id!(
    /// The result of an operation, or a loop's counter.
    Value
);
id!(
    /// A mutable local.
    Var
);
id!(
    /// One of a nest's buffers.
    Buf
);

/// A scalar, or a vector of 2, 4, 8 or 16 lanes. A vector of bools is a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of each lane.
    pub dtype: DType,
    /// 1 for a scalar.
    pub lanes: u16,
}

impl Type {
    /// The type of counters, dims and offsets.
    pub const INDEX: Self = Self::scalar(DType::I64);

    /// A single element.
    pub const fn scalar(dtype: DType) -> Self {
        Self { dtype, lanes: 1 }
    }
}

/// What a kernel may do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Read only.
    Input,
    /// Written, and read only where the same task wrote it. Tasks write disjoint elements.
    Output,
    /// Private to one call of the kernel, and uninitialised at its start.
    Scratch,
    /// Part of a GPU block's shared memory, uninitialised at the start. Such parts may overlap.
    Shared {
        /// The offset in bytes, a multiple of [`anyshape_program::WIDEST_ACCESS`].
        start: u32,
        /// The number of elements.
        length: u32,
    },
}

/// Memory that a kernel is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    /// The element type. A `bool` is a byte, 0 or 1.
    pub dtype: DType,
    /// How the kernel uses the buffer.
    pub role: Role,
}

/// A loop nest: the code of one kernel. Equal nests are compiled once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nest {
    /// Indexed by [`Buf`].
    pub buffers: Vec<Buffer>,
    /// The type of each [`Value`].
    pub values: Vec<Type>,
    /// The type of each [`Var`].
    pub vars: Vec<Type>,
    /// On a GPU, the threads in a block. 0 on a CPU.
    pub threads: u32,
    /// On a GPU, how many blocks must fit a multiprocessor at once, which bounds their registers.
    pub resident: u32,
    /// Whether the kernel may start before the previous one has ended, on a GPU that has
    /// programmatic dependent launch.
    pub starts_early: bool,
    /// On a GPU, the inputs that no kernel writes.
    pub weights: Vec<Buf>,
    /// The statements that one call runs.
    pub body: Vec<Stmt>,
}

/// Computes a value. None traps. Operands have the result's number of lanes unless noted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The same constant in every lane.
    Const(Scalar),
    /// An entry of the call's dims.
    Dim(u32),
    /// Each lane's number, as an integer.
    Iota,
    /// A scalar in every lane.
    Splat(Value),
    /// One lane of a vector.
    Extract(Value, u16),
    /// Lane `i` takes lane `i ^ distance`: a step of a reduction across lanes.
    Butterfly(Value, u16),
    /// Whether any lane of a mask is set.
    Any(Value),
    /// See [`Unary`].
    Unary(Unary, Value),
    /// See [`Binary`]. Floats have no `rem`, `min` or `max` here.
    Binary(Binary, Value, Value),
    /// See [`Compare`].
    Compare(Compare, Value, Value),
    /// The second where the first is set, else the third.
    Select(Value, Value, Value),
    /// `a * b + c` with one rounding. Only for targets that have the instruction.
    Fma(Value, Value, Value),
    /// The third plus the product of the others, on a CPU's vectors of `i32`. See [`Dot`].
    Dot(Dot, Value, Value, Value),
    /// Converts to the result's type as [`Scalar::cast`] does.
    Cast(Value),
    /// The same bits as another type of the same size. Not for bools.
    Bitcast(Value),
    /// Converts between `f32` and the bits of `f16`, as `u16`, with ties to even. A NaN stays one, is made
    /// quiet, and keeps the top of its payload. Only for a CPU's widest vectors, if it has the instruction.
    Half(Value),
    /// Reads memory. Lanes that are masked off give zero.
    Load(Access),
    /// A variable's current value.
    Get(Var),
    /// See [`GpuOp`].
    Gpu(GpuOp),
}

/// The elements that a load or store touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The buffer, whose element type is that of the data.
    pub buf: Buf,
    /// A scalar for consecutive elements, or one offset for each lane.
    pub offset: Value,
    /// Has the lanes of the data. Lanes that are off touch no memory and may have any offset.
    pub mask: Option<Value>,
}

/// A step of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stmt {
    /// Defines a value.
    Let(Value, Op),
    /// Assigns to a variable. One is always set before it is read.
    Set(Var, Value),
    /// Writes memory. Of lanes with equal offsets, the last wins.
    Store(Access, Value),
    /// A hint to fetch the element at this offset into the second-level cache. It may point anywhere.
    /// It is for CPUs.
    Prefetch(Buf, Value),
    /// Runs the body for each value of the counter, in increasing order.
    For(Value, Range, Vec<Stmt>),
    /// Runs the first block if the scalar bool is set, else the second.
    If(Value, Vec<Stmt>, Vec<Stmt>),
    /// Stops the kernel with a status above 0 and an `i64` detail, such as the index that was out
    /// of range.
    Fail(u32, Value),
    /// Asks the runtime whether the call has been cancelled, and if so stops the kernel. It is for CPUs.
    Poll,
    /// See [`Tile`].
    Tile(Box<Tile>),
    /// See [`GpuStmt`].
    Gpu(GpuStmt),
}

/// What a loop counts through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Range {
    /// From the first value up to, not including, the second. Empty if that is not larger.
    Serial(Value, Value),
    /// The parallel axis: the tasks given to this call, while other calls run the others.
    Tasks,
}

/// A matrix of 32-bit words within a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The buffer.
    pub buf: Buf,
    /// Where the first element is.
    pub offset: Value,
    /// The distance between rows, in words.
    pub stride: Value,
}

/// A register tile of multiply-accumulates: `c[i, j] (+)= a[i, k] * b[k, j]` over all `k`.
///
/// Each sum runs in order of `k`, with [`Op::Fma`] where the CPU has it, so the result does not
/// depend on the tile's shape. With a depth of 0, `a` and `b` are not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// The operand type: what each 32-bit word of `a` and `b` holds.
    pub word: Word,
    /// The most rows and the exact columns, in whole registers. A back end may compute the columns of
    /// the narrowest tile that the target lists and that covers this, so `b` and `c` have room for those.
    pub shape: TileShape,
    /// The rows to compute, from 1 to `shape.rows`.
    pub rows: Value,
    /// The length of each sum.
    pub depth: Value,
    /// A scalar bool: whether the sums start from `c` or from zero.
    pub accumulate: Value,
    /// `a[i, k]` is at `offset + i * stride + k * a_step`.
    pub a: Matrix,
    /// The distance in `a` between consecutive `k`.
    pub a_step: Value,
    /// `b[k, j]` is at `offset + k * stride + j / PANEL * b_panel + j % PANEL`.
    pub b: Matrix,
    /// The distance in `b` between panels.
    pub b_panel: Value,
    /// `c[i, j]` is at `offset + i * stride + j`.
    pub c: Matrix,
    /// See [`Prefetch`].
    pub prefetch: Option<Prefetch>,
}

/// A hint to fetch `offset + k * stride` into the second-level cache at each `k` of a [`Tile`].
/// It may point anywhere, in a buffer of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefetch {
    /// The buffer, whose elements the other fields count.
    pub buf: Buf,
    /// Where to start.
    pub offset: Value,
    /// How far to move at each `k`.
    pub stride: Value,
    /// The distance to a second place that is fetched each time.
    pub second: Option<Value>,
}

impl Prefetch {
    /// The values that this operation reads.
    pub fn operands(self) -> impl Iterator<Item = Value> {
        [self.offset, self.stride].into_iter().chain(self.second)
    }
}

impl Nest {
    /// Calls `visit` on each statement in pre-order.
    pub fn walk<'n>(&'n self, mut visit: impl FnMut(&'n Stmt)) {
        self.body.iter().for_each(|stmt| stmt.walk(&mut visit));
    }

    /// For each value, the constant in its lanes if [`Op::Const`] defines it.
    pub fn constants(&self) -> Vec<Option<Scalar>> {
        let mut constants = vec![None; self.values.len()];
        self.walk(|stmt| {
            if let Stmt::Let(value, Op::Const(constant)) = stmt
                && let Some(slot) = constants.get_mut(value.get())
            {
                *slot = Some(*constant);
            }
        });
        constants
    }

    /// Whether a CPU loads lanes that are `step` apart nearly as fast as adjacent ones.
    pub fn is_short_step(step: i64) -> bool {
        matches!(step, -1 | 2..=4)
    }

    /// For each integer value whose lanes are known to be evenly spaced, the step between them.
    pub fn lane_steps(&self) -> Vec<Option<i64>> {
        let (constants, mut steps) = (self.constants(), vec![None::<i64>; self.values.len()]);
        self.walk(|stmt| {
            let &Stmt::Let(value, op) = stmt else { return };
            let step = |of: Value| steps[of.get()];
            let scaled = |x, by: Value| step(x)?.checked_mul(constants[by.get()]?.to_int() as i64);
            steps[value.get()] = match op {
                _ if self.values[value.get()].dtype != DType::I64 => None,
                Op::Iota => Some(1),
                Op::Const(_) | Op::Splat(_) => Some(0),
                Op::Binary(Binary::Add, a, b) => step(a).and_then(|a| a.checked_add(step(b)?)),
                Op::Binary(Binary::Mul, a, b) => scaled(a, b).or(scaled(b, a)),
                _ => None,
            };
        });
        steps
    }
}

impl Op {
    /// The values that it reads.
    pub fn operands(&self) -> impl Iterator<Item = Value> + use<> {
        let [a, b, c] = match *self {
            Op::Gpu(op) => return op.operands().into_iter().flatten(),
            Op::Const(_) | Op::Dim(_) | Op::Iota | Op::Get(_) => [None; 3],
            Op::Splat(a) | Op::Extract(a, _) | Op::Butterfly(a, _) | Op::Any(a) => {
                [Some(a), None, None]
            }
            Op::Unary(_, a) | Op::Cast(a) | Op::Bitcast(a) | Op::Half(a) => [Some(a), None, None],
            Op::Binary(_, a, b) | Op::Compare(_, a, b) => [Some(a), Some(b), None],
            Op::Select(a, b, c) | Op::Fma(a, b, c) | Op::Dot(_, a, b, c) => {
                [Some(a), Some(b), Some(c)]
            }
            Op::Load(access) => [Some(access.offset), access.mask, None],
        };
        [a, b, c, None, None, None, None].into_iter().flatten()
    }
}

impl Stmt {
    /// Calls `visit` on this statement, and then on each statement in its blocks, in order.
    pub fn walk<'n>(&'n self, visit: &mut impl FnMut(&'n Stmt)) {
        visit(self);
        match self {
            Stmt::For(_, _, body) => body.iter().for_each(|stmt| stmt.walk(visit)),
            Stmt::If(_, then, otherwise) => {
                then.iter().chain(otherwise).for_each(|stmt| stmt.walk(visit));
            }
            _ => {}
        }
    }

    /// The values that this statement reads, not counting those that its blocks read.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Stmt::Let(_, op) => op.operands().collect(),
            Stmt::Set(_, value)
            | Stmt::If(value, ..)
            | Stmt::Fail(_, value)
            | Stmt::Prefetch(_, value) => vec![*value],
            Stmt::Store(access, value) => {
                [access.offset, *value].into_iter().chain(access.mask).collect()
            }
            Stmt::For(_, Range::Serial(start, end), _) => vec![*start, *end],
            Stmt::For(_, Range::Tasks, _) | Stmt::Poll => Vec::new(),
            Stmt::Gpu(step) => step.operands(),
            Stmt::Tile(tile) => {
                let matrices = [tile.a, tile.b, tile.c].into_iter();
                [tile.rows, tile.depth, tile.accumulate, tile.a_step, tile.b_panel]
                    .into_iter()
                    .chain(matrices.flat_map(|matrix| [matrix.offset, matrix.stride]))
                    .chain(tile.prefetch.into_iter().flat_map(Prefetch::operands))
                    .collect()
            }
        }
    }
}
