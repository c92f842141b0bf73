//! [`Program`], a linked image. It is immutable, and many threads may call it at once.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyshape_core::{Recycler, Tensor, TensorError, float_mode, limits};
use anyshape_program::Procedure;
use anyshape_program::run::RunError;

use crate::call::{Call, CpuExecutor, Executor};
use crate::call_numbers::CallNumbers;
use crate::code::Code;
use crate::cuda::GpuProgram;
use crate::image::TargetCode;
use crate::memory::Workspace;
use crate::pool::{self, Caller};
use crate::segment::SegmentedProcedure;
use crate::sink::{Delivered, Sink};
use crate::{Operators, Options, Stats};

/// A program's kernels, loaded on the CPU or on a GPU.
pub enum LoadedKernels {
    Cpu(Code),
    Gpu(GpuProgram),
}

/// Loaded kernels, their weights, and the steps that launch them.
pub struct Program {
    kernels: LoadedKernels,
    pub(crate) weights: Vec<Tensor>,
    pub(crate) operators: Operators,
    pub(crate) threads: usize,
    /// The most threads that a native operator may use, even in a program for a GPU.
    pub(crate) host_threads: usize,
    /// The most bytes that a call may use. `weight_bytes` count towards it.
    pub(crate) memory_limit: usize,
    weight_bytes: usize,
    pub(crate) plan_hits: AtomicU64,
    pub(crate) plan_misses: AtomicU64,
    /// Allocates outputs and other owned tensors, and takes their memory back when they are
    /// dropped.
    pub(crate) recycler: Arc<Recycler>,
    main: SegmentedProcedure,
    calls: Arc<AtomicI64>,
    seed: Option<u64>,
    /// Idle workspaces. There are as many as calls have run at once.
    workspaces: Mutex<Vec<Workspace>>,
    /// Faster code, which serves every call from when it is set.
    successor: OnceLock<Box<Program>>,
}

/// The timing of one launch in a profile.
#[derive(Clone, Debug)]
pub struct Event {
    /// The launch's number, as in [`anyshape_program::About`].
    pub launch: usize,
    /// The position of the variant that ran.
    pub variant: usize,
    /// How many threads it could use.
    pub threads: usize,
    /// When it ran.
    pub time: Range<Instant>,
    /// Its arithmetic operations at this call's sizes.
    pub flops: i64,
    /// The bytes that it reads and writes at this call's sizes.
    pub bytes: i64,
}

impl Program {
    /// Makes a program with the thread count and the memory limit of `options`.
    ///
    /// # Safety
    ///
    /// `main` must describe `kernels` and `weights` truthfully, and the host must have the CPU
    /// features that the kernels were compiled for. If a launch updates an input, nothing else may
    /// use that tensor's elements during a call.
    pub(crate) unsafe fn new(
        kernels: LoadedKernels,
        main: Procedure,
        weights: Vec<Tensor>,
        operators: Operators,
        options: &Options,
    ) -> Self {
        let host_threads = pool::thread_count(options.threads);
        // On a GPU, all blocks of a launch share one scratch buffer, so plans are for one thread.
        let threads = if let LoadedKernels::Cpu(_) = kernels { host_threads } else { 1 };
        let (plan_hits, plan_misses, recycler, workspaces) = Default::default();
        let main = SegmentedProcedure::new(main);
        Self {
            kernels,
            memory_limit: options.memory_limit.unwrap_or_else(limits::memory),
            weight_bytes: weights.iter().map(Tensor::byte_len).sum(),
            weights,
            operators,
            threads,
            host_threads,
            plan_hits,
            plan_misses,
            recycler,
            main,
            calls: options.calls.clone().unwrap_or_default(),
            seed: options.seed,
            workspaces,
            successor: OnceLock::new(),
        }
    }

    /// Hands all later calls to other code, unless they were handed on before.
    ///
    /// # Safety
    ///
    /// `faster` must be the compiler's unchanged output for the same graph, weights and CPU level.
    pub unsafe fn hand_over(&self, faster: &TargetCode) -> crate::Result<()> {
        let (plan_hits, plan_misses, workspaces, successor) = Default::default();
        let faster = Self {
            kernels: LoadedKernels::Cpu(faster.load()?),
            main: SegmentedProcedure::new(faster.procedure.clone()),
            weights: self.weights.clone(),
            operators: self.operators.clone(),
            recycler: self.recycler.clone(),
            calls: self.calls.clone(),
            plan_hits,
            plan_misses,
            workspaces,
            successor,
            ..*self
        };
        let _ = self.successor.set(Box::new(faster));
        Ok(())
    }

    /// Moves the idle workspaces to huge pages now, which the system otherwise does in its own time.
    pub fn use_huge_pages(&self) {
        let mut idle = self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        idle.iter_mut().for_each(|workspace| workspace.use_huge_pages(true));
    }

    /// The program that serves calls now.
    fn current(&self) -> &Self {
        self.successor.get().map_or(self, Box::as_ref)
    }

    /// Runs the program. Inputs and outputs are in the procedure's order.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        self.run_to_tensors(inputs, None)
    }

    /// Runs the program, and delivers each output to its sink.
    pub fn run_to(
        &self,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
    ) -> Result<Vec<Delivered>, RunError> {
        float_mode::standard(|| self.call(inputs, sinks, None))
    }

    /// Runs the program and times each launch.
    pub fn profile(&self, inputs: &[Tensor]) -> Result<Vec<Event>, RunError> {
        let mut events = Vec::new();
        self.run_to_tensors(inputs, Some(&mut events)).map(|_| events)
    }

    /// Returns `tensor` in the memory that the kernels read: on the GPU, or on the host.
    pub fn place(&self, tensor: &Tensor) -> Result<Tensor, TensorError> {
        match &self.kernels {
            LoadedKernels::Cpu(_) => tensor.to_host(),
            LoadedKernels::Gpu(gpu) => gpu.with_session(|session| session.place(tensor)),
        }
    }

    /// Whether it runs on a GPU.
    pub fn is_on_device(&self) -> bool {
        matches!(self.kernels, LoadedKernels::Gpu(_))
    }

    /// The program's top-level procedure.
    pub fn procedure(&self) -> &Procedure {
        &self.current().main.procedure
    }

    fn run_to_tensors(
        &self,
        inputs: &[Tensor],
        events: Option<&mut Vec<Event>>,
    ) -> Result<Vec<Tensor>, RunError> {
        let sinks: Vec<_> = self.procedure().outputs.iter().map(|_| Sink::Tensor).collect();
        let delivered = float_mode::standard(|| self.call(inputs, &sinks, events))?;
        Ok(delivered.into_iter().filter_map(Delivered::into_tensor).collect())
    }

    fn call(
        &self,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
        events: Option<&mut Vec<Event>>,
    ) -> Result<Vec<Delivered>, RunError> {
        assert_eq!(sinks.len(), self.procedure().outputs.len());
        let program = self.current();
        let (main, held) = (&program.main, self.weight_bytes);
        let call_numbers = CallNumbers::new(self.calls.fetch_add(1, Relaxed), self.seed);
        let code = match &program.kernels {
            LoadedKernels::Cpu(code) => code,
            LoadedKernels::Gpu(gpu) => {
                return gpu.with_session(|session| {
                    Call { program, executor: Executor::Gpu(session), call_numbers, held, events }
                        .run_main(main, inputs, sinks)
                });
            }
        };
        let idle = || self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut workspace, caller) = (idle().pop().unwrap_or_default(), Caller::enter());
        let executor = Executor::Cpu(
            CpuExecutor { code, caller: &caller, is_backwards: false },
            &mut workspace,
        );
        let outputs =
            Call { program, executor, call_numbers, held, events }.run_main(main, inputs, sinks);
        self.recycler.end_call();
        workspace.end_call();
        idle().push(workspace);
        outputs
    }

    /// The counts of plans, memory and graph launches since the program was loaded.
    pub fn stats(&self) -> Stats {
        let idle = self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let (kept, graph_launches) = if let LoadedKernels::Gpu(gpu) = &self.kernels {
            (gpu.kept(), gpu.replays())
        } else {
            (self.recycler.kept(), 0)
        };
        let both = || [self].into_iter().chain(self.successor.get().map(Box::as_ref));
        Stats {
            graph_launches,
            plan_hits: both().map(|it| it.plan_hits.load(Relaxed)).sum(),
            plan_misses: both().map(|it| it.plan_misses.load(Relaxed)).sum(),
            workspace_bytes: idle.iter().map(Workspace::used).sum::<usize>() + kept,
            ..Stats::default()
        }
    }
}
