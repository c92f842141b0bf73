//! The graph's operators.

use std::ops::Range;
use std::sync::Arc;

use anyshape_core::scalar::{Binary, Compare, Func, Unary};
use anyshape_core::{DType, Dim, Scalar, Shape, Sym, Tensor, TensorType};

use crate::Packing;
use crate::{Blockwise, Control, Conv, Expr, Physical};

/// A function of one element from each argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Elementwise {
    /// See [`Unary`].
    Unary(Unary),
    /// See [`Func`].
    Func(Func),
    /// See [`Binary`].
    Binary(Binary),
    /// See [`Compare`].
    Compare(Compare),
    /// See [`Scalar::pow`].
    Pow,
    /// The second where the first is true, else the third. All three are evaluated.
    Select,
    /// See [`Scalar::cast`].
    Cast(DType),
    /// The same bits as another type of the same size. Not for bools.
    Bitcast(DType),
}

impl Elementwise {
    /// The function's name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unary(op) => op.name(),
            Self::Func(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Pow => "pow",
            Self::Select => "select",
            Self::Cast(_) => "cast",
            Self::Bitcast(_) => "bitcast",
        }
    }

    /// The function with this name, other than the two casts.
    pub fn from_name(name: &str) -> Option<Self> {
        (Unary::from_name(name).map(Self::Unary))
            .or(Func::from_name(name).map(Self::Func))
            .or(Binary::from_name(name).map(Self::Binary))
            .or(Compare::from_name(name).map(Self::Compare))
            .or([Self::Pow, Self::Select].into_iter().find(|op| op.name() == name))
    }

    /// Whether the function divides, which is slow, and for integers can fail.
    pub fn divides(self) -> bool {
        matches!(self, Self::Binary(Binary::Div | Binary::Rem))
    }

    /// The result's type, if the function takes these arguments.
    pub fn result(self, args: &[DType]) -> Option<DType> {
        match (self, args) {
            (Self::Func(_) | Self::Pow, [a, ..]) if a.is_narrow() => None,
            (Self::Unary(op), &[a]) if op.accepts(a) => Some(a),
            (Self::Func(_), &[a]) if a.is_float() => Some(a),
            (Self::Binary(op), &[a, b]) if a == b && op.accepts(a) => Some(a),
            (Self::Compare(_), &[a, b]) if a == b => Some(DType::Bool),
            (Self::Pow, &[a, b]) if a == b && a != DType::Bool => Some(a),
            (Self::Select, &[DType::Bool, a, b]) if a == b => Some(a),
            (Self::Cast(to), &[_]) => Some(to),
            (Self::Bitcast(to), &[a]) if a.size() == to.size() => {
                (a != DType::Bool && to != DType::Bool).then_some(to)
            }
            _ => None,
        }
    }

    /// The value, for arguments that the function takes. `None` is an integer division by zero.
    pub fn eval(self, args: &[Scalar]) -> Option<Scalar> {
        let a = args[0];
        Some(match self {
            Self::Unary(op) => a.unary(op),
            Self::Func(func) => Scalar::float(a.dtype(), func.eval(a.to_f64())),
            Self::Binary(op) => a.binary(op, args[1])?,
            Self::Compare(op) => a.compare(op, args[1]).into(),
            Self::Pow => a.pow(args[1]),
            Self::Select => args[if a.is_true() { 1 } else { 2 }],
            Self::Cast(to) => a.cast(to),
            Self::Bitcast(to) => Scalar::from_bits(to, a.bits()),
        })
    }
}

macro_rules! wrappers {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Elementwise {
            fn from(op: $kind) -> Self {
                Self::$kind(op)
            }
        }
    )*};
}

wrappers!(Unary, Func, Binary, Compare);

/// The operator of a node. No operator broadcasts implicitly.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's input at this position.
    Input(usize),
    /// A constant tensor.
    Constant(Tensor),
    /// The output at this position of the program's set-up, which runs once at load.
    Weight(usize, TensorType),
    /// How often the model was called before, as an `i64` scalar. Random operators hash it.
    CallNumber,
    /// An `i64` scalar that random operators without a seed of their own hash. It is the seed that the
    /// model was loaded with, or else unpredictable. In the interpreter it is 0.
    Seed,
    /// A tensor that is filled with one value.
    Fill(Scalar, Shape),
    /// A small integer or bool tensor, given element by element. `Shape` operators become this.
    Dims(Vec<Dim>, TensorType),

    /// Applies a function to arguments of one shape.
    Map(Elementwise),
    /// Gives an `f32` value the type f16 or bf16. Unlike a cast, it rounds only where
    /// [`crate::Graph::widen_halves`] says.
    Demote(DType),
    /// Reduces over increasing axes, which remain with size 1.
    Reduce(Binary, Vec<usize>),
    /// The mean of floats over increasing axes, which remain with size 1.
    Mean(Vec<usize>),
    /// The same elements in the same order.
    Reshape(Shape),
    /// Axis `n` of the result is axis `order[n]` of the argument.
    Transpose(Vec<usize>),
    /// Repeats along new leading axes and along axes of size 1.
    Broadcast(Shape),
    /// Element `i` is the argument's `starts + i * steps`, axis by axis.
    Slice {
        /// The first index on each axis.
        starts: Vec<Dim>,
        /// The distance between indices, of either sign.
        steps: Vec<Dim>,
        /// The result's shape.
        shape: Shape,
    },
    /// Element `i` is the first argument's `i - before`, or where that is outside it, the second
    /// argument, a scalar. A negative amount crops.
    Pad {
        /// What is added at the start of each axis.
        before: Vec<Dim>,
        /// The result's shape.
        shape: Shape,
    },
    /// Joins the arguments along an axis.
    Concat(usize),
    /// Replaces an axis of the first argument by the axes of the second, which holds `i64` indices
    /// into it. Negative ones count from the end.
    Gather(usize),

    /// Each element is the expression at its index. [`Expr::Load`] numbers the arguments.
    Compute(Expr, Shape),

    /// `[.., m, k]` times `[.., k, n]` with the same leading axes, or times `[k, n]`.
    ///
    /// Both have one type, or else `u8` times `i8` gives `i32`.
    MatMul,
    /// `f32[.., k]` times block-quantised weights, each of which is `(code - zero) * scale`.
    ///
    /// The other arguments are the quantised values ("codes"), as unsigned integers `[k, n]`, and
    /// the scales and the zero points, as `[blocks, n]` in types that `f32` holds exactly.
    QuantizedMatMul {
        /// The bits of a quantised weight, and the number of rows that share a scale.
        format: Blockwise,
        /// Whether each block of the left operand is first rounded to int8, with a scale of its own.
        int8_activations: bool,
    },
    /// See [`Conv`].
    Conv(Conv),
    /// Softmax along the last axis.
    Softmax,
    /// RMS or layer normalisation along the last axis: `x / sqrt(mean(x * x) + epsilon)`.
    Norm {
        /// Whether the mean is subtracted from `x` first.
        center: bool,
        /// Added to the mean square. It has the argument's type.
        epsilon: Scalar,
    },
    /// `softmax(score(q k)) v`, in `f32`, for `[.., m, d]`, `[.., d, n]` and `[.., n, e]` of one
    /// type. If that type is f16 or bf16, the softmax may be rounded to it too.
    Attention {
        /// A function of the index into `q k`. In it, argument 0 stands for that product and is
        /// read at that same index. Arguments from 3 on are the node's.
        score: Expr,
        /// Whether a row of NaN weights is replaced by zeros.
        nan_to_zero: bool,
        /// Only passes set this. The factors of both products are then [rounded](crate::int16), and the
        /// softmax may be too. A target may keep more digits where that is as fast.
        int16: bool,
        /// Only passes set this. The keys and values are then packed [`crate::Tokens`], which are the last
        /// arguments, and a query sees only those of its own item.
        packing: Option<Packing>,
    },

    /// An operator in the layout of one kind of target. Only passes add these.
    Physical(Physical),

    /// The first argument with slices replaced by, or combined with, those of the third, in order.
    /// The second is `i64[n, k]`: for each of the `n` slices, indices into the first `k` axes.
    /// Negative ones count from the end.
    Scatter(Option<Binary>),
    /// The first argument, an input, with the second written over it from `start` on along an axis.
    /// Compiled code does that in the input's own memory.
    Update {
        /// The only axis on which the two may differ in size.
        axis: usize,
        /// Where the second argument begins on that axis.
        start: Dim,
    },
    /// Inclusive prefix reduction along the last axis.
    Scan(Binary),
    /// The `i64` indices that sort the last axis. Ties keep their order and NaN is the greatest.
    Sort {
        /// Whether the greatest comes first.
        descending: bool,
    },
    /// For each of the second argument's ranks, `i64[q]`, the float that sorting the first's last
    /// axis would put there. A rank outside that axis is an error.
    Kth,
    /// Gives a symbol the value of the argument, an `i64` scalar, and passes that on.
    Bind(Sym),
    /// Gives a symbol the value of a size expression. It has no elements, and no node reads it.
    Define(Sym, Dim),
    /// An If, a Loop or a native operator. It has no elements itself: [`Op::Result`] reads its results.
    Control(Arc<Control>),
    /// One result of an [`Op::Control`].
    Result(usize),
}

impl Op {
    /// The operator's name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Input(_) => "input",
            Op::Constant(_) => "constant",
            Op::Weight(..) => "weight",
            Op::CallNumber => "call_number",
            Op::Seed => "seed",
            Op::Fill(..) => "fill",
            Op::Dims(..) => "dims",
            Op::Map(function) => function.name(),
            Op::Demote(_) => "demote",
            Op::Reduce(..) => "reduce",
            Op::Mean(_) => "mean",
            Op::Reshape(_) => "reshape",
            Op::Transpose(_) => "transpose",
            Op::Broadcast(_) => "broadcast",
            Op::Slice { .. } => "slice",
            Op::Pad { .. } => "pad",
            Op::Concat(_) => "concat",
            Op::Gather(_) => "gather",
            Op::Compute(..) => "compute",
            Op::MatMul => "matmul",
            Op::QuantizedMatMul { .. } => "quantized_matmul",
            Op::Conv(_) => "conv",
            Op::Physical(op) => op.name(),
            Op::Softmax => "softmax",
            Op::Norm { center: true, .. } => "layer_norm",
            Op::Norm { center: false, .. } => "rms_norm",
            Op::Attention { .. } => "attention",
            Op::Scatter(_) => "scatter",
            Op::Update { .. } => "update",
            Op::Scan(_) => "scan",
            Op::Sort { .. } => "sort",
            Op::Kth => "kth",
            Op::Bind(_) => "bind",
            Op::Define(..) => "define",
            Op::Control(control) => control.name(),
            Op::Result(_) => "result",
        }
    }

    /// Whether the operator's index expression has a reduction.
    pub fn reduces(&self) -> bool {
        let mut found = matches!(self, Op::Reduce(..) | Op::Mean(_));
        if let Op::Compute(expr, _) = self {
            expr.visit(&mut |part| found |= matches!(part, Expr::Reduce(..)));
        }
        found
    }

    /// The ids of the symbols that running the operator binds.
    pub fn binds(&self) -> Range<usize> {
        match self {
            Op::Bind(sym) | Op::Define(sym, _) => sym.get()..sym.get() + 1,
            Op::Control(control) => control.binds.clone(),
            _ => 0..0,
        }
    }

    /// The operator with these values in place of its symbols.
    pub fn at_sizes(&self, syms: &[i64]) -> Op {
        self.clone().map_dims(&mut |dim| {
            dim.substitute(&|atom| match atom {
                anyshape_core::dim::Atom::Sym(sym) => Some(syms.get(sym.get()).copied().into()),
                _ => None,
            })
        })
    }

    /// The operator with each of its dims replaced. Bodies stay as they are.
    pub fn map_dims(self, map: &mut dyn FnMut(&Dim) -> Dim) -> Op {
        let mut all = |dims: &[Dim]| dims.iter().map(&mut *map).collect::<Vec<Dim>>();
        match self {
            Op::Fill(value, shape) => Op::Fill(value, all(&shape)),
            Op::Dims(values, ty) => Op::Dims(all(&values), ty),
            Op::Reshape(shape) => Op::Reshape(all(&shape)),
            Op::Broadcast(shape) => Op::Broadcast(all(&shape)),
            Op::Slice { starts, steps, shape } => {
                Op::Slice { starts: all(&starts), steps: all(&steps), shape: all(&shape) }
            }
            Op::Pad { before, shape } => Op::Pad { before: all(&before), shape: all(&shape) },
            Op::Update { axis, start } => Op::Update { axis, start: all(&[start]).remove(0) },
            Op::Define(sym, size) => Op::Define(sym, map(&size)),
            Op::Conv(conv) => Op::Conv(conv.map_dims(all)),
            Op::Physical(op) => Op::Physical(op.map_dims(all)),
            Op::Compute(expr, shape) => {
                let shape = all(&shape);
                Op::Compute(expr.map_dims(map), shape)
            }
            Op::Attention { score, nan_to_zero, int16, packing } => {
                let packing = packing.map(|it| Packing { scores: all(&it.scores), ..it });
                Op::Attention { score: score.map_dims(map), nan_to_zero, int16, packing }
            }
            other => other,
        }
    }
}
