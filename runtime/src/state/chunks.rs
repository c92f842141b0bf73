//! Cuts a long prompt into calls of a few tokens each, and joins their outputs.

use std::ops::Range;

use anyshape_core::{Dim, Tensor};
use anyshape_program::run::RunError;

use super::schema::Schema;
use crate::program::Program;
use crate::strided;

impl Schema {
    /// The new tokens in each row of the inputs `free`.
    pub fn tokens_in(&self, free: &[Tensor]) -> usize {
        let shapes =
            self.free.iter().zip(free).map(|(input, tensor)| {
                (&self.bindings.types[input.position].shape, tensor.shape())
            });
        let mut sizes = shapes.flat_map(|(declared, actual)| declared.iter().zip(actual));
        sizes.find(|(size, _)| Some(*size) == self.tokens.as_ref()).map_or(1, |(_, &tokens)| tokens)
    }

    /// The inputs for the tokens within `range` of `free`, once the state has those before. `None` if the inputs
    /// cannot be cut: a branch decides how the state is kept, or an input has a size that is not understood.
    pub fn chunk(&self, free: &[Tensor], range: Range<usize>) -> Option<Vec<Tensor>> {
        let (tokens, mut inputs) = (self.tokens_in(free), Vec::new());
        self.bindings.families.iter().try_for_each(|family| family.length.as_ref().map(drop))?;
        for (input, tensor) in self.free.iter().zip(free) {
            let (declared, mut part) = (&self.bindings.types[input.position].shape, tensor.clone());
            for (axis, size) in declared
                .iter()
                .enumerate()
                .filter(|(axis, size)| size.as_const().is_none() && input.rows != Some(*axis))
            {
                let own = *tensor.shape().get(axis)?;
                let range = if Some(size) == self.tokens.as_ref() && own == tokens {
                    range.clone()
                } else if input.totals.iter().any(|(total, _)| *total == axis)
                    || self.sets_length(size)
                {
                    0..own.checked_sub(tokens - range.end)?
                } else {
                    return None;
                };
                part = strided::part(&part, axis, range).ok()?;
            }
            inputs.push(part);
        }
        Some(inputs)
    }

    /// Joins the values that the chunks gave to the output called `name`: along the tokens, or else it is the last's.
    pub fn join_chunks(
        &self,
        program: &Program,
        name: &str,
        mut parts: Vec<Tensor>,
    ) -> Result<Tensor, RunError> {
        let output = program.procedure().outputs.iter().find(|(own, _)| own == name);
        let shape: &[Dim] = output.map_or(&[], |(_, view)| &view.ty.shape);
        let is_tokens = |size: &Dim| Some(size) == self.tokens.as_ref();
        let others_agree = |axis: usize| {
            parts.iter().all(|part| {
                part.shape().len() == shape.len()
                    && (0..shape.len()).all(|other| {
                        other == axis || part.shape()[other] == parts[0].shape()[other]
                    })
            })
        };
        match shape.iter().position(is_tokens).filter(|_| parts.len() > 1) {
            Some(axis) if others_agree(axis) => Ok(strided::joined(&parts, axis)?),
            Some(_) => Err(RunError::Inputs(format!(
                "output `{name}` has another shape for each chunk of the prompt"
            ))),
            None => Ok(parts.pop().expect("there is a chunk")),
        }
    }
}
