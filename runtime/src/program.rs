//! [`Program`], a linked image. It is immutable, and many threads may call it at once.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyshape_core::{Tensor, TensorError, float_mode};
use anyshape_program::Procedure;
use anyshape_program::run::RunError;
use rustc_hash::FxHashSet;

use crate::account::{Account, Charge};
use crate::call::{Call, CpuExecutor, Executor, Joining};
use crate::call_numbers::CallNumbers;
use crate::code::Code;
use crate::cuda::GpuProgram;
use crate::image::TargetCode;
use crate::pool::{self, Caller};
use crate::segment::SegmentedProcedure;
use crate::sink::{Delivered, Sink};
use crate::{Cpu, Operators, Options, Stats, cores};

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
    /// The most threads of a call. `None` is one for each core.
    threads: Option<usize>,
    pub(crate) account: Arc<Account>,
    /// The weights that no earlier program of the model has.
    weight_charge: Arc<Charge>,
    /// The back end and the CPU level of the code, where they are known.
    backend: Option<&'static str>,
    cpu: Option<Cpu>,
    pub(crate) plan_hits: AtomicU64,
    pub(crate) plan_misses: AtomicU64,
    pub(crate) main: SegmentedProcedure,
    seed: Option<u64>,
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
        (code, main): (&TargetCode, Procedure),
        mut weights: Vec<Tensor>,
        operators: Operators,
        options: &Options,
    ) -> Result<Self, TensorError> {
        let account = options.account.clone().unwrap_or_else(|| Account::new(options.memory_limit));
        let own_bytes = match kernels {
            LoadedKernels::Cpu(_) => share(&mut weights, &options.known_weights)?,
            LoadedKernels::Gpu(_) => 0,
        };
        let (plan_hits, plan_misses, successor) = Default::default();
        Ok(Self {
            kernels,
            weights,
            operators,
            threads: options.threads,
            weight_charge: account.add(own_bytes).into(),
            account,
            backend: code.backend_name(),
            cpu: Cpu::from_name(&code.target),
            plan_hits,
            plan_misses,
            main: SegmentedProcedure::new(main),
            seed: options.seed,
            successor,
        })
    }

    /// The most threads that a native operator may use, even in a program for a GPU.
    pub(crate) fn host_threads(&self) -> usize {
        pool::thread_count(self.threads.or(Some(cores::known())))
    }

    /// The threads that plans are for. On a GPU, all blocks of a launch share one scratch buffer.
    pub(crate) fn threads(&self) -> usize {
        if self.is_on_device() { 1 } else { self.host_threads() }
    }

    /// The weights, by their numbers.
    pub fn weights(&self) -> &[Tensor] {
        &self.weights
    }

    /// Hands all later calls to other code, unless they were handed on before.
    ///
    /// # Safety
    ///
    /// `faster` must be the compiler's unchanged output for the same graph, weights and CPU level.
    pub unsafe fn hand_over(&self, faster: &TargetCode) -> crate::Result<()> {
        let (plan_hits, plan_misses, successor) = Default::default();
        let faster = Self {
            kernels: LoadedKernels::Cpu(faster.load()?),
            main: SegmentedProcedure::new(faster.procedure.clone()),
            weights: self.weights.clone(),
            operators: self.operators.clone(),
            account: self.account.clone(),
            weight_charge: self.weight_charge.clone(),
            backend: faster.backend_name(),
            plan_hits,
            plan_misses,
            successor,
            ..*self
        };
        let _ = self.successor.set(Box::new(faster));
        Ok(())
    }

    /// Moves the idle workspaces to huge pages now, which the system otherwise does in its own time.
    pub fn use_huge_pages(&self) {
        self.account.use_huge_pages();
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
        self.with_call(events, |call| call.run_main(&call.program.main, inputs, sinks))
    }

    /// Runs the program on the inputs of several rows, each as if it were alone, and gives the outputs of each
    /// that are `wanted`. They may share memory with the inputs and with each other.
    pub(crate) fn run_rows(
        &self,
        rows: &[Vec<Tensor>],
        joining: Joining<'_>,
        wanted: &[bool],
    ) -> Result<Vec<Vec<Option<Tensor>>>, RunError> {
        float_mode::standard(|| self.with_call(None, |call| call.run_rows(rows, joining, wanted)))
    }

    pub(crate) fn next_call(&self) -> CallNumbers {
        CallNumbers::new(self.account.calls.fetch_add(1, Relaxed), self.seed)
    }

    fn with_call<T>(
        &self,
        events: Option<&mut Vec<Event>>,
        work: impl FnOnce(&mut Call<'_, '_>) -> Result<T, RunError>,
    ) -> Result<T, RunError> {
        let (program, held, call_numbers) = (self.current(), 0, self.next_call());
        match &program.kernels {
            LoadedKernels::Cpu(code) => self.account.with_workspace(|workspace| {
                let host = CpuExecutor { code, caller: &Caller::enter(), is_backwards: false };
                let executor = Executor::Cpu(host, workspace);
                work(&mut Call { program, executor, call_numbers, held, events })
            }),
            LoadedKernels::Gpu(gpu) => gpu.with_session(|session| {
                cores::count();
                let executor = Executor::Gpu(session);
                work(&mut Call { program, executor, call_numbers, held, events })
            }),
        }
    }

    /// The counts of plans, memory and graph launches since the program was loaded.
    pub fn stats(&self) -> Stats {
        let (workspace_bytes, graph_launches) = match &self.kernels {
            LoadedKernels::Gpu(gpu) => (gpu.kept(), gpu.replays()),
            LoadedKernels::Cpu(_) => (self.account.spare(), 0),
        };
        let both = || [self].into_iter().chain(self.successor.get().map(Box::as_ref));
        Stats {
            graph_launches,
            plan_hits: both().map(|it| it.plan_hits.load(Relaxed)).sum(),
            plan_misses: both().map(|it| it.plan_misses.load(Relaxed)).sum(),
            workspace_bytes,
            backend: self.current().backend,
            cpu: self.cpu,
            ..Stats::default()
        }
    }
}

/// Replaces each of `weights` that is among `known` by that one, and returns the bytes of the others. If any
/// is replaced, the others are copied, so that their block can be freed.
#[expect(clippy::mutable_key_type, reason = "a tensor's elements never change")]
fn share(weights: &mut [Tensor], known: &[Tensor]) -> Result<usize, TensorError> {
    let known = FxHashSet::from_iter(known);
    let found = Vec::from_iter(weights.iter().map(|weight| known.get(weight)));
    let (mut own_bytes, any) = (0, found.iter().any(Option::is_some));
    for (weight, found) in weights.iter_mut().zip(found) {
        own_bytes += if found.is_some() { 0 } else { weight.byte_len() };
        match found {
            Some(&same) => *weight = same.clone(),
            None if any => *weight = weight.clone().detached()?,
            None => {}
        }
    }
    Ok(own_bytes)
}
