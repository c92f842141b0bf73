//! Reads the operands of a statement: values, constants, variables and places in buffers.

use anyshape_core::{Class, DType, Scalar};

use super::{Parser, Result};
use crate::{Access, Buf, Matrix, Swizzled, Type, Value, Var, Vars};

/// A scalar type such as `f32`, or a vector such as `f32x16`.
pub fn parse_type(text: &str) -> Option<Type> {
    let (dtype, lanes) = text.split_once('x').unwrap_or((text, "1"));
    Some(Type { dtype: DType::from_name(dtype)?, lanes: lanes.parse().ok()? })
}

fn parse_scalar(dtype: DType, text: &str) -> Option<Scalar> {
    match (text.strip_prefix("0x"), dtype.class()) {
        (Some(digits), _) => Some(Scalar::from_bits(dtype, u64::from_str_radix(digits, 16).ok()?)),
        (_, Class::Bool) => text.parse::<bool>().ok().map(Scalar::from),
        (_, Class::Float) if dtype == DType::F64 => text.parse::<f64>().ok().map(Scalar::from),
        (_, Class::Float) => Some(Scalar::from(text.parse::<f32>().ok()?).cast(dtype)),
        _ => text
            .parse()
            .ok()
            .map(|n| (Scalar::int(dtype, n), n))
            .filter(|(it, n)| it.to_int() == *n)
            .map(|it| it.0),
    }
}

/// The number in a name such as `in0` or `shared3`.
fn buffer_number(name: &str) -> Option<usize> {
    ["in", "out", "scratch", "shared"].iter().find_map(|role| name.strip_prefix(role)?.parse().ok())
}

impl<'t> Parser<'t> {
    /// Adds the value that a statement defines.
    pub(super) fn define(&mut self, name: &'t str, ty: Type) -> Result<Value> {
        let value = Value::new(self.nest.values.len());
        self.nest.values.push(ty);
        if self.values.insert(name, value).is_some() {
            Err(format!("`{name}` is defined twice"))
        } else {
            Ok(value)
        }
    }

    /// The name of an earlier value, or a constant.
    pub(super) fn value(&mut self) -> Result<Value> {
        if self.line.peek().starts_with('v') {
            return self
                .line
                .take("a value that is defined above", |name| self.values.get(name).copied());
        }
        let typed = parse_type(self.line.peek());
        let ty = typed.unwrap_or(Type::INDEX);
        if typed.is_some() {
            self.line.next();
            self.line.expect("(")?;
        }
        let constant =
            self.line.take(&format!("a value of {ty}"), |text| parse_scalar(ty.dtype, text))?;
        if typed.is_some() {
            self.line.expect(")")?;
        }
        let values = &mut self.nest.values;
        Ok(*self.constants.entry((constant, ty)).or_insert_with(|| {
            values.push(ty);
            Value::new(values.len() - 1)
        }))
    }

    /// Reads `tokens` and then a value.
    pub(super) fn value_after(&mut self, tokens: &str) -> Result<Value> {
        self.line.expect(tokens).and_then(|()| self.value())
    }

    /// `N` values with commas between them.
    pub(super) fn values<const N: usize>(&mut self) -> Result<[Value; N]> {
        let mut all = [self.value()?; N];
        all[1..]
            .iter_mut()
            .try_for_each(|slot| self.value_after(",").map(|value| *slot = value))?;
        Ok(all)
    }

    pub(super) fn var(&mut self) -> Result<Var> {
        let number =
            self.line.take("a variable", |name| name.strip_prefix("var")?.parse::<u16>().ok())?;
        Ok(Var::new(number.into()))
    }

    /// A range such as `var4..=var7`.
    pub(super) fn vars(&mut self) -> Result<Vars> {
        let (first, last) = (self.var()?, self.line.expect("..=").and_then(|()| self.var())?);
        let count =
            last.get().checked_sub(first.get()).and_then(|apart| u16::try_from(apart + 1).ok());
        Ok(Vars::new(first, count.ok_or("the range of variables is empty")?))
    }

    pub(super) fn names_buffer(&self) -> bool {
        buffer_number(self.line.peek()).is_some()
    }

    pub(super) fn buffer(&mut self) -> Result<Buf> {
        let declared =
            |name| buffer_number(name).filter(|&number| number < self.nest.buffers.len());
        self.line.take("a declared buffer", declared).map(Buf::new)
    }

    /// `buffer[offset]`.
    pub(super) fn place(&mut self) -> Result<Access> {
        let (buf, offset) = (self.buffer()?, self.value_after("[")?);
        self.line.expect("]").map(|()| Access { buf, offset, mask: None })
    }

    /// `if mask`, if that is next.
    pub(super) fn mask(&mut self) -> Result<Option<Value>> {
        self.line.eat("if").then(|| self.value()).transpose()
    }

    /// `buffer[offset]`, perhaps with a mask.
    pub(super) fn access(&mut self) -> Result<Access> {
        let at = self.place()?;
        Ok(Access { mask: self.mask()?, ..at })
    }

    /// `buffer[offset; stride]`, perhaps with a second stride.
    pub(super) fn matrix(&mut self) -> Result<(Matrix, Option<Value>)> {
        let (buf, offset, stride) =
            (self.buffer()?, self.value_after("[")?, self.value_after(";")?);
        let second = self.line.eat(",").then(|| self.value()).transpose()?;
        self.line.expect("]").map(|()| (Matrix { buf, offset, stride }, second))
    }

    /// `buffer[offset; lines]`, perhaps `transposed`.
    pub(super) fn swizzled(&mut self) -> Result<Swizzled> {
        let (buf, offset, lines) =
            (self.buffer()?, self.value_after("[")?, self.line.number_after(";")?);
        self.line.expect("]")?;
        Ok(Swizzled { buf, offset, lines, transposed: self.line.eat("transposed") })
    }
}
