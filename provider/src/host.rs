//! [`Host`], the link between a session and a program that has this provider built in.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyshape::{Model, Options, Stats};
use anyshape_runtime::unstable::StatsExt;

/// Gives a session options that text cannot hold, such as operators in Python, and collects its
/// report and statistics. The session finds it by the provider option `host`.
pub struct Host {
    id: u64,
    pub(crate) options: Options,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    report: String,
    models: Vec<Arc<Model>>,
    /// The nodes of partitions that failed to compile in a call, by name, and why.
    refused: BTreeMap<String, String>,
}

static HOSTS: Mutex<BTreeMap<u64, Weak<Host>>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Host {
    /// A host whose sessions compile with `options`.
    pub fn new(options: Options) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        let host = Arc::new(Self { id, options, state: Mutex::default() });
        lock(&HOSTS).insert(id, Arc::downgrade(&host));
        host
    }

    /// The value of the provider option `host`.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What ran where, and why.
    pub fn report(&self) -> String {
        lock(&self.state).report.clone()
    }

    /// The sums over all partitions.
    pub fn stats(&self) -> Stats {
        let models = lock(&self.state).models.clone();
        let all = Vec::from_iter(models.iter().map(|model| model.stats()));
        let mut total = all.iter().copied().fold(Stats::default(), Stats::plus);
        total.workspace_bytes = all.iter().map(|stats| stats.workspace_bytes).sum();
        total
    }

    pub(crate) fn find(id: u64) -> Option<Arc<Self>> {
        lock(&HOSTS).get(&id)?.upgrade()
    }

    pub(crate) fn set_report(&self, report: String) {
        lock(&self.state).report = report;
    }

    pub(crate) fn add(&self, model: Arc<Model>) {
        lock(&self.state).models.push(model);
    }

    /// The nodes that later sessions leave to ONNX Runtime, since a call could not compile them.
    pub fn refused(&self) -> BTreeMap<String, String> {
        lock(&self.state).refused.clone()
    }

    pub(crate) fn refuse(&self, nodes: &[String], why: &str) {
        lock(&self.state).refused.extend(nodes.iter().map(|it| (it.clone(), why.to_owned())));
    }

    /// Forgets the partitions of an earlier session.
    pub(crate) fn start_session(&self) {
        lock(&self.state).models.clear();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        lock(&HOSTS).remove(&self.id);
    }
}
