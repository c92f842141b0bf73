//! The memory that one model holds, across all its programs and states, and the limit on it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyshape_core::fork::Lock;
use anyshape_core::{Recycler, TensorError, limits};

use crate::memory::Workspace;

/// Less memory than this is not checked against the machine's, and is not worth giving back.
const NEGLIGIBLE: usize = 16 << 20;

/// How long a model may go without a call before it gives back its spare memory.
const IDLE: Duration = Duration::from_secs(5);

/// What the programs and the states of one model share.
#[derive(Default)]
pub struct Account {
    /// `None` is what the machine or the cgroup has.
    limit: Option<usize>,
    /// The bytes of all live [`Charge`]s: the weights and the states.
    held: AtomicUsize,
    /// How many calls have begun. No program repeats another's random numbers.
    pub(crate) calls: AtomicI64,
    /// Allocates outputs and other owned tensors, and takes their memory back when they are dropped.
    pub(crate) recycler: Arc<Recycler>,
    /// Idle workspaces. There are as many as calls have run at once.
    workspaces: Lock<Vec<Workspace>>,
    /// When the last call ended, if it is among [`WATCHED`].
    last_call: Lock<Option<Instant>>,
    /// Whether the recycler may have to keep less than usual.
    is_capped: AtomicBool,
}

/// Bytes that count towards a model's limit until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.held.fetch_sub(self.bytes, Relaxed);
    }
}

impl Account {
    /// An empty account with this limit.
    pub fn new(limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
    }

    /// Counts `bytes` whatever the limit.
    pub(crate) fn add(self: &Arc<Self>, bytes: usize) -> Charge {
        self.held.fetch_add(bytes, Relaxed);
        Charge { account: self.clone(), bytes }
    }

    /// Counts `bytes`, unless they would exceed the limit.
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, TensorError> {
        let charge = self.add(bytes);
        self.make_room(0).map(|()| charge)
    }

    /// Fails unless `bytes` fit beside what is held. Spare memory that would not fit too is freed.
    pub(crate) fn make_room(&self, bytes: usize) -> Result<(), TensorError> {
        let needed = self.held.load(Relaxed).saturating_add(bytes);
        if self.limit.is_none() && needed < NEGLIGIBLE && !self.is_capped.load(Relaxed) {
            return Ok(());
        }
        let limit = self.limit.unwrap_or_else(limits::memory);
        TensorError::unless_within(needed, limit)?;
        let mut idle = self.workspaces.lock();
        if used(&idle) > limit - needed {
            idle.clear();
        }
        self.recycler.keep_at_most(limit - needed - used(&idle));
        self.is_capped.store(needed >= NEGLIGIBLE, Relaxed);
        Ok(())
    }

    /// Lends a workspace for one call.
    pub(crate) fn with_workspace<T>(self: &Arc<Self>, call: impl FnOnce(&mut Workspace) -> T) -> T {
        let mut workspace = self.workspaces.lock().pop().unwrap_or_default();
        let result = call(&mut workspace);
        self.recycler.end_call();
        workspace.end_call();
        // Outputs return to the recycler later, so any call that was checked may leave spare memory.
        let may_be_large = self.limit.is_some() || self.is_capped.load(Relaxed);
        self.workspaces.lock().push(workspace);
        if may_be_large {
            if self.last_call.lock().replace(Instant::now()).is_none() {
                WATCHED.lock().push(Arc::downgrade(self));
            }
            start_watcher();
        }
        result
    }

    /// Moves the idle workspaces to huge pages now, which the system otherwise does in its own time.
    pub fn use_huge_pages(&self) {
        self.workspaces.lock().iter_mut().for_each(|workspace| workspace.use_huge_pages(true));
    }

    /// The bytes that are kept for later calls.
    pub(crate) fn spare(&self) -> usize {
        used(&self.workspaces.lock()) + self.recycler.kept()
    }

    /// Gives back the spare memory if the model has been idle for long enough, and returns whether it has.
    fn release_if_idle(&self) -> bool {
        let mut last_call = self.last_call.lock();
        last_call.take_if(|time| time.elapsed() >= IDLE);
        if last_call.is_none() {
            if self.spare() >= NEGLIGIBLE {
                self.workspaces.lock().clear();
            }
            self.recycler.keep_at_most(0);
            self.is_capped.store(true, Relaxed);
        }
        last_call.is_none()
    }
}

impl std::fmt::Debug for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Account").field("limit", &self.limit).finish_non_exhaustive()
    }
}

fn used(workspaces: &[Workspace]) -> usize {
    workspaces.iter().map(Workspace::used).sum()
}

/// The accounts that may have spare memory.
static WATCHED: Lock<Vec<Weak<Account>>> = Lock::new(Vec::new());

/// The process in which a thread watches them, or 0. A child of `fork` needs a thread of its own.
static WATCHER: AtomicU32 = AtomicU32::new(0);

fn start_watcher() {
    let process = std::process::id();
    let watch = || {
        loop {
            thread::sleep(IDLE / 5);
            let mut watched = WATCHED.lock();
            watched.retain(|account| account.upgrade().is_some_and(|it| !it.release_if_idle()));
            if watched.is_empty() {
                return WATCHER.store(0, Relaxed);
            }
        }
    };
    if WATCHER.swap(process, Relaxed) != process
        && thread::Builder::new().name("anyshape-idle".into()).spawn(watch).is_err()
    {
        WATCHER.store(0, Relaxed);
    }
}
