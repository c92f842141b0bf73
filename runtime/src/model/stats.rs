//! [`Stats`], and the counters of calls behind it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::unstable::StatsExt;
use crate::{Cpu, ErrorKind, Result};

const BUCKETS: usize = 32;

/// Counters of a model's calls, compiles, plans and memory since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Programs that were compiled, at load included. It is 0 for an artifact or a cached program.
    pub compiles: usize,
    /// The kernels in all programs that were compiled.
    pub kernels_compiled: usize,
    /// How often the plan for a call's sizes was found in the cache.
    pub plan_hits: u64,
    /// How often the plan for a call's sizes had to be computed.
    pub plan_misses: u64,
    /// The bytes that are kept for the intermediate values and the outputs of later calls.
    pub workspace_bytes: usize,
    /// On a GPU, how often one CUDA graph was launched in place of many kernels.
    pub graph_launches: u64,
    /// The calls that have ended, with a result or with an error.
    pub calls: u64,
    /// A histogram of the times of the calls that gave a result. Entry `n` counts those that took under `2^n`
    /// microseconds and at least half of that. The first and the last also count all that lie beyond them.
    pub latency: [u64; BUCKETS],
    /// `cranelift` or `llvm`: the back end of the code that calls run now. An older artifact does not tell.
    pub backend: Option<&'static str>,
    /// The CPU level of that code, unless it is for a GPU.
    pub cpu: Option<Cpu>,
    pub(crate) errors: [u64; ErrorKind::ALL.len()],
}

impl Stats {
    /// Each kind of error that calls have ended with, and how many did.
    pub fn errors(&self) -> impl Iterator<Item = (ErrorKind, u64)> {
        ErrorKind::ALL.into_iter().zip(self.errors).filter(|(_, count)| *count > 0)
    }
}

impl StatsExt for Stats {
    fn of_compile(kernels: usize) -> Self {
        Self { compiles: 1, kernels_compiled: kernels, ..Self::default() }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            compiles: self.compiles + other.compiles,
            kernels_compiled: self.kernels_compiled + other.kernels_compiled,
            plan_hits: self.plan_hits + other.plan_hits,
            plan_misses: self.plan_misses + other.plan_misses,
            // The programs of a model share their spare memory.
            workspace_bytes: self.workspace_bytes.max(other.workspace_bytes),
            backend: self.backend.or(other.backend),
            cpu: self.cpu.or(other.cpu),
            graph_launches: self.graph_launches + other.graph_launches,
            calls: self.calls + other.calls,
            latency: std::array::from_fn(|n| self.latency[n] + other.latency[n]),
            errors: std::array::from_fn(|n| self.errors[n] + other.errors[n]),
        }
    }
}

#[derive(Default)]
pub struct Tally {
    latency: [AtomicU64; BUCKETS],
    errors: [AtomicU64; ErrorKind::ALL.len()],
}

impl Tally {
    /// Makes a call, and counts its time or its error.
    pub fn count<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let (start, result) = (Instant::now(), call());
        let counter = match &result {
            Ok(_) => {
                &self.latency[start
                    .elapsed()
                    .as_micros()
                    .checked_ilog2()
                    .map_or(0, |log| log as usize + 1)
                    .min(BUCKETS - 1)]
            }
            Err(error) => &self.errors[error.kind() as usize],
        };
        counter.fetch_add(1, Relaxed);
        result
    }

    pub fn added_to(&self, stats: Stats) -> Stats {
        let latency = self.latency.each_ref().map(|count| count.load(Relaxed));
        let errors = self.errors.each_ref().map(|count| count.load(Relaxed));
        Stats { calls: latency.iter().chain(&errors).sum(), latency, errors, ..stats }
    }
}
