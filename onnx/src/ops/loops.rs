//! Loop. It becomes a loop of the graph if it can, and else its iterations are copied into the graph.

use super::prelude::*;
use crate::body::{self, BodyBuilder, Step};
use crate::error::Problem;
use crate::ports::Declared;
use crate::value::Value;
use crate::{order, proto};

/// The most iterations that are copied into a graph.
const MAX_UNROLLED: i64 = 1024;

/// The most iterations that are peeled off a loop until its ranks stay the same.
const MAX_PEELED: i64 = 3;

pub fn tensors(values: &[Value]) -> Result<Vec<NodeId>> {
    let tensor = |value: &Value| match value {
        Value::Tensor(x) => Ok(*x),
        _ => unsupported!(
            "its conditions, scan outputs and Scan's states must be tensors of numbers"
        ),
    };
    values.iter().map(tensor).collect()
}

/// A Loop from some iteration on.
#[derive(Clone)]
struct Remainder<'n, 's, 'm> {
    n: &'n Node<'s, 'm>,
    body: &'m proto::Graph,
    /// The node's most iterations.
    limit: NodeId,
    /// How many iterations have been copied into the graph.
    done: i64,
    /// Whether the last of those asked for another.
    running: NodeId,
    carried: Vec<Value>,
    /// For each scan output, its parts so far.
    stacks: Vec<Vec<NodeId>>,
}

pub fn repeat(g: &mut Graph, n: &Node) -> Result<Vec<Value>> {
    let body = n.required("body", Node::graph)?;
    let carried = n.inputs.get(2..).unwrap_or_default().to_vec();
    ensure!(body.output.len() > carried.len(), "its body has too few outputs");
    let limit = n.optional(0)?.unwrap_or_else(|| g.scalar(i64::MAX.into()));
    let start = n.optional(1)?.unwrap_or_else(|| g.scalar(true.into()));
    let (limit, running) = (g.only(limit)?, g.only(start)?);
    let (limit, stacks) = (g.cast(limit, DType::I64)?, body.output.len() - 1 - carried.len());
    let has_sequence = carried.iter().any(|value| matches!(value, Value::Sequence(_)));
    let mut rest =
        Remainder { n, body, limit, done: 0, running, carried, stacks: vec![Vec::new(); stacks] };
    // Unrolling keeps a sequence's length and its items' sizes known.
    if has_sequence && let Some(results) = rest.clone().unrolled(g)? {
        return Ok(results);
    }
    loop {
        let reason = match rest.looped(g) {
            Err(Problem::Varies(reason)) => reason,
            results => return rest.finish(g, results?),
        };
        if let Some(results) = rest.clone().unrolled(g)? {
            return Ok(results);
        } else if rest.done == MAX_PEELED {
            unsupported!("{reason}, and it has no fixed count of 1 to {MAX_UNROLLED}");
        }
        let runs = match n.scope.outcome(rest.done as usize) {
            Some(runs) => runs,
            None => {
                let runs = g.eval(t(rest.running) & t(limit).gt(rest.done as f64))?;
                let runs = g.size_from(runs, "runs")?.differs(0);
                n.scope.decide(g, rest.done as usize, &runs)?
            }
        };
        if !runs {
            return rest.stopped(g);
        }
        rest.peel(g)?;
    }
}

impl Remainder<'_, '_, '_> {
    /// The body's inputs. Some exporters declare the first two as vectors of one element.
    fn inputs(&self, g: &mut Graph, number: NodeId, carried: &[Value]) -> Result<Vec<Value>> {
        let running = g.scalar(true.into());
        let shaped = |(input, x): (&proto::ValueInfo, NodeId)| {
            let rank = Declared::of(input).shape.map_or(0, |shape| shape.len());
            Ok(Value::Tensor(g.reshape(x, &vec![Dim::ONE; rank])?))
        };
        let counters = self.body.input.iter().zip([number, running]).map(shaped);
        counters.chain(carried.iter().cloned().map(Ok)).collect()
    }

    /// The body's outputs by their roles.
    fn step(&self, mut outputs: Vec<Value>) -> Result<Step<Value>> {
        let stacked = tensors(&outputs.split_off(1 + self.carried.len()))?;
        let carried = outputs.split_off(1);
        Ok(Step { again: tensors(&outputs)?.pop(), carried, stacked })
    }

    /// Adds the remaining iterations as one loop, and gives its results.
    fn looped(&self, g: &mut Graph) -> Result<Vec<Value>> {
        let free = self.n.scope.values(g, &order::free_names(self.body))?;
        let shifted =
            |g: &mut Graph, x, by: i64| if by == 0 { Ok(x) } else { g.eval(t(x) + by as f64) };
        let iteration = |inner: &mut BodyBuilder, number, carried: &[Value]| {
            let scope = self.n.scope.within(inner, &free)?;
            let number = shifted(inner.graph(), number, self.done)?;
            let inputs = self.inputs(inner.graph(), number, carried)?;
            self.step(scope.in_iteration(number).run_body(inner.graph(), self.body, inputs)?)
        };
        let limit = shifted(g, self.limit, -self.done)?;
        body::repeat_values(g, [limit, self.running], &self.carried, &iteration)
    }

    /// Copies the next iteration into the graph.
    fn peel(&mut self, g: &mut Graph) -> Result<()> {
        let number = g.scalar(self.done.into());
        let inputs = self.inputs(g, number, &self.carried)?;
        let step = self.step(self.n.scope.inline(g, self.body, inputs, Some(self.done))?)?;
        for (stack, x) in self.stacks.iter_mut().zip(step.stacked) {
            stack.push(g.unsqueeze(x, &[0])?);
        }
        self.running = g.only(step.again.unwrap_or(self.running))?;
        (self.done, self.carried) = (self.done + 1, step.carried);
        Ok(())
    }

    /// Copies each remaining iteration into the graph, if it is known how many there are.
    fn unrolled(mut self, g: &mut Graph) -> Result<Option<Vec<Value>>> {
        let Some(limit) = g.as_fill(self.limit).map(Scalar::to_int) else { return Ok(None) };
        // A loop that ends by its condition has the largest limit.
        if (i128::from(MAX_UNROLLED) + 1..i32::MAX.into()).contains(&limit) {
            return Ok(None);
        }
        while i128::from(self.done) < limit {
            match g.as_fill(self.running).map(Scalar::is_true) {
                Some(false) => break,
                Some(true) if self.done < MAX_UNROLLED => self.peel(g)?,
                _ => return Ok(None),
            }
        }
        self.stopped(g).map(Some)
    }

    /// The node's results if no further iteration runs.
    fn stopped(mut self, g: &mut Graph) -> Result<Vec<Value>> {
        let declared = self.body.output[1 + self.carried.len()..].iter().map(Declared::of);
        for (stack, output) in self.stacks.iter_mut().zip(declared).filter(|_| self.done == 0) {
            // As in ONNX Runtime, a stack of nothing has the declared shape, with 0 for an open size.
            let sizes =
                output.shape.iter().flatten().map(|it| it.parse::<i64>().unwrap_or(0).into());
            let zero = Scalar::int(output.dtype.unwrap_or(DType::F32), 0);
            stack.push(g.fill(zero, &Vec::from_iter([Dim::ZERO].into_iter().chain(sizes)))?);
        }
        self.finish(g, self.carried.clone())
    }

    /// The node's results, from the last carried values and any further stacks.
    fn finish(&self, g: &mut Graph, mut results: Vec<Value>) -> Result<Vec<Value>> {
        let mut last = tensors(&results.split_off(self.carried.len()))?.into_iter();
        // A body may take an optional and give a plain value, which is then the type of the result.
        for (result, output) in results.iter_mut().zip(&self.body.output[1..]) {
            let is_plain = output.ty.as_ref().is_some_and(|ty| ty.optional.is_none());
            if is_plain && matches!(result, Value::Optional { .. }) {
                *result = super::sequence::element(g, result)?;
            }
        }
        for stack in &self.stacks {
            let parts = Vec::from_iter(stack.iter().copied().chain(last.next()));
            results.push(Value::Tensor(g.concat(&parts, 0)?));
        }
        Ok(results)
    }
}
