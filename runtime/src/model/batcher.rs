//! [`Batcher`], which joins the requests of concurrent callers into one call.

use std::sync::Arc;
use std::time::Duration;

use super::packed::{Packer, Request};
use super::queue::{Demand, Limits, Queue};
use super::steps::Steps;
use super::{Arguments, ModelInternals};
use crate::program::Program;
use crate::{Error, ErrorKind, Model, Outputs, Result, Tensor};

/// Joins requests of different lengths from many threads into one call, which computes only their real
/// tokens. On a CPU, each caller gets the bits that it would get alone. See [`Model::new_batcher`].
///
/// It has no thread of its own. Requests queue while a call runs, and then one of their callers makes the
/// next call for all of them. A child of `fork` needs a batcher of its own.
pub struct Batcher {
    program: Arc<Program>,
    pub(super) joiner: Joiner,
    pub(super) limits: Limits,
    pub(super) chunk_tokens: usize,
}

pub(super) enum Joiner {
    Packed(Packer, Queue<Request, Outputs>),
    Steps(Steps),
}

impl Model {
    /// Makes a batcher for [`Model::run_batched`] and [`Model::run_batched_with_state`]. Unless the model has state,
    /// its tokens must be packed, and the compiler must have proved that the items of a batch do not affect each other.
    pub fn new_batcher(&self) -> Result<Batcher> {
        let ModelInternals { interface, program, .. } = &self.internals;
        let problem = "requests to this model cannot be joined: its results are not proved to be independent of \
                       padding and of the rest of a batch; `anyshape check` tells more";
        let mask = interface.joined_by.as_ref().and_then(|name| interface.input(name));
        let packed = || mask.map(|mask| Joiner::Packed(Packer { mask }, Queue::default()));
        let joiner = self.schema.as_ref().map(|_| Joiner::Steps(Queue::default())).or_else(packed);
        let (joiner, program) =
            joiner.zip(program.clone()).ok_or_else(|| Error::new(ErrorKind::Options, problem))?;
        let limits = Limits { max_tokens: 1024, max_wait: Duration::ZERO };
        Ok(Batcher { program, joiner, limits, chunk_tokens: usize::MAX })
    }

    /// Runs the model like [`Model::run`], together with the requests that other threads make through
    /// `batcher`. A request that the model refuses fails alone.
    pub fn run_batched<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        batcher: &Batcher,
    ) -> Result<Outputs> {
        self.tally.count(|| self.run_packed(self.internals.interface.in_order(inputs)?, batcher))
    }

    fn run_packed(&self, arguments: Arguments, batcher: &Batcher) -> Result<Outputs> {
        batcher.program_of(self)?;
        let Joiner::Packed(packer, queue) = &batcher.joiner else {
            return self.step_in_chunks(arguments, &mut self.new_state()?, batcher);
        };
        let fits = |sizes: &[usize; 2]| sizes[0] * sizes[1] <= batcher.limits.max_tokens;
        let Some(sizes) = packer.sizes_of(self, &arguments.tensors).filter(fits) else {
            return self.run_arguments(arguments);
        };
        // Another thread may hold the request a little longer than the caller lends its inputs.
        let inputs =
            arguments.tensors.iter().cloned().map(Tensor::detached).collect::<Result<_, _>>()?;
        let demand = Demand { tokens: sizes[0] * sizes[1], class: 0, recurs: false };
        let answer = queue.submit(Request { inputs, sizes }, demand, batcher.limits, |all| {
            packer.call(self, all)
        });
        answer.map_or_else(|| self.run_arguments(arguments), Ok)
    }
}

impl Batcher {
    /// Joins at most this many tokens into one call, 1,024 by default. A longer request runs alone.
    #[must_use]
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { limits: Limits { max_tokens, ..self.limits }, ..self }
    }

    /// Lets a request wait this long for others, if the call would not be full. By default it waits only for the
    /// callers of the last step of generation, and for at most half of that step's time.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { limits: Limits { max_wait, ..self.limits }, ..self }
    }

    /// Feeds a longer prompt to a model with state in chunks of this many tokens, so that the steps of other callers
    /// run in between. 0, the default, feeds it whole.
    ///
    /// Set it only for a causal model, in which no token sees a later one. An output without an axis for the tokens is
    /// that of the last chunk.
    #[must_use]
    pub fn chunk_tokens(self, chunk_tokens: usize) -> Self {
        Self { chunk_tokens: if chunk_tokens == 0 { usize::MAX } else { chunk_tokens }, ..self }
    }

    /// The program of `model`, if this is its batcher.
    pub(super) fn program_of(&self, model: &Model) -> Result<&Program> {
        let is_own =
            model.internals.program.as_ref().is_some_and(|own| Arc::ptr_eq(own, &self.program));
        is_own
            .then_some(&*self.program)
            .ok_or_else(|| Error::new(ErrorKind::Inputs, "the batcher is of another model"))
    }
}

impl std::fmt::Debug for Batcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batcher").field("limits", &self.limits).finish_non_exhaustive()
    }
}
