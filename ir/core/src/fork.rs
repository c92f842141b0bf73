//! Holds back a `fork` while another thread has a lock that the child may need.
//!
//! A child has only the thread that forked, so such a lock would never be released there.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::cancel::Finally;

/// The longest wait, in case a critical section itself waits for the thread that forks.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_micros(100);

/// How many threads are in a critical section, and how many are forking.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How deep this thread is in critical sections.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

extern "C" fn before() {
    FORKING.fetch_add(1, SeqCst);
    let start = Instant::now();
    while INSIDE.load(SeqCst) > DEPTH.get().min(1) && start.elapsed() < PATIENCE {
        thread::sleep(PAUSE);
    }
}

extern "C" fn in_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKING.store(0, SeqCst);
    INSIDE.store(DEPTH.get().min(1), SeqCst);
}

/// Defines a function that registers handlers for `fork`, the first time that it is called. Their `before` may enter a
/// critical section, and `in_child` must be async-signal-safe.
///
/// The loader calls it too, since a `fork` that has begun skips a handler that is registered meanwhile.
#[macro_export]
macro_rules! fork_handlers {
    ($name:ident: $before:expr, $in_parent:expr, $in_child:expr) => {
        extern "C" fn $name() {
            use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
            #[used]
            #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
            #[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
            static AT_LOAD: extern "C" fn() = $name;
            // A `Once` that is running during a fork would block the child for ever.
            static IS_DONE: AtomicBool = AtomicBool::new(false);
            if !IS_DONE.load(SeqCst) && !IS_DONE.swap(true, SeqCst) {
                // Handlers run in reverse order before a fork, so the wait for critical sections comes last.
                $crate::fork::delayed(|| ());
                let [before, in_parent, in_child]: [$crate::os::ForkHandler; 3] =
                    [$before, $in_parent, $in_child];
                // SAFETY: the macro's user vouches for the child's handler.
                unsafe { $crate::os::on_fork(before, in_parent, in_child) };
            }
        }
    };
}

// The child's handler only stores to atomics.
fork_handlers!(watch_forks: Some(before), Some(in_parent), Some(in_child));

fn arrive() {
    loop {
        INSIDE.fetch_add(1, SeqCst);
        if FORKING.load(SeqCst) == 0 {
            return;
        }
        INSIDE.fetch_sub(1, SeqCst);
        thread::sleep(PAUSE);
    }
}

/// A critical section, which lasts until this is dropped.
struct Section(());

impl Section {
    fn enter() -> Self {
        watch_forks();
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            arrive();
        }
        Self(())
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Runs `work` as a critical section. It must not wait for a thread that has yet to enter one.
pub fn delayed<T>(work: impl FnOnce() -> T) -> T {
    let _section = Section::enter();
    work()
}

/// Leaves this thread's critical sections for `work`, which may wait for the thread that forks, as it does for
/// Python's lock.
pub(crate) fn allowed<T>(work: impl FnOnce() -> T) -> T {
    let depth = DEPTH.take();
    INSIDE.fetch_sub(depth.min(1), SeqCst);
    let _return = Finally(|| {
        (depth > 0).then(arrive);
        DEPTH.set(depth);
    });
    work()
}

/// A mutex that is never held during a `fork`, and that a panic does not poison.
#[derive(Debug, Default)]
pub struct Lock<T>(Mutex<T>);

/// The contents of a [`Lock`], for as long as it is held.
pub struct Locked<'l, T> {
    contents: MutexGuard<'l, T>,
    _section: Section,
}

impl<T> Lock<T> {
    /// Wraps `contents`.
    pub const fn new(contents: T) -> Self {
        Self(Mutex::new(contents))
    }

    /// Waits for the lock.
    pub fn lock(&self) -> Locked<'_, T> {
        let _section = Section::enter();
        Locked { contents: self.0.lock().unwrap_or_else(PoisonError::into_inner), _section }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.contents
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.contents
    }
}
