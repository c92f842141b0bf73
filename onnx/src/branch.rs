//! Imports both arms of a branch whose condition depends on dims.
//!
//! The branches of an If may give values of different ranks, as PyTorch's `squeeze(dim)` does.
//! No node can follow both, so all that comes after such an If is imported once for each branch.
//! Mostly only one of the two is valid, and then the condition becomes a guard.

use anyshape_core::Cond;
use anyshape_graph::{Body, Graph, NodeId};

use crate::body::BodyBuilder;
use crate::error::{Error, Problem, Result};
use crate::value::Value;

/// The result of importing both arms.
pub enum Outcome {
    /// Both arms are in the graph, and these are the results of their If.
    Joined(Vec<Value>),
    /// Only this arm is valid, and a guard now requires it. The caller must still import it.
    Only(bool),
    /// The arms' results differ in type or rank, so no If can join them.
    Apart,
}

/// The named values that an arm reads from the enclosing graph.
type Free<'m> = Vec<(&'m str, Value)>;

/// Imports one arm into a body, given its free values and whether it is the `then` arm.
type Arm<'a, 'm> = &'a dyn Fn(&mut BodyBuilder, &Free<'m>, bool) -> Result<Vec<Value>>;

/// Imports `arm` with `true` where `cond` holds, and with `false` elsewhere.
pub fn either<'m>(
    g: &mut Graph,
    cond: &Cond,
    reads: &dyn Fn(&mut Graph, bool) -> Result<Free<'m>>,
    arm: Arm<'_, 'm>,
) -> Result<Outcome> {
    let origin = g.origin().clone();
    let mut built = Vec::new();
    // An exporter's `else` arm is the one that is invalid if either is, so trying it first saves an
    // import.
    for taken in [false, true] {
        let holds = if taken { cond.clone() } else { !cond.clone() };
        let free = reads(g, taken)?;
        let mut inner = BodyBuilder::new(g, &holds);
        match arm(&mut inner, &free, taken) {
            Ok(values) => built.push((inner.finish(&tensors(&values)), values)),
            Err(Problem::Complete(Error::Node { node, .. })) => {
                g.set_origin(node);
                g.require(!holds)?;
                g.set_origin(origin);
                return Ok(Outcome::Only(!taken));
            }
            Err(problem) => return Err(inner.outward(problem)),
        }
    }
    let (then, values) = built.swap_remove(1);
    let (otherwise, others) = built.swap_remove(0);
    let forms = |body: &Body, values: &[Value]| {
        let form = |x: NodeId| (body.graph.dtype(x), body.graph.rank(x));
        let of = |value: &Value| (std::mem::discriminant(value), value.tensors().len());
        let tensors: Vec<_> = tensors(values).into_iter().map(form).collect();
        (values.iter().map(of).collect::<Vec<_>>(), tensors)
    };
    if forms(&then, &values) != forms(&otherwise, &others) {
        return Ok(Outcome::Apart);
    }
    let mut results = g.if_else(cond.clone(), then, otherwise)?.into_iter();
    let like = |value: Value| match value {
        Value::Tensor(_) => results.next().map_or(Value::Absent, Value::Tensor),
        Value::Sequence(items) => Value::Sequence(results.by_ref().take(items.len()).collect()),
        Value::Absent => Value::Absent,
    };
    Ok(Outcome::Joined(values.into_iter().map(like).collect()))
}

fn tensors(values: &[Value]) -> Vec<NodeId> {
    values.iter().flat_map(Value::tensors).copied().collect()
}
