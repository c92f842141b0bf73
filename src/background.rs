//! The thread on which LLVM compiles while models run. Its jobs run in order, at a low priority.
//!
//! A `fork` waits for them all. The child has no such thread, so it would keep the slower code for ever. An
//! `exit` of the main thread waits for those that fill the disk cache.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyshape_core::{cancel, exit, os, parallel};
use anyshape_program::run::RunError;

use crate::Result;

/// How often a waiting caller looks for a request to cancel.
const POLL_EVERY: Duration = Duration::from_millis(20);

struct Queue {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    /// The counts of jobs so far. While they differ, the thread runs.
    submitted: u64,
    finished: u64,
    /// How many must have finished before the process exits.
    due_at_exit: u64,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { waiting: VecDeque::new(), submitted: 0, finished: 0, due_at_exit: 0 });
static PROGRESS: Condvar = Condvar::new();

thread_local! {
    /// The lock that a forking thread holds, so that no job starts before the child exists.
    static HELD: Cell<Option<MutexGuard<'static, Queue>>> = const { Cell::new(None) };
    /// The main thread's variables are dropped before any exit handler runs, so while LLVM is whole.
    static AT_EXIT: AtExit = const { AtExit };
}

struct AtExit;

impl Drop for AtExit {
    fn drop(&mut self) {
        finish();
    }
}

extern "C" fn finish() {
    drop(PROGRESS.wait_while(queue(), |queue| queue.finished < queue.due_at_exit));
    exit::wait();
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let idle = PROGRESS.wait_while(queue(), |queue| queue.finished < queue.submitted);
    HELD.set(Some(idle.unwrap_or_else(PoisonError::into_inner)));
}

extern "C" fn after_fork() {
    HELD.take();
}

// The child's handler only unlocks a futex.
anyshape_core::fork_handlers!(watch_forks: Some(before_fork), Some(after_fork), Some(after_fork));

fn drain() {
    let mut next = queue().waiting.pop_front();
    while let Some(job) = next {
        // The panic's message has been printed, and the model goes on with the code that it has.
        let _ = catch_unwind(AssertUnwindSafe(job));
        let mut queue = queue();
        queue.finished += 1;
        next = queue.waiting.pop_front();
        PROGRESS.notify_all();
    }
}

/// Runs `job` after the earlier ones. If the system refuses to start a thread, it runs on this one.
pub fn submit(is_due_at_exit: bool, job: impl FnOnce() + Send + 'static) {
    watch_forks();
    if cfg!(windows) {
        // There the main thread's variables are dropped after the other threads have been killed.
        static EXIT: std::sync::Once = std::sync::Once::new();
        EXIT.call_once(|| _ = exit::delayed(|| os::at_exit(finish)));
    } else if os::may_be_main_thread() {
        let _ = AT_EXIT.try_with(|_| ());
    }
    let mut queue = queue();
    let is_idle = queue.finished == queue.submitted;
    queue.waiting.push_back(Box::new(job));
    queue.submitted += 1;
    if is_due_at_exit {
        queue.due_at_exit = queue.submitted;
    }
    drop(queue);
    let thread =
        thread::Builder::new().name("anyshape-llvm".into()).stack_size(parallel::STACK_BYTES);
    let work = || {
        os::lower_priority();
        drain();
    };
    if is_idle && thread.spawn(work).is_err() {
        drain();
    }
}

/// Waits for the jobs that have been submitted so far, or until this thread's work is cancelled.
pub fn wait() -> Result<()> {
    let due = queue().submitted;
    loop {
        let waited = PROGRESS.wait_timeout_while(queue(), POLL_EVERY, |queue| queue.finished < due);
        if !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            return Ok(());
        }
        if cancel::is_requested() {
            return Err(RunError::Cancelled.into());
        }
    }
}
