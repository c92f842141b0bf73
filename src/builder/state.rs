//! The state behind a [`super::Graph`]: the IR graph, and the branch and loop bodies that are open
//! within it.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyshape_core::dim::Atom;
use anyshape_core::{self as ir, Cond, DType};
use anyshape_graph::{Body, Error, Graph, NodeId, Result, ensure};
use anyshape_runtime::Operators;

use super::{Condition, Dim, Value};

/// Identifies a graph or a body. It is unique in the process, so a value from another graph is
/// always detected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScopeId(u64);

impl ScopeId {
    fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// The builder's state. It dereferences to the innermost open body, where new nodes go.
pub struct State {
    root: Graph,
    bodies: Vec<Body>,
    /// The id of the root graph, and then that of each open body.
    scopes: Vec<ScopeId>,
    /// The number of the iteration in each open loop.
    pub iterations: Vec<(ScopeId, NodeId)>,
    /// The sizes that inputs named.
    pub names: HashMap<String, ir::Dim>,
    /// The type that a float function gives for integer operands.
    pub float: DType,
    /// Whether this builds a custom operator within a model. New nodes then take that operator's
    /// node as their origin.
    pub is_operator: bool,
    /// The native operators that have been called.
    pub natives: Operators,
    /// The line of source that a binding for another language is tracing, in place of Rust's own.
    pub place: Option<String>,
    /// The first error.
    pub failure: Option<String>,
}

impl Deref for State {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.at_depth(self.bodies.len())
    }
}

impl DerefMut for State {
    fn deref_mut(&mut self) -> &mut Graph {
        self.bodies.last_mut().map_or(&mut self.root, |body| &mut body.graph)
    }
}

impl State {
    pub fn new(root: Graph) -> Self {
        Self {
            root,
            bodies: Vec::new(),
            scopes: vec![ScopeId::fresh()],
            iterations: Vec::new(),
            names: HashMap::new(),
            float: DType::F32,
            is_operator: false,
            natives: Operators::new(),
            place: None,
            failure: None,
        }
    }

    /// Takes the IR graph out of the state. Values that outlive this call are no longer valid.
    pub fn take_graph(&mut self) -> Graph {
        std::mem::replace(self, Self::new(Graph::new())).root
    }

    pub fn scope(&self) -> ScopeId {
        self.scopes[self.bodies.len()]
    }

    pub fn takes_inputs(&self) -> bool {
        self.bodies.is_empty() && !self.is_operator
    }

    /// The line of the user's source that is being built.
    pub fn line(&self, caller: &Location<'_>) -> String {
        self.place.clone().unwrap_or_else(|| format!("{}:{}", caller.file(), caller.line()))
    }

    /// Makes a line of the user's source the origin of new nodes.
    pub fn locate(&mut self, caller: &Location<'_>) {
        if !self.is_operator {
            let line = self.line(caller);
            self.set_origin(line);
        }
    }

    /// Keeps `error` unless there was one before.
    pub fn fail(&mut self, caller: &Location<'_>, error: &Error) {
        if self.failure.is_none() {
            self.failure = Some(format!("{}: {}", self.line(caller), error.message));
        }
    }

    /// Opens a body in which `cond` holds.
    pub fn open(&mut self, cond: &Cond) {
        self.bodies.push(self.body(cond));
        self.scopes.push(ScopeId::fresh());
    }

    pub fn close(&mut self) -> Body {
        let scope = self.scopes.pop();
        self.iterations.pop_if(|(own, _)| Some(*own) == scope);
        self.bodies.pop().expect("a body is open")
    }

    fn at_depth(&self, depth: usize) -> &Graph {
        depth.checked_sub(1).map_or(&self.root, |body| &self.bodies[body].graph)
    }

    fn depth(&self, scope: ScopeId) -> Result<usize> {
        self.scopes.iter().position(|&open| open == scope).ok_or_else(|| {
            self.error("the operands are of different graphs, or one has left its branch or loop")
        })
    }

    /// The graph or body that `value` was made in, and its node there.
    pub fn home(&self, value: &Value) -> Result<(&Graph, NodeId)> {
        let graph = self.at_depth(self.depth(value.scope)?);
        Ok((graph, value.node.ok_or_else(|| self.error("an operand has failed"))?))
    }

    /// `value` as the innermost body sees it.
    pub fn node(&mut self, value: &Value) -> Result<NodeId> {
        let (_, node) = self.home(value)?;
        self.capture(value.scope, node)
    }

    pub fn nodes(&mut self, values: &[Value]) -> Result<Vec<NodeId>> {
        values.iter().map(|value| self.node(value)).collect()
    }

    /// Passes a node of `scope` into each body within it.
    pub fn capture(&mut self, scope: ScopeId, mut node: NodeId) -> Result<NodeId> {
        for depth in self.depth(scope)?..self.bodies.len() {
            let (outer, inner) = self.bodies.split_at_mut(depth);
            node = inner[0].capture(outer.last().map_or(&self.root, |body| &body.graph), node)?;
        }
        Ok(node)
    }

    /// Wraps an IR dim as the builder's public [`Dim`].
    pub fn public(&self, dim: ir::Dim) -> Dim {
        Dim::of_scope(self.scope(), dim)
    }

    /// Whether all the symbols of `dim` are those of this graph and its open bodies.
    pub fn sees(&self, dim: &Dim) -> bool {
        dim.scopes.iter().all(|scope| self.scopes.contains(scope))
    }

    /// `dim`, which may mention the indices of a `compute`.
    pub fn index(&mut self, dim: &Dim) -> Result<ir::Dim> {
        dim.scopes.iter().try_for_each(|&scope| self.depth(scope).map(drop))?;
        ensure!(self, !dim.inner.is_undefined(), "a size overflows or divides by zero");
        let mut divisors = Vec::new();
        dim.inner.visit(&mut |atom| match atom {
            Atom::Div(_, divisor) if !atom.has_indices() => divisors.push(divisor.differs(0)),
            _ => {}
        });
        self.need(Cond::all(divisors), "a size is divided by zero").map(|()| dim.inner.clone())
    }

    pub fn size(&mut self, dim: &Dim) -> Result<ir::Dim> {
        let size = self.index(dim)?;
        ensure!(self, !size.has_indices(), "an index of a `compute` can only be used in an `Expr`");
        Ok(self.facts().simplify(&size))
    }

    pub fn condition(&mut self, condition: &Condition) -> Result<Cond> {
        self.size(&condition.as_dim()).map(|_| self.facts().simplify_cond(&condition.inner))
    }

    pub fn named(&self, name: &str) -> Result<ir::Dim> {
        let unknown = || self.error(format!("no input has a size called `{name}`"));
        self.names.get(name).cloned().ok_or_else(unknown)
    }

    /// The axis of `x` that `axis` counts from either end.
    pub fn axis_of(&self, x: NodeId, axis: isize) -> Result<usize> {
        self.axis(axis as i64, self.rank(x))
    }

    /// `x`, converted to the default float unless it holds floats.
    pub fn floats(&mut self, x: NodeId) -> Result<NodeId> {
        let float = if self.dtype(x).is_float() { self.dtype(x) } else { self.float };
        self.cast(x, float)
    }
}
