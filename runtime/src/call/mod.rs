//! One call of a program: its symbols, its buffers, and its steps in order.

mod device;
mod guarded;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyshape_ir::dim::Env;
use anyshape_ir::graph::{Kind, NativeCall};
use anyshape_ir::program::{self, Launch, Slot, Step, Storage, View};
use anyshape_ir::run::{self, RunError};
use anyshape_ir::{AlignedBytes, DType, Tensor, TensorError};
use smallvec::SmallVec;

use crate::code::Code;
use crate::cuda::Session;
use crate::memory::Workspace;
use crate::native::Means;
use crate::plan::{Plan, Planned};
use crate::pool;
use crate::program::{Event, Program};
use crate::segment::{Routine, Segment, is_needed};
use crate::sink::{Buffer, Delivered, Sink};

pub struct Call<'p, 's> {
    pub program: &'p Program,
    pub worker: Worker<'p, 's>,
    /// How many calls came before.
    pub number: i64,
    /// The bytes of the weights, and of the tensors of the routines around the one that runs.
    pub held: usize,
    /// Where launches are recorded, in a profile.
    pub events: Option<&'p mut Vec<Event>>,
}

/// What runs a call's kernels.
pub enum Worker<'p, 's> {
    Cpu(Host<'p>, &'p mut Workspace),
    Gpu(&'p mut Session<'s>),
}

#[derive(Clone, Copy)]
pub struct Host<'p> {
    pub code: &'p Code,
    pub caller: &'p pool::Caller,
}

/// The state of one routine.
struct Frame<'r> {
    routine: &'r Routine,
    inputs: Cow<'r, [Tensor]>,
    /// For each output. A body has none.
    sinks: &'r [Sink<'r>],
    /// For each slot, unless all are needed.
    needed: Option<Vec<bool>>,
    syms: Vec<i64>,
    /// For each slot: the tensor, if it is owned, and else its place in the workspace.
    tensors: Vec<Option<Tensor>>,
    places: Vec<*mut u8>,
    /// The bytes of those tensors.
    held: usize,
}

type Addresses = SmallVec<[*mut u8; 16]>;

/// The pointers for one kernel, which its tasks share.
struct Pointers<'p> {
    /// The inputs, and then the output.
    buffers: Addresses,
    /// Gets a thread, and the number of one of its scratch buffers.
    scratch: &'p dyn Fn(usize, usize) -> *mut u8,
}

// SAFETY: kernels only read their inputs, their tasks write disjoint elements of the output, and
// each thread has scratch of its own.
unsafe impl Sync for Pointers<'_> {}

impl Call<'_, '_> {
    /// Runs a program's outermost routine.
    pub fn run_main(
        &mut self,
        routine: &Routine,
        inputs: &[Tensor],
        sinks: &[Sink<'_>],
    ) -> Result<Vec<Delivered>, RunError> {
        let frame = self.run(routine, &[], inputs, sinks)?;
        if let Worker::Gpu(session) = &mut self.worker {
            session.wait()?;
        }
        let deliver = |((name, view), sink): (&(String, View), &Sink<'_>)| match sink {
            Sink::Skip => Ok(Delivered::Skipped),
            Sink::InPlace if let Worker::Gpu(_) = self.worker => {
                Ok(Delivered::Tensor(self.view(&frame, view)?))
            }
            Sink::Tensor | Sink::InPlace => {
                Ok(Delivered::Tensor(self.view(&frame, view)?.detached()?))
            }
            Sink::Into(buffer) => buffer.fill(name, &self.view(&frame, view)?.to_host()?),
        };
        routine.procedure.outputs.iter().zip(sinks).map(deliver).collect()
    }

    fn run_body(
        &mut self,
        routine: &Routine,
        outer: &[i64],
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, RunError> {
        let frame = self.run(routine, outer, inputs, &[])?;
        routine.procedure.outputs.iter().map(|(_, view)| self.view(&frame, view)).collect()
    }

    /// Runs `routine` within a procedure whose symbols have the values `outer`.
    fn run<'r>(
        &mut self,
        routine: &'r Routine,
        outer: &[i64],
        inputs: &'r [Tensor],
        sinks: &'r [Sink<'r>],
    ) -> Result<Frame<'r>, RunError> {
        run::proceed()?;
        let procedure = &routine.procedure;
        let mut syms = Vec::with_capacity(procedure.signature.symbols.len());
        syms.extend_from_slice(&outer[..procedure.inherited]);
        procedure.signature.accept(&mut syms, inputs)?;
        let (inputs, number) = (self.worker.place_all(inputs)?, self.number);
        let numbered = |storage: &Storage| match storage {
            Storage::CallNumber => self.worker.place(&Tensor::scalar(number.into())).map(Some),
            _ => Ok(None),
        };
        let tensors: Vec<_> = procedure.slots.iter().map(numbered).collect::<Result<_, _>>()?;
        let places = vec![std::ptr::null_mut(); tensors.len()];
        let wanted = || (0..sinks.len()).filter(|&output| !matches!(sinks[output], Sink::Skip));
        let needed = (wanted().count() < sinks.len()).then(|| routine.needed_for(wanted()));
        let mut frame = Frame { routine, inputs, sinks, needed, syms, tensors, places, held: 0 };

        for segment in &routine.segments {
            let plan = self.plan(&frame, segment)?;
            self.afford(frame.held + plan.owned_bytes + plan.bytes)?;
            match &mut self.worker {
                Worker::Cpu(host, workspace) => {
                    let (host, workspace) = (*host, workspace.reserve(plan.bytes)?);
                    self.each_launch(
                        &mut frame,
                        segment,
                        &plan,
                        |call, frame, (_, launch), planned| {
                            call.launch(host, frame, launch, planned, workspace)
                        },
                    )?
                }
                Worker::Gpu(_) => self.run_on_device(&mut frame, segment, &plan)?,
            }
            match procedure.steps.get(segment.steps.end) {
                Some(Step::Bind(slot)) => {
                    let tensor = frame.tensor(self.program, *slot).expect("what is bound is owned");
                    let value = self.worker.fetch(tensor)?.get(0);
                    frame.syms.push(value.to_int() as i64);
                }
                Some(Step::Call(call)) => {
                    if frame.needed.as_ref().is_none_or(|needed| is_needed(call, needed)) {
                        let around = self.held;
                        self.held += frame.held;
                        self.call_bodies(&mut frame, call, &segment.bodies)?;
                        self.held = around;
                    }
                }
                _ => break,
            }
            frame.release(segment.steps.end);
        }
        Ok(frame)
    }

    /// Refuses to go on if this much more would pass the limit. A GPU's driver sets its own.
    fn afford(&self, bytes: usize) -> Result<(), TensorError> {
        match self.worker {
            Worker::Cpu(..) => {
                TensorError::unless_within(self.held + bytes, self.program.memory_limit)
            }
            Worker::Gpu(_) => Ok(()),
        }
    }

    fn plan(&self, frame: &Frame<'_>, segment: &Segment) -> Result<Arc<Plan>, RunError> {
        let signature: SmallVec<[i64; 8]> =
            segment.symbols.iter().map(|sym| frame.syms[sym.get()]).collect();
        if let Some(plan) = segment.plans.get(&signature) {
            self.program.plan_hits.fetch_add(1, Relaxed);
            return Ok(plan);
        }
        self.program.plan_misses.fetch_add(1, Relaxed);
        let plan = Plan::new(frame.routine, segment, &frame.syms, self.program.threads)?;
        Ok(segment.plans.insert(signature.into_vec(), Arc::new(plan)))
    }

    /// Has `run` run each launch of `segment` that is needed, given with its position.
    fn each_launch(
        &mut self,
        frame: &mut Frame<'_>,
        segment: &Segment,
        plan: &Plan,
        mut run: impl FnMut(
            &mut Self,
            &mut Frame<'_>,
            (usize, &Launch),
            &Planned,
        ) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        for (position, planned) in segment.steps.clone().zip(&plan.launches) {
            if let Step::Launch(launch) = &frame.routine.procedure.steps[position]
                && frame.needed.as_ref().is_none_or(|needed| needed[launch.output.get()])
            {
                let start = self.events.is_some().then(Instant::now);
                run(self, frame, (position, launch), planned)?;
                if let Some((events, start)) = self.events.as_mut().zip(start) {
                    events.push(event(launch, planned, start, &frame.syms));
                }
            }
            frame.release(position);
        }
        Ok(())
    }

    fn address(&self, frame: &Frame<'_>, slot: Slot) -> *mut u8 {
        frame.tensor(self.program, slot).map_or(frame.places[slot.get()], Tensor::start)
    }

    fn view(&self, frame: &Frame<'_>, view: &View) -> Result<Tensor, RunError> {
        let tensor = frame.tensor(self.program, view.slot).expect("what leaves a segment is owned");
        let (env, declared) = (Env::new(&frame.syms), &view.ty.shape);
        let sizes = tensor.shape().iter().map(|&size| Some(size as i64));
        if declared.iter().map(|size| size.eval(env)).eq(sizes) {
            return Ok(tensor.clone());
        }
        Ok(tensor.reshaped(&run::sizes(declared, &frame.syms)?)?)
    }

    fn launch(
        &self,
        host: Host<'_>,
        frame: &mut Frame<'_>,
        launch: &Launch,
        planned: &Planned,
        workspace: *mut u8,
    ) -> Result<(), RunError> {
        let slot = launch.output.get();
        let shape = &planned.shape;
        match &frame.routine.procedure.slots[slot] {
            Storage::Computed(ty) if frame.routine.owned[slot] => {
                let tensor = match frame.buffer_for(launch.output, ty.dtype, shape) {
                    Some(buffer) => {
                        self.compute(host, frame, launch, planned, workspace, buffer.cast())?;
                        // SAFETY: the caller lends the buffer for the whole call, nothing else
                        // writes to it, and `run_main` copies whatever would outlive the call.
                        unsafe { Tensor::borrowed(ty.dtype, shape, buffer)? }
                    }
                    None => {
                        let bytes = self.program.recycler.for_tensor(ty.dtype, shape)?;
                        self.compute(host, frame, launch, planned, workspace, bytes.start())?;
                        Tensor::from_aligned(ty.dtype, shape, bytes)?
                    }
                };
                frame.keep(slot, tensor);
            }
            Storage::Input(position) => {
                self.compute(
                    host,
                    frame,
                    launch,
                    planned,
                    workspace,
                    frame.inputs[*position].start(),
                )?;
            }
            _ => {
                frame.places[slot] = workspace.wrapping_add(planned.output);
                self.compute(host, frame, launch, planned, workspace, frame.places[slot])?;
            }
        }
        Ok(())
    }

    fn compute(
        &self,
        host: Host<'_>,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &Planned,
        workspace: *mut u8,
        output: *mut u8,
    ) -> Result<(), RunError> {
        if *guarded::IS_ON {
            return self.compute_guarded(host, frame, launch, planned, output);
        }
        let inputs = launch.inputs.iter().map(|&slot| self.address(frame, slot));
        let scratch = &|thread: usize, number: usize| {
            workspace.wrapping_add(planned.scratch[number].start + thread * planned.scratch_stride)
        };
        let pointers = Pointers { buffers: inputs.chain([output]).collect(), scratch };
        Self::run_kernel(host, frame, launch, planned, &pointers)
    }

    fn run_kernel(
        host: Host<'_>,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &Planned,
        pointers: &Pointers<'_>,
    ) -> Result<(), RunError> {
        let variant = &launch.variants[planned.variant];
        let (kernel, failure) = (host.code.kernel(variant.kernel), OnceLock::new());
        let work = |thread, chunks: &mut dyn Iterator<Item = Range<i64>>| {
            let Pointers { buffers, scratch } = pointers;
            let scratch = (0..planned.scratch.len()).map(|number| scratch(thread, number));
            let buffers: Addresses = buffers.iter().copied().chain(scratch).collect();
            for tasks in chunks {
                let mut detail = 0;
                // SAFETY: `Program::new` was promised that the steps describe the kernels, and the
                // plan gave each buffer the size that they state, at sizes that pass the guards.
                let status = unsafe {
                    kernel(
                        buffers.as_ptr(),
                        planned.dims.as_ptr(),
                        tasks.start,
                        tasks.end,
                        &mut detail,
                    )
                };
                if status != 0 {
                    failure.get_or_init(|| (status as usize, detail));
                }
            }
        };
        let edge = |round| {
            (i128::from(planned.tasks) * i128::from(round) / i128::from(planned.rounds)) as i64
        };
        for round in (0..planned.rounds).take_while(|_| failure.get().is_none()) {
            run::proceed()?;
            pool::run(host.caller.share(planned.threads), edge(round)..edge(round + 1), &work);
        }
        if let Some((status, detail)) = failure.into_inner() {
            let (node, fault) = &variant.faults[status - 1];
            return Err(fault.error(node, detail, &frame.syms));
        }
        Ok(())
    }

    fn call_bodies(
        &mut self,
        frame: &mut Frame<'_>,
        call: &program::Call,
        bodies: &[Routine],
    ) -> Result<(), RunError> {
        let mut args: Vec<Tensor> =
            call.args.iter().map(|arg| self.view(frame, arg)).collect::<Result<_, _>>()?;
        let syms = &frame.syms;
        let results = match &call.kind {
            Kind::If(cond) => {
                let (first, second) = args.split_at(bodies[0].procedure.signature.inputs.len());
                match run::sizes(&[cond.clone().into()], syms)?[..] {
                    [1] => self.run_body(&bodies[0], syms, first)?,
                    _ => self.run_body(&bodies[1], syms, second)?,
                }
            }
            Kind::Loop { carried } => {
                for arg in &mut args[..2] {
                    *arg = self.worker.fetch(arg)?;
                }
                let body = Body { call: self, routine: &bodies[0], syms, carried: *carried };
                run::repeat(&call.origin, *carried, &call.results, syms, &args, body)?
            }
            Kind::Native(native) => {
                let Program { operators, host_threads, recycler, .. } = self.program;
                let threads = match &self.worker {
                    Worker::Cpu(host, _) => host.caller.share(*host_threads),
                    Worker::Gpu(_) => *host_threads,
                };
                for arg in &mut args {
                    *arg = self.worker.fetch(arg)?;
                }
                let call =
                    NativeCall { node: &call.origin, args: &args, results: &call.results, syms };
                let means = Means { threads, call_number: self.number, memory: recycler };
                self.worker.place_all(&operators.run(native, call, means)?)?.into_owned()
            }
        };
        run::accept_results(&call.origin, &mut frame.syms, &call.results, &results)?;
        (call.first_result.get()..)
            .zip(results)
            .for_each(|(slot, result)| frame.keep(slot, result));
        Ok(())
    }
}

/// The body of a loop, within a procedure whose symbols have these values.
struct Body<'b, 'p, 's> {
    call: &'b mut Call<'p, 's>,
    routine: &'b Routine,
    syms: &'b [i64],
    carried: usize,
}

impl run::Looping for Body<'_, '_, '_> {
    fn iterate(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        let carried: usize = inputs[1..=self.carried].iter().map(Tensor::byte_len).sum();
        self.call.held += carried;
        let mut outputs = self.call.run_body(self.routine, self.syms, inputs)?;
        self.call.held -= carried;
        // What is to be stacked stays until the loop ends, and even a scalar takes a block.
        let kept = |part: &Tensor| size_of::<Tensor>() + AlignedBytes::ALIGN + part.byte_len();
        self.call.held += outputs[1 + self.carried..].iter().map(kept).sum::<usize>();
        outputs[0] = self.call.worker.fetch(&outputs[0])?;
        Ok(outputs)
    }

    fn stack(
        &mut self,
        dtype: DType,
        shape: &[usize],
        parts: &[Tensor],
    ) -> Result<Tensor, RunError> {
        self.call.held += parts.iter().map(Tensor::byte_len).sum::<usize>();
        self.call.afford(0)?;
        match &mut self.call.worker {
            Worker::Cpu(..) => run::stack(dtype, shape, parts),
            Worker::Gpu(session) => Ok(session.stack(dtype, shape, parts)?),
        }
    }
}

fn event(launch: &Launch, planned: &Planned, start: Instant, syms: &[i64]) -> Event {
    let (time, about) = (start..Instant::now(), &launch.about);
    let [flops, bytes] =
        [&about.flops, &about.bytes].map(|dim| dim.eval(Env::new(syms)).unwrap_or(0));
    Event {
        launch: about.number,
        variant: planned.variant,
        threads: planned.threads,
        time,
        flops,
        bytes,
    }
}

impl Frame<'_> {
    /// `None` for a buffer in the workspace.
    fn tensor<'t>(&'t self, program: &'t Program, slot: Slot) -> Option<&'t Tensor> {
        match self.routine.procedure.slots[slot.get()] {
            Storage::Input(position) => Some(&self.inputs[position]),
            Storage::Weight(position) => Some(&program.weights[position]),
            _ => self.tensors[slot.get()].as_ref(),
        }
    }

    /// The caller's memory for the output in `slot`, if there is some and it is large enough.
    fn buffer_for(&self, slot: Slot, dtype: DType, shape: &[usize]) -> Option<*mut [u8]> {
        let mut sinks = self.sinks.iter().zip(&self.routine.procedure.outputs);
        let buffer: &Buffer<'_> = sinks.find_map(|(sink, (_, view))| match sink {
            Sink::Into(buffer) if view.slot == slot => Some(buffer),
            _ => None,
        })?;
        buffer.room_for(dtype, shape)
    }

    fn keep(&mut self, slot: usize, tensor: Tensor) {
        self.held += tensor.byte_len();
        self.tensors[slot] = Some(tensor);
    }

    fn release(&mut self, step: usize) {
        for slot in &self.routine.dying[step] {
            let bytes = self.tensors[slot.get()].take().map_or(0, |tensor| tensor.byte_len());
            self.held = self.held.saturating_sub(bytes);
            // Constants then leave memory one by one while their packed copies fill it.
            if let Storage::Input(position) = self.routine.procedure.slots[slot.get()]
                && !self.sinks.is_empty()
            {
                self.inputs[position].release_pages();
            }
        }
    }
}
