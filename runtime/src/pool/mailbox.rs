//! How a caller hands work to one worker, without locks.
//!
//! `tests/mailbox.rs` compiles this file against loom, which tries the orders of events that a weak memory
//! model such as Arm's allows. So it takes its atomics from its parent module.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{AtomicBool, AtomicPtr, pause};

/// One worker's part in a job: a function, and the number of the thread to call it with.
#[repr(align(128))]
pub struct Assignment<'j> {
    work: &'j (dyn Fn(usize) + Sync),
    thread: usize,
    done: AtomicBool,
}

impl<'j> Assignment<'j> {
    pub fn new(work: &'j (dyn Fn(usize) + Sync), thread: usize) -> Self {
        Self { work, thread, done: AtomicBool::new(false) }
    }

    fn erased(&self) -> *mut Assignment<'static> {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

#[derive(Default)]
pub struct Mailbox {
    /// Null when idle, [`BUSY`] while working, and otherwise the assignment that is on offer.
    slot: AtomicPtr<Assignment<'static>>,
    asleep: AtomicBool,
}

const BUSY: *mut Assignment<'static> = std::ptr::dangling_mut();

impl Mailbox {
    /// Offers `assignment`, and returns whether the worker was free. Calls `wake` if it may be asleep.
    ///
    /// # Safety
    ///
    /// If it returns true, the assignment must live until [`Mailbox::withdraw_or_wait`] has returned.
    pub unsafe fn offer(&self, assignment: &Assignment<'_>, wake: impl FnOnce()) -> bool {
        let is_offered =
            self.slot.compare_exchange(null_mut(), assignment.erased(), Release, Relaxed).is_ok();
        if is_offered && self.asleep.swap(false, AcqRel) {
            wake();
        }
        is_offered
    }

    /// Withdraws the offer, or waits for the worker if it has accepted. Afterwards the worker no
    /// longer refers to `assignment`, and its writes are visible.
    pub fn withdraw_or_wait(&self, assignment: &Assignment<'_>) {
        if self.slot.compare_exchange(assignment.erased(), null_mut(), Relaxed, Relaxed).is_err() {
            (0..).take_while(|_| !assignment.done.load(Acquire)).for_each(pause);
        }
    }

    /// For the worker: does the work that is on offer, and returns whether there was an offer.
    pub fn serve(&self) -> bool {
        let offered = self.slot.load(Relaxed);
        if !offered.is_null() && self.slot.compare_exchange(offered, BUSY, Acquire, Relaxed).is_ok()
        {
            // SAFETY: the assignment must be alive. The exchange accepted the offer, so the caller cannot
            // withdraw it, and waits until `done` is set.
            let assignment = unsafe { &*offered };
            (assignment.work)(assignment.thread);
            self.slot.store(null_mut(), Release);
            assignment.done.store(true, Release);
        }
        !offered.is_null()
    }

    /// For the worker: calls `park`, unless there is an offer. The next offer's `wake` must end that.
    pub fn sleep(&self, park: impl FnOnce()) {
        // Of this swap and an offer's, the later sees the earlier. So either the offer is visible below, or
        // its caller wakes the worker.
        self.asleep.swap(true, AcqRel);
        if self.slot.load(Relaxed).is_null() {
            park();
        }
        self.asleep.swap(false, AcqRel);
    }
}
