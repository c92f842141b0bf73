//! The C functions that a server needs: batching, cancellation and statistics.

use std::cell::RefCell;
use std::time::Duration;

use anyshape_runtime::{Batcher, Canceller, State};

use crate::boundary::{Handle, Status, create, guarded, non_null, status_of};
use crate::calls::{Outputs, Tensor, borrow_all};
use crate::loading::ModelHandle;

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_batcher_new(
    model: Option<&ModelHandle>,
    max_tokens: usize,
    max_wait_microseconds: u64,
    chunk_tokens: usize,
    batcher: Option<&mut Handle<Batcher>>,
) -> Status {
    create(batcher, || {
        let batcher = non_null(model, "`model`")?.inner.new_batcher()?;
        let batcher = if max_tokens > 0 { batcher.max_tokens(max_tokens) } else { batcher };
        Ok(batcher
            .max_wait(Duration::from_micros(max_wait_microseconds))
            .chunk_tokens(chunk_tokens))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_batcher_free(_: Option<Box<Batcher>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_run_batched(
    model: Option<&ModelHandle>,
    inputs: *const Tensor,
    input_count: usize,
    state: Option<&mut State>,
    batcher: Option<&Batcher>,
    outputs: Option<&mut Handle<Outputs>>,
) -> Status {
    create(outputs, || {
        let (model, batcher) =
            (&non_null(model, "`model`")?.inner, non_null(batcher, "`batcher`")?);
        // SAFETY: the header requires `input_count` valid tensors, which last until this function returns.
        let inputs = unsafe { borrow_all(inputs, input_count) }?;
        Ok(Outputs::of(watched(|| match state {
            Some(state) => model.run_batched_with_state(inputs, state, batcher),
            None => model.run_batched(inputs, batcher),
        })?))
    })
}

thread_local! {
    static WATCHING: RefCell<Option<Canceller>> = const { RefCell::new(None) };
}

/// Makes a call that this thread's canceller can stop.
pub(crate) fn watched<T>(call: impl FnOnce() -> T) -> T {
    match WATCHING.with_borrow(Clone::clone) {
        Some(canceller) => canceller.watch(call),
        None => call(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_canceller_new() -> Box<Canceller> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_canceller_watch(canceller: Option<&Canceller>) {
    WATCHING.set(canceller.cloned());
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_canceller_cancel(canceller: Option<&Canceller>) {
    canceller.into_iter().for_each(Canceller::cancel);
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_canceller_free(_: Option<Box<Canceller>>) {}

#[repr(C)]
pub struct Stats {
    calls: u64,
    errors: [u64; 16],
    latency: [u64; 32],
    workspace_bytes: u64,
    backend: [u8; 32],
    cpu: [u8; 32],
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_get_stats(
    model: Option<&ModelHandle>,
    stats: Option<&mut std::mem::MaybeUninit<Stats>>,
) -> Status {
    guarded(|| {
        let (all, mut errors) = (non_null(model, "`model`")?.inner.stats(), [0; 16]);
        all.errors().for_each(|(kind, count)| errors[status_of(kind) as usize] += count);
        let padded = |name: Option<&str>| {
            std::array::from_fn(|at| {
                name.and_then(|name| name.bytes().take(31).nth(at)).unwrap_or(0)
            })
        };
        let (backend, cpu) = (padded(all.backend), padded(all.cpu.map(|cpu| cpu.name())));
        let workspace_bytes = all.workspace_bytes as u64;
        non_null(stats, "`stats`")?.write(Stats {
            calls: all.calls,
            errors,
            latency: all.latency,
            workspace_bytes,
            backend,
            cpu,
        });
        Ok(())
    })
}
