//! Tensor programs written in Rust.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::rc::Rc;

use anyshape_ir::graph::{self, Elementwise, NodeId, Op, TensorType};
use anyshape_ir::scalar::{Binary, Func, Unary};
use anyshape_ir::{Dim, Scalar};

use crate::source::Source;
use crate::{DType, Error, ErrorKind, Model, Options, Result, Size, Tensor};

/// A tensor program under construction. Operators broadcast as in NumPy.
///
/// Nothing fails while it is built: [`Graph::compile`] reports the first error, with the line of
/// your source that caused it.
///
/// ```
/// use anyshape::{DType, Graph, Tensor, shape};
///
/// let w = Tensor::new(&[2, 2], &[1.0f32, 0.0, 0.0, 2.0])?;
/// let g = Graph::new();
/// let x = g.input("x", DType::F32, shape!["rows", 2]);
/// let y = (x.matmul(&w) - 1.0).relu().sum(-1);
/// let model = g.compile([("y", y)])?;
///
/// let outputs = model.run([("x", Tensor::new(&[2, 2], &[3.0f32, 4.0, 0.0, 1.0])?)])?;
/// assert_eq!(outputs["y"].as_slice::<f32>()?, [9.0, 1.0]);
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Graph(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    graph: graph::Graph,
    sizes: HashMap<String, Dim>,
    error: Option<graph::Error>,
}

/// A tensor within a [`Graph`]. Cloning it is cheap.
#[derive(Clone)]
pub struct Value {
    graph: Graph,
    /// `None` after an error.
    id: Option<NodeId>,
}

mod sealed {
    use super::{Tensor, Value};

    pub enum Argument {
        Value(Value),
        Tensor(Tensor),
        Float(f64),
        Int(i64),
    }

    pub trait Sealed {
        fn into_argument(self) -> Argument;
    }
}

use sealed::Argument;

/// What a [`Value`] can be combined with: another, a constant [`Tensor`], or a number.
pub trait Operand: sealed::Sealed {}

macro_rules! operands {
    ($($from:ty => $kind:ident($convert:expr),)*) => {$(
        impl Operand for $from {}
        impl sealed::Sealed for $from {
            fn into_argument(self) -> Argument {
                Argument::$kind($convert(self))
            }
        }
    )*};
}

operands! {
    Value => Value(Value::from), &Value => Value(Value::clone),
    Tensor => Tensor(Tensor::from), &Tensor => Tensor(Tensor::clone),
    f64 => Float(f64::from), f32 => Float(f64::from), i64 => Int(i64::from), i32 => Int(i64::from),
}

impl Graph {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. Axes that share a name must have the same size in a call.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl IntoIterator<Item = Size>) -> Value {
        self.build(|State { graph, sizes, .. }| {
            if graph.inputs().iter().any(|(port, _)| port.name == name) {
                return Err(graph.error(format!("there is already an input `{name}`")));
            }
            let size = |(axis, size)| match size {
                Size::Fixed(size) => size.into(),
                Size::Symbolic(name) => {
                    sizes.entry(name).or_insert_with_key(|name| graph.symbol(name).into()).clone()
                }
                _ => graph.symbol(&format!("{name}_{axis}")).into(),
            };
            let ty =
                TensorType::new(dtype, shape.into_iter().enumerate().map(size).collect::<Vec<_>>());
            Ok(graph.input(name, ty))
        })
    }

    /// Adds a constant.
    #[track_caller]
    pub fn constant(&self, tensor: &Tensor) -> Value {
        self.build(|state| Ok(state.graph.constant(tensor.clone())))
    }

    /// Compiles the program that gives these outputs, with the default [`Options`].
    pub fn compile<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Result<Model> {
        self.compile_with(outputs, &Options::new())
    }

    /// Compiles the program that gives these outputs.
    pub fn compile_with<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
        options: &Options,
    ) -> Result<Model> {
        let outputs: Vec<(N, Value)> = outputs.into_iter().collect();
        let (state, invalid) = (self.0.borrow(), |problem| Error::new(ErrorKind::Model, problem));
        if let Some(graph::Error { origin, message }) = &state.error {
            return Err(invalid(format!("{origin}: {message}")));
        }
        let mut graph = state.graph.clone();
        for (name, value) in &outputs {
            let name = name.as_ref();
            if graph.outputs().iter().any(|(known, _)| known == name) {
                return Err(invalid(format!("there is already an output `{name}`")));
            }
            let id = value.id.filter(|_| Rc::ptr_eq(&self.0, &value.graph.0));
            graph.output(
                name,
                id.ok_or_else(|| invalid(format!("output `{name}` is of another graph")))?,
            );
        }
        Model::new(Source::Graph(graph.into()), options)
    }

    #[track_caller]
    fn build(&self, add: impl FnOnce(&mut State) -> graph::Result<NodeId>) -> Value {
        let (state, caller) = (&mut *self.0.borrow_mut(), Location::caller());
        let mut id = None;
        if state.error.is_none() {
            state.graph.set_origin(format!("{}:{}", caller.file(), caller.line()));
            id = add(state).map_err(|error| state.error = Some(error)).ok();
        }
        Value { graph: self.clone(), id }
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $function:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Value {
            self.apply(|graph, x| graph.map($function, &[x]))
        }
    )*};
}

impl Value {
    #[track_caller]
    fn apply(&self, add: impl FnOnce(&mut graph::Graph, NodeId) -> graph::Result<NodeId>) -> Value {
        self.graph.build(|state| add(&mut state.graph, self.id.expect("there has been no error")))
    }

    #[track_caller]
    fn combine(
        &self,
        other: impl Operand,
        add: impl FnOnce(&mut graph::Graph, NodeId, NodeId) -> graph::Result<NodeId>,
    ) -> Value {
        self.apply(|graph, x| {
            let dtype = graph.dtype(x);
            let y = match other.into_argument() {
                Argument::Value(Value { graph: own, id: Some(y) })
                    if Rc::ptr_eq(&own.0, &self.graph.0) =>
                {
                    y
                }
                Argument::Value(_) => {
                    return Err(graph.error("the operands are of different graphs"));
                }
                Argument::Tensor(tensor) => graph.constant(tensor),
                Argument::Float(n) if dtype.is_float() => graph.scalar(Scalar::float(dtype, n)),
                Argument::Float(n) => {
                    return Err(graph.error(format!("cannot combine {dtype} with {n:?}")));
                }
                Argument::Int(n)
                    if dtype.is_float() || Scalar::int(dtype, n.into()).to_int() == n.into() =>
                {
                    graph.scalar(Scalar::int(dtype, n.into()))
                }
                Argument::Int(n) => return Err(graph.error(format!("{n} does not fit {dtype}"))),
            };
            add(graph, x, y)
        })
    }

    functions! {
        /// The absolute value of each element.
        abs = Unary::Abs;
        /// The square root of each element.
        sqrt = Unary::Sqrt;
        /// `e` to the power of each element.
        exp = Func::Exp;
        /// The natural logarithm of each element.
        log = Func::Log;
        /// The hyperbolic tangent of each element.
        tanh = Func::Tanh;
        /// `1 / (1 + exp(-x))` of each element.
        sigmoid = Func::Sigmoid;
        /// `x * (1 + erf(x / sqrt(2))) / 2` of each element.
        gelu = Func::Gelu;
    }

    /// Each element, or 0 if it is negative.
    #[track_caller]
    pub fn relu(&self) -> Value {
        self.combine(0, |graph, x, zero| graph.map(Binary::Max, &[x, zero]))
    }

    /// Converts each element. A float becomes an integer by truncation, and saturates.
    #[track_caller]
    pub fn astype(&self, dtype: DType) -> Value {
        self.apply(|graph, x| graph.map(Elementwise::Cast(dtype), &[x]))
    }

    /// The matrix product. Vectors count as one row or column, and leading axes broadcast.
    #[track_caller]
    pub fn matmul(&self, other: impl Operand) -> Value {
        self.combine(other, graph::Graph::matmul)
    }

    /// Softmax along an axis. A negative axis counts from the end, here and below.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Value {
        self.apply(|graph, x| graph.along(graph.axis(axis as i64, graph.rank(x))?, Op::Softmax, x))
    }

    /// `(x - mean) / sqrt(variance + epsilon)` along the last axis.
    #[track_caller]
    pub fn layer_norm(&self, epsilon: f64) -> Value {
        self.apply(|graph, x| {
            let epsilon = Scalar::float(graph.dtype(x), epsilon);
            graph.add(Op::Norm { center: true, epsilon }, &[x])
        })
    }

    /// The sum along an axis, which is removed. Small integers and bools are summed in 64 bits.
    #[track_caller]
    pub fn sum(&self, axis: isize) -> Value {
        self.apply(|graph, x| {
            let dtype = match graph.dtype(x).class() {
                anyshape_ir::Class::Float => graph.dtype(x),
                anyshape_ir::Class::Unsigned => DType::U64,
                _ => DType::I64,
            };
            let wide = graph.cast(x, dtype)?;
            reduce(graph, wide, axis, |axes| Op::Reduce(Binary::Add, axes))
        })
    }

    /// The mean of floats along an axis, which is removed.
    #[track_caller]
    pub fn mean(&self, axis: isize) -> Value {
        self.apply(|graph, x| reduce(graph, x, axis, Op::Mean))
    }

    /// Axis `n` of the result is axis `order[n]` of this.
    #[track_caller]
    pub fn transpose(&self, order: &[usize]) -> Value {
        self.apply(|graph, x| graph.transpose(x, order))
    }

    /// The same elements in another shape. Names are those of the inputs' axes, and one size may
    /// be unknown.
    #[track_caller]
    pub fn reshape(&self, shape: impl IntoIterator<Item = Size>) -> Value {
        let shape: Vec<Size> = shape.into_iter().collect();
        self.graph.build(|State { graph, sizes, .. }| {
            let (x, mut known, mut unknown) =
                (self.id.expect("there has been no error"), Vec::new(), None);
            for size in shape {
                match size {
                    Size::Fixed(size) => known.push(size.into()),
                    Size::Symbolic(name) => match sizes.get(&name) {
                        Some(size) => known.push(size.clone()),
                        None => {
                            return Err(graph.error(format!("no input has a size called `{name}`")));
                        }
                    },
                    _ if unknown.replace(known.len()).is_none() => {}
                    _ => return Err(graph.error("only one size can be unknown")),
                }
            }
            if let Some(axis) = unknown {
                known.insert(axis, graph.remaining_size(x, &known)?);
            }
            graph.reshape(x, &known)
        })
    }
}

fn reduce(
    graph: &mut graph::Graph,
    x: NodeId,
    axis: isize,
    op: fn(Vec<usize>) -> Op,
) -> graph::Result<NodeId> {
    let (axis, mut shape) = (graph.axis(axis as i64, graph.rank(x))?, graph.shape(x));
    let kept = graph.add(op(vec![axis]), &[x])?;
    shape.remove(axis);
    graph.reshape(kept, &shape)
}

fn arithmetic(graph: &mut graph::Graph, op: Binary, x: NodeId, y: NodeId) -> graph::Result<NodeId> {
    // NumPy would give floats, so truncating would surprise.
    if op == Binary::Div && !graph.dtype(x).is_float() {
        return Err(
            graph.error(format!("`/` needs floats, not {}; convert with `astype`", graph.dtype(x)))
        );
    }
    graph.map(op, &[x, y])
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        operators!(@ $name $method Value);
        operators!(@ $name $method &Value);
    )*};
    (@ $name:ident $method:ident $left:ty) => {
        impl<T: Operand> std::ops::$name<T> for $left {
            type Output = Value;

            #[track_caller]
            fn $method(self, other: T) -> Value {
                self.combine(other, |graph, x, y| arithmetic(graph, Binary::$name, x, y))
            }
        }
    };
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for &Value {
    type Output = Value;

    #[track_caller]
    fn neg(self) -> Value {
        self.apply(|graph, x| graph.map(Unary::Neg, &[x]))
    }
}

impl std::ops::Neg for Value {
    type Output = Value;

    #[track_caller]
    fn neg(self) -> Value {
        -&self
    }
}
