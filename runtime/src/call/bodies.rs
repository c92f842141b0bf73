//! Runs the steps that call other code: If, Loop and native operators.

use crate::unstable::OperatorsExt;
use anyshape_core::{AlignedBytes, DType, Tensor};
use anyshape_program::run::{self, RunError};
use anyshape_program::{self as program, Kind, NativeCall, Procedure, Step};

use super::{Call, Executor, Frame};
use crate::native::NativeContext;
use crate::program::Program;
use crate::segment::SegmentedProcedure;

impl Call<'_, '_> {
    pub(super) fn call_bodies(
        &mut self,
        frame: &mut Frame<'_>,
        call: &program::Call,
        bodies: &[SegmentedProcedure],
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
                    *arg = self.executor.fetch(arg)?;
                }
                let body = Body {
                    call: self,
                    segmented: &bodies[0],
                    syms,
                    carried: *carried,
                    condition: None,
                };
                run::repeat(&call.origin, *carried, &call.results, syms, &args, body)?
            }
            Kind::Native(native) => {
                let (Program { operators, account, .. }, most) =
                    (self.program, self.program.host_threads());
                let threads = match &self.executor {
                    Executor::Cpu(host, _) => host.caller.share(most),
                    Executor::Gpu(_) => most,
                };
                for arg in &mut args {
                    *arg = self.executor.fetch(arg)?;
                }
                let call =
                    NativeCall { node: &call.origin, args: &args, results: &call.results, syms };
                let call_number = self.call_numbers.next_run(call.node, native);
                let context = NativeContext { threads, call_number, memory: &account.recycler };
                let results = match program::host::find(&native.name) {
                    Some(operator) => operator.call(native, call)?,
                    None => operators.run(native, call, context)?,
                };
                self.executor.place_all(&results)?.into_owned()
            }
        };
        run::accept_results(&call.origin, &mut frame.syms, &call.results, &results)?;
        (call.first_result.get()..)
            .zip(results)
            .for_each(|(slot, result)| frame.keep(slot, result));
        Ok(())
    }

    fn run_body(
        &mut self,
        segmented: &SegmentedProcedure,
        outer: &[i64],
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, RunError> {
        let frame = self.run(segmented, outer, inputs, &[])?;
        segmented.procedure.outputs.iter().map(|(_, view)| self.view(&frame, view)).collect()
    }
}

/// A loop's body while the loop runs. `syms` holds the enclosing procedure's symbol values.
struct Body<'b, 'p, 's> {
    call: &'b mut Call<'p, 's>,
    segmented: &'b SegmentedProcedure,
    syms: &'b [i64],
    carried: usize,
    /// The loop's condition, if it is the same in every iteration. The host then need not wait for
    /// a GPU.
    condition: Option<Tensor>,
}

/// Whether a loop's condition is a constant: it depends on no tensor and no size.
fn has_fixed_condition(body: &Procedure) -> bool {
    body.steps.iter().any(|step| {
        matches!(step, Step::Launch(launch) if launch.outputs == [body.outputs[0].1.slot]
            && launch.inputs.is_empty()
            && matches!(&launch.variants[..], [only] if only.dims.is_empty()))
    })
}

impl run::Looping for Body<'_, '_, '_> {
    fn iterate(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        let carried: usize = inputs[1..=self.carried].iter().map(Tensor::byte_len).sum();
        self.call.held += carried;
        if let Executor::Cpu(host, _) = &mut self.call.executor {
            host.is_backwards ^= true;
        }
        let mut outputs = self.call.run_body(self.segmented, self.syms, inputs)?;
        self.call.held -= carried;
        // Scan outputs stay in memory until the loop ends, and even a scalar takes an aligned
        // allocation.
        let kept = |part: &Tensor| size_of::<Tensor>() + AlignedBytes::ALIGN + part.byte_len();
        self.call.held += outputs[1 + self.carried..].iter().map(kept).sum::<usize>();
        outputs[0] = match (&self.condition, &mut self.call.executor) {
            (Some(known), Executor::Gpu(session)) => session.pace().map(|()| known.clone())?,
            (_, executor) => executor.fetch(&outputs[0])?,
        };
        if self.condition.is_none()
            && self.call.program.is_on_device()
            && has_fixed_condition(&self.segmented.procedure)
        {
            self.condition = Some(outputs[0].clone());
        }
        Ok(outputs)
    }

    fn stack(
        &mut self,
        dtype: DType,
        shape: &[usize],
        parts: &[Tensor],
    ) -> Result<Tensor, RunError> {
        self.call.held += parts.iter().map(Tensor::byte_len).sum::<usize>();
        self.call.make_room(0, 0)?;
        match &mut self.call.executor {
            Executor::Cpu(..) => run::stack(dtype, shape, parts),
            Executor::Gpu(session) => Ok(session.stack(dtype, shape, parts)?),
        }
    }
}
