//! Parses scalars and the expressions of `compute` and `attention`.

use anyshape_core::scalar::Binary;
use anyshape_core::{Class, DType, Dim, Scalar};

use super::Result;
use super::dims::InScope;
use super::lex::{Kind, Token, Tokens};
use crate::{Elementwise, Expr};

fn scalar(dtype: DType, negative: bool, text: &str) -> Option<Scalar> {
    let text = if negative { format!("-{text}") } else { text.to_owned() };
    let value = match dtype.class() {
        Class::Bool => return text.parse::<bool>().ok().map(Scalar::from),
        Class::Float if dtype == DType::F64 => Scalar::from(text.parse::<f64>().ok()?),
        Class::Float => Scalar::from(text.parse::<f32>().ok()?).cast(dtype),
        Class::Signed | Class::Unsigned => {
            let number = text.parse().ok()?;
            return Some(Scalar::int(dtype, number)).filter(|value| value.to_int() == number);
        }
    };
    // Digits that round to infinity are out of range.
    (value.to_f64().is_finite() || !text.contains(|c: char| c.is_ascii_digit())).then_some(value)
}

impl Tokens<'_> {
    pub fn scalar(&mut self, dtype: DType) -> Result<Scalar> {
        let negative = self.eat("-");
        let Some(value) = scalar(dtype, negative, self.peek().text) else {
            return Err(self.expected(&format!("a value that fits in {dtype}")));
        };
        self.advance();
        Ok(value)
    }

    /// The operation of a reduction, scan or scatter.
    pub fn combiner(&mut self) -> Result<Binary> {
        self.take("an operation such as `add`", |token| Binary::from_name(token.text))
    }

    pub fn expr(&mut self, scope: InScope) -> Result<Expr> {
        self.nested(|t| {
            if t.eat("$") {
                return Ok(Expr::Load(t.whole()?, t.index(scope)?));
            }
            let name =
                t.take("an expression", |token| (token.kind == Kind::Word).then_some(token))?;
            if let Some(function) = Elementwise::from_name(name.text) {
                return Ok(Expr::map(function, t.list(["(", ")"], |t| t.expr(scope))?));
            }
            t.expect("(")?;
            t.then(")", |t| t.special_form(name, scope))
        })
    }

    /// Parses the arguments of a form such as `reduce` or `lookup`, which are not all expressions.
    fn special_form(&mut self, name: Token<'_>, scope: InScope) -> Result<Expr> {
        let first = |t: &mut Self| t.then(",", |t| t.expr(scope));
        Ok(match name.text {
            "dim" => Expr::Dim(self.dim(scope)?),
            "cast" => first(self)?.cast(self.dtype()?),
            "bitcast" => {
                let value = first(self)?;
                Expr::map(Elementwise::Bitcast(self.dtype()?), [value])
            }
            "if" => {
                let cond = self.then(",", |t| t.cond(scope))?;
                Expr::If(cond, [first(self)?, self.expr(scope)?].into())
            }
            "reduce" => {
                let op = self.then(",", Self::combiner)?;
                let (extent, body) = self.with_index(scope)?;
                Expr::Reduce(op, extent, body.into())
            }
            "lookup" | "lookup_wrapped" => {
                let (value, (extent, body)) = (first(self)?.into(), self.with_index(scope)?);
                Expr::Lookup { value, extent, wrap: name.text != "lookup", body: body.into() }
            }
            _ => match DType::from_name(name.text).or(self.meanings.dtypes.get(name.text).copied())
            {
                Some(dtype) => Expr::Const(self.scalar(dtype)?),
                None => return Err(self.error(name, format!("there is no function {name}"))),
            },
        })
    }

    /// Parses `i2 < extent: body`.
    fn with_index(&mut self, scope: InScope) -> Result<(Dim, Expr)> {
        self.expect(&format!("i{}", scope.indices))?;
        self.expect("<")?;
        let extent = self.then(":", |t| t.dim(scope))?;
        Ok((extent, self.expr(InScope { indices: scope.indices + 1, ..scope })?))
    }
}
