//! [`Batcher`], which joins the requests of concurrent callers into packed calls.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyshape_core::AlignedBytes;

use super::{Arguments, ModelInternals};
use crate::program::Program;
use crate::{Error, ErrorKind, Model, Outputs, Port, Result, Size, Tensor};

/// Joins requests of different lengths from many threads into one call, which computes only their real
/// tokens. On a CPU, each caller gets the bits that [`Model::run`] would give it. See [`Model::new_batcher`].
///
/// It has no thread of its own. Requests queue while a call runs, and then one of their callers makes the
/// next call for all of them.
pub struct Batcher {
    program: Arc<Program>,
    /// The position of the mask among the inputs.
    mask: usize,
    max_tokens: usize,
    max_wait: Duration,
    queue: Mutex<Queue>,
    /// Tells the caller that is to make the next call of a new request.
    arrived: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Arc<Request>>,
    /// Whether some caller is gathering or making a call.
    is_busy: bool,
}

struct Request {
    inputs: Vec<Tensor>,
    /// Its items, and the positions in each.
    sizes: [usize; 2],
    since: Instant,
    reply: Mutex<Option<Reply>>,
    replied: Condvar,
}

enum Reply {
    Outputs(Outputs),
    /// The joined call failed, perhaps for another's fault, so the caller is to run its own.
    RunAlone,
    /// The caller is to make the next call.
    Lead,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Request {
    fn tokens(&self) -> usize {
        self.sizes[0] * self.sizes[1]
    }

    fn send(&self, reply: Reply) {
        *lock(&self.reply) = Some(reply);
        self.replied.notify_one();
    }

    fn receive(&self) -> Reply {
        let reply = self.replied.wait_while(lock(&self.reply), |reply| reply.is_none());
        reply.unwrap_or_else(PoisonError::into_inner).take().expect("it waited for one")
    }
}

/// The requests of one call. However that ends, each gets a reply and the next call gets a leader.
struct Turn<'b> {
    batcher: &'b Batcher,
    requests: Vec<Arc<Request>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.requests.iter().for_each(|request| request.send(Reply::RunAlone));
        let mut queue = lock(&self.batcher.queue);
        match queue.waiting.front() {
            Some(next) => next.send(Reply::Lead),
            None => queue.is_busy = false,
        }
    }
}

impl Model {
    /// Makes a batcher for [`Model::run_batched`]. It fails unless the model's tokens are packed, and the
    /// compiler has proved that the items of a batch do not affect each other.
    pub fn new_batcher(&self) -> Result<Batcher> {
        let ModelInternals { interface, program, .. } = &self.internals;
        let problem = "requests to this model cannot be joined: its results are not proved to be independent of \
                       padding and of the rest of a batch; `anyshape check` tells more";
        let mask = interface.joined_by.as_ref().and_then(|name| interface.input(name));
        let (mask, program) =
            mask.zip(program.clone()).ok_or_else(|| Error::new(ErrorKind::Options, problem))?;
        let (queue, arrived) = Default::default();
        Ok(Batcher { program, mask, max_tokens: 1024, max_wait: Duration::ZERO, queue, arrived })
    }

    /// Runs the model like [`Model::run`], together with the requests that other threads make through
    /// `batcher`. A request that the model refuses fails alone.
    pub fn run_batched<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        batcher: &Batcher,
    ) -> Result<Outputs> {
        if !self.internals.program.as_ref().is_some_and(|own| Arc::ptr_eq(own, &batcher.program)) {
            return Err(Error::new(ErrorKind::Inputs, "the batcher is of another model"));
        }
        batcher.run(self, self.internals.interface.in_order(inputs)?)
    }
}

impl Batcher {
    /// Joins at most this many tokens into one call, 1,024 by default. A longer request runs alone.
    #[must_use]
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Lets a request wait this long for others, if the call would not be full. By default it does not wait.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    fn run(&self, model: &Model, arguments: Arguments) -> Result<Outputs> {
        let Some(sizes) = self.sizes_of(model, &arguments.tensors) else {
            return model.run_arguments(arguments);
        };
        // Another thread may hold the request a little longer than the caller lends its inputs.
        let inputs =
            arguments.tensors.iter().cloned().map(Tensor::detached).collect::<Result<_, _>>()?;
        let (reply, replied) = Default::default();
        let request = Arc::new(Request { inputs, sizes, since: Instant::now(), reply, replied });
        let mut queue = lock(&self.queue);
        queue.waiting.push_back(request.clone());
        if !std::mem::replace(&mut queue.is_busy, true) {
            request.send(Reply::Lead);
        }
        drop(queue);
        self.arrived.notify_one();
        loop {
            match request.receive() {
                Reply::Outputs(outputs) => return Ok(outputs),
                Reply::RunAlone => return model.run_arguments(arguments),
                Reply::Lead => self.lead(model, request.since),
            }
        }
    }

    /// The items and positions of a request that can be joined: it fits the model, and its mask has only 0
    /// and 1 and starts each item with a 1. Appending padding could change the results of any other.
    fn sizes_of(&self, model: &Model, inputs: &[Tensor]) -> Option<[usize; 2]> {
        let (ports, mask) = (&model.internals.interface.inputs, &inputs[self.mask]);
        let &[items @ (1..), positions @ (1..)] = mask.shape() else { return None };
        let sizes = [items, positions];
        let fits = |(tensor, port): (&Tensor, &Port)| {
            let size = |(axis, size): (usize, &Size)| {
                if let Size::Fixed(size) = size { *size } else { sizes[axis.min(1)] }
            };
            let shape = port.shape().unwrap_or_default().iter().enumerate().map(size);
            Some(tensor.dtype()) == port.dtype()
                && shape.eq(tensor.shape().iter().copied())
                && !tensor.is_on_device()
        };
        let is_regular = |(at, value): (usize, anyshape_core::Scalar)| {
            value.to_f64() == 1.0 || value.to_f64() == 0.0 && at % positions != 0
        };
        let can_join = inputs.len() == ports.len()
            && items * positions <= self.max_tokens
            && inputs.iter().zip(ports).all(fits);
        (can_join && mask.scalars().enumerate().all(is_regular)).then_some(sizes)
    }

    /// Makes one call for the requests at the front of the queue, the first of which came at `since`.
    fn lead(&self, model: &Model, since: Instant) {
        let has_room = |queue: &mut Queue| {
            queue.waiting.iter().map(|it| it.tokens()).sum::<usize>() < self.max_tokens
        };
        let waited = self.arrived.wait_timeout_while(
            lock(&self.queue),
            self.max_wait.saturating_sub(since.elapsed()),
            has_room,
        );
        let (mut queue, mut tokens) = (waited.unwrap_or_else(PoisonError::into_inner).0, 0);
        let fits = |request: &&Arc<Request>| {
            tokens += request.tokens();
            tokens <= self.max_tokens
        };
        let count = queue.waiting.iter().take_while(fits).count();
        let mut turn = Turn { batcher: self, requests: queue.waiting.drain(..count).collect() };
        drop(queue);
        if let Ok(all) = self.call(model, &turn.requests) {
            turn.requests
                .drain(..)
                .zip(all)
                .for_each(|(request, outputs)| request.send(Reply::Outputs(outputs)));
        }
    }

    /// Whether the second axis of `port` is the positions.
    fn has_positions(&self, model: &Model, port: &Port) -> bool {
        let second = |port: &Port| port.shape().and_then(|shape| shape.get(1)).cloned();
        second(port) == second(&model.internals.interface.inputs[self.mask])
    }

    /// Runs `requests` as one batch, padded with zeros to the longest, and gives the outputs of each.
    fn call(&self, model: &Model, requests: &[Arc<Request>]) -> Result<Vec<Outputs>> {
        let interface = &model.internals.interface;
        let items: usize = requests.iter().map(|it| it.sizes[0]).sum();
        let longest = requests.iter().map(|it| it.sizes[1]).max().unwrap_or(0);
        let resized = |port: &Port, like: &Tensor, sizes: [usize; 2]| {
            let kept = 1 + usize::from(self.has_positions(model, port));
            let shape = [&sizes[..kept], &like.shape()[kept..]].concat();
            AlignedBytes::for_tensor(like.dtype(), &shape).map(|bytes| (bytes, shape))
        };
        let mut joined = Vec::new();
        for (position, port) in interface.inputs.iter().enumerate() {
            let first = &requests[0].inputs[position];
            let (mut bytes, shape) = resized(port, first, [items, longest])?;
            let (row, mut next) = (bytes.len() / items, 0);
            for Request { inputs, sizes: [count, _], .. } in requests.iter().map(Arc::as_ref) {
                copy_rows(
                    inputs[position].as_bytes(),
                    &mut bytes[next * row..][..count * row],
                    *count,
                );
                next += count;
            }
            joined.push((port.name(), Tensor::from_aligned(first.dtype(), &shape, bytes)?));
        }
        let (outputs, mut next) = (model.run(joined)?, 0);
        let cut = |request: &Arc<Request>| {
            let count = request.sizes[0];
            next += count;
            let part = |(port, (name, all)): (&Port, (&str, &Tensor))| {
                let ((mut bytes, shape), row) =
                    (resized(port, all, request.sizes)?, all.byte_len() / items);
                copy_rows(&all.as_bytes()[(next - count) * row..next * row], &mut bytes, count);
                Ok((name.to_owned(), Tensor::from_aligned(all.dtype(), &shape, bytes)?))
            };
            interface
                .outputs
                .iter()
                .zip(outputs.iter())
                .map(part)
                .collect::<Result<_>>()
                .map(Outputs)
        };
        requests.iter().map(cut).collect()
    }
}

/// Copies the start of each of `rows` rows, as much as both sides have.
fn copy_rows(from: &[u8], to: &mut [u8], rows: usize) {
    let (theirs, ours) = (from.len() / rows, to.len() / rows);
    for row in 0..rows {
        to[row * ours..][..ours.min(theirs)]
            .copy_from_slice(&from[row * theirs..][..ours.min(theirs)]);
    }
}

impl std::fmt::Debug for Batcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batcher")
            .field("max_tokens", &self.max_tokens)
            .field("max_wait", &self.max_wait)
            .finish_non_exhaustive()
    }
}
