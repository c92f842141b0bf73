//! Cancellation of a run or a compile from another thread.
//!
//! The request is thread-local, so no pass and no call needs an argument for it. A run polls
//! between kernels. A compile has no single loop, so it unwinds from a [`checkpoint`] to [`catch`].

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The interval between calls of a [`Poll`], which may wait some milliseconds for Python's lock.
const POLL_EVERY: Duration = Duration::from_millis(100);

/// Stops runs and compiles from another thread. Clones share one request.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

/// A callback that says whether to stop, for a reason that only the working thread can see, such as
/// a signal in Python.
pub type Poll = fn() -> bool;

struct Watch {
    canceller: Option<Canceller>,
    poll: Option<(Poll, Instant)>,
    is_tripped: bool,
}

thread_local! {
    static WATCHES: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
    static IS_CAUGHT: Cell<bool> = const { Cell::new(false) };
}

impl Canceller {
    /// A canceller that has not been triggered.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks all work that this canceller watches to stop, now and later.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Whether [`Canceller::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Runs `work`. Once this is cancelled, each call or load that `work` makes on this thread soon
    /// fails with `ErrorKind::Cancelled`. The model and its state can still be used.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        watch(Some(self.clone()), None, work)
    }
}

/// Runs an action when it is dropped, which unwinding does too.
pub(crate) struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `work`, which the canceller or the poll callback may ask to stop.
pub fn watch<T>(canceller: Option<Canceller>, poll: Option<Poll>, work: impl FnOnce() -> T) -> T {
    let poll = poll.map(|poll| (poll, Instant::now() + POLL_EVERY));
    WATCHES.with_borrow_mut(|all| all.push(Watch { canceller, poll, is_tripped: false }));
    let _end = Finally(|| _ = WATCHES.with_borrow_mut(Vec::pop));
    work()
}

/// Whether cancellation has been requested for this thread's work.
pub fn is_requested() -> bool {
    let (is_asked, due) = WATCHES.with_borrow_mut(|all| {
        let asks = |it: &Watch| {
            it.is_tripped || it.canceller.as_ref().is_some_and(Canceller::is_cancelled)
        };
        let is_asked = all.iter().any(asks);
        let poll = all.last_mut().and_then(|innermost| innermost.poll.as_mut());
        let due = poll.filter(|(_, next)| Instant::now() >= *next).map(|(poll, next)| {
            *next = Instant::now() + POLL_EVERY;
            *poll
        });
        (is_asked, due)
    });
    // The list is not borrowed during a poll, since a signal handler may call a model.
    if !is_asked && due.is_some_and(crate::fork::allowed) {
        WATCHES
            .with_borrow_mut(|all| all.last_mut().into_iter().for_each(|it| it.is_tripped = true));
        return true;
    }
    is_asked
}

struct Unwinding;

/// Unwinds to the enclosing [`catch`] if cancellation has been requested.
pub fn checkpoint() {
    if cfg!(panic = "unwind") && IS_CAUGHT.get() && is_requested() {
        panic::resume_unwind(Box::new(Unwinding));
    }
}

/// Runs `work` and returns its result, or `None` if it was cancelled at a [`checkpoint`].
pub fn catch<T>(work: impl FnOnce() -> T) -> Option<T> {
    let was_caught = IS_CAUGHT.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CAUGHT.set(was_caught);
    match outcome {
        Err(payload) if !payload.is::<Unwinding>() => panic::resume_unwind(payload),
        outcome => outcome.ok(),
    }
}
