//! Imports both arms of a branch whose condition depends on dims.
//!
//! The branches of an If may give values of different ranks, as PyTorch's `squeeze(dim)` does.
//! No node can follow both, so all that comes after such an If is imported once for each branch.
//! Mostly only one of the two is valid, and then the condition becomes a guard.

use anyshape_core::Cond;
use anyshape_graph::{Body, Graph};

use crate::body::BodyBuilder;
use crate::error::{Error, Problem, Result};
use crate::value::{Form, Value, flattened};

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

/// Imports `arm` with `true` where `cond` holds, and with `false` elsewhere. If the arms give the
/// model's outputs (`are_outputs`), those may differ in rank.
pub fn either<'m>(
    g: &mut Graph,
    cond: &Cond,
    are_outputs: bool,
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
            Ok(values) => built.push((inner.finish(&[]), values)),
            Err(Problem::Complete(Error::Node { node, .. })) => {
                g.set_origin(node);
                g.require(!holds)?;
                g.set_origin(origin);
                return Ok(Outcome::Only(!taken));
            }
            Err(problem) => return Err(inner.outward(problem)),
        }
    }
    let (mut then, values) = built.swap_remove(1);
    let (mut otherwise, others) = built.swap_remove(0);
    let form = |body: &Body, value: &Value| value.form(&body.graph, body.graph.inherited());
    let any_rank =
        are_outputs && values.iter().chain(&others).all(|it| matches!(it, Value::Tensor(_)));
    let join = |(a, b)| {
        if any_rank { Some(form(&then, a)) } else { form(&then, a).join(&form(&otherwise, b)) }
    };
    let forms: Option<Vec<Form>> = values.iter().zip(&others).map(join).collect();
    let Some(forms) = forms.filter(|_| values.len() == others.len()) else {
        return Ok(Outcome::Apart);
    };
    for (Body { graph, .. }, values) in [(&mut then, values), (&mut otherwise, others)] {
        flattened(graph, &values, &forms)?.into_iter().for_each(|x| graph.output("", x));
    }
    let results = match any_rank {
        true => g.if_else_as_outputs(cond.clone(), then, otherwise)?,
        false => Some(g.if_else(cond.clone(), then, otherwise)?),
    };
    let Some(mut results) = results.map(Vec::into_iter) else { return Ok(Outcome::Apart) };
    Ok(Outcome::Joined(forms.iter().map(|form| form.value(&mut results)).collect()))
}
