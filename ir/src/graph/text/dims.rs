//! Reads dims, conditions and types.

use super::Result;
use super::lex::{Kind, Token, Tokens};
use crate::dim::Names;
use crate::graph::{Graph, TensorType};
use crate::{Cond, DType, Dim, Index, Sym};

/// Products of sums grow fast. No dim of a real model has this many atoms.
const MAX_ATOMS: usize = 4096;

/// The variables that a dim may mention.
#[derive(Clone, Copy)]
pub struct InScope<'g> {
    pub graph: &'g Graph,
    /// How many of `i0`, `i1`... exist.
    pub indices: usize,
}

impl<'g> InScope<'g> {
    pub fn of(graph: &'g Graph) -> Self {
        Self { graph, indices: 0 }
    }
}

/// The name, if the token can stand for a symbol.
pub fn symbol_name(token: Token<'_>) -> Option<String> {
    token.name().filter(|name| token.kind == Kind::Quoted || Names::is_plain(name))
}

pub fn find_symbol(graph: &Graph, name: &str) -> Option<Sym> {
    graph.facts.symbols().iter().position(|symbol| *symbol.name == *name).map(Sym::new)
}

/// Declares each new name that is a whole axis of a type among `tokens`.
pub fn declare_axes(graph: &mut Graph, tokens: &[Token<'_>]) {
    let mut open = Vec::new();
    for window in tokens.windows(3) {
        let [before, token, after] = [0, 1, 2].map(|at| window[at]);
        match before.text {
            "(" | "[" => open.push(before.text),
            ")" | "]" => drop(open.pop()),
            _ => {}
        }
        if open.last() == Some(&"[")
            && matches!((before.text, after.text), ("[" | ",", "," | "]"))
            && let Some(name) = symbol_name(token)
            && find_symbol(graph, &name).is_none()
        {
            graph.symbol(&name);
        }
    }
}

impl Tokens<'_> {
    pub fn dtype(&mut self) -> Result<DType> {
        self.take("an element type such as `f32`", |token| DType::from_name(token.text))
    }

    pub fn tensor_type(&mut self, graph: &Graph) -> Result<TensorType> {
        let (start, dtype, shape) = (self.peek(), self.dtype()?, self.dims(InScope::of(graph))?);
        if shape.iter().any(|size| size.as_const().is_some_and(|size| size < 0)) {
            return Err(self.error(start, "a size cannot be negative"));
        }
        let ty = TensorType::new(dtype, shape);
        self.defined(start, ty.count()).map(|_| ty)
    }

    pub fn dims(&mut self, scope: InScope<'_>) -> Result<Vec<Dim>> {
        self.list(["[", "]"], |t| t.dim(scope))
    }

    fn defined(&self, start: Token<'_>, dim: Dim) -> Result<Dim> {
        if dim.is_undefined() || dim.size() > MAX_ATOMS {
            return Err(self.error(start, "this overflows or divides by zero"));
        }
        Ok(dim)
    }

    pub fn dim(&mut self, scope: InScope<'_>) -> Result<Dim> {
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

    fn term(&mut self, scope: InScope<'_>) -> Result<Dim> {
        let (start, first) = (self.peek(), self.factor(scope)?);
        self.term_after(start, first, scope)
    }

    fn term_after(
        &mut self,
        start: Token<'_>,
        mut product: Dim,
        scope: InScope<'_>,
    ) -> Result<Dim> {
        while self.eat("*") {
            let factor = self.factor(scope)?;
            product = self.defined(start, product * factor)?;
        }
        if !self.eat("/") {
            return Ok(product);
        }
        // Each division wraps what came before it, so it counts as a level.
        let quotient = product.floor_div(self.factor(scope)?);
        self.nested(|t| t.term_after(start, t.defined(start, quotient)?, scope))
    }

    fn factor(&mut self, scope: InScope<'_>) -> Result<Dim> {
        let (start, dim) = (self.peek(), self.nested(|t| t.primary(scope))?);
        self.defined(start, dim)
    }

    fn primary(&mut self, scope: InScope<'_>) -> Result<Dim> {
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

    fn call(&mut self, scope: InScope<'_>) -> Result<Dim> {
        let known = |token: Token<'_>| ["min", "max", "mod", "select"].contains(&token.text);
        let name = self.take("`min`, `max`, `mod` or `select`", |t| known(t).then_some(t.text))?;
        self.expect("(")?;
        let cond = (name == "select").then(|| self.then(",", |t| t.cond(scope))).transpose()?;
        let (a, b) = (self.then(",", |t| t.dim(scope))?, self.then(")", |t| t.dim(scope))?);
        Ok(match (cond, name) {
            (Some(cond), _) => Dim::select(cond, a, b),
            (_, "min") => a.min(b),
            (_, "max") => a.max(b),
            _ => a.modulo(b),
        })
    }

    /// What `read` finds, which `mark` must follow.
    pub fn then<T>(&mut self, mark: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let found = read(self)?;
        self.expect(mark).map(|()| found)
    }

    fn variable(&mut self, scope: InScope<'_>) -> Result<Dim> {
        let token = self.peek();
        let found = match token.text.strip_prefix('i').and_then(|n| n.parse::<u32>().ok()) {
            Some(n) => {
                self.advance();
                ((n as usize) < scope.indices).then(|| Index::new(n as usize).into())
            }
            None => find_symbol(scope.graph, &self.take("a size", symbol_name)?).map(Dim::from),
        };
        found.ok_or_else(|| self.error(token, format!("{token} is not a size or index here")))
    }

    pub fn cond(&mut self, scope: InScope<'_>) -> Result<Cond> {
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

    fn relation(&mut self, scope: InScope<'_>) -> Result<Cond> {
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
