//! The cores that the pool may use: those of the main thread and of every thread that has called.
//!
//! A thread inherits the affinity of the one that starts it. Without this, one caller that is pinned to a core
//! would confine the workers to that core for good.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyshape_core::fork::Lock;

use crate::os::Affinity;

/// How often a thread reads its affinity again.
const READ_EVERY: Duration = Duration::from_millis(100);

static ALLOWED: Lock<Affinity> = Lock::new(Affinity::NONE);
/// How many of them the cgroup's quota keeps busy. It is 0 until a thread has looked.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// How often they have changed.
static CHANGES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LAST_READ: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The number of cores, with this thread's own included.
pub fn count() -> usize {
    if COUNT.load(Relaxed) == 0 || LAST_READ.get().is_none_or(|time| time.elapsed() >= READ_EVERY) {
        LAST_READ.set(Some(Instant::now()));
        let (mut allowed, is_first) = (ALLOWED.lock(), COUNT.load(Relaxed) == 0);
        let (own, before) =
            (Affinity::of_this_thread(), if is_first { Affinity::NONE } else { *allowed });
        let all = before.with(&own).with(&Affinity::of_main_thread());
        if is_first || all != before {
            let usable = || thread::available_parallelism().ok();
            // The standard library knows the quota, but counts only the calling thread's cores.
            let elsewhere = || {
                let other = thread::Builder::new().spawn(move || all.adopt().then(usable)?);
                other.ok()?.join().ok()?
            };
            let count = (all != own).then(elsewhere).flatten().or_else(usable);
            *allowed = all;
            COUNT.store(count.map_or(1, usize::from), Relaxed);
            CHANGES.fetch_add(1, Relaxed);
        }
    }
    known()
}

/// What [`count`] last gave.
pub fn known() -> usize {
    COUNT.load(Relaxed).max(1)
}

/// Starts again, as in a child of `fork`, which may be given other cores. It is async-signal-safe.
pub fn forget() {
    COUNT.store(0, Relaxed);
}

/// Keeps a worker on the pool's cores.
#[derive(Default)]
pub struct Follower {
    changes: usize,
}

impl Follower {
    pub fn catch_up(&mut self) {
        let changes = CHANGES.load(Relaxed);
        if std::mem::replace(&mut self.changes, changes) != changes {
            ALLOWED.lock().adopt();
        }
    }
}
