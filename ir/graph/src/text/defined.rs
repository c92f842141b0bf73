//! User-defined operators in a `.any` file. Each use parses the definition again, inlining it into
//! the model's graph.

use std::sync::Arc;

use anyshape_core::TensorType;
use anyshape_program::Attributes;

use super::lex::{Kind, Token, Tokens};
use super::parse::Block;
use super::signature::fits;
use super::{ParseError, Result};
use crate::{Graph, NodeId};

/// One `operator` of a file.
#[derive(Clone, Debug)]
pub struct Defined {
    /// The operator's ONNX domain and name.
    pub name: String,
    text: Arc<str>,
    /// The position of the definition's first token in the file.
    start: usize,
}

/// A use of a defined operator, while the definition is parsed for it.
pub struct Use<'a> {
    /// The operands that no `input` line has taken yet.
    pub args: &'a [NodeId],
    /// The attributes that no `attribute` line has taken yet.
    pub attributes: Attributes,
    pub outputs: Vec<NodeId>,
}

impl Defined {
    /// Finds the operators in a file. Their lines are only checked when they are used.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, ParseError> {
        let text: Arc<str> = text.into();
        let (tokens, mut all) = (&mut Tokens::of_file(&text)?, Vec::new());
        while all.is_empty() || tokens.peek().kind != Kind::End {
            let name = tokens.after("operator", Tokens::name)?;
            tokens.expect("{")?;
            tokens.end_line()?;
            all.push(Self { name, text: text.clone(), start: tokens.next });
            let mut open = 1;
            while open > 0 {
                let token = tokens.take("`}`", |t| (t.kind != Kind::End).then_some(t.text))?;
                open += i64::from(token == "{") - i64::from(token == "}");
            }
            tokens.end_line()?;
        }
        Ok(all)
    }

    /// Adds the operator's nodes for one use, and gives its outputs.
    pub fn add_to(
        &self,
        graph: &mut Graph,
        args: &[NodeId],
        attributes: &Attributes,
    ) -> Result<Vec<NodeId>, ParseError> {
        let tokens = &mut Tokens::of_file(&self.text)?;
        (tokens.next, tokens.in_operator) = (self.start, true);
        let (first, lines) = (tokens.peek(), tokens.input_lines());
        if lines.len() != args.len() {
            return Err(
                tokens.error(first, format!("it has {} inputs, not {}", lines.len(), args.len()))
            );
        }
        for (line, &arg) in lines.into_iter().zip(args) {
            tokens.next = line.start + 1;
            tokens.expect(":")?;
            tokens.bind_next(graph, arg, "the operand")?;
        }
        tokens.next = self.start;
        let mut used = Use { args, attributes: attributes.clone(), outputs: Vec::new() };
        Block::operator(tokens, graph, &mut used)?;
        match used.attributes.keys().next() {
            Some(name) => Err(tokens.error(first, format!("it has no attribute `{name}`"))),
            None => Ok(used.outputs),
        }
    }
}

impl Tokens<'_> {
    /// Matches the type that comes next against that of `x`, without consuming its tokens.
    pub fn bind_next(&mut self, graph: &Graph, x: NodeId, role: &str) -> Result<()> {
        let pattern = self.ahead(Self::pattern)?;
        match self.bind(pattern, &graph.ty(x)) {
            true => Ok(()),
            false => Err(self.unfit(self.peek(), graph, x, role)),
        }
    }

    /// Proves or guards that `x` has the type that was declared `at` a token.
    pub fn check_fit(
        &self,
        at: Token<'_>,
        graph: &mut Graph,
        x: NodeId,
        declared: &TensorType,
        role: &str,
    ) -> Result<NodeId> {
        if fits(graph, x, declared) { Ok(x) } else { Err(self.unfit(at, graph, x, role)) }
    }

    fn unfit(&self, at: Token<'_>, graph: &Graph, x: NodeId, role: &str) -> ParseError {
        self.error(
            at,
            format!("{role} is {}, which does not fit this type", graph.names().show(&graph.ty(x))),
        )
    }
}
