//! A loaded program: immutable, and safe to call from many threads at once.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyshape_ir::Tensor;
use anyshape_ir::program::Procedure;
use anyshape_ir::run::RunError;

use crate::Code;
use crate::call::Call;
use crate::memory::Workspace;
use crate::segment::Routine;

/// Kernels, weights, and the steps that join them.
pub struct Program {
    pub(crate) code: Arc<Code>,
    pub(crate) weights: Vec<Tensor>,
    pub(crate) threads: usize,
    pub(crate) plan_hits: AtomicU64,
    pub(crate) plan_misses: AtomicU64,
    main: Routine,
    calls: AtomicI64,
    /// Of calls that have ended. There are as many as have run at once.
    workspaces: Mutex<Vec<Workspace>>,
}

/// What a program has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// How often a shape's plan was found in the cache.
    pub plan_hits: u64,
    /// How often one had to be made.
    pub plan_misses: u64,
    /// The memory that is kept for the next calls.
    pub workspace_bytes: usize,
}

impl Program {
    /// A program that runs on at most `threads` threads, or with `None`, on every core.
    ///
    /// # Safety
    ///
    /// `main` must describe the kernels of `code` truthfully, and have these `weights`. The host
    /// must have the CPU features that the kernels were compiled for.
    pub unsafe fn new(
        code: Arc<Code>,
        main: Procedure,
        weights: Vec<Tensor>,
        threads: Option<usize>,
    ) -> Self {
        let threads = threads.unwrap_or_else(crate::pool::cores).clamp(1, crate::pool::MAX_THREADS);
        let (plan_hits, plan_misses, calls, workspaces) = Default::default();
        let main = Routine::new(main);
        Self { code, weights, threads, plan_hits, plan_misses, main, calls, workspaces }
    }

    /// The outputs for these inputs, both in order.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        let idle = || self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = idle().pop().unwrap_or_default();
        let number = self.calls.fetch_add(1, Relaxed);
        let outputs =
            Call { program: self, number, workspace: &mut workspace }.run(&self.main, &[], inputs);
        workspace.end_call();
        idle().push(workspace);
        outputs
    }

    /// Counts since the program was loaded.
    pub fn stats(&self) -> Stats {
        let idle = self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        Stats {
            plan_hits: self.plan_hits.load(Relaxed),
            plan_misses: self.plan_misses.load(Relaxed),
            workspace_bytes: idle.iter().map(Workspace::len).sum(),
        }
    }
}
