//! If and Scan, and the table entry of Loop.

use super::loops::{self, tensors};
use super::prelude::*;
use crate::body::{self, BodyBuilder, Step};
use crate::branch::Outcome;
use crate::error::Problem;
use crate::order;
use crate::scope::Scope;
use crate::value::Value;

pub const OPERATORS: &[Operator] = &[
    values("If", 1, branch).note("The branches may differ in size and in rank."),
    values("Loop", 1, loops::repeat).note(
        "Carried sizes may change, and so may ranks in the first three iterations. A loop whose ranks or \
         axes vary further is unrolled and needs a fixed count. As in ONNX Runtime, the body's condition \
         counts even if the `cond` input is left out.",
    ),
    many("Scan", 8, scan).note("In opset 8, `sequence_lens` is not supported."),
];

fn branch<'m>(g: &mut Graph, n: &Node<'_, 'm>) -> Result<Vec<Value>> {
    let bodies = [n.required("else_branch", Node::graph)?, n.required("then_branch", Node::graph)?];
    let body = |taken: bool| bodies[usize::from(taken)];
    let flag = g.cast(n.input(0)?, DType::Bool)?;
    let cond = g.size_from(flag, "condition")?.differs(0);
    let cond = g.facts().simplify_cond(&cond);
    let import = |g: &mut Graph, scope: Scope<'m>, taken| scope.run_body(g, body(taken), vec![]);
    let outcome = match n.scope.outcome(0).or(cond.as_const()) {
        Some(taken) => Outcome::Only(taken),
        None => {
            n.scope.either(g, &cond, false, &|taken| order::free_names(body(taken)), &import)?
        }
    };
    match outcome {
        Outcome::Joined(values) => Ok(values),
        Outcome::Only(taken) => n.scope.inline(g, body(taken), Vec::new(), None),
        Outcome::Apart => Err(Problem::Fork(0, cond)),
    }
}

fn scan(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let body = n.required("body", Node::graph)?;
    let free = n.scope.values(g, &order::free_names(body))?;
    if n.opset > 8 {
        return scan_one(g, n, n.scope, &free, &n.variadic()?);
    }
    if n.optional(0)?.is_some() {
        unsupported!("`sequence_lens` is not supported");
    }
    // In opset 8 every operand has a leading batch axis.
    let operands: Vec<_> = (1..n.inputs.len().max(2)).map(|i| n.input(i)).collect::<Result<_>>()?;
    let batch = common_length(g, &operands)?;
    body::counted(g, &batch, &[], &|inner, number, _| {
        let free: Result<Vec<_>> =
            free.iter().map(|(name, value)| Ok((*name, inner.capture_value(value)?))).collect();
        let rows = rows(inner, &operands, number)?;
        let scope = n.scope.within(inner, &[])?.in_iteration(number);
        let stacked = scan_one(inner.graph(), n, &scope, &free?, &rows)?;
        Ok(Step { again: None, carried: Vec::new(), stacked })
    })
}

fn scan_one<'m>(
    g: &mut Graph,
    n: &Node<'_, 'm>,
    scope: &Scope<'m>,
    free: &[(&'m str, Value)],
    operands: &[NodeId],
) -> Result<Vec<NodeId>> {
    let (body, scanned) =
        (n.required("body", Node::graph)?, n.required("num_scan_inputs", Node::int)?);
    ensure!((1..=operands.len() as i64).contains(&scanned), "it cannot scan {scanned} inputs");
    let (initial, scanned) = operands.split_at(operands.len() - scanned as usize);
    ensure!(body.output.len() >= initial.len(), "its body has too few outputs");
    let entry = |name, position: usize| n.ints(name).and_then(|all| all.get(position).copied());
    let directions = if n.opset == 8 { "directions" } else { "scan_input_directions" };
    let stacked = body.output.len() - initial.len();
    let lists = [(directions, scanned.len()), ("scan_input_axes", scanned.len())];
    for (name, count) in lists
        .into_iter()
        .chain([("scan_output_directions", stacked), ("scan_output_axes", stacked)])
    {
        let given = n.ints(name).unwrap_or_default();
        ensure!(given.is_empty() || given.len() == count, "`{name}` needs {count} values");
        let is_valid = name.ends_with("axes") || given.iter().all(|it| (0..=1).contains(it));
        ensure!(is_valid, "each of `{name}` must be 0 or 1");
    }
    let mut inputs = Vec::new();
    for (position, &x) in scanned.iter().enumerate() {
        let axis = g.axis(entry("scan_input_axes", position).unwrap_or(0), g.rank(x))?;
        let x = g.move_axis(x, axis, 0)?;
        inputs.push(if entry(directions, position) == Some(1) { g.reverse(x, 0)? } else { x });
    }
    let length = common_length(g, &inputs)?;
    let mut results = body::counted(g, &length, initial, &|inner, number, carried| {
        let scope = scope.within(inner, free)?.in_iteration(number);
        let all = carried.iter().copied().chain(rows(inner, &inputs, number)?).map(Value::Tensor);
        let mut outputs = tensors(&scope.run_body(inner.graph(), body, all.collect())?)?;
        let stacked = outputs.split_off(carried.len());
        Ok(Step { again: None, carried: outputs, stacked })
    })?;
    for (position, x) in results[initial.len()..].iter_mut().enumerate() {
        if entry("scan_output_directions", position) == Some(1) {
            *x = g.reverse(*x, 0)?;
        }
        let axis = g.axis(entry("scan_output_axes", position).unwrap_or(0), g.rank(*x))?;
        *x = g.move_axis(*x, 0, axis)?;
    }
    Ok(results)
}

/// The size of the first axis, on which all must agree.
fn common_length(g: &mut Graph, all: &[NodeId]) -> Result<Dim> {
    let lengths: Option<Vec<Dim>> = all.iter().map(|&x| g.shape(x).into_iter().next()).collect();
    let Some(lengths) = lengths else { invalid!("it cannot scan a scalar") };
    let same = Cond::all(lengths.iter().map(|length| length.equals(&lengths[0])));
    g.need(same, "its inputs differ in length")?;
    Ok(g.facts().simplify(&lengths[0]))
}

/// Within a loop, entry `number` of each of these tensors around it.
pub fn rows(inner: &mut BodyBuilder, all: &[NodeId], number: NodeId) -> Result<Vec<NodeId>> {
    let all = inner.capture_all(all)?;
    all.into_iter().map(|x| Ok(inner.graph().gather(x, 0, number)?)).collect()
}
