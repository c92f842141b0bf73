//! Spreads compilation over threads without letting them change the result.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use crate::cancel::{self, Canceller, Finally};

/// The size of a batch. That many statements take LLVM about 10 ms, against 1 ms to set up an
/// object.
const BATCH: usize = 400;

/// The stack size of a main thread. The schedules and both back ends recurse over expressions.
pub const STACK_BYTES: usize = 8 << 20;

/// Cuts `items` into batches by their sizes alone, and gives `work`'s result for each, in order.
pub fn map_batches<T: Sync, R: Send, E: Send>(
    items: &[T],
    size: impl Fn(&T) -> usize,
    work: impl Fn(&[T]) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let mut filled = 0;
    let is_last = |item: &T| {
        filled += size(item);
        filled >= BATCH && std::mem::take(&mut filled) > 0
    };
    let batches: Vec<&[T]> = items.split_inclusive(is_last).collect();

    let next = AtomicUsize::new(0);
    let drain = || {
        let claim = || {
            cancel::checkpoint();
            let position = next.fetch_add(1, Ordering::Relaxed);
            Some((position, work(batches.get(position)?)))
        };
        std::iter::from_fn(claim).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(batches.len());
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, drain);
        // If the system refuses to start a thread, the calling thread does that share as well.
        let others: Vec<_> = (1..threads).flat_map(spawn).collect();
        let _stop_the_others = Finally(|| next.store(batches.len(), Ordering::Relaxed));
        let mut results = drain();
        for other in others {
            results.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        results
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs `side` on a thread of its own beside `main`. Cancelling this thread stops both.
pub fn join<A, B: Send>(main: impl FnOnce() -> A, side: impl Fn() -> B + Sync) -> (A, B) {
    let (canceller, (alive, ended)) = (Canceller::new(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let _stop_the_side = Finally(|| canceller.cancel());
        let other = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || {
            let _alive = alive;
            canceller.watch(|| cancel::catch(&side))
        });
        let first = main();
        while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            cancel::checkpoint();
        }
        let second =
            other.map(|it| it.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        // If the system refuses to start a thread, the calling thread runs both closures.
        (first, second.ok().flatten().unwrap_or_else(&side))
    })
}
