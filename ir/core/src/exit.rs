//! Holds back the exit of the process while other threads do work that it would break.
//!
//! libLLVM's destructors run at exit, and a thread that is inside the library would then crash.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::cancel::Finally;
use crate::os;

/// The longest wait. Work that itself calls `exit` would never end.
const PATIENCE: Duration = Duration::from_secs(10);

static BUSY: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Refuses further work, and waits for that under way.
pub extern "C" fn wait() {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    while BUSY.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(200));
    }
}

extern "C" fn forget_other_threads() {
    BUSY.store(0, SeqCst);
}

/// Runs `work`, and makes `exit` wait for it. `None` if the process is exiting already.
pub fn delayed<T>(work: impl FnOnce() -> T) -> Option<T> {
    static FORKS: Once = Once::new();
    // SAFETY: the child's handler must be async-signal-safe, as an atomic store is.
    FORKS.call_once(|| unsafe { os::on_fork(None, None, Some(forget_other_threads)) });
    // Handlers run in reverse order, so ours must follow the destructors that earlier work registered. New
    // ones soon become rare, and no handler is ever freed.
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let count = COUNT.fetch_add(1, SeqCst);
    if count < 16 || count.is_power_of_two() {
        os::at_exit(wait);
    }
    BUSY.fetch_add(1, SeqCst);
    let _done = Finally(|| _ = BUSY.fetch_sub(1, SeqCst));
    (!IS_EXITING.load(SeqCst)).then(work)
}
