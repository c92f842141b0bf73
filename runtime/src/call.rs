//! One call of a program: its symbols, its buffers, and its steps in order.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyshape_ir::dim::Env;
use anyshape_ir::graph::Kind;
use anyshape_ir::program::{self, Launch, Slot, Step, Storage, View};
use anyshape_ir::run::{self, RunError};
use anyshape_ir::{AlignedBytes, Tensor};

use crate::memory::Workspace;
use crate::plan::{Plan, Planned};
use crate::segment::{Routine, Segment};
use crate::{Event, Program, pool};

pub struct Call<'p> {
    pub program: &'p Program,
    /// How many calls came before.
    pub number: i64,
    pub workspace: &'p mut Workspace,
    /// Where launches are recorded, in a profile.
    pub events: Option<&'p mut Vec<Event>>,
}

/// The state of one routine.
struct Frame<'r> {
    routine: &'r Routine,
    inputs: &'r [Tensor],
    syms: Vec<i64>,
    /// For each slot: the tensor, if it is owned, and else its place in the workspace.
    tensors: Vec<Option<Tensor>>,
    places: Vec<*mut u8>,
}

/// The pointers for one kernel, which its tasks share.
struct Pointers {
    buffers: Vec<*mut u8>,
    workspace: *mut u8,
}

// SAFETY: kernels only read their inputs, their tasks write disjoint elements of the output, and
// each thread has scratch of its own.
unsafe impl Sync for Pointers {}

impl Call<'_> {
    /// Runs `routine` within a procedure whose symbols have the values `outer`.
    pub fn run(
        &mut self,
        routine: &Routine,
        outer: &[i64],
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, RunError> {
        let procedure = &routine.procedure;
        let mut syms = outer[..procedure.inherited].to_vec();
        procedure.signature.accept(&mut syms, inputs)?;
        let numbered = |storage: &Storage| {
            matches!(storage, Storage::CallNumber).then(|| Tensor::scalar(self.number.into()))
        };
        let tensors: Vec<_> = procedure.slots.iter().map(numbered).collect();
        let places = vec![std::ptr::null_mut(); tensors.len()];
        let mut frame = Frame { routine, inputs, syms, tensors, places };

        for segment in &routine.segments {
            let plan = self.plan(&frame, segment)?;
            let workspace = self.workspace.reserve(plan.bytes)?;
            for (position, planned) in segment.steps.clone().zip(&plan.launches) {
                if let Step::Launch(launch) = &procedure.steps[position] {
                    let start = self.events.is_some().then(Instant::now);
                    self.launch(&mut frame, launch, planned, workspace)?;
                    if let Some((events, start)) = self.events.as_mut().zip(start) {
                        events.push(event(launch, planned, start, &frame.syms));
                    }
                }
                frame.release(position);
            }
            match procedure.steps.get(segment.steps.end) {
                Some(Step::Bind(slot)) => {
                    // SAFETY: the slot holds an `i64`, and is alive until this step is done.
                    let value =
                        unsafe { self.address(&frame, *slot).cast::<i64>().read_unaligned() };
                    frame.syms.push(value);
                }
                Some(Step::Call(call)) => self.call_bodies(&mut frame, call, &segment.bodies)?,
                _ => break,
            }
            frame.release(segment.steps.end);
        }
        procedure.outputs.iter().map(|(_, view)| self.view(&frame, view)).collect()
    }

    fn plan(&self, frame: &Frame<'_>, segment: &Segment) -> Result<Arc<Plan>, RunError> {
        let signature: Vec<i64> = segment.symbols.iter().map(|sym| frame.syms[sym.get()]).collect();
        if let Some(plan) = segment.plans.get(&signature) {
            self.program.plan_hits.fetch_add(1, Relaxed);
            return Ok(plan);
        }
        self.program.plan_misses.fetch_add(1, Relaxed);
        let plan = Plan::new(frame.routine, segment, &frame.syms, self.program.threads)?;
        Ok(segment.plans.insert(signature, Arc::new(plan)))
    }

    /// `None` for a buffer in the workspace.
    fn tensor<'t>(&'t self, frame: &'t Frame<'_>, slot: Slot) -> Option<&'t Tensor> {
        match frame.routine.procedure.slots[slot.get()] {
            Storage::Input(position) => Some(&frame.inputs[position]),
            Storage::Weight(position) => Some(&self.program.weights[position]),
            _ => frame.tensors[slot.get()].as_ref(),
        }
    }

    fn address(&self, frame: &Frame<'_>, slot: Slot) -> *mut u8 {
        let start = |tensor: &Tensor| tensor.as_bytes().as_ptr().cast_mut();
        self.tensor(frame, slot).map_or(frame.places[slot.get()], start)
    }

    fn view(&self, frame: &Frame<'_>, view: &View) -> Result<Tensor, RunError> {
        let tensor = self.tensor(frame, view.slot).expect("what leaves a segment is owned");
        Ok(tensor.reshaped(&run::sizes(&view.ty.shape, &frame.syms)?)?)
    }

    fn launch(
        &self,
        frame: &mut Frame<'_>,
        launch: &Launch,
        planned: &Planned,
        workspace: *mut u8,
    ) -> Result<(), RunError> {
        let slot = launch.output.get();
        let owned = match &frame.routine.procedure.slots[slot] {
            Storage::Computed(ty) if frame.routine.owned[slot] => {
                Some((ty.dtype, AlignedBytes::for_tensor(ty.dtype, &planned.shape)?))
            }
            _ => None,
        };
        let output = owned
            .as_ref()
            .map_or(workspace.wrapping_add(planned.output), |(_, bytes)| bytes.start());
        frame.places[slot] = output;

        let variant = &launch.variants[planned.variant];
        let inputs = launch.inputs.iter().map(|&slot| self.address(frame, slot));
        let pointers = &Pointers { buffers: inputs.chain([output]).collect(), workspace };
        let (kernel, failure) = (self.program.code.kernel(variant.kernel), OnceLock::new());
        pool::run(planned.threads, planned.tasks, &|thread, chunks| {
            let Pointers { buffers, workspace } = pointers;
            let scratch = planned
                .scratch
                .iter()
                .map(|at| workspace.wrapping_add(at + thread * planned.scratch_stride));
            let buffers: Vec<*mut u8> = buffers.iter().copied().chain(scratch).collect();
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
        });
        if let Some((status, detail)) = failure.into_inner() {
            let (node, fault) = &variant.faults[status - 1];
            return Err(fault.error(node, detail, &frame.syms));
        }
        if let Some((dtype, bytes)) = owned {
            frame.tensors[slot] = Some(Tensor::from_aligned(dtype, &planned.shape, bytes)?);
        }
        Ok(())
    }

    fn call_bodies(
        &mut self,
        frame: &mut Frame<'_>,
        call: &program::Call,
        bodies: &[Routine],
    ) -> Result<(), RunError> {
        let args: Vec<Tensor> =
            call.args.iter().map(|arg| self.view(frame, arg)).collect::<Result<_, _>>()?;
        let syms = &frame.syms;
        let results = match &call.kind {
            Kind::If(cond) => {
                let (first, second) = args.split_at(bodies[0].procedure.signature.inputs.len());
                match run::sizes(&[cond.clone().into()], syms)?[..] {
                    [1] => self.run(&bodies[0], syms, first)?,
                    _ => self.run(&bodies[1], syms, second)?,
                }
            }
            Kind::Loop { carried } => {
                let body = |inputs: &[Tensor]| self.run(&bodies[0], syms, inputs);
                run::repeat(&call.origin, *carried, &call.results, syms, &args, body)?
            }
        };
        run::accept_results(&call.origin, &mut frame.syms, &call.results, &results)?;
        let slots = &mut frame.tensors[call.first_result.get()..];
        slots.iter_mut().zip(results).for_each(|(slot, result)| *slot = Some(result));
        Ok(())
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
    fn release(&mut self, step: usize) {
        self.routine.dying[step].iter().for_each(|slot| self.tensors[slot.get()] = None);
    }
}
