//! The GPU's part of a call: moving tensors to and from the device, and queueing launches.

use std::borrow::Cow;

use anyshape_core::{Tensor, TensorError};
use anyshape_program::run::{self, RunError};
use anyshape_program::{Step, Storage};
use smallvec::SmallVec;

use super::{Call, Executor, Frame};
use crate::cuda::{Session, Span};
use crate::plan::OutputPlan;
use crate::plan::Plan;
use crate::segment::Segment;

impl<'s> Executor<'_, 's> {
    /// Returns `tensor` in the memory that this executor's kernels read, copying it if needed.
    pub(super) fn place(&mut self, tensor: &Tensor) -> Result<Tensor, TensorError> {
        match self {
            Self::Cpu(..) => tensor.to_host(),
            Self::Gpu(session) => session.place(tensor),
        }
    }

    pub(super) fn place_all<'t>(
        &mut self,
        tensors: &'t [Tensor],
    ) -> Result<Cow<'t, [Tensor]>, TensorError> {
        if matches!(self, Self::Cpu(..)) && !tensors.iter().any(Tensor::is_on_device) {
            return Ok(Cow::Borrowed(tensors));
        }
        tensors.iter().map(|tensor| self.place(tensor)).collect()
    }

    /// Returns `tensor` in host memory.
    pub(super) fn fetch(&mut self, tensor: &Tensor) -> Result<Tensor, TensorError> {
        match self {
            Self::Cpu(..) => Ok(tensor.clone()),
            Self::Gpu(session) => session.fetch(tensor),
        }
    }

    fn session(&mut self) -> &mut Session<'s> {
        let Self::Gpu(session) = self else { unreachable!("the call is on a GPU") };
        session
    }
}

impl Call<'_, '_> {
    /// Queues all launches of a segment at once, so that they can become one CUDA graph.
    pub(super) fn run_on_device(
        &mut self,
        frame: &mut Frame<'_>,
        segment: &Segment,
        plan: &Plan,
    ) -> Result<(), RunError> {
        run::proceed()?;
        self.executor.session().reserve(plan.bytes)?;
        let (segmented, mut in_workspace) =
            (frame.segmented, vec![None::<Span>; frame.tensors.len()]);
        self.each_launch(
            frame,
            segment.steps.start,
            &plan.launches,
            |call, frame, step @ (_, launch), planned| {
                let (session, mut updates) = (call.executor.session(), false);
                for (slot, OutputPlan { shape, offset }) in
                    launch.outputs.iter().zip(&planned.outputs)
                {
                    let (tensor, span) =
                        (&mut frame.tensors[slot.get()], &mut in_workspace[slot.get()]);
                    match &segmented.procedure.slots[slot.get()] {
                        Storage::Computed(ty)
                            if tensor.is_none() && segmented.owned[slot.get()] =>
                        {
                            *tensor = Some(session.tensor(ty.dtype, shape)?);
                        }
                        Storage::Computed(ty) if tensor.is_none() && span.is_none() => {
                            let bytes = shape.iter().product::<usize>() * ty.dtype.size();
                            *span = Some(session.in_workspace(*offset..offset + bytes));
                        }
                        _ => updates = true,
                    }
                }
                let span = |&slot| match frame.tensor(call.program, slot) {
                    Some(tensor) => session.span(tensor),
                    None => in_workspace[slot.get()].unwrap_or_default(),
                };
                let operands: SmallVec<[Span; 8]> =
                    launch.inputs.iter().chain(&launch.outputs).map(span).collect();
                session.queue(step, planned, &operands, updates)?;
                // When profiling, wait so that the launch's time includes its execution.
                Ok(if call.events.is_some() { session.wait() } else { Ok(()) }?)
            },
        )?;
        self.executor.session().check(|position, code, detail| {
            let Step::Launch(launch) = &segmented.procedure.steps[position] else {
                unreachable!("only launches have tickets")
            };
            let variant = plan.launches[position - segment.steps.start].variant;
            let (node, fault) = &launch.variants[variant].faults[code - 1];
            fault.error(node, detail, &frame.syms)
        })
    }
}
