//! Parses the kernel language, a small subset of Python.

use super::{Error, Result};

/// Keeps the parser and the lowering within a small stack.
const MAX_DEPTH: usize = 64;

/// A longer mark comes before any that is its prefix.
const MARKS: [&str; 37] = [
    "//=", "<<=", ">>=", "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+=", "-=", "*=", "/=",
    "%=", "&=", "|=", "^=", "+", "-", "*", "/", "%", "&", "|", "^", "~", "<", ">", "=", "(", ")",
    "[", "]", ",", ":",
];

/// The infix operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 9] = [
    &["or"],
    &["and"],
    &["<", "<=", ">", ">=", "==", "!="],
    &["|"],
    &["^"],
    &["&"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "//", "%"],
];
const COMPARISONS: usize = 2;

const KEYWORDS: [&str; 14] = [
    "and", "def", "elif", "else", "for", "if", "in", "not", "or", "pass", "while", "return",
    "break", "continue",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Expr<'s> {
    Int(i64),
    Float(f64),
    Name(&'s str),
    Tuple(Vec<Self>),
    Prefix(&'s str, Box<Self>),
    Infix(&'s str, Box<[Self; 2]>),
    /// The condition, and then the two values.
    Choice(Box<[Self; 3]>),
    Attribute(Box<Self>, &'s str),
    /// A function, its positional arguments, and its keyword arguments. A method gets its object first.
    Call(&'s str, Vec<Self>, Vec<(&'s str, Self)>),
    Subscript(Box<Self>, Vec<Self>),
    /// `start:stop`, within a subscript.
    Slice(Box<[Self; 2]>),
}

#[derive(Debug)]
pub struct Statement<'s> {
    pub line: usize,
    pub kind: Kind<'s>,
}

#[derive(Debug)]
pub enum Kind<'s> {
    /// A target and its value.
    Assign(Expr<'s>, Expr<'s>),
    Evaluate(Expr<'s>),
    For(Expr<'s>, Expr<'s>, Vec<Statement<'s>>),
    If(Expr<'s>, Vec<Statement<'s>>, Vec<Statement<'s>>),
}

#[derive(Debug)]
pub struct Function<'s> {
    pub name: &'s str,
    pub line: usize,
    pub parameters: Vec<&'s str>,
    pub body: Vec<Statement<'s>>,
}

/// A logical line, which goes on while a bracket is open.
struct Line<'s> {
    number: usize,
    indent: usize,
    tokens: Vec<&'s str>,
}

fn token_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let end = |more: &dyn Fn(usize) -> bool| {
        (0..bytes.len()).find(|&at| !more(at)).unwrap_or(bytes.len())
    };
    let in_word = |at: usize| bytes[at].is_ascii_alphanumeric() || bytes[at] == b'_';
    let in_exponent =
        |at: usize| at > 0 && matches!(bytes[at - 1..=at], [b'e' | b'E', b'+' | b'-']);
    match bytes {
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
            Some(end(&|at| in_word(at) || bytes[at] == b'.' || in_exponent(at)))
        }
        [b'.', ..] => Some(1),
        _ if in_word(0) => Some(end(&in_word)),
        _ => MARKS.iter().find(|mark| text.starts_with(**mark)).map(|mark| mark.len()),
    }
}

fn lines(source: &str) -> Result<Vec<Line<'_>>> {
    let (mut lines, mut open) = (Vec::<Line<'_>>::new(), 0usize);
    for (number, text) in (1..).zip(source.lines()) {
        let code = text.split('#').next().unwrap_or_default().trim_end();
        let mut rest = code.trim_start();
        if open == 0 && !rest.is_empty() {
            lines.push(Line { number, indent: code.len() - rest.len(), tokens: Vec::new() });
        }
        while let Some((first, line)) = rest.chars().next().zip(lines.last_mut()) {
            let length = token_length(rest)
                .ok_or_else(|| Error::at(number, format!("unexpected {first:?}")))?;
            open = (open + usize::from("([".contains(first)))
                .saturating_sub(usize::from(")]".contains(first)));
            line.tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    Ok(lines)
}

/// The functions in `source`.
pub fn parse(source: &str) -> Result<Vec<Function<'_>>> {
    let mut parser = Parser { lines: lines(source)?, line: 0, next: 0, depth: 0 };
    let mut functions = Vec::new();
    while functions.is_empty() || parser.line < parser.lines.len() {
        let (line, indent) = parser.place();
        parser.expect("def")?;
        let name = parser.name()?;
        parser.expect("(")?;
        let parameters = parser.list(")", Parser::name)?;
        functions.push(Function { name, line, parameters, body: parser.block(indent)? });
    }
    Ok(functions)
}

struct Parser<'s> {
    lines: Vec<Line<'s>>,
    line: usize,
    /// The position of the next token in its line.
    next: usize,
    depth: usize,
}

impl<'s> Parser<'s> {
    /// The number and the indentation of the current line.
    fn place(&self) -> (usize, usize) {
        self.lines.get(self.line).or(self.lines.last()).map_or((1, 0), |it| (it.number, it.indent))
    }

    /// The token so many ahead, which is empty at the end of the line.
    fn peek(&self, ahead: usize) -> &'s str {
        self.lines.get(self.line).and_then(|it| it.tokens.get(self.next + ahead)).unwrap_or(&"")
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek(0) == token;
        self.next += usize::from(found);
        found
    }

    fn expected<T>(&self, wanted: &str) -> Result<T> {
        let found = match self.peek(0) {
            "" => "the end of the line".into(),
            token => format!("`{token}`"),
        };
        Err(Error::at(self.place().0, format!("expected {wanted}, found {found}")))
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.expected(&format!("`{token}`")) }
    }

    fn end_line(&mut self) -> Result<()> {
        if !self.peek(0).is_empty() {
            return self.expected("the end of the line");
        }
        (self.line, self.next) = (self.line + 1, 0);
        Ok(())
    }

    fn name(&mut self) -> Result<&'s str> {
        let token = self.peek(0);
        if !token.starts_with(|first: char| first.is_alphabetic() || first == '_')
            || KEYWORDS.contains(&token)
        {
            return self.expected("a name");
        }
        self.next += 1;
        Ok(token)
    }

    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && self.peek(0) != close {
                return self.expected(&format!("`,` or `{close}`"));
            }
        }
        Ok(items)
    }

    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        let too_deep =
            || Error::at(self.place().0, format!("this is nested over {MAX_DEPTH} deep"));
        if self.depth > MAX_DEPTH { Err(too_deep()) } else { Ok(()) }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.deepen()?;
        read(self).inspect(|_| self.depth = depth)
    }

    /// The colon, and the lines after it that are indented further than `outer`.
    fn block(&mut self, outer: usize) -> Result<Vec<Statement<'s>>> {
        self.expect(":")?;
        self.end_line()?;
        let (mut body, indent) = (Vec::new(), self.place().1);
        if self.line == self.lines.len() || indent <= outer {
            return self.expected("an indented block");
        }
        while self.line < self.lines.len() && self.place().1 > outer {
            let (line, own) = self.place();
            if own != indent {
                return Err(Error::at(line, "this is not indented like the line before it"));
            } else if self.eat("pass") {
                self.end_line()?;
            } else {
                body.push(Statement { line, kind: self.nested(|it| it.statement(indent))? });
            }
        }
        Ok(body)
    }

    fn statement(&mut self, indent: usize) -> Result<Kind<'s>> {
        if self.eat("for") {
            let targets = self.tuple(Self::postfix)?;
            self.expect("in")?;
            return Ok(Kind::For(targets, self.tuple(Self::expression)?, self.block(indent)?));
        } else if self.eat("if") {
            return self.branches(indent);
        } else if KEYWORDS.contains(&self.peek(0)) {
            return self.expected("an assignment, `for`, `if` or a call");
        }
        let target = self.tuple(Self::expression)?;
        let kind = match self.peek(0).strip_suffix('=') {
            None => Kind::Evaluate(target),
            Some(op) => {
                self.next += 1;
                let value = self.tuple(Self::expression)?;
                let value = if op.is_empty() {
                    value
                } else {
                    Expr::Infix(op, [target.clone(), value].into())
                };
                Kind::Assign(target, value)
            }
        };
        self.end_line().map(|()| kind)
    }

    fn branches(&mut self, indent: usize) -> Result<Kind<'s>> {
        let (condition, then) = (self.expression()?, self.block(indent)?);
        let (line, own) = self.place();
        let otherwise = if own == indent && self.eat("elif") {
            vec![Statement { line, kind: self.nested(|it| it.branches(indent))? }]
        } else if own == indent && self.eat("else") {
            self.block(indent)?
        } else {
            Vec::new()
        };
        Ok(Kind::If(condition, then, otherwise))
    }

    /// One item, or several with commas between them.
    fn tuple(&mut self, item: fn(&mut Self) -> Result<Expr<'s>>) -> Result<Expr<'s>> {
        let first = item(self)?;
        if self.peek(0) != "," {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(",") && !["", ")", "=", "in", ":"].contains(&self.peek(0)) {
            items.push(item(self)?);
        }
        Ok(Expr::Tuple(items))
    }

    fn expression(&mut self) -> Result<Expr<'s>> {
        self.nested(|it| {
            let then = it.infix(0)?;
            if !it.eat("if") {
                return Ok(then);
            }
            let condition = it.infix(0)?;
            it.expect("else")?;
            Ok(Expr::Choice([condition, then, it.expression()?].into()))
        })
    }

    /// An expression whose operators are of this level or tighter.
    fn infix(&mut self, least: usize) -> Result<Expr<'s>> {
        let mut left = match least <= COMPARISONS && self.eat("not") {
            true => Expr::Prefix("not", self.nested(|it| it.infix(COMPARISONS))?.into()),
            false => self.prefix()?,
        };
        let mut compared = None;
        while let Some(level) = (least..LEVELS.len()).find(|&it| LEVELS[it].contains(&self.peek(0)))
        {
            let op = self.peek(0);
            self.next += 1;
            self.deepen()?;
            let right = self.nested(|it| it.infix(level + 1))?;
            let last =
                std::mem::replace(&mut compared, (level == COMPARISONS).then(|| right.clone()));
            // `a < b < c` is `a < b and b < c`.
            left = match last.filter(|_| level == COMPARISONS) {
                Some(last) => {
                    Expr::Infix("and", [left, Expr::Infix(op, [last, right].into())].into())
                }
                None => Expr::Infix(op, [left, right].into()),
            };
        }
        Ok(left)
    }

    fn prefix(&mut self) -> Result<Expr<'s>> {
        let op = self.peek(0);
        if self.eat("-") || self.eat("~") {
            return Ok(Expr::Prefix(op, self.nested(Self::prefix)?.into()));
        }
        let base = self.postfix()?;
        Ok(if self.eat("**") {
            Expr::Infix("**", [base, self.nested(Self::prefix)?].into())
        } else {
            base
        })
    }

    fn postfix(&mut self) -> Result<Expr<'s>> {
        let mut value = self.atom()?;
        loop {
            value = if self.eat("[") {
                Expr::Subscript(value.into(), self.list("]", Self::index)?)
            } else if self.eat(".") {
                let name = self.name()?;
                if self.eat("(") {
                    self.call(name, vec![value])?
                } else {
                    Expr::Attribute(value.into(), name)
                }
            } else {
                return Ok(value);
            };
            self.deepen()?;
        }
    }

    fn index(&mut self) -> Result<Expr<'s>> {
        let start = self.expression()?;
        Ok(if self.eat(":") { Expr::Slice([start, self.expression()?].into()) } else { start })
    }

    fn call(&mut self, name: &'s str, mut args: Vec<Expr<'s>>) -> Result<Expr<'s>> {
        let mut keywords = Vec::new();
        self.list(")", |it| {
            if it.peek(1) != "=" {
                return it.expression().map(|arg| args.push(arg));
            }
            let keyword = it.name()?;
            it.next += 1;
            it.expression().map(|arg| keywords.push((keyword, arg)))
        })?;
        Ok(Expr::Call(name, args, keywords))
    }

    fn atom(&mut self) -> Result<Expr<'s>> {
        if self.eat("(") {
            let inner = if self.peek(0) == ")" {
                Expr::Tuple(Vec::new())
            } else {
                self.tuple(Self::expression)?
            };
            return self.expect(")").map(|()| inner);
        }
        let token = self.peek(0).replace('_', "");
        if self.peek(0).starts_with(|first: char| first.is_ascii_digit() || first == '.') {
            let number = match token.contains(['.', 'e', 'E']) {
                true => token.parse().map(Expr::Float).ok(),
                false => token.parse().map(Expr::Int).ok(),
            };
            let number =
                number.map_or_else(|| self.expected("a decimal number that fits 64 bits"), Ok);
            self.next += 1;
            return number;
        }
        let name = self.name().or_else(|_| self.expected("a value"))?;
        if self.eat("(") { self.call(name, Vec::new()) } else { Ok(Expr::Name(name)) }
    }
}
