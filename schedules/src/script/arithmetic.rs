//! Evaluates a kernel's expressions. Arithmetic on sizes and indices stays symbolic.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::Elementwise;
use anyshape_loops::{Type, Val};
use anyshape_program::run::Fault;

use super::Result;
use super::syntax::Expr;
use super::value::{Binding, Frame, Value};
use crate::math;

/// A symbolic integer of more atoms than this is not worth proving anything of.
const MAX_ATOMS: usize = 48;

/// Arithmetic on constants that gives a float, which then has no type yet.
fn on_literals(op: &str, a: &Value<'_>, b: &Value<'_>) -> Option<f64> {
    let number = |it: &Value<'_>| {
        if let Value::Float(it) = it { Some(*it) } else { Some(it.as_const()? as f64) }
    };
    let (x, y) = (number(a)?, number(b)?);
    match op {
        "/" => Some(x / y),
        _ if a.as_const().and(b.as_const()).is_some() => None,
        "+" => Some(x + y),
        "-" => Some(x - y),
        "*" => Some(x * y),
        "**" => Some(x.powf(y)),
        _ => None,
    }
}

impl<'k, 's> Frame<'k, 's> {
    pub fn evaluate(&mut self, expr: &Expr<'s>) -> Result<Value<'k>> {
        self.step()?;
        match expr {
            Expr::Int(number) => Ok(Value::int(*number)),
            Expr::Float(number) => Ok(Value::Float(*number)),
            Expr::Name(name) => match self.names.get(name) {
                Some(Binding::Fixed(value)) => Ok(value.clone()),
                Some(Binding::Mutable(var)) => Ok(Value::Computed(self.builder().get(*var))),
                None => self.predefined(name),
            },
            Expr::Tuple(items) => self.evaluate_all(items).map(Value::tuple),
            Expr::Prefix(op, operand) => {
                let operand = self.evaluate(operand)?;
                self.prefix(op, operand)
            }
            Expr::Infix(op @ ("and" | "or"), operands) => {
                self.short_circuit(*op == "and", operands)
            }
            Expr::Infix(op, operands) => {
                let (a, b) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.infix(op, &a, &b)
            }
            Expr::Choice(parts) => {
                let flag = self.evaluate(&parts[0])?;
                self.choose(&flag, &parts[1], &parts[2])
            }
            Expr::Attribute(object, name) => match (self.evaluate(object)?, *name) {
                (Value::Memory(memory), "shape") => {
                    Ok(Value::tuple(memory.shape.iter().cloned().map(Value::Size)))
                }
                (Value::Memory(memory), "dtype") => Ok(Value::Type(memory.dtype)),
                (other, _) => Err(format!("{} has no attribute `{name}`", other.describe()).into()),
            },
            Expr::Call(name, args, keywords) => self.call(name, args, keywords),
            Expr::Subscript(object, index) => self.read(object, index),
            Expr::Slice(_) => Err("only the last index of a buffer can be a slice".into()),
        }
    }

    pub fn evaluate_all(&mut self, exprs: &[Expr<'s>]) -> Result<Vec<Value<'k>>> {
        exprs.iter().map(|expr| self.evaluate(expr)).collect()
    }

    fn holds(&self, cond: Cond) -> Value<'k> {
        Value::Holds(self.scope.facts.simplify_cond(&cond))
    }

    /// The value of a scalar bool, if it is known while the kernel is lowered.
    pub fn decided(&self, flag: &Value<'k>) -> Option<bool> {
        if let Value::Holds(cond) = flag {
            self.scope.facts.simplify_cond(cond).as_const()
        } else {
            None
        }
    }

    fn short_circuit(&mut self, is_and: bool, [left, right]: &[Expr<'s>; 2]) -> Result<Value<'k>> {
        fn may_fail(expr: &Expr<'_>) -> bool {
            match expr {
                Expr::Int(_) | Expr::Float(_) | Expr::Name(_) => false,
                Expr::Prefix(_, operand) => may_fail(operand),
                Expr::Infix("//" | "%", parts) => {
                    !matches!(parts[1], Expr::Int(1..)) || may_fail(&parts[0])
                }
                Expr::Infix(_, parts) => parts.iter().any(may_fail),
                Expr::Subscript(object, _) => !matches!(**object, Expr::Attribute(..)),
                _ => true,
            }
        }
        let left = self.evaluate(left)?;
        if !may_fail(right) {
            let right = self.evaluate(right)?;
            [&left, &right].into_iter().try_for_each(|it| self.typed(it, DType::Bool).map(drop))?;
            return self.infix(if is_and { "&" } else { "|" }, &left, &right);
        }
        if is_and {
            self.choose(&left, right, &Expr::Name("False"))
        } else {
            self.choose(&left, &Expr::Name("True"), right)
        }
    }

    /// Evaluates only the expression that `flag` picks.
    fn choose(
        &mut self,
        flag: &Value<'k>,
        then: &Expr<'s>,
        otherwise: &Expr<'s>,
    ) -> Result<Value<'k>> {
        if let Some(is_set) = self.decided(flag) {
            return self.evaluate(if is_set { then } else { otherwise });
        }
        let (b, first, mut second) = (self.builder(), std::cell::OnceCell::new(), Ok(()));
        let arm = |is_set, expr, ty: Option<Type>| {
            let mut inner = self.given(flag, is_set);
            let value = inner.evaluate(expr)?;
            ty.map_or_else(|| inner.computed(&value), |ty| inner.fitted(&value, ty))
        };
        b.branch(
            self.fitted(flag, Type::scalar(DType::Bool))?,
            || _ = first.set(arm(true, then, None).map(|value| (b.var(value), value.ty))),
            || {
                if let Some(&Ok((var, ty))) = first.get() {
                    second = arm(false, otherwise, Some(ty)).map(|value| b.set(var, value));
                }
            },
        );
        match first.into_inner() {
            Some(first) => first.and_then(|(var, _)| second.map(|()| Value::Computed(b.get(var)))),
            // The builder found the flag to be constant.
            None => self.evaluate(otherwise),
        }
    }

    fn prefix(&self, op: &str, operand: Value<'k>) -> Result<Value<'k>> {
        match (op, &operand) {
            ("-", Value::Size(_)) => self.infix("-", &Value::int(0), &operand),
            ("-", Value::Float(number)) => Ok(Value::Float(-number)),
            ("not" | "~", Value::Holds(cond)) => Ok(self.holds(!cond.clone())),
            ("not", _) => Ok(Value::Computed(!self.typed(&operand, DType::Bool)?)),
            _ => self.apply(if op == "-" { Unary::Neg } else { Unary::Not }.into(), &[operand]),
        }
    }

    /// An operator, `min` or `max`.
    pub fn infix(&self, op: &str, a: &Value<'k>, b: &Value<'k>) -> Result<Value<'k>> {
        match (op, a, b) {
            (">", ..) => return self.infix("<", b, a),
            (">=", ..) => return self.infix("<=", b, a),
            (_, Value::Size(a), Value::Size(b)) if let Some(value) = self.on_sizes(op, a, b) => {
                return Ok(value);
            }
            ("&", Value::Holds(a), Value::Holds(b)) => return Ok(self.holds(a.clone() & b.clone())),
            ("|", Value::Holds(a), Value::Holds(b)) => return Ok(self.holds(a.clone() | b.clone())),
            ("*", Value::Mapping(outer, rank), Value::Mapping(inner, other)) if rank == other => {
                return super::builtins::mapping(outer.clone(), inner.clone(), *rank);
            }
            _ if let Some(number) = on_literals(op, a, b) => return Ok(Value::Float(number)),
            ("//" | "%", ..) => return self.floored(op == "//", a, b),
            _ => {}
        }
        let function: Elementwise = match op {
            "+" => Binary::Add.into(),
            "-" => Binary::Sub.into(),
            "*" => Binary::Mul.into(),
            "/" => Binary::Div.into(),
            "&" => Binary::And.into(),
            "|" => Binary::Or.into(),
            "^" => Binary::Xor.into(),
            "<<" => Binary::Shl.into(),
            ">>" => Binary::Shr.into(),
            "<" => Compare::Lt.into(),
            "<=" => Compare::Le.into(),
            "==" => Compare::Eq.into(),
            "!=" => Compare::Ne.into(),
            "**" => Elementwise::Pow,
            name => Elementwise::from_name(name)
                .ok_or_else(|| format!("there is no operator `{name}=`"))?,
        };
        self.apply(function, &[a.clone(), b.clone()])
    }

    fn on_sizes(&self, op: &str, a: &Dim, b: &Dim) -> Option<Value<'k>> {
        let size = match op {
            "+" => a + b,
            "-" => a - b,
            "*" => a * b,
            "//" if self.scope.facts.proves(&b.ge(1)) => a.floor_div(b),
            "%" if self.scope.facts.proves(&b.ge(1)) => a.modulo(b),
            "<<" => a * (1i64 << b.as_const().filter(|it| (0..63).contains(it))?),
            "**" => (0..b.as_const().filter(|it| (0..64).contains(it))?).map(|_| a).product(),
            "min" => a.min(b),
            "max" => a.max(b),
            _ if (a - b).is_undefined() => return None,
            "<" => return Some(self.holds(a.lt(b))),
            "<=" => return Some(self.holds(a.le(b))),
            "==" => return Some(self.holds(a.equals(b))),
            "!=" => return Some(self.holds(a.differs(b))),
            _ => return None,
        };
        (!size.is_undefined() && size.size() <= MAX_ATOMS)
            .then(|| Value::Size(self.scope.facts.simplify(&size)))
    }

    /// The operands with one type and one number of lanes. With `as_floats`, sizes alone give `f32`.
    pub fn unified(&self, operands: &[Value<'k>], as_floats: bool) -> Result<Vec<Val<'k>>> {
        let types = operands
            .iter()
            .filter_map(|it| if let Value::Computed(it) = it { Some(it.ty) } else { None });
        let has_floats = as_floats || operands.iter().any(|it| matches!(it, Value::Float(_)));
        let literal = if has_floats { DType::F32 } else { operands[0].own_type()? };
        let ty = types.max_by_key(|ty| ty.lanes).unwrap_or(Type::scalar(literal));
        operands.iter().map(|operand| self.fitted(operand, ty)).collect()
    }

    pub fn apply(&self, function: Elementwise, operands: &[Value<'k>]) -> Result<Value<'k>> {
        let as_floats = matches!(function, Elementwise::Func(_) | Elementwise::Unary(Unary::Sqrt))
            || function.divides();
        let args = self.unified(operands, as_floats)?;
        let (x, y, dtype) = (args[0], args[args.len() - 1], args[0].ty.dtype);
        if function.result(&vec![dtype; args.len()]).is_none()
            || function.divides() && !dtype.is_float()
        {
            return Err(format!(
                "`{}` is not defined for {} of {dtype}",
                function.name(),
                args.len()
            )
            .into());
        }
        Ok(Value::Computed(match function {
            Elementwise::Unary(op) => x.unary(op),
            Elementwise::Func(func) => math::apply(func, x),
            Elementwise::Compare(op) => x.compare(op, y),
            Elementwise::Binary(op) => x.binary(op, y),
            _ => math::pow(x, y),
        }))
    }

    /// Python's `//` or `%` of integers, which round down.
    fn floored(&self, is_quotient: bool, a: &Value<'k>, b: &Value<'k>) -> Result<Value<'k>> {
        let args = self.unified(&[a.clone(), b.clone()], false)?;
        let (x, y) = (args[0], args[1]);
        if !x.ty.dtype.is_int() {
            return Err(format!("`//` and `%` are not defined for {}", x.ty.dtype).into());
        }
        self.fail_if(y.eq(0), Fault::DivisionByZero, self.builder().index(0));
        let (truncated, left) = (x / y, x % y);
        let overshot = left.ne(0) & (left ^ y).lt(0);
        let result = if is_quotient {
            truncated - overshot.cast(x.ty.dtype)
        } else {
            overshot.select(left + y, left)
        };
        Ok(Value::Computed(result))
    }
}
