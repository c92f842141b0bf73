//! Holds back the exit of the process while other threads do work that it would break.
//!
//! libLLVM's destructors run at exit, and a thread that is inside the library would then crash.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::cancel::Finally;
use crate::{fork, os};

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

/// Runs `work`, and makes `exit` and `fork` wait for it. `None` if the process is exiting already.
pub fn delayed<T>(work: impl FnOnce() -> T) -> Option<T> {
    // Handlers run in reverse order, so ours must follow the destructors that earlier work registered. New
    // ones soon become rare, and no handler is ever freed.
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let count = COUNT.fetch_add(1, SeqCst);
    // On Windows all handlers precede a DLL's destructors, and registering one during the exit would block.
    if count == 0 || cfg!(unix) && (count < 16 || count.is_power_of_two()) {
        os::at_exit(wait);
    }
    fork::delayed(|| {
        BUSY.fetch_add(1, SeqCst);
        let _done = Finally(|| _ = BUSY.fetch_sub(1, SeqCst));
        (!IS_EXITING.load(SeqCst)).then(work)
    })
}
