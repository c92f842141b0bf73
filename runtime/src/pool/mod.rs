//! The work-stealing thread pool that all programs share.
//!
//! A caller borrows idle workers for one kernel and works alongside them. It never waits for a
//! worker to start, so concurrent callers do not queue, and a sleeping worker delays nobody. Each
//! thread begins with an equal range of tasks, which keeps its rows in its cache from one kernel to
//! the next. A thread that finishes early steals from the end of another's range.

use std::cell::Cell;
mod mailbox;

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyshape_core::{cancel, float_mode};
use smallvec::SmallVec;

use crate::cores;
use mailbox::{Assignment, Mailbox};

/// The most threads of one kernel.
const MAX_THREADS: usize = 256;

/// How long a worker spins before it sleeps: longer than the gaps within a call and between calls
/// in a loop, since waking takes about 50 microseconds.
const SPIN: Duration = Duration::from_millis(1);

/// Clamps a requested thread count to what the pool supports. `None` asks for every core.
pub fn thread_count(asked: Option<usize>) -> usize {
    asked.unwrap_or_else(cores::count).clamp(1, MAX_THREADS)
}

/// A vector that is on the stack for usual thread counts, since allocating would slow a small
/// kernel.
type PerThread<T> = SmallVec<[T; 4]>;

static CALLERS: AtomicUsize = AtomicUsize::new(0);

/// Registers a running call for as long as it lives, so that concurrent calls can divide the cores.
pub struct Caller(());

impl Caller {
    pub fn enter() -> Self {
        watch_forks();
        cores::count();
        CALLERS.fetch_add(1, Relaxed);
        Self(())
    }

    /// How many of the `wanted` threads to use now. Concurrent calls divide the cores between them:
    /// a worker without a core would hold up the caller whose tasks it has taken.
    pub fn share(&self, wanted: usize) -> usize {
        match CALLERS.load(Relaxed) {
            0 | 1 => wanted,
            callers => wanted.min(cores::known() / callers).max(1),
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // The count starts again in a child of `fork`.
        let _ = CALLERS.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }
}

/// The function that each thread runs. It gets the thread's number and an iterator of task ranges.
pub type Work<'w> = dyn Fn(usize, &mut dyn Iterator<Item = Range<i64>>) + Sync + 'w;

/// Runs `work` on up to `threads` threads until each of `tasks` has been handed out once.
/// `work` must not panic.
pub fn run(threads: usize, tasks: Range<i64>, work: &Work<'_>) {
    run_job(&Job::new(threads.max(1), tasks, work));
}

/// How the tasks of a kernel are handed out.
#[derive(Clone, Copy)]
pub struct Pace {
    /// The most tasks that a thread takes at once. Between those, a request to cancel stops the work.
    pub most: i64,
    /// Whether each thread begins with the later half of its tasks, whose data is the likeliest to be in its cache
    /// after a run in the usual order.
    pub is_backwards: bool,
}

/// As [`run`], but returns `false` if this thread's work was cancelled, and some tasks may not have run.
pub fn run_cancellable(threads: usize, tasks: Range<i64>, pace: Pace, work: &Work<'_>) -> bool {
    let is_long = tasks.end - tasks.start > pace.most;
    if threads <= 1 && !is_long {
        let middle = if pace.is_backwards { tasks.start.midpoint(tasks.end) } else { tasks.start };
        let halves = [middle..tasks.end, tasks.start..middle];
        work(0, &mut halves.into_iter().filter(|half| !half.is_empty()));
        return true;
    }
    let job = Job::new(threads.max(1), tasks, work);
    let most = is_long.then(|| (pace.most / job.grain).max(1) as u64);
    let job = Job { is_backwards: pace.is_backwards, most, ..job };
    run_job(&job);
    !job.is_cancelled.load(Relaxed)
}

thread_local! {
    /// Says whether the job that this thread works on has been cancelled. It is null between jobs.
    static IS_CANCELLED: Cell<*const AtomicBool> = const { Cell::new(std::ptr::null()) };
}

/// Whether the work of this thread, or of the caller that it helps, has been cancelled.
pub fn should_stop() -> bool {
    // SAFETY: `work_as` sets the pointer only while it borrows the job.
    let (shared, own) = (unsafe { IS_CANCELLED.get().as_ref() }, cancel::is_requested());
    shared.filter(|_| own).inspect(|flag| flag.store(true, Relaxed));
    own || shared.is_some_and(|flag| flag.load(Relaxed))
}

fn run_job(job: &Job<'_>) {
    let threads = job.runs.len();
    let as_worker = |thread| float_mode::standard(|| job.work_as(thread));
    let assignments: PerThread<Assignment<'_>> =
        (1..threads).map(|thread| Assignment::new(&as_worker, thread)).collect();
    // A caller that wants few threads may find the first workers busy and later ones idle.
    let mut workers = (0..(threads - 1).max(cores::known() - 1)).filter_map(Worker::get);
    let assigned: PerThread<_> = assignments
        .iter()
        .map_while(|assignment| {
            // SAFETY: the assignments outlive the loop below, which withdraws each or waits for it.
            let takes = |it: &&Worker| unsafe { it.mailbox.offer(assignment, || it.wake()) };
            Some((workers.find(takes)?, assignment))
        })
        .collect();
    job.work_as(0);
    for (worker, assignment) in assigned {
        worker.mailbox.withdraw_or_wait(assignment);
    }
}

/// Pads a value to its own cache lines, to avoid false sharing.
#[repr(align(128))]
struct Padded<T>(T);

struct Job<'j> {
    work: &'j Work<'j>,
    tasks: Range<i64>,
    /// Tasks are handed out in grains of this many, so that a range of grains fits one atomic word.
    grain: i64,
    is_backwards: bool,
    /// The most grains that are taken at once, if the job is long enough to be cancelled between them.
    most: Option<u64>,
    is_cancelled: AtomicBool,
    /// Each thread's remaining range of grains: the start in the low 32 bits, the end in the high.
    runs: PerThread<Padded<AtomicU64>>,
}

impl<'j> Job<'j> {
    fn new(threads: usize, tasks: Range<i64>, work: &'j Work<'j>) -> Self {
        let count = tasks.end - tasks.start;
        let grain = (count >> 31) + 1;
        let (grains, threads) = ((count as u64).div_ceil(grain as u64), threads as u64);
        let edge = |thread: u64| grains * thread / threads;
        let runs =
            (0..threads).map(|n| Padded(AtomicU64::new(edge(n) | edge(n + 1) << 32))).collect();
        Self {
            work,
            tasks,
            grain,
            is_backwards: false,
            most: None,
            is_cancelled: false.into(),
            runs,
        }
    }

    /// Takes half of a thread's remaining range. Its owner and thieves take from opposite ends.
    fn take(&self, run: usize, own: bool) -> Option<Range<i64>> {
        let (mut taken, is_front) = (0..0, own != self.is_backwards);
        let halve = |word: u64| {
            let (first, end) = (word & u64::from(u32::MAX), word >> 32);
            let half = (end - first).div_ceil(2).min(self.most.unwrap_or(u64::MAX));
            taken = if is_front { first..first + half } else { end - half..end };
            (half > 0).then(|| if is_front { word + half } else { word - (half << 32) })
        };
        self.runs[run].0.fetch_update(Relaxed, Relaxed, halve).ok()?;
        let task =
            |grains: u64| (self.tasks.start + grains as i64 * self.grain).min(self.tasks.end);
        Some(task(taken.start)..task(taken.end))
    }

    fn work_as(&self, thread: usize) {
        let runs = (thread..self.runs.len()).chain(0..thread);
        let chunks = runs.flat_map(|run| std::iter::from_fn(move || self.take(run, run == thread)));
        let outer = IS_CANCELLED.replace(&self.is_cancelled);
        (self.work)(thread, &mut chunks.take_while(|_| self.most.is_none() || !should_stop()));
        IS_CANCELLED.set(outer);
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Worker {
    mailbox: Mailbox,
    /// `None` if the system refused to start it.
    thread: OnceLock<Option<Thread>>,
}

/// The table of workers, which is null until one is needed. No table is ever freed.
static WORKERS: AtomicPtr<[Worker; MAX_THREADS]> = AtomicPtr::new(null_mut());

/// A child of `fork` has none of its parent's workers and callers, so it starts afresh.
extern "C" fn forget_workers() {
    WORKERS.store(null_mut(), Relaxed);
    CALLERS.store(0, Relaxed);
    cores::forget();
}

// The child's handler only stores to atomics.
anyshape_core::fork_handlers!(watch_forks: None, None, Some(forget_workers));

fn workers() -> &'static [Worker] {
    if WORKERS.load(Acquire).is_null() {
        let table = Box::into_raw(Box::new(std::array::from_fn(|_| Worker::default())));
        watch_forks();
        // The loser of a race leaks one small table.
        let _ = WORKERS.compare_exchange(null_mut(), table, Release, Relaxed);
    }
    // SAFETY: the pointer was just set to a leaked box. Only `forget_workers` clears it, in a child
    // of `fork`, where this thread cannot be in the middle of this function.
    unsafe { &*WORKERS.load(Acquire) }
}

/// Passes a moment, as the given count of them in a wait for a worker.
fn pause(count: u64) {
    // The worker may be waiting for this very core.
    if count % 1024 == 1023 { thread::yield_now() } else { std::hint::spin_loop() }
}

impl Worker {
    /// Starts the worker when it is first asked for.
    fn get(number: usize) -> Option<&'static Self> {
        let worker = workers().get(number)?;
        let start = || {
            let spawned =
                thread::Builder::new().name(format!("anyshape-{number}")).spawn(|| worker.serve());
            spawned.ok().map(|handle| handle.thread().clone())
        };
        worker.thread.get_or_init(start).as_ref().map(|_| worker)
    }

    fn wake(&self) {
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
    }

    fn serve(&self) {
        let mut follower = cores::Follower::default();
        loop {
            follower.catch_up();
            if !self.serve_soon() {
                self.mailbox.sleep(thread::park);
            }
        }
    }

    /// Serves the next offer, and returns whether one came within [`SPIN`].
    fn serve_soon(&self) -> bool {
        let since = Instant::now();
        loop {
            for _ in 0..256 {
                if self.mailbox.serve() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if since.elapsed() >= SPIN {
                return false;
            }
            thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn concurrent_callers_each_get_every_task_run_once() {
        thread::scope(|scope| {
            for threads in [1, 2, 3, 7] {
                scope.spawn(move || {
                    for tasks in (0..200).chain([10_000]) {
                        let runs: Vec<AtomicU32> = (0..tasks).map(|_| 0.into()).collect();
                        run(threads, 0..tasks, &|_, chunks| {
                            chunks
                                .flatten()
                                .for_each(|task| _ = runs[task as usize].fetch_add(1, Relaxed));
                        });
                        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn more_tasks_than_fit_half_a_word_are_all_handed_out() {
        let (tasks, total) = ((1 << 40) + 3, AtomicU64::new(0));
        run(3, 0..tasks, &|_, chunks| {
            chunks.for_each(|chunk| _ = total.fetch_add((chunk.end - chunk.start) as u64, Relaxed));
        });
        assert_eq!(total.into_inner(), tasks as u64);
    }
}
