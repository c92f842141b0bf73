//! A loaded program: immutable, and safe to call from many threads at once.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyshape_ir::program::Procedure;
use anyshape_ir::run::RunError;
use anyshape_ir::{Recycler, Tensor};

use crate::Stats;
use crate::call::Call;
use crate::code::Code;
use crate::memory::Workspace;
use crate::pool::{self, Caller};
use crate::segment::Routine;
use crate::sink::{Delivered, Sink};

/// Kernels, weights, and the steps that join them.
pub struct Program {
    pub(crate) code: Code,
    pub(crate) weights: Vec<Tensor>,
    pub(crate) threads: usize,
    pub(crate) plan_hits: AtomicU64,
    pub(crate) plan_misses: AtomicU64,
    /// Where outputs and other tensors get their memory, and return it.
    pub(crate) recycler: Arc<Recycler>,
    main: Routine,
    calls: AtomicI64,
    /// Of calls that have ended. There are as many as have run at once.
    workspaces: Mutex<Vec<Workspace>>,
}

/// One launch, as it was timed.
#[derive(Clone, Debug)]
pub struct Event {
    /// The number in its [`anyshape_ir::program::About`].
    pub launch: usize,
    /// The position of the variant that ran.
    pub variant: usize,
    /// How many threads it could use.
    pub threads: usize,
    /// When it ran.
    pub time: Range<Instant>,
    /// As in its description, at this call's sizes.
    pub flops: i64,
    /// Likewise.
    pub bytes: i64,
}

impl Program {
    /// A program that runs on at most `threads` threads, or with `None`, on every core.
    ///
    /// # Safety
    ///
    /// `main` must describe the kernels of `code` truthfully, and have these `weights`. The host
    /// must have the CPU features that the kernels were compiled for. If a launch updates an
    /// input, nothing else may use that tensor's elements during a call.
    pub(crate) unsafe fn new(
        code: Code,
        main: Procedure,
        weights: Vec<Tensor>,
        threads: Option<usize>,
    ) -> Self {
        let threads = pool::thread_count(threads);
        let (plan_hits, plan_misses, recycler, calls, workspaces) = Default::default();
        let main = Routine::new(main);
        Self { code, weights, threads, plan_hits, plan_misses, recycler, main, calls, workspaces }
    }

    /// The outputs for these inputs, both in order.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        self.fresh(inputs, None)
    }

    /// Runs the program with a sink for each output, and says what became of each.
    pub fn run_to(
        &self,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
    ) -> Result<Vec<Delivered>, RunError> {
        self.call(inputs, sinks, None)
    }

    /// Runs the program and times each launch.
    pub fn profile(&self, inputs: &[Tensor]) -> Result<Vec<Event>, RunError> {
        let mut events = Vec::new();
        self.fresh(inputs, Some(&mut events)).map(|_| events)
    }

    /// The steps.
    pub fn procedure(&self) -> &Procedure {
        &self.main.procedure
    }

    fn fresh(
        &self,
        inputs: &[Tensor],
        events: Option<&mut Vec<Event>>,
    ) -> Result<Vec<Tensor>, RunError> {
        let sinks: Vec<_> = self.procedure().outputs.iter().map(|_| Sink::Tensor).collect();
        let delivered = self.call(inputs, &sinks, events)?;
        Ok(delivered.into_iter().filter_map(Delivered::into_tensor).collect())
    }

    fn call(
        &self,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
        events: Option<&mut Vec<Event>>,
    ) -> Result<Vec<Delivered>, RunError> {
        assert_eq!(sinks.len(), self.procedure().outputs.len());
        let idle = || self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = idle().pop().unwrap_or_default();
        let number = self.calls.fetch_add(1, Relaxed);
        let mut call = Call {
            program: self,
            caller: Caller::enter(),
            number,
            workspace: &mut workspace,
            events,
        };
        let outputs = call.run_main(&self.main, inputs, sinks);
        self.recycler.end_call();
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
            workspace_bytes: idle.iter().map(Workspace::used).sum::<usize>() + self.recycler.kept(),
            ..Stats::default()
        }
    }
}
