//! Continuous batching: the steps of concurrent callers, each with a state of its own, run as one call.

use super::Arguments;
use super::batcher::{Batcher, Joiner};
use super::queue::{Demand, Queue};
use crate::sink::Sink;
use crate::state::{Row, RowCall};
use crate::{Error, ErrorKind, Model, Outputs, Result, State, Tensor};

/// A request has some rows, and its answer has the outputs of each and what each has become.
pub type Steps = Queue<Vec<RowCall>, Vec<(Vec<Option<Tensor>>, Row)>>;

impl Model {
    /// Runs the model like [`Model::run_with_state`], together with the steps that other threads make through
    /// `batcher`. Callers may come and go between any two steps, and their rows may have any lengths. On a CPU each
    /// row gets the bits that it would get alone. A request that the model refuses fails alone.
    pub fn run_batched_with_state<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        state: &mut State,
        batcher: &Batcher,
    ) -> Result<Outputs> {
        self.tally.count(|| {
            self.step_in_chunks(self.internals.interface.in_order(inputs)?, state, batcher)
        })
    }

    pub(super) fn step_in_chunks(
        &self,
        arguments: Arguments,
        state: &mut State,
        batcher: &Batcher,
    ) -> Result<Outputs> {
        let (program, schema) = (batcher.program_of(self)?, self.schema()?);
        state.check_model(schema)?;
        let (_, free) = self.internals.program_for(arguments)?;
        let (tokens, most) = (schema.tokens_in(&free), batcher.chunk_tokens);
        let cut = |start: usize| schema.chunk(&free, start..tokens.min(start.saturating_add(most)));
        let chunks: Option<Vec<_>> =
            (tokens > most).then(|| (0..tokens).step_by(most).map(cut).collect()).flatten();
        let (mut next, mut outputs) = (state.clone(), Vec::new());
        for chunk in chunks.unwrap_or(vec![free]) {
            outputs.push(self.step(chunk, &mut next, batcher)?);
        }
        let join = |(position, (name, _)): (usize, (&str, _))| {
            let parts = outputs.iter().map(|chunk| chunk[position].clone()).collect();
            Ok((name.to_owned(), schema.join_chunks(program, name, parts)?))
        };
        let joined = outputs[0].iter().enumerate().map(join).collect::<Result<_>>()?;
        *state = next;
        Ok(Outputs(joined))
    }

    fn step(&self, free: Vec<Tensor>, state: &mut State, batcher: &Batcher) -> Result<Outputs> {
        let (program, schema) = (batcher.program_of(self)?, state.schema.clone());
        let Joiner::Steps(queue) = &batcher.joiner else {
            return Err(Error::new(ErrorKind::Inputs, "the batcher is of another model"));
        };
        anyshape_program::run::proceed()?;
        // Another thread may hold the request a little longer than the caller lends its inputs.
        let free: Vec<Tensor> = free.into_iter().map(Tensor::detached).collect::<Result<_, _>>()?;
        let (sinks, class) = (self.sinks(|| Sink::Tensor), schema.tokens_in(&free));
        if free.iter().any(|tensor| tensor.shape().first() == Some(&0)) {
            return self.tensors(Arguments { tensors: free, fed: Vec::new() }, sinks, Some(state));
        }
        let (calls, wanted) = (schema.split(&state.rows, &free)?, vec![true; sinks.len()]);
        let call = |requests: &[&Vec<RowCall>]| {
            let all = requests.iter().flat_map(|calls| calls.iter().cloned()).collect();
            let mut results = schema.step_apart(program, all, &wanted)?.into_iter();
            Ok(requests.iter().map(|calls| results.by_ref().take(calls.len()).collect()).collect())
        };
        let demand =
            Demand { tokens: class.saturating_mul(calls.len()), class, recurs: class == 1 };
        let answer = queue.submit(calls.clone(), demand, batcher.limits, call);
        let results = answer.map_or_else(|| schema.step_apart(program, calls, &wanted), Ok)?;
        let delivered;
        (delivered, state.rows) = schema.merge(program, results, &sinks)?;
        Ok(self.named(delivered))
    }
}
