//! Model checking of the thread pool's protocol with loom. It tries every interleaving, and the stale reads that
//! the orderings allow, and fails on a data race or a deadlock. x86 would forgive most wrong orderings.

#[path = "../src/pool/mailbox.rs"]
mod mailbox;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicPtr};
use loom::thread;
use mailbox::{Assignment, Mailbox};

fn pause(_: u64) {
    thread::yield_now();
}

/// Memory that a kernel writes with no synchronisation of its own.
#[derive(Default)]
struct Buffer(UnsafeCell<u32>);

// SAFETY: loom checks each access, and panics before one that races.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn increment(&self) -> u32 {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) + 1 })
    }
}

/// Writes a buffer, lends it to the worker, and takes it back.
fn lend(mailbox: &Mailbox, buffer: &Buffer) {
    let (before, work) = (buffer.increment(), |_| _ = buffer.increment());
    let assignment = Assignment::new(&work, 1);
    // SAFETY: the assignment lives until it has been withdrawn or done.
    if unsafe { mailbox.offer(&assignment, || ()) } {
        mailbox.withdraw_or_wait(&assignment);
    }
    assert!([1, 2].contains(&(buffer.increment() - before)), "the work ran at most once");
}

fn serve_twice(mailbox: &Arc<Mailbox>) -> thread::JoinHandle<()> {
    let mailbox = mailbox.clone();
    thread::spawn(move || _ = [mailbox.serve(), mailbox.serve()])
}

#[test]
fn each_side_sees_the_others_writes_from_one_kernel_to_the_next() {
    loom::model(|| {
        let (mailbox, buffer) = (Arc::new(Mailbox::default()), Buffer::default());
        let worker = serve_twice(&mailbox);
        lend(&mailbox, &buffer);
        lend(&mailbox, &buffer);
        worker.join().unwrap();
    });
}

#[test]
fn two_callers_share_a_worker() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let mailbox = Arc::new(Mailbox::default());
        let (worker, shared) = (serve_twice(&mailbox), mailbox.clone());
        let other = thread::spawn(move || lend(&shared, &Buffer::default()));
        lend(&mailbox, &Buffer::default());
        [worker, other].into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn a_worker_never_sleeps_through_an_offer() {
    loom::model(|| {
        let (mailbox, buffer) = (Arc::new(Mailbox::default()), Buffer::default());
        let (own, alarm) = (mailbox.clone(), Arc::new(loom::sync::Notify::new()));
        let (work, heard) = (|_| _ = buffer.increment(), alarm.clone());
        let worker = thread::spawn(move || {
            while !own.serve() {
                own.sleep(|| heard.wait());
            }
        });
        let assignment = Assignment::new(&work, 1);
        // SAFETY: the assignment outlives the worker.
        assert!(unsafe { mailbox.offer(&assignment, || alarm.notify()) });
        worker.join().unwrap();
        assert_eq!(buffer.increment(), 2);
    });
}
