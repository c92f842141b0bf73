//! Parses dims, conditions and types.

use anyshape_core::dim::Names;
use anyshape_core::limits::DIM_ATOMS;
use anyshape_core::{Cond, DType, Dim, Index, Sym, TensorType};
use rustc_hash::FxHashMap;

use super::Result;
use super::lex::{Kind, Token, Tokens};
use crate::{Graph, NodeId, Scope};

/// The indices that a dim may mention.
#[derive(Clone, Copy, Default)]
pub struct InScope {
    /// The number of leading, unnamed indices that `...` stands for.
    pub leading: usize,
    /// How many of `i0`, `i1`... exist.
    pub indices: usize,
}

/// The values of the names that appear in types.
#[derive(Clone, Default)]
pub struct Meanings {
    pub sizes: FxHashMap<String, Dim>,
    pub dtypes: FxHashMap<String, DType>,
    /// The sizes that `...` stands for.
    pub leading: Option<Vec<Dim>>,
}

pub fn is_type_variable(text: &str) -> bool {
    matches!(text.as_bytes(), [b'A'..=b'Z'])
}

/// The name, if the token can stand for a symbol.
pub fn symbol_name(token: Token<'_>) -> Option<String> {
    token.name().filter(|name| token.kind == Kind::Quoted || Names::is_plain(name))
}

impl Meanings {
    /// Declares each new name that is a whole axis of a type among `tokens`, and gives those names.
    pub fn declare_axes(&mut self, graph: &mut Graph, tokens: &[Token<'_>]) -> Vec<String> {
        let (mut open, mut new) = (Vec::new(), Vec::new());
        for window in tokens.windows(3) {
            let [before, token, after] = [0, 1, 2].map(|at| window[at]);
            match before.text {
                "(" | "[" => open.push(before.text),
                ")" | "]" => drop(open.pop()),
                _ => {}
            }
            if open.last() == Some(&"[")
                && matches!((before.text, after.text), ("[" | ",", "," | "]"))
                && let Some(name) = symbol_name(token).filter(|name| !self.sizes.contains_key(name))
            {
                self.sizes.insert(name.clone(), graph.symbol(&name).into());
                new.push(name);
            }
        }
        new
    }

    /// Makes the symbols that `node` binds available under their own names.
    pub fn adopt(&mut self, graph: &Graph, node: NodeId) {
        for sym in graph[node].op.binds() {
            let name = graph.facts.symbols()[sym].name.to_string();
            self.sizes.entry(name).or_insert(Sym::new(sym).into());
        }
    }
}

impl Tokens<'_> {
    pub fn dtype(&mut self) -> Result<DType> {
        let variable = self.meanings.dtypes.get(self.peek().text).copied();
        self.take("an element type such as `f32`", |t| DType::from_name(t.text).or(variable))
    }

    pub fn tensor_type(&mut self) -> Result<TensorType> {
        let (start, dtype) = (self.peek(), self.dtype()?);
        let (has_leading, mut shape) = self.list_after_ellipsis(|t| t.dim(InScope::default()))?;
        if has_leading {
            let unknown = || self.error(start, "`...` needs an operator's input that has it");
            shape.splice(..0, self.meanings.leading.clone().ok_or_else(unknown)?);
        }
        if shape.iter().any(|size| size.as_const().is_some_and(|size| size < 0)) {
            return Err(self.error(start, "a size cannot be negative"));
        }
        let ty = TensorType::new(dtype, shape);
        // The element count may exceed the limit on terms even if no single size does.
        if ty.count().is_undefined() {
            return Err(self.error(start, "this overflows or divides by zero"));
        }
        Ok(ty)
    }

    /// The index of a load.
    pub fn index(&mut self, scope: InScope) -> Result<Vec<Dim>> {
        let (has_leading, named) = self.list_after_ellipsis(|t| t.dim(scope))?;
        Ok([Scope::index(scope.leading * usize::from(has_leading)), named].concat())
    }

    pub fn dims(&mut self, scope: InScope) -> Result<Vec<Dim>> {
        self.list(["[", "]"], |t| t.dim(scope))
    }

    fn defined(&self, start: Token<'_>, dim: Dim) -> Result<Dim> {
        if dim.is_undefined() {
            return Err(self.error(start, "this overflows or divides by zero"));
        } else if dim.size() > DIM_ATOMS {
            return Err(self.error(start, format!("this has more than {DIM_ATOMS} parts")));
        }
        Ok(dim)
    }

    pub fn dim(&mut self, scope: InScope) -> Result<Dim> {
        let (start, mut sum) = (self.peek(), self.term(scope)?);
        // A minus is left to be the sign of the next factor only for `i64::MIN`.
        while matches!(self.peek().text, "+" | "-") {
            let subtracts = !self.eat("+") && !self.at_least_integer() && self.eat("-");
            let term = self.term(scope)?;
            sum = self.defined(start, if subtracts { sum - term } else { sum + term })?;
        }
        Ok(sum)
    }

    fn at_least_integer(&self) -> bool {
        let least = |digits: &Token<'_>| digits.text.parse() == Ok(i64::MIN.unsigned_abs());
        self.peek().text == "-" && self.rest().get(1).is_some_and(least)
    }

    fn term(&mut self, scope: InScope) -> Result<Dim> {
        let (start, first) = (self.peek(), self.factor(scope)?);
        self.term_after(start, first, scope)
    }

    fn term_after(&mut self, start: Token<'_>, mut product: Dim, scope: InScope) -> Result<Dim> {
        while self.eat("*") {
            let factor = self.factor(scope)?;
            product = self.defined(start, product * factor)?;
        }
        if !self.eat("/") {
            return Ok(product);
        }
        // Each division wraps what came before it, so it counts as a level.
        let divisor = self.factor(scope)?;
        let quotient = product.floor_div(self.dividing(&product, divisor));
        self.nested(|t| t.term_after(start, t.defined(start, quotient)?, scope))
    }

    fn dividing(&mut self, dividend: &Dim, divisor: Dim) -> Dim {
        if !dividend.has_indices() && !divisor.has_indices() {
            self.divisors.push(divisor.clone());
        }
        divisor
    }

    fn factor(&mut self, scope: InScope) -> Result<Dim> {
        let (start, dim) = (self.peek(), self.nested(|t| t.primary(scope))?);
        self.defined(start, dim)
    }

    fn primary(&mut self, scope: InScope) -> Result<Dim> {
        if self.at_least_integer() {
            self.advance();
            return self.take("a number", |_| Some(i64::MIN.into()));
        }
        if self.eat("-") {
            return Ok(-self.factor(scope)?);
        }
        if self.eat("(") {
            let inner = self.dim(scope)?;
            return self.expect(")").map(|()| inner);
        }
        match self.rest() {
            [token, ..] if token.kind == Kind::Number => {
                let number = |token: Token<'_>| token.text.parse::<i64>().ok().map(Dim::from);
                self.take("a whole number that fits in 64 bits", number)
            }
            [token, open, ..] if token.kind == Kind::Word && open.text == "(" => self.call(scope),
            _ => self.variable(scope),
        }
    }

    fn call(&mut self, scope: InScope) -> Result<Dim> {
        let known = |token: Token<'_>| ["min", "max", "mod", "select"].contains(&token.text);
        let name = self.take("`min`, `max`, `mod` or `select`", |t| known(t).then_some(t.text))?;
        self.expect("(")?;
        let cond = (name == "select").then(|| self.then(",", |t| t.cond(scope))).transpose()?;
        let (a, b) = (self.then(",", |t| t.dim(scope))?, self.then(")", |t| t.dim(scope))?);
        Ok(match (cond, name) {
            (Some(cond), _) => Dim::select(cond, a, b),
            (_, "min") => a.min(b),
            (_, "max") => a.max(b),
            _ => a.modulo(self.dividing(&a, b)),
        })
    }

    /// Parses with `read`, and then expects the punctuation `mark`.
    pub fn then<T>(&mut self, mark: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let found = read(self)?;
        self.expect(mark).map(|()| found)
    }

    fn variable(&mut self, scope: InScope) -> Result<Dim> {
        let token = self.peek();
        let found = match token.text.strip_prefix('i').and_then(|n| n.parse::<u32>().ok()) {
            Some(n) => {
                self.advance();
                ((n as usize) < scope.indices)
                    .then(|| Index::new(scope.leading + n as usize).into())
            }
            None => {
                let name = self.take("a size", symbol_name)?;
                self.meanings.sizes.get(&name).cloned()
            }
        };
        found.ok_or_else(|| self.error(token, format!("{token} is not a size or index here")))
    }

    pub fn cond(&mut self, scope: InScope) -> Result<Cond> {
        let any = self.joined("or", |t| t.joined("and", |t| t.relation(scope)).map(Cond::all));
        any.map(Cond::any)
    }

    fn joined(
        &mut self,
        word: &str,
        part: impl Fn(&mut Self) -> Result<Cond>,
    ) -> Result<Vec<Cond>> {
        let mut parts = vec![part(self)?];
        while self.eat(word) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn relation(&mut self, scope: InScope) -> Result<Cond> {
        if self.eat("{") {
            return self.then("}", |t| t.nested(|t| t.cond(scope)));
        }
        if matches!(self.peek().text, "true" | "false") {
            return Ok((self.advance().text == "true").into());
        }
        let (start, left) = (self.peek(), self.dim(scope)?);
        let relate = self.take("a comparison such as `<=`", |token| {
            let relate: fn(&Dim, Dim) -> Cond = match token.text {
                "==" => Dim::equals,
                "!=" => Dim::differs,
                "<" => Dim::lt,
                "<=" => Dim::le,
                ">" => Dim::gt,
                ">=" => Dim::ge,
                _ => return None,
            };
            Some(relate)
        })?;
        let right = self.dim(scope)?;
        self.defined(start, &left - &right).map(|_| relate(&left, right))
    }
}
