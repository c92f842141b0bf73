//! One call's use of a device. Work is queued, and the host waits only where it needs a result.

use std::ops::Range;
use std::sync::Arc;

use anyshape_core::{DType, Tensor, TensorError};
use anyshape_program::run::RunError;
use anyshape_program::{Block, Launch, WIDEST_ACCESS};
use rustc_hash::FxHashMap;

use super::device::{Device, Memory};
use super::{Command, DriverResult, Kernels, Replay, Span, Stream};
use crate::memory::ShrinkPolicy;
use crate::plan::LaunchPlan;

/// Fewer kernels than this are launched as quickly without a graph.
const MIN_KERNELS_IN_GRAPH: usize = 3;

/// The most lists of commands that a stream remembers.
const MAX_GRAPHS: usize = 128;

/// How many bytes and allocations a loop may queue before it waits for the device.
const MAX_RUN_AHEAD: (usize, usize) = (64 << 20, 128);

const STATUS_BYTES: usize = 16;

/// A stream, with the graphs, the status words and the workspace that only it uses.
pub struct StreamState {
    /// The commands of recent segments, with a CUDA graph for each list that has run twice.
    /// Commands hold all their addresses and sizes, so equal lists can always share a graph.
    graphs: FxHashMap<Vec<Command>, Option<Replay>>,
    replays: u64,
    stream: Box<dyn Stream>,
    status: Arc<Memory>,
    workspace: Option<Arc<Memory>>,
    shrink_policy: ShrinkPolicy,
}

impl StreamState {
    pub(super) fn new(device: &Arc<Device>, kernels: &Arc<dyn Kernels>) -> DriverResult<Self> {
        static CLEAR: [u8; STATUS_BYTES] = [0; STATUS_BYTES];
        let (mut stream, status) = (
            device.retry_after_freeing(|| kernels.clone().stream())?,
            device.allocate(STATUS_BYTES)?,
        );
        // SAFETY: the source must last until the next wait, and it is a static.
        unsafe { stream.upload(status.span.part(0..STATUS_BYTES), &CLEAR) }?;
        let (graphs, replays, workspace, shrink_policy) = Default::default();
        Ok(Self { graphs, replays, stream, status, workspace, shrink_policy })
    }

    /// Drops the graphs and the workspace, which only speed up the next call.
    pub fn shrink(&mut self) {
        (self.graphs, self.workspace) = Default::default();
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, |memory| memory.span.len)
    }

    pub fn replays(&self) -> u64 {
        self.replays
    }
}

pub struct Session<'s> {
    device: &'s Arc<Device>,
    state: &'s mut StreamState,
    queued: Vec<Command>,
    /// Whether a kernel that can fail was launched since the status was read.
    may_have_failed: bool,
    /// Whether the stream has been given work since it was waited for.
    is_busy: bool,
    /// Memory that queued work may use. It must not be reused until the next wait.
    memory_in_use: Vec<Arc<Memory>>,
    tensors_in_use: Vec<Tensor>,
}

impl<'s> Session<'s> {
    pub(super) fn new(device: &'s Arc<Device>, state: &'s mut StreamState) -> Self {
        let (queued, may_have_failed, memory_in_use, tensors_in_use) = Default::default();
        Self {
            device,
            state,
            queued,
            may_have_failed,
            is_busy: true,
            memory_in_use,
            tensors_in_use,
        }
    }

    pub(super) fn end(mut self) -> DriverResult {
        self.queued.clear();
        self.wait()?;
        if self.state.shrink_policy.should_shrink(self.state.workspace_bytes()) {
            self.state.workspace = None;
        }
        Ok(())
    }

    fn allocate(&mut self, bytes: usize) -> DriverResult<Arc<Memory>> {
        let memory = self.device.allocate(bytes)?;
        self.memory_in_use.push(memory.clone());
        Ok(memory)
    }

    fn stream(&mut self) -> &mut dyn Stream {
        self.is_busy = true;
        &mut *self.state.stream
    }

    /// Allocates device memory, and queues a copy of `bytes` to it.
    ///
    /// # Safety
    ///
    /// `bytes` must stay valid and unchanged until the next wait.
    pub(super) unsafe fn upload(&mut self, bytes: &[u8]) -> DriverResult<Arc<Memory>> {
        let memory = self.allocate(bytes.len())?;
        if !bytes.is_empty() {
            // SAFETY: `Stream::upload` has this function's own contract.
            unsafe { self.stream().upload(memory.span.part(0..bytes.len()), bytes) }?;
        }
        Ok(memory)
    }

    /// Returns `tensor` on the device, and uploads it unless it is there already.
    pub fn place(&mut self, tensor: &Tensor) -> DriverResult<Tensor> {
        let Some(span) = self.device.find(tensor) else {
            let host = tensor.to_host()?;
            self.tensors_in_use.push(host.clone());
            // SAFETY: the bytes must last until the next wait, and `tensors_in_use` keeps them
            // until then.
            let memory = unsafe { self.upload(host.as_bytes()) }?;
            return memory.tensor(host.dtype(), host.shape(), 0..host.as_bytes().len());
        };
        self.tensors_in_use.push(tensor.clone());
        if span.address.is_multiple_of(WIDEST_ACCESS as u64) {
            return Ok(tensor.clone());
        }
        // Kernels need aligned buffers, and another library's view may start anywhere.
        let aligned = self.tensor(tensor.dtype(), tensor.shape())?;
        let to = self.span(&aligned);
        self.stream().copy(to, span).map(|()| aligned)
    }

    /// Waits for all queued work, and returns `tensor` on the host.
    pub fn fetch(&mut self, tensor: &Tensor) -> DriverResult<Tensor> {
        self.wait()?;
        tensor.to_host()
    }

    /// Allocates an uninitialised tensor on the device.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> DriverResult<Tensor> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        self.allocate(bytes)?.tensor(dtype, shape, 0..bytes)
    }

    /// The memory of a tensor on this device, which is then kept alive until the next wait.
    pub fn span(&mut self, tensor: &Tensor) -> Span {
        self.tensors_in_use.push(tensor.clone());
        self.device.find(tensor).expect("a call places its tensors before it uses them")
    }

    /// Joins `parts`, of this type and shape, along a new first axis.
    pub fn stack(
        &mut self,
        dtype: DType,
        shape: &[usize],
        parts: &[Tensor],
    ) -> DriverResult<Tensor> {
        let whole = self.tensor(dtype, shape)?;
        let (to, mut end) = (self.span(&whole), 0);
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let from = self.span(part);
            end += from.len;
            self.stream().copy(to.part(end - from.len..end), from)?;
        }
        Ok(whole)
    }

    /// Makes the workspace at least this large. What an earlier segment left there may be lost.
    pub fn reserve(&mut self, bytes: usize) -> DriverResult {
        self.state.shrink_policy.note(bytes);
        if self.state.workspace.is_none() || self.state.workspace_bytes() < bytes {
            self.wait()?;
            self.state.workspace = None;
            self.state.workspace = Some(self.device.allocate(bytes)?);
        }
        Ok(())
    }

    pub fn in_workspace(&self, range: Range<usize>) -> Span {
        self.state.workspace.as_ref().expect("a segment reserves its workspace").span.part(range)
    }

    /// Queues each phase of the step at `position`, given its inputs and then its outputs.
    /// If it `updates`, some output already holds values.
    pub fn queue(
        &mut self,
        (position, launch): (usize, &Launch),
        planned: &LaunchPlan,
        operands: &[Span],
        updates: bool,
    ) -> DriverResult {
        let variant = &launch.variants[planned.variant];
        let scratch = planned.scratch.iter().map(|range| self.in_workspace(range.clone()));
        let buffers: smallvec::SmallVec<_> = operands.iter().copied().chain(scratch).collect();
        let mut fresh = planned.scratch.len() + if updates { 0 } else { launch.outputs.len() };
        let later = planned.later.iter().map(|(tasks, dims)| (*tasks, dims));
        for (tasks, dims) in
            [(planned.tasks, &planned.dims)].into_iter().chain(later).filter(|phase| phase.0 > 0)
        {
            if tasks > Block::MOST_IN_GRID {
                let (operator, most) = (&launch.about.operator, Block::MOST_IN_GRID);
                let problem =
                    format!("a {operator} needs {tasks} blocks, but a launch has at most {most}");
                return Err(TensorError::Device(problem));
            }
            self.may_have_failed |= !variant.faults.is_empty();
            self.queued.push(Command {
                kernel: variant.kernel,
                blocks: tasks as u32,
                status: self.state.status.span.part(0..STATUS_BYTES),
                ticket: (position as u64) << 32,
                buffers: buffers.clone(),
                fresh: std::mem::take(&mut fresh),
                dims: dims[..].into(),
            });
        }
        Ok(())
    }

    /// Launches what is queued.
    pub fn flush(&mut self) -> DriverResult {
        self.is_busy |= !self.queued.is_empty();
        let (commands, StreamState { graphs, replays, stream, .. }) =
            (std::mem::take(&mut self.queued), &mut *self.state);
        if commands.len() < MIN_KERNELS_IN_GRAPH {
            return stream.launch(&commands);
        }
        if let Some(graph) = graphs.get_mut(&commands) {
            // A graph only saves time, so if it cannot be recorded, launch the kernels one by one.
            *graph = graph.take().or_else(|| stream.record(&commands).ok());
            *replays += u64::from(graph.is_some());
            return graph.as_mut().map_or_else(|| stream.launch(&commands), |replay| replay());
        }
        stream.launch(&commands)?;
        if graphs.len() == MAX_GRAPHS {
            graphs.clear();
        }
        graphs.insert(commands, None);
        Ok(())
    }

    pub fn wait(&mut self) -> DriverResult {
        self.flush()?;
        if self.is_busy {
            self.state.stream.wait()?;
        }
        self.is_busy = false;
        self.memory_in_use.clear();
        self.tensors_in_use.clear();
        Ok(())
    }

    /// Waits for the device if the host has run so far ahead that queued work holds much memory.
    pub fn pace(&mut self) -> DriverResult {
        let held: usize = self.memory_in_use.iter().map(|memory| memory.span.len).sum();
        if held > MAX_RUN_AHEAD.0 || self.memory_in_use.len() > MAX_RUN_AHEAD.1 {
            self.wait()
        } else {
            Ok(())
        }
    }

    /// Launches what is queued, and waits for it if any of it can fail. On a fault, `error` gets
    /// the position of the first step that failed, its fault code and its detail.
    pub fn check(
        &mut self,
        error: impl FnOnce(usize, usize, i64) -> RunError,
    ) -> Result<(), RunError> {
        if !std::mem::take(&mut self.may_have_failed) {
            return Ok(self.flush()?);
        }
        self.flush()?;
        let (mut status, from) = ([[0; 8]; 2], self.state.status.span.part(0..STATUS_BYTES));
        self.state.stream.download(from, status.as_flattened_mut())?;
        self.is_busy = false;
        self.wait()?;
        match status.map(i64::from_le_bytes) {
            [0, _] => Ok(()),
            [word, detail] => Err(error((word >> 32) as usize, word as u32 as usize, detail)),
        }
    }
}
