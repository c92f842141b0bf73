//! Physical operators: operators in the form that one template takes, such as with packed operands.
//!
//! Passes choose these for a target, after the rewrites. No front end can write one. Each is defined by
//! the logical operators that it stands for, which is what the interpreter runs.

pub mod int16;
mod winograd;

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Tensor, named_enum};
use anyshape_program::PANEL;

pub use winograd::{Filtering, Winograd};

use crate::{
    Blockwise, Conv, Expr, Graph, NodeId, Op, Result, Scope, channels_first, channels_last,
    replaced,
};

/// An operator whose operands are laid out for a template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Physical {
    /// A matmul whose right operand `[k, n]` is packed as `[panels, k / parts, PANEL * parts]`: a column
    /// has as many neighbouring rows side by side as fill 32 bits, and zeros after the last. Floats of up
    /// to 32 bits give `f32`, and `u8` times `i8` gives `i32`.
    ///
    /// With weights of `i16`, a third argument has their [steps](Graph::int16_weights), and the left operand
    /// is `f32` that is first rounded as by [`Physical::RoundInt16`].
    PackedMatMul {
        /// `n`, which the panels cover.
        cols: usize,
        /// For int8. It chooses instructions, and changes no result.
        saturation: Saturation,
        /// Whether the weights are finite `f32` and the left operand may be mostly zeros, whose products
        /// can then be skipped. It changes no result.
        skips_zeros: bool,
    },
    /// An [`Op::QuantizedMatMul`] with packed weights.
    ///
    /// Its arguments are `x`, an `f32[.., k]`; the codes as `i32[panels, k / parts, PANEL]`; and the scales
    /// and the zero points as `[panels, blocks, PANEL]`, in any types that `f32` holds. It gives `f32`.
    ///
    /// `x` may be quantised too. It is then `i32[.., k / 4]`, with four `i8` in a word from its low bits
    /// up, and two more arguments of `f32[.., blocks]` give the scale and the sum of each block of those.
    BlockMatMul {
        /// `n`, which the panels cover.
        cols: usize,
        /// The width of a code, and the rows that share a scale.
        format: Blockwise,
    },
    /// A [`Conv`] of `f32` with as many filters as channels, and the channels last. It slides
    /// `[kernel.., members * channels]`, whose last kernel size is fixed, over `[batch, image.., channels]`.
    ///
    /// A group has 1, 2, 4 or 8 members. Weight `m * channels + c` is for output `c` and input `c ^ m`.
    Depthwise(Conv),
    /// A convolution by Winograd's algorithm.
    Winograd(Winograd),
    /// The first `count` indices that an [`Op::Sort`] would give.
    TopK {
        /// Whether the greatest comes first.
        descending: bool,
        /// It is at most the length of the last axis.
        count: Dim,
    },
    /// An [`Op::Scan`] along an axis other than the last.
    OuterScan(Binary, usize),
    /// Rounds `f32` to multiples of a step, which [`int16`] chooses for each block along this axis.
    RoundInt16(usize),
}

named_enum! {
    /// How often two neighbouring products of `u8` and `i8` add up to more than an `i16` holds.
    Saturation {
        /// Often, or it is not known.
        Common = "common",
        /// Seldom, because the `u8` are mostly small.
        Rare = "rare",
        /// Never, because the `i8` lie from -64 to 64.
        Never = "never",
    }
}

impl From<Physical> for Op {
    fn from(op: Physical) -> Self {
        Op::Physical(op)
    }
}

impl Physical {
    /// The widest kernel of a [`Physical::Depthwise`], whose taps the template unrolls.
    pub const MAX_DEPTHWISE_TAPS: i64 = 32;

    /// The name in dumps. Tuning files store these names, so they cannot change.
    pub fn name(&self) -> &'static str {
        match self {
            Self::PackedMatMul { .. } => "packed_matmul",
            Self::BlockMatMul { .. } => "block_matmul",
            Self::Depthwise(_) => "depthwise",
            Self::Winograd(_) => "winograd",
            Self::TopK { .. } => "top_k",
            Self::OuterScan(..) => "outer_scan",
            Self::RoundInt16(_) => "round_int16",
        }
    }

    pub(crate) fn map_dims(self, mut map: impl FnMut(&[Dim]) -> Vec<Dim>) -> Self {
        match self {
            Self::Depthwise(conv) => Self::Depthwise(conv.map_dims(map)),
            Self::Winograd(op) => Self::Winograd(Winograd { conv: op.conv.map_dims(map), ..op }),
            Self::TopK { descending, count } => {
                Self::TopK { descending, count: map(&[count]).remove(0) }
            }
            Self::PackedMatMul { .. }
            | Self::BlockMatMul { .. }
            | Self::OuterScan(..)
            | Self::RoundInt16(_) => self,
        }
    }
}

/// The layout of the arguments of a [`Physical::BlockMatMul`].
impl Blockwise {
    /// The lowest bit of code number `part` of a word. One shift and one mask give four rows as bytes.
    pub fn shift(self, part: i64) -> i64 {
        part % 4 * 8 + part / 4 * self.bits as i64
    }

    /// The dequantised weight at a row and a column. `load` reads the operator's argument at a position.
    pub fn weight(self, [row, col]: [&Dim; 2], load: impl Fn(usize, [Dim; 3]) -> Expr) -> Expr {
        let code = self.code(load(1, in_panels(&row.floor_div(self.parts()), col)), row);
        let of_block =
            |arg| load(arg, in_panels(&row.floor_div(self.block as i64), col)).cast(DType::F32);
        (code.cast(DType::F32) - of_block(3)) * of_block(2)
    }

    /// The code of `row`, as an `i32`, from the word that holds it.
    fn code(self, word: Expr, row: &Dim) -> Expr {
        let shift = row.modulo(4) * 8 + row.modulo(self.parts()).floor_div(4) * self.bits;
        let shifted = Expr::map(Binary::Shr, [word, Expr::Dim(shift).cast(DType::I32)]);
        Expr::map(Binary::And, [shifted, Expr::int((1 << self.bits) - 1)])
    }
}

/// Where the element at a row and a column lies in a matrix that is packed in panels.
fn in_panels(row: &Dim, col: &Dim) -> [Dim; 3] {
    [col.floor_div(PANEL), row.clone(), col.modulo(PANEL)]
}

impl Graph {
    /// Adds the logical operators that `op` stands for, on arguments of the types that it takes.
    pub(crate) fn define_physical(&mut self, op: &Physical, args: &[NodeId]) -> Result<NodeId> {
        match op {
            Physical::PackedMatMul { cols, .. } => self.define_packed_matmul(*cols, args),
            Physical::BlockMatMul { cols, format } => {
                self.define_block_matmul(*cols, *format, args)
            }
            Physical::Depthwise(conv) => {
                let (rank, weights) = (self.rank(args[0]), self.shape(args[1]).pop());
                let x = self.transpose(args[0], &channels_first(rank))?;
                let members = weights
                    .and_then(|it| it.as_const())
                    .map_or(1, |it| (it as usize / conv.groups).isqrt());
                let order = self.depthwise_order(members, members * conv.groups, false)?;
                let w = self.move_axis(args[1], rank - 2, 0)?;
                let w = self.gather(w, 0, order)?;
                let y = self.add(Op::Conv(conv.clone()), &[x, w])?;
                self.transpose(y, &channels_last(rank))
            }
            Physical::Winograd(op) => self.define_winograd(op, args[0], args[2]),
            &Physical::TopK { descending, ref count } => {
                let order = self.add(Op::Sort { descending }, args)?;
                self.part(order, self.rank(order) - 1, &Dim::ZERO, count)
            }
            &Physical::RoundInt16(axis) => self.define_round_int16(args[0], axis),
            &Physical::OuterScan(op, axis) => self.along(axis, Op::Scan(op), args[0]),
        }
    }

    /// The indices that reorder the weights of a [`Physical::Depthwise`] whose groups have `members`. From
    /// `[member of the input, output]` they give the operator's order as a vector, if `is_flat`. Otherwise
    /// they give `[output, member of the input]` from that.
    pub fn depthwise_order(
        &mut self,
        members: usize,
        channels: usize,
        is_flat: bool,
    ) -> Result<NodeId> {
        let order = Tensor::from_fn(DType::I64, &[members, channels], |at| {
            let (member, output) = (at / channels, at % channels);
            ((((output % members) ^ member) * channels + output) as i64).into()
        });
        let order = self.constant(order.map_err(|error| self.error(error.to_string()))?);
        if is_flat { self.flat(order) } else { self.transpose(order, &[1, 0]) }
    }

    fn define_packed_matmul(&mut self, cols: usize, args: &[NodeId]) -> Result<NodeId> {
        let packed = self.shape(args[1]);
        let (batch, parts) = (packed.len() - 3, 4 / self.dtype(args[1]).size());
        let depth = self.shape(args[0]).pop().expect("a matrix has columns");
        let plain = self.compute(&[&packed[..batch], &[depth, cols.into()]].concat(), |s, i| {
            let (row, col) = (&i[batch], &i[batch + 1]);
            let place = col.modulo(PANEL) * parts + row.modulo(parts);
            let within = [col.floor_div(PANEL), row.floor_div(parts), place];
            s.load(args[1], [&i[..batch], &within].concat())
        })?;
        if let [x, _, steps] = *args {
            let (x, w) = (
                self.define_round_int16(x, self.rank(x) - 1)?,
                self.dequantized_int16(plain, steps)?,
            );
            return self.add(Op::MatMul, &[x, w]);
        }
        let [a, b] = [args[0], plain].map(|it| self.cast(it, self.dtype(it).widened()));
        self.add(Op::MatMul, &[a?, b?])
    }

    fn define_block_matmul(
        &mut self,
        cols: usize,
        format: Blockwise,
        args: &[NodeId],
    ) -> Result<NodeId> {
        let depth = self.shape(args[1]).swap_remove(1) * format.parts();
        let per_block = [depth.ceil_div(format.block), cols.into()];
        let codes = self.compute(&[depth, cols.into()], |s, i| {
            format.code(s.load(args[1], in_panels(&i[0].floor_div(format.parts()), &i[1])), &i[0])
        })?;
        let [scales, zeros] = [args[2], args[3]].map(|packed| {
            self.compute(&per_block, |s: &Scope, i| s.load(packed, in_panels(&i[0], &i[1])))
        });
        let x = match *args {
            [words, _, _, _, steps, _] => self.dequantized_words(words, steps, format.block)?,
            _ => args[0],
        };
        self.quantized_matmul(x, [codes, scales?, zeros?], format, false)
    }

    /// The `f32` left operand that words of four `i8`, with a step for each `block`, stand for.
    pub fn dequantized_words(
        &mut self,
        words: NodeId,
        steps: NodeId,
        block: usize,
    ) -> Result<NodeId> {
        let (last, shape) = (self.rank(words) - 1, self.shape(words));
        self.compute(&replaced(&shape, last, &shape[last] * 4), |s, i| {
            let load = |node, each: usize| s.load(node, replaced(i, last, i[last].floor_div(each)));
            load(words, 4).signed_byte(i[last].modulo(4)).cast(DType::F32) * load(steps, block)
        })
    }
}
