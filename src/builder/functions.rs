//! NumPy's elementwise functions as formulas, which tensors and `compute` expressions share.

use anyshape_core::scalar::{Binary, Compare, Func, Unary};
use anyshape_core::{Class, DType, Scalar};
use anyshape_graph::{Elementwise, Expr};

use super::promote::{Typed, common};

type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy)]
pub enum Function {
    /// Bools add as "or", and multiply as "and".
    Binary(Binary),
    /// The identity on the types that it cannot change, such as `floor` of integers.
    Unary(Unary),
    /// A function of floats. Integer operands are converted to floats first.
    Float(Elementwise),
    /// A function of bools. Other operands are converted to bools first.
    Logical(Elementwise),
    Compare(Compare),
    /// A comparison with the operands swapped.
    Reversed(Compare),
    /// The logarithm to this base.
    Log(f64),
    FloorDivide,
    Remainder,
    Power,
    Square,
    Sign,
    IsNan,
    IsInf,
    IsFinite,
    Select,
    Cast(DType),
}

/// The operator that implements `op` on `dtype`.
pub fn on_type(op: Binary, dtype: DType) -> Binary {
    match (op, dtype) {
        (Binary::Add | Binary::Max, DType::Bool) => Binary::Or,
        (Binary::Mul | Binary::Min, DType::Bool) => Binary::And,
        _ => op,
    }
}

fn two(function: impl Into<Elementwise>, a: &Expr, b: &Expr) -> Expr {
    Expr::map(function, [a.clone(), b.clone()])
}

fn select(condition: Expr, then: Expr, otherwise: Expr) -> Expr {
    Expr::map(Elementwise::Select, [condition, then, otherwise])
}

impl Function {
    /// The function that NumPy calls `name`, and its number of operands.
    pub fn named(name: &str) -> Option<(Self, usize)> {
        let binary = |op| (Self::Binary(op), 2);
        Some(match name {
            "add" => binary(Binary::Add),
            "subtract" => binary(Binary::Sub),
            "multiply" => binary(Binary::Mul),
            "maximum" => binary(Binary::Max),
            "minimum" => binary(Binary::Min),
            "bitwise_and" => binary(Binary::And),
            "bitwise_or" => binary(Binary::Or),
            "bitwise_xor" => binary(Binary::Xor),
            "left_shift" => binary(Binary::Shl),
            "right_shift" => binary(Binary::Shr),
            "fmod" => binary(Binary::Rem),
            "divide" => (Self::Float(Binary::Div.into()), 2),
            "floor_divide" => (Self::FloorDivide, 2),
            "remainder" => (Self::Remainder, 2),
            "power" => (Self::Power, 2),
            "equal" => (Self::Compare(Compare::Eq), 2),
            "not_equal" => (Self::Compare(Compare::Ne), 2),
            "less" => (Self::Compare(Compare::Lt), 2),
            "less_equal" => (Self::Compare(Compare::Le), 2),
            "greater" => (Self::Reversed(Compare::Lt), 2),
            "greater_equal" => (Self::Reversed(Compare::Le), 2),
            "logical_and" => (Self::Logical(Binary::And.into()), 2),
            "logical_or" => (Self::Logical(Binary::Or.into()), 2),
            "logical_xor" => (Self::Logical(Binary::Xor.into()), 2),
            "logical_not" => (Self::Logical(Unary::Not.into()), 1),
            "where" => (Self::Select, 3),
            "absolute" => (Self::Unary(Unary::Abs), 1),
            "negative" => (Self::Unary(Unary::Neg), 1),
            "invert" => (Self::Unary(Unary::Not), 1),
            "floor" => (Self::Unary(Unary::Floor), 1),
            "ceil" => (Self::Unary(Unary::Ceil), 1),
            "trunc" => (Self::Unary(Unary::Trunc), 1),
            "rint" => (Self::Unary(Unary::Round), 1),
            "sqrt" => (Self::Float(Unary::Sqrt.into()), 1),
            "square" => (Self::Square, 1),
            "sign" => (Self::Sign, 1),
            "log2" => (Self::Log(2.0), 1),
            "log10" => (Self::Log(10.0), 1),
            "isnan" => (Self::IsNan, 1),
            "isinf" => (Self::IsInf, 1),
            "isfinite" => (Self::IsFinite, 1),
            _ => (Self::Float(Func::from_name(&name.replacen("arc", "a", 1))?.into()), 1),
        })
    }

    /// The function of `operands`, of which there are as many as it takes.
    pub fn apply(self, operands: &[Typed], float: DType) -> Result<Typed> {
        let (dtype, result) = self.types(operands, float);
        let formula = match (self, operands) {
            (Self::Reversed(op), [a, b]) => {
                return Self::Compare(op).apply(&[b.clone(), a.clone()], float);
            }
            (Self::Compare(op), [a, b]) if let Some(exact) = across_signs(op, a, b) => exact?,
            (Self::Select, [pick, a, b]) => {
                select(pick.cast(DType::Bool)?, a.cast(dtype)?, b.cast(dtype)?)
            }
            (Self::Power, [_, Typed::Int(..0)]) if !dtype.is_float() => {
                return Err("integers cannot be raised to a negative power".into());
            }
            _ => {
                let args: Result<Vec<Expr>> = operands.iter().map(|x| x.cast(dtype)).collect();
                self.formula(args?, dtype)?
            }
        };
        Ok(Typed::Element(formula, result))
    }

    /// The type that it works in, and the type that it gives.
    fn types(self, operands: &[Typed], float: DType) -> (DType, DType) {
        let own = common(&operands[usize::from(matches!(self, Self::Select))..], float);
        let dtype = match self {
            Self::Float(_) | Self::Log(_) if !own.is_float() => float,
            Self::Logical(_) => DType::Bool,
            Self::Cast(to) => to,
            Self::FloorDivide | Self::Remainder | Self::Power | Self::Square | Self::Compare(_)
                if own == DType::Bool =>
            {
                DType::I8
            }
            _ => own,
        };
        let tests = matches!(self, Self::Compare(_) | Self::IsNan | Self::IsInf | Self::IsFinite);
        (dtype, if tests { DType::Bool } else { dtype })
    }

    fn formula(self, args: Vec<Expr>, dtype: DType) -> Result<Expr> {
        let number = |value: f64| Expr::Const(Scalar::float(dtype, value));
        // An f16 or bf16 that is too large to store counts as infinite.
        let rounded = |x: Expr| x.cast(dtype.widened()).cast(dtype);
        let (x, y) = (&args[0], &args[args.len() - 1]);
        let checked = |function: Elementwise| match function.result(&vec![dtype; args.len()]) {
            Some(_) => Ok(Expr::map(function, &args[..])),
            None => Err(format!("{} is not defined for {dtype}", function.name())),
        };
        let magnitude = || Expr::map(Unary::Abs, [x.clone()]);
        Ok(match self {
            Self::Binary(op @ (Binary::Shl | Binary::Shr)) => {
                // The graph takes the count modulo the width, where NumPy shifts everything out.
                let last = number((8 * dtype.size() - 1) as f64);
                let fits = two(Compare::Eq, &two(Binary::And, y, &last), y);
                let fills = op == Binary::Shr && dtype.class() == Class::Signed;
                select(
                    fits,
                    checked(op.into())?,
                    if fills { two(op, x, &last) } else { number(0.0) },
                )
            }
            Self::Binary(op) => checked(on_type(op, dtype).into())?,
            Self::Unary(op @ (Unary::Neg | Unary::Not)) => checked(op.into())?,
            Self::Unary(op) => checked(op.into()).unwrap_or_else(|_| x.clone()),
            Self::Float(function) | Self::Logical(function) => checked(function)?,
            Self::Compare(op) => checked(op.into())?,
            Self::Log(base) => checked(Func::Log.into())? / number(base.ln()),
            Self::FloorDivide | Self::Remainder => {
                let [quotient, remainder] = floored(x, y, dtype);
                if let Self::Remainder = self { remainder } else { quotient }
            }
            Self::Power => match y {
                _ if *y == number(2.0) => x.clone() * x.clone(),
                _ if dtype.is_float() && *y == number(0.5) => Expr::map(Unary::Sqrt, [x.clone()]),
                _ => checked(Elementwise::Pow)?,
            },
            Self::Square => x.clone() * x.clone(),
            Self::Sign => {
                let rest = select(two(Compare::Lt, x, &number(0.0)), number(-1.0), x.clone());
                select(two(Compare::Lt, &number(0.0), x), number(1.0), rest)
            }
            Self::IsInf if dtype.is_float() => {
                two(Compare::Eq, &rounded(magnitude()), &number(f64::INFINITY))
            }
            Self::IsFinite if dtype.is_float() => {
                two(Compare::Lt, &rounded(magnitude()), &number(f64::INFINITY))
            }
            Self::IsNan | Self::IsInf => two(Compare::Ne, x, x),
            Self::IsFinite => two(Compare::Eq, x, x),
            Self::Cast(_) => x.clone(),
            Self::Reversed(_) | Self::Select => unreachable!("their operands differ in role"),
        })
    }
}

/// A comparison of `u64` with a signed integer, which their common type, `f64`, would round.
fn across_signs(op: Compare, a: &Typed, b: &Typed) -> Option<Result<Expr>> {
    let types = [a, b].map(|x| x.own_type().or(matches!(x, Typed::Size(_)).then_some(DType::I64)));
    let signed = types.iter().position(|dtype| dtype.map(DType::class) == Some(Class::Signed))?;
    (types[1 - signed] == Some(DType::U64)).then(|| {
        let negative =
            two(Compare::Lt, &[a, b][signed].cast(DType::I64)?, &Expr::Const(0i64.into()));
        let if_negative = op == Compare::Ne || op != Compare::Eq && signed == 0;
        let unsigned = two(op, &a.cast(DType::U64)?, &b.cast(DType::U64)?);
        Ok(select(negative, Expr::Const(if_negative.into()), unsigned))
    })
}

/// The quotient rounded down, and the remainder that goes with it.
fn floored(x: &Expr, y: &Expr, dtype: DType) -> [Expr; 2] {
    let (zero, left) = (Expr::Const(Scalar::int(dtype, 0)), two(Binary::Rem, x, y));
    let [left_sign, sign] = [&left, y].map(|value| two(Compare::Lt, value, &zero));
    let overshot =
        two(Binary::And, &two(Compare::Ne, &left, &zero), &two(Binary::Xor, &left_sign, &sign));
    let mut quotient = x.clone() / y.clone();
    if dtype.is_float() {
        let whole = Expr::map(Unary::Round, [(x.clone() - left.clone()) / y.clone()]);
        quotient = select(two(Compare::Eq, y, &zero), quotient, whole);
    }
    [quotient - overshot.clone().cast(dtype), select(overshot, left.clone() + y.clone(), left)]
}
