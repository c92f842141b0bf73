//! The operands that the builder's operators accept, and their conversion to nodes.

use anyshape_core::{DType, Scalar};
use anyshape_graph::{Expr, NodeId, Result};

use super::promote::{Typed, common};
use super::state::State;
use super::{Condition, Dim, Value};
use crate::Tensor;

/// What a [`Value`] can be combined with: another, a constant [`Tensor`], a [`Dim`], a
/// [`Condition`], a bool or a number.
///
/// As in NumPy, a number takes the type of the tensor beside it. A float beside integers gives the
/// graph's default float. A [`Dim`] is an `i64`, unless it is beside floats.
pub trait Operand: sealed::Operand {}

mod sealed {
    pub trait Operand {
        fn argument(self) -> super::Argument;
    }
}

/// Any operand.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant is named after what it holds")]
pub enum Argument {
    Value(Value),
    Tensor(Tensor),
    Dim(Dim),
    Condition(Condition),
    Bool(bool),
    Int(i128),
    Float(f64),
}

impl Argument {
    pub(super) fn of(operand: impl Operand) -> Self {
        operand.argument()
    }
}

#[doc(hidden)]
impl Operand for Argument {}

impl sealed::Operand for Argument {
    fn argument(self) -> Argument {
        self
    }
}

macro_rules! operands {
    ($($from:ty => $kind:ident($convert:expr),)*) => {$(
        impl Operand for $from {}
        impl sealed::Operand for $from {
            fn argument(self) -> Argument {
                Argument::$kind($convert(self))
            }
        }
    )*};
}

operands! {
    Value => Value(Value::from), &Value => Value(Value::clone),
    Tensor => Tensor(Tensor::from), &Tensor => Tensor(Tensor::clone),
    Dim => Dim(Dim::from), &Dim => Dim(Dim::clone),
    Condition => Condition(Condition::from), bool => Bool(bool::from),
    f64 => Float(f64::from), f32 => Float(|number| anyshape_core::float_mode::standard(|| f64::from(number))),
    i32 => Int(i128::from), i64 => Int(i128::from), u64 => Int(i128::from),
    usize => Int(|number| number as i128),
}

impl State {
    /// An element of `argument`, for a formula that [`State::add_formula`] will add. In that, a load
    /// has the number of a node and no index.
    pub fn typed(&mut self, argument: &Argument) -> Result<Typed> {
        let node = match argument {
            Argument::Value(value) => self.node(value)?,
            Argument::Tensor(tensor) => self.constant(tensor.clone()),
            Argument::Bool(flag) => self.scalar(Scalar::from(*flag)),
            Argument::Condition(condition) => {
                let holds = Expr::Dim(self.condition(condition)?.into());
                self.add_formula(&holds.cast(DType::Bool))?
            }
            Argument::Dim(dim) => return Ok(Typed::Size(self.size(dim)?)),
            Argument::Int(number) => return Ok(Typed::Int(*number)),
            Argument::Float(number) => return Ok(Typed::Float(*number)),
        };
        Ok(Typed::Element(Expr::Load(node.get(), Vec::new()), self.dtype(node)))
    }

    /// Adds a node for each step of an elementwise formula.
    pub fn add_formula(&mut self, formula: &Expr) -> Result<NodeId> {
        match formula {
            Expr::Const(value) => Ok(self.scalar(*value)),
            Expr::Dim(size) => self.dim(size),
            Expr::Load(node, _) => Ok(NodeId::new(*node)),
            Expr::Map(function, parts) => {
                let args: Result<Vec<_>> = parts.iter().map(|x| self.add_formula(x)).collect();
                self.map(*function, &args?)
            }
            _ => unreachable!("elementwise functions are made of maps"),
        }
    }

    /// `argument` as a tensor of this type.
    pub fn converted(&mut self, argument: &Argument, dtype: DType) -> Result<NodeId> {
        let formula = self.typed(argument)?.cast(dtype).map_err(|problem| self.error(problem))?;
        self.add_formula(&formula)
    }

    /// `arguments` as tensors of one type.
    pub fn promoted(&mut self, arguments: &[Argument]) -> Result<Vec<NodeId>> {
        let typed: Result<Vec<_>> = arguments.iter().map(|x| self.typed(x)).collect();
        let dtype = common(&typed?, self.float);
        arguments.iter().map(|argument| self.converted(argument, dtype)).collect()
    }

    pub fn operand(&mut self, operand: impl Operand) -> Result<NodeId> {
        Ok(self.promoted(&[operand.argument()])?[0])
    }
}
