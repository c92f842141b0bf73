//! Spreads compilation over threads without letting them change the result.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// The size of a batch. As statements for an object, it is about 10 ms of LLVM's time, against 1 ms
/// to set that up.
const BATCH: usize = 400;

/// What a main thread has. The schedules and both back ends recurse over expressions.
const STACK_BYTES: usize = 8 << 20;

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
            let position = next.fetch_add(1, Ordering::Relaxed);
            Some((position, work(batches.get(position)?)))
        };
        std::iter::from_fn(claim).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(batches.len());
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, drain);
        // If the system refuses a thread, this one does that share as well.
        let others: Vec<_> = (1..threads).flat_map(spawn).collect();
        let mut results = drain();
        for other in others {
            results.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        results
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}
