//! Parses the lines of a graph, and of the bodies within it.

use std::sync::Arc;

use anyshape_core::{Cond, Dim};
use anyshape_program::Kind;
use rustc_hash::FxHashMap;

use super::defined::Use;
use super::dims::{InScope, symbol_name};
use super::lex::{self, Token, Tokens};
use super::{ParseError, Result};
use crate::{self as graph, Body, Control, Graph, NodeId, Op};

impl Graph {
    /// Reads a model in the text form. Nodes are checked and simplified as by [`Graph::add`], and a
    /// physical operator is read as the logical ones that it stands for.
    pub fn parse(text: &str) -> Result<Graph, ParseError> {
        Self::read(&mut Tokens::of_file(text)?)
    }

    /// Reads the dump of a graph after some passes, and keeps its physical operators.
    pub fn parse_dump(text: &str) -> Result<Graph, ParseError> {
        let mut tokens = Tokens::of_file(text)?;
        tokens.keeps_physical = true;
        Self::read(&mut tokens)
    }

    fn read(tokens: &mut Tokens<'_>) -> Result<Graph, ParseError> {
        let mut graph = Graph::new();
        if tokens.peek().text == "operator" {
            return Err(
                tokens.error(tokens.peek(), "this file defines operators: give it to --ops")
            );
        }
        Block::read(tokens, &mut graph, true)?;
        let end =
            tokens.take("a line of the graph", |t| (t.kind == lex::Kind::End).then_some(t))?;
        if graph.outputs.is_empty() {
            return Err(tokens.error(end, "the graph needs a line such as `output y = %y`"));
        }
        graph.verify().map_err(|error| tokens.error(end, error.to_string()))?;
        Ok(graph)
    }
}

/// The parser's state for a graph, a body or an operator definition.
pub struct Block<'a, 't, 'u> {
    tokens: &'a mut Tokens<'t>,
    graph: &'a mut Graph,
    values: FxHashMap<&'t str, NodeId>,
    /// Whether this is the top-level graph, and not a body.
    outermost: bool,
    /// What an operator's inputs and outputs stand for.
    used: Option<&'a mut Use<'u>>,
}

impl<'a, 't, 'u> Block<'a, 't, 'u> {
    /// Adds the lines of a graph or a body to `graph`.
    fn read(tokens: &'a mut Tokens<'t>, graph: &'a mut Graph, outermost: bool) -> Result<()> {
        // An input may have a size such as `past + seq` before the inputs that give those values.
        for line in tokens.input_lines() {
            let line = tokens.span(line);
            tokens.meanings.declare_axes(graph, &line);
        }
        Self { tokens, graph, values: FxHashMap::default(), outermost, used: None }.lines()
    }

    /// Adds the lines of an operator, the names in whose inputs have their values.
    pub fn operator(
        tokens: &'a mut Tokens<'t>,
        graph: &'a mut Graph,
        used: &'a mut Use<'u>,
    ) -> Result<()> {
        Self { tokens, graph, values: FxHashMap::default(), outermost: true, used: Some(used) }
            .lines()
    }

    /// Reads up to a closing brace or the end of the file.
    fn lines(mut self) -> Result<()> {
        while !matches!(self.tokens.peek().text, "}" | "") {
            let start = self.tokens.peek();
            self.line()?;
            // A model's dump states its own guards, and some of its quotients are never used.
            let divisors = std::mem::take(&mut self.tokens.divisors);
            if self.tokens.in_operator {
                let defined = Cond::all(divisors.iter().map(|divisor| divisor.differs(0)));
                self.build(start, |graph| graph.require(defined))?;
            }
            self.tokens.end_line()?;
        }
        self.origin("")
    }

    fn line(&mut self) -> Result<()> {
        let start = self.tokens.peek();
        if self.tokens.eat("require") {
            let cond = self.tokens.cond(InScope::default())?;
            self.origin("")?;
            return self.build(start, |graph| graph.require(cond));
        }
        if self.tokens.eat("define") {
            let symbol = self.new_size_name()?;
            self.tokens.expect("=")?;
            let size = self.tokens.dim(InScope::default())?;
            self.origin("")?;
            let size = self.build(start, |graph| graph.define_size(&symbol, &size))?;
            self.tokens.meanings.sizes.insert(symbol, size);
            return Ok(());
        }
        if self.tokens.eat("output") {
            let (token, name) = (self.tokens.peek(), self.tokens.name()?);
            self.tokens.expect("=")?;
            let value = self.value(false)?;
            // An ONNX model may list one output twice.
            let is_taken = self.graph.outputs.iter().any(|it| it.0 == name && it.1 != value);
            self.check_port(token, is_taken)?;
            if self.outermost && self.used.is_none() && self.tokens.eat("dropping") {
                let count = self.tokens.dim(InScope::default())?;
                self.graph.dropped_axes.push((self.graph.outputs.len(), count));
            }
            match &mut self.used {
                Some(used) => used.outputs.push(value),
                None => self.graph.output(&name, value),
            }
            return Ok(());
        }
        let is_value = |token: Token<'_>| (token.kind == lex::Kind::Value).then_some(());
        self.tokens.take("`%name`, `define`, `require` or `output`", is_value)?;
        if self.values.contains_key(start.text) {
            return Err(self.tokens.error(start, format!("{start} is defined twice")));
        }
        let id = self.definition(&start.text[1..])?;
        self.tokens.meanings.adopt(self.graph, id);
        self.values.insert(start.text, id);
        Ok(())
    }

    fn check_port(&self, name: Token<'t>, is_taken: bool) -> Result<()> {
        if is_taken && self.outermost && self.used.is_none() {
            return Err(self.tokens.error(name, format!("the name {name} is used twice")));
        }
        Ok(())
    }

    /// A value that was defined earlier: an If or a Loop if `control`, else a tensor.
    fn value(&mut self, control: bool) -> Result<NodeId> {
        let token = self.tokens.take("`%name`", |t| (t.kind == lex::Kind::Value).then_some(t))?;
        let problem = match self.values.get(token.text) {
            Some(&id) if matches!(self.graph[id].op, Op::Control(_)) == control => return Ok(id),
            Some(_) if control => "is not an `if`, a `loop` or a `native`",
            Some(_) => "is not a tensor: read its results with `result`",
            None if self.outermost => "is not defined above",
            None => "is not defined above in this body, which sees only its own inputs",
        };
        Err(self.tokens.error(token, format!("{token} {problem}")))
    }

    /// Reads `@"name"`. Without it, errors name the value, unless that is only a number.
    fn origin(&mut self, value: &str) -> Result<()> {
        let unnamed = if value.bytes().all(|byte| byte.is_ascii_digit()) { "" } else { value };
        let origin = if self.tokens.eat("@") { self.tokens.name()? } else { unnamed.to_owned() };
        if !self.tokens.in_operator {
            self.graph.set_origin(origin);
        }
        Ok(())
    }

    fn build<T>(
        &mut self,
        at: Token<'_>,
        step: impl FnOnce(&mut Graph) -> graph::Result<T>,
    ) -> Result<T> {
        step(self.graph).map_err(|error| self.tokens.error(at, error.message))
    }

    /// Parses the definition of a value: what follows `%name =`.
    fn definition(&mut self, value: &str) -> Result<NodeId> {
        let (typed, type_at) = (self.tokens.eat(":"), self.tokens.peek());
        if typed && self.names_attribute() {
            return self.attribute();
        }
        let has_leading = typed && self.tokens.rest().get(2).is_some_and(|t| t.text == "...");
        let declared = typed.then(|| self.tokens.tensor_type()).transpose()?;
        let leading =
            self.tokens.meanings.leading.as_ref().filter(|_| has_leading).map_or(0, Vec::len);
        self.tokens.expect("=")?;
        let name = self.tokens.take("an operator", |t| (t.kind == lex::Kind::Word).then_some(t))?;
        let mut args = Vec::new();
        while if args.is_empty() {
            self.tokens.peek().kind == lex::Kind::Value
        } else {
            self.tokens.eat(",")
        } {
            args.push(self.value(name.text == "result")?);
        }
        let id = match (name.text, &declared) {
            ("input", Some(ty)) if args.is_empty() => {
                let (token, port) = (self.tokens.peek(), self.tokens.name()?);
                self.check_port(token, self.graph.inputs.iter().any(|it| it.0.name == port))?;
                self.origin("")?;
                let Some(used) = &mut self.used else {
                    return Ok(self.graph.input(&port, ty.clone()));
                };
                let arg = *used.args.split_off_first().expect("the inputs were counted");
                return self.tokens.check_fit(type_at, self.graph, arg, ty, "the operand");
            }
            ("input", _) => {
                return Err(self.tokens.error(name, "an input is `%x: f32[n, 4] = input x`"));
            }
            ("if" | "loop", _) => self.control(name, value, &args)?,
            ("native", _) => self.native(name, value, &args)?,
            ("bind", _) => self.bind(name, value, &args)?,
            ("attribute", _) => {
                let form = "an attribute is `%a: f32[] = attribute a`, within an operator";
                return Err(self.tokens.error(name, form));
            }
            _ => {
                let op = self.tokens.op(self.graph, name, &args, declared.as_ref(), leading)?;
                self.origin(value)?;
                match op {
                    Op::Physical(op) if !self.tokens.keeps_physical => {
                        self.build(name, |graph| {
                            graph.check(op.clone().into(), &args)?;
                            graph.define_physical(&op, &args)
                        })?
                    }
                    op => self.build(name, |graph| add_broadcasting(graph, op, &args))?,
                }
            }
        };
        let (graph, actual) = (&*self.graph, self.graph.ty(id));
        let fits = |shape: &[Dim]| {
            let same = |(a, b): (&Dim, &Dim)| {
                graph.facts.same(a, b) || graph.follows_from_definitions(&a.equals(b))
            };
            shape.len() == actual.shape.len() && shape.iter().zip(&actual.shape).all(same)
        };
        match declared {
            Some(ty) if ty.dtype != actual.dtype || !fits(&ty.shape) => {
                let (ty, actual) = (graph.names().show(&ty), graph.names().show(&actual));
                Err(self.tokens.error(type_at, format!("{name} gives {actual}, not {ty}")))
            }
            _ => Ok(id),
        }
    }

    fn body(&mut self, holds: &Cond) -> Result<Graph> {
        self.tokens.expect("{")?;
        self.tokens.end_line()?;
        let divisors = std::mem::take(&mut self.tokens.divisors);
        let (mut body, around) = (self.graph.body(holds).graph, self.tokens.meanings.clone());
        self.tokens.then("}", |t| t.nested(|t| Block::read(t, &mut body, false)))?;
        (self.tokens.meanings, self.tokens.divisors) = (around, divisors);
        Ok(body)
    }

    fn new_size_name(&mut self) -> Result<String> {
        let unused =
            symbol_name(self.tokens.peek()).filter(|n| !self.tokens.meanings.sizes.contains_key(n));
        self.tokens.take("a new name for a size", |_| unused)
    }

    fn bind(&mut self, name: Token<'_>, value: &str, args: &[NodeId]) -> Result<NodeId> {
        self.tokens.expect("as")?;
        let symbol = self.new_size_name()?;
        self.origin(value)?;
        // An operator's attribute is a size that is known at once.
        let known =
            args.first().and_then(|&x| self.graph.as_dims(x)).filter(|_| self.used.is_some());
        let (size, id) = match (known.as_deref(), args) {
            (Some([size]), &[x]) => (size.clone(), x),
            _ => {
                let sym = self.graph.facts.symbol(&symbol, None);
                (sym.into(), self.build(name, |graph| graph.add(Op::Bind(sym), args))?)
            }
        };
        self.tokens.meanings.sizes.insert(symbol, size);
        Ok(id)
    }

    fn native(&mut self, name: Token<'_>, value: &str, args: &[NodeId]) -> Result<NodeId> {
        let operator = self.tokens.after("operator", Tokens::name)?;
        let signature = self.tokens.after("signature", Tokens::name)?;
        let (attributes, call) = (self.tokens.attributes()?, NodeId::new(self.graph.len()));
        self.origin(value)?;
        self.build(name, |graph| graph.call_native(&operator, &signature, attributes, args))?;
        Ok(call)
    }

    fn names_attribute(&self) -> bool {
        let mut line = self.tokens.rest().iter().take_while(|t| t.kind != lex::Kind::Newline);
        let operator = line.find(|token| token.text == "=").and_then(|_| line.next());
        self.used.is_some() && operator.is_some_and(|token| token.text == "attribute")
    }

    /// The node's attribute as a constant of the declared element type, or else the default.
    fn attribute(&mut self) -> Result<NodeId> {
        let (type_at, dtype) = (self.tokens.peek(), self.tokens.ahead(Tokens::dtype)?);
        let start = self.tokens.next;
        self.tokens.then("=", Tokens::pattern)?;
        let name = self.tokens.after("attribute", Tokens::name)?;
        let default =
            self.tokens.eat("default").then(|| self.tokens.elements(dtype)).transpose()?;
        let given = self.used.as_mut().and_then(|used| used.attributes.remove(&name));
        let role = format!("the attribute `{name}`");
        let tensor = given
            .or(default)
            .ok_or_else(|| self.tokens.error(type_at, format!("{role} is missing")))?;
        let mut id = self.graph.constant(tensor);
        if dtype.is_float() || !self.graph.dtype(id).is_float() {
            id = self.build(type_at, |graph| graph.cast(id, dtype))?;
        }
        let end = std::mem::replace(&mut self.tokens.next, start);
        self.tokens.bind_next(self.graph, id, &role)?;
        let declared = self.tokens.tensor_type()?;
        self.tokens.next = end;
        self.tokens.check_fit(type_at, self.graph, id, &declared, &role)
    }

    fn control(&mut self, name: Token<'_>, value: &str, args: &[NodeId]) -> Result<NodeId> {
        let (kind, bodies) = if name.text == "if" {
            let cond = self.tokens.after("when", |t| t.cond(InScope::default()))?;
            let then = self.body(&cond)?;
            self.tokens.expect("else")?;
            let otherwise = self.body(&!cond.clone())?;
            (Kind::If(cond), vec![then, otherwise])
        } else {
            let carried = self.tokens.after("carrying", Tokens::whole)?;
            (Kind::Loop { carried }, vec![self.body(&Cond::TRUE)?])
        };
        if !self.tokens.eat("->") {
            self.origin(value)?;
            return self.build(name, |graph| add_inferring_results(graph, kind, bodies, args));
        }
        let first = self.graph.facts.symbols().len();
        let line = self.tokens.rest().split(|token| token.kind == lex::Kind::Newline).next();
        let line = line.unwrap_or_default().to_vec();
        self.tokens.meanings.declare_axes(self.graph, &line);
        let results = self.tokens.list(["(", ")"], Tokens::tensor_type)?;
        let binds = first..self.graph.facts.symbols().len();
        self.origin(value)?;
        let op = Op::Control(Arc::new(Control { kind, bodies, results, binds }));
        self.build(name, |graph| graph.add(op, args))
    }
}

/// Adds `op` as it is if its arguments fit, and otherwise with NumPy's broadcasting, where the
/// operator has that.
fn add_broadcasting(graph: &mut Graph, op: Op, args: &[NodeId]) -> graph::Result<NodeId> {
    let shapes: Vec<_> = args.iter().map(|&arg| graph.shape(arg)).collect();
    let same = |a: &[_], b: &[_]| graph.facts.same_shape(a, b);
    match (&op, &shapes[..]) {
        (Op::Map(function), [first, rest @ ..]) if !rest.iter().all(|x| same(first, x)) => {
            graph.map(*function, args)
        }
        (Op::MatMul, [a, b]) => match (&a[..], &b[..]) {
            ([a @ .., _, _], [b @ .., _, _]) if b.is_empty() || same(a, b) => graph.add(op, args),
            _ => graph.matmul(args[0], args[1]),
        },
        _ => graph.add(op, args),
    }
}

fn add_inferring_results(
    graph: &mut Graph,
    kind: Kind,
    mut bodies: Vec<Graph>,
    args: &[NodeId],
) -> graph::Result<NodeId> {
    let (first, before) = (bodies.remove(0), graph.len());
    let too_few = graph.error("this has too few arguments");
    match kind {
        Kind::If(cond) => {
            let (own, rest) = args.split_at_checked(first.inputs.len()).ok_or(too_few)?;
            graph.if_else(cond, Body::reading(first, own), Body::reading(bodies.remove(0), rest))?
        }
        Kind::Loop { carried } => {
            let (own, rest) = args.split_at_checked(carried.saturating_add(2)).ok_or(too_few)?;
            graph.repeat(own[0], own[1], &own[2..], Body::reading(first, rest))?
        }
        Kind::Native(_) => unreachable!("it has no bodies"),
    };
    Ok(NodeId::new(before))
}
