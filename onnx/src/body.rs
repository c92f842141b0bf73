//! Builds the bodies of If and Loop nodes, which capture values from the enclosing graph.

use std::cell::Cell;

use anyshape_core::{Cond, Dim};
use anyshape_graph::{Body, Carried, Graph, NodeId};

use crate::error::{Problem, Result, ensure};
use crate::trace;
use crate::value::{Form, Value, flattened};

/// A body under construction, with the graph that encloses it.
pub struct BodyBuilder<'g> {
    outer: &'g Graph,
    body: Body,
    /// Pairs of a captured node in the body and its source in the enclosing graph.
    sources: Vec<(NodeId, NodeId)>,
}

impl<'g> BodyBuilder<'g> {
    /// An empty body in which `cond` holds.
    pub fn new(outer: &'g Graph, cond: &Cond) -> Self {
        Self { outer, body: outer.body(cond), sources: Vec::new() }
    }

    pub fn graph(&mut self) -> &mut Graph {
        &mut self.body.graph
    }

    /// The body's copy of a node of the enclosing graph. Capture every value before anything in the
    /// body binds a symbol.
    pub fn capture(&mut self, x: NodeId) -> Result<NodeId> {
        let copy = self.body.capture(self.outer, x)?;
        self.sources.push((copy, x));
        Ok(copy)
    }

    pub fn capture_all(&mut self, all: &[NodeId]) -> Result<Vec<NodeId>> {
        all.iter().map(|&x| self.capture(x)).collect()
    }

    pub fn capture_value(&mut self, value: &Value) -> Result<Value> {
        let copies = self.capture_all(&value.tensors())?;
        Ok(value.form(self.outer, usize::MAX).value(&mut copies.into_iter()))
    }

    /// Translates a problem within the body so that it refers to the enclosing graph's nodes.
    pub fn outward(&self, problem: Problem) -> Problem {
        let Problem::NeedsValue { value, node } = problem else { return problem };
        let graph = &self.body.graph;
        let input = trace::deciding_input(graph, value).map(|position| graph.inputs()[position].1);
        match self.sources.iter().find(|&&(copy, _)| Some(copy) == input) {
            Some(&(_, value)) => Problem::NeedsValue { value, node },
            None => Problem::Varies(format!("node `{node}` has a rank or axes that vary")),
        }
    }

    pub fn finish(mut self, outputs: &[NodeId]) -> Body {
        outputs.iter().for_each(|&x| self.body.graph.output("", x));
        self.body
    }
}

/// The results of one loop iteration.
pub struct Step<T = NodeId> {
    /// A bool scalar that says whether the loop continues. `None` means that it does.
    pub again: Option<NodeId>,
    pub carried: Vec<T>,
    /// Values to stack along a new first axis.
    pub stacked: Vec<NodeId>,
}

/// Builds an iteration from its number and the carried values. It may be called more than once.
pub type Iteration<'a, T = NodeId> = &'a dyn Fn(&mut BodyBuilder, NodeId, &[T]) -> Result<Step<T>>;

/// Adds a loop of at most `count` iterations. Returns the last carried values and then the stacked
/// outputs.
pub fn counted(
    g: &mut Graph,
    count: &Dim,
    initial: &[NodeId],
    iteration: Iteration,
) -> Result<Vec<NodeId>> {
    let (limit, start) = (g.dim(count)?, g.scalar(true.into()));
    repeat(g, limit, start, initial, iteration)
}

/// A loop of at most `limit` iterations, that runs only if `start` is true.
pub fn repeat(
    g: &mut Graph,
    limit: NodeId,
    start: NodeId,
    initial: &[NodeId],
    iteration: Iteration,
) -> Result<Vec<NodeId>> {
    let mut types = Carried::new(g, initial);
    loop {
        let mut inner = BodyBuilder::new(g, &Cond::TRUE);
        let (number, carried) = types.declare(inner.graph());
        let step = iteration(&mut inner, number, &carried).map_err(|p| inner.outward(p))?;
        let body = inner.graph();
        ensure!(step.carried.len() == carried.len(), "its body has too few outputs");
        for (&before, &after) in carried.iter().zip(&step.carried) {
            ensure!(body.dtype(before) == body.dtype(after), "a carried value changes its type");
            if body.rank(before) != body.rank(after) {
                return Err(Problem::Varies("a carried value changes its rank".into()));
            }
        }
        if types.settle(body, &step.carried) {
            let again = step.again.unwrap_or_else(|| body.scalar(true.into()));
            let again = body.only(again)?;
            let body = inner.finish(&[&[again], &step.carried[..], &step.stacked].concat());
            return Ok(g.repeat_accumulating(limit, start, initial, body)?);
        }
    }
}

/// As [`repeat`], for carried values of any kind. Each starts in its own form, which is widened until
/// an iteration keeps it.
pub fn repeat_values(
    g: &mut Graph,
    [limit, start]: [NodeId; 2],
    initial: &[Value],
    iteration: Iteration<Value>,
) -> Result<Vec<Value>> {
    let mut forms: Vec<Form> = initial.iter().map(|it| it.form(g, usize::MAX)).collect();
    loop {
        let (first, wider) = (flattened(g, initial, &forms)?, Cell::new(None));
        let values = |tensors: &mut dyn Iterator<Item = NodeId>| {
            Vec::from_iter(forms.iter().map(|form| form.value(&mut &mut *tensors)))
        };
        let results = repeat(g, limit, start, &first, &|inner, number, carried| {
            let Step { again, carried, stacked } =
                iteration(inner, number, &values(&mut carried.iter().copied()))?;
            let body = inner.graph();
            let join =
                |(form, next): (&Form, &Value)| form.join(&next.form(body, body.inherited()));
            let joined: Option<Vec<Form>> = forms.iter().zip(&carried).map(join).collect();
            if joined.as_ref() != Some(&forms) {
                wider.set(joined);
                return Err(Problem::Varies("a carried value changes its type or rank".into()));
            }
            Ok(Step { again, carried: flattened(body, &carried, &forms)?, stacked })
        });
        let Some(wider) = wider.take() else {
            let mut results = results?.into_iter();
            return Ok([values(&mut results), results.map(Value::Tensor).collect()].concat());
        };
        forms = wider;
    }
}
