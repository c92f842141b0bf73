//! Matches operands against types with open sizes, and reads the signatures of native operators.

use anyshape_core::{DType, Dim, TensorType};
use anyshape_program::{Attributes, Native};

use super::dims::{is_type_variable, symbol_name};
use super::lex::{Kind, Token, Tokens};
use super::{ParseError, Result};
use crate::{self as graph, Graph, NodeId};

/// A declared type whose size names have no values yet.
pub struct Pattern<'t> {
    dtype: Token<'t>,
    has_leading: bool,
    /// For each axis that `...` does not cover, its size's name, if the size is just a name.
    axes: Vec<Option<String>>,
}

impl<'t> Tokens<'t> {
    pub fn pattern(&mut self) -> Result<Pattern<'t>> {
        let is_type =
            |t: &Token<'_>| DType::from_name(t.text).is_some() || is_type_variable(t.text);
        let dtype = self.take("an element type such as `f32`", |t| Some(t).filter(is_type))?;
        let (has_leading, axes) = self.list_after_ellipsis(|t| {
            let (mut tokens, mut open) = (Vec::new(), 0usize);
            while t.peek().kind != Kind::End && (open > 0 || !matches!(t.peek().text, "," | "]")) {
                open += usize::from(t.peek().text == "(");
                open = open.saturating_sub(usize::from(t.peek().text == ")"));
                tokens.push(t.advance());
            }
            Ok(if let [only] = tokens[..] { symbol_name(only) } else { None })
        })?;
        Ok(Pattern { dtype, has_leading, axes })
    }

    /// Gives each unbound name in `pattern` the size that it has in `actual`. Returns false if the
    /// ranks do not fit.
    pub fn bind(&mut self, pattern: Pattern<'_>, actual: &TensorType) -> bool {
        let spare = actual.shape.len().checked_sub(pattern.axes.len());
        let Some(spare) = spare.filter(|&spare| pattern.has_leading || spare == 0) else {
            return false;
        };
        let (leading, own) = actual.shape.split_at(spare);
        if is_type_variable(pattern.dtype.text) {
            self.meanings.dtypes.entry(pattern.dtype.text.to_owned()).or_insert(actual.dtype);
        }
        if pattern.has_leading {
            self.meanings.leading.get_or_insert_with(|| leading.to_vec());
        }
        for (name, size) in pattern.axes.into_iter().zip(own) {
            name.map(|name| self.meanings.sizes.entry(name).or_insert_with(|| size.clone()));
        }
        true
    }
}

/// Proves or guards that `x` has the type `declared`. Returns false if it never can.
pub fn fits(graph: &mut Graph, x: NodeId, declared: &TensorType) -> bool {
    graph.dtype(x) == declared.dtype && graph.need_shape(x, &declared.shape, "").is_ok()
}

impl<'t> Tokens<'t> {
    /// Types with commas between them, up to an arrow or the end.
    fn types<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut types = Vec::new();
        while if types.is_empty() { self.peek().text != "->" } else { self.eat(",") } {
            types.push(read(self)?);
        }
        Ok(types)
    }

    /// The types of the inputs and of the outputs, once the inputs' names have values. Also gives
    /// the names that only outputs have, each of which becomes a symbol.
    fn signature(&mut self, graph: &mut Graph) -> Result<([Vec<TensorType>; 2], Vec<String>)> {
        let inputs = self.then("->", |t| t.types(Self::tensor_type))?;
        let rest = self.rest().to_vec();
        let sizes = self.meanings.declare_axes(graph, &rest);
        let outputs = self.types(Self::tensor_type)?;
        self.take("`,` or the end", |token| (token.kind == Kind::End).then_some(()))?;
        Ok(([inputs, outputs], sizes))
    }
}

/// Checks that the signature of a native operator can be read, whatever its operands turn out to be.
pub fn check_signature(signature: &str) -> Result<(), ParseError> {
    let (tokens, graph) = (&mut Tokens::new(signature)?, &mut Graph::new());
    for pattern in tokens.ahead(|t| t.types(Tokens::pattern))? {
        let shape: Vec<Dim> = pattern.axes.iter().map(|_| graph.symbol("n").into()).collect();
        tokens.bind(pattern, &TensorType::new(DType::F32, shape));
    }
    tokens.signature(graph).map(drop)
}

impl Graph {
    /// Adds a call to the native operator `name`, whose `signature` must fit `args`.
    pub fn call_native(
        &mut self,
        name: &str,
        signature: &str,
        attributes: Attributes,
        args: &[NodeId],
    ) -> graph::Result<Vec<NodeId>> {
        let blank = self.error("");
        let about = |problem: String| graph::Error {
            message: format!("the signature `{signature}` of `{name}` {problem}"),
            ..blank.clone()
        };
        let unreadable = |error: ParseError| about(format!("cannot be read: {}", error.message));
        let types: Vec<TensorType> = args.iter().map(|&arg| self.ty(arg)).collect();
        let shown: Vec<String> = types.iter().map(|ty| self.names().show(ty).to_string()).collect();
        let unfit = |at: usize| about(format!("does not fit input {at}, which is {}", shown[at]));

        let tokens = &mut Tokens::new(signature).map_err(unreadable)?;
        let patterns = tokens.ahead(|t| t.types(Tokens::pattern)).map_err(unreadable)?;
        if patterns.len() != args.len() {
            return Err(about(format!("has {} inputs, not {}", patterns.len(), args.len())));
        }
        if let Some(at) = patterns.into_iter().zip(&types).position(|(p, ty)| !tokens.bind(p, ty)) {
            return Err(unfit(at));
        }
        let first = self.facts.symbols().len();
        let ([inputs, results], sizes) = tokens.signature(self).map_err(unreadable)?;
        if let Some(at) = args.iter().zip(&inputs).position(|(&x, ty)| !fits(self, x, ty)) {
            return Err(unfit(at));
        }
        for size in results.iter().flat_map(|ty| &ty.shape) {
            self.require(size.ge(0)).map_err(|_| about("gives a negative size".into()))?;
        }
        let native = Native { name: name.into(), signature: signature.into(), attributes, sizes };
        self.control(graph::Kind::Native(native), &[], results, first, args)
    }
}
