//! Reads the lines of a graph, and of the bodies within it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::dims::{InScope, declare_axes};
use super::lex::{self, Token, Tokens};
use super::{ParseError, Result};
use crate::Cond;
use crate::graph::{self, Body, Control, Graph, Kind, NodeId, Op, TensorType};

impl Graph {
    /// Reads the text form. Nodes are checked and simplified as by [`Graph::add`].
    pub fn parse(text: &str) -> Result<Graph, ParseError> {
        let tokens = &mut Tokens::new(text.trim_start_matches('\u{feff}'))?;
        tokens.skip_blank_lines();
        tokens.take("`anyshape 1`", |token| (token.text == "anyshape").then_some(()))?;
        if !tokens.eat("1") {
            return Err(tokens.expected("version 1, the only one that this anyshape reads"));
        }
        tokens.end_line()?;
        let graph = Block::read(tokens, Graph::new(), true)?;
        let end =
            tokens.take("a line of the graph", |t| (t.kind == lex::Kind::End).then_some(t))?;
        if graph.outputs.is_empty() {
            return Err(tokens.error(end, "the graph needs a line such as `output y = %y`"));
        }
        graph.verify().map_err(|error| tokens.error(end, error.to_string()))?;
        Ok(graph)
    }
}

/// A graph or a body, while it is read.
struct Block<'a, 't> {
    tokens: &'a mut Tokens<'t>,
    graph: Graph,
    values: FxHashMap<&'t str, NodeId>,
    /// Whether callers tell its inputs and outputs apart by name.
    outermost: bool,
}

impl<'a, 't> Block<'a, 't> {
    /// Adds lines to `graph`, up to a closing brace or the end of the file.
    fn read(tokens: &'a mut Tokens<'t>, graph: Graph, outermost: bool) -> Result<Graph> {
        let mut block = Self { tokens, graph, values: FxHashMap::default(), outermost };
        block.declare_input_sizes();
        while !matches!(block.tokens.peek().text, "}" | "") {
            block.line()?;
            block.tokens.end_line()?;
        }
        block.graph.set_origin("");
        Ok(block.graph)
    }

    /// An input may have a size such as `past + seq` before the inputs that give those values.
    fn declare_input_sizes(&mut self) {
        let mut depth = 0;
        for line in self.tokens.rest().split(|token| token.kind == lex::Kind::Newline) {
            let input =
                line.windows(2).position(|two| two[0].text == "=" && two[1].text == "input");
            if let Some(end) = input.filter(|_| depth == 0) {
                declare_axes(&mut self.graph, &line[..end]);
            }
            for token in line {
                depth += i64::from(token.text == "{") - i64::from(token.text == "}");
                if depth < 0 {
                    return;
                }
            }
        }
    }

    fn line(&mut self) -> Result<()> {
        let start = self.tokens.peek();
        if self.tokens.eat("require") {
            let cond = self.tokens.cond(InScope::of(&self.graph))?;
            self.origin("")?;
            return self.build(start, |graph| graph.require(cond));
        }
        if self.tokens.eat("output") {
            let name =
                self.port_name(|graph, name| graph.outputs.iter().any(|(n, _)| n == name))?;
            self.tokens.expect("=")?;
            let value = self.value(false)?;
            self.graph.output(&name, value);
            return Ok(());
        }
        let is_value = |token: Token<'_>| (token.kind == lex::Kind::Value).then_some(());
        self.tokens.take("`%name`, `require` or `output`", is_value)?;
        if self.values.contains_key(start.text) {
            return Err(self.tokens.error(start, format!("{start} is defined twice")));
        }
        let id = self.definition(&start.text[1..])?;
        self.values.insert(start.text, id);
        Ok(())
    }

    fn port_name(&mut self, taken: impl Fn(&Graph, &str) -> bool) -> Result<String> {
        let (token, name) = (self.tokens.peek(), self.tokens.name()?);
        if self.outermost && taken(&self.graph, &name) {
            return Err(self.tokens.error(token, format!("the name {token} is used twice")));
        }
        Ok(name)
    }

    /// A value that was defined earlier: an If or a Loop if `control`, else a tensor.
    fn value(&mut self, control: bool) -> Result<NodeId> {
        let token = self.tokens.take("`%name`", |t| (t.kind == lex::Kind::Value).then_some(t))?;
        let problem = match self.values.get(token.text) {
            Some(&id) if matches!(self.graph[id].op, Op::Control(_)) == control => return Ok(id),
            Some(_) if control => "is not an `if` or a `loop`",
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
        self.graph.set_origin(origin);
        Ok(())
    }

    fn build<T>(
        &mut self,
        at: Token<'_>,
        step: impl FnOnce(&mut Graph) -> graph::Result<T>,
    ) -> Result<T> {
        step(&mut self.graph).map_err(|error| self.tokens.error(at, error.message))
    }

    /// What follows the name of a value.
    fn definition(&mut self, value: &str) -> Result<NodeId> {
        let (typed, type_at) = (self.tokens.eat(":"), self.tokens.peek());
        let declared = typed.then(|| self.tokens.tensor_type(&self.graph)).transpose()?;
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
                let port =
                    self.port_name(|g, name| g.inputs.iter().any(|(p, _)| p.name == name))?;
                self.origin("")?;
                return Ok(self.graph.input(&port, ty.clone()));
            }
            ("input", _) => {
                return Err(self.tokens.error(name, "an input is `%x: f32[n, 4] = input x`"));
            }
            ("if" | "loop", _) => self.control(name, value, &args)?,
            _ => {
                let op = self.tokens.op(&mut self.graph, name, &args, declared.as_ref())?;
                self.origin(value)?;
                self.build(name, |graph| add_broadcasting(graph, op, &args))?
            }
        };
        let (graph, actual) = (&self.graph, self.graph.ty(id));
        match declared {
            Some(ty)
                if ty.dtype != actual.dtype
                    || !graph.facts.same_shape(&ty.shape, &actual.shape) =>
            {
                let (ty, actual) = (graph.names().show(&ty), graph.names().show(&actual));
                Err(self.tokens.error(type_at, format!("{name} gives {actual}, not {ty}")))
            }
            _ => Ok(id),
        }
    }

    fn body(&mut self, holds: &Cond) -> Result<Graph> {
        self.tokens.expect("{")?;
        self.tokens.end_line()?;
        let empty = self.graph.body(holds).graph;
        self.tokens.then("}", |tokens| tokens.nested(|tokens| Block::read(tokens, empty, false)))
    }

    fn control(&mut self, name: Token<'_>, value: &str, args: &[NodeId]) -> Result<NodeId> {
        let (kind, bodies) = if name.text == "if" {
            let cond = self.tokens.after("when", |t| t.cond(InScope::of(&self.graph)))?;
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
        declare_axes(&mut self.graph, line.unwrap_or_default());
        let results: Vec<TensorType> =
            self.tokens.list(["(", ")"], |t| t.tensor_type(&self.graph))?;
        let binds = first..self.graph.facts.symbols().len();
        self.origin(value)?;
        let op = Op::Control(Arc::new(Control { kind, bodies, results, binds }));
        self.build(name, |graph| graph.add(op, args))
    }
}

/// Adds `op` as it is if its arguments fit, and else by NumPy's rules where it has them.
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
    };
    Ok(NodeId::new(before))
}
