//! Appends to a cache whose past and present the caller has bound to one buffer, at the cost of what is new.

use anyshape_program::run::RunError;
use anyshape_program::{Append, Launch, Procedure, Step, Storage};

use super::Call;
use super::frame::Frame;
use crate::plan::LaunchPlan;
use crate::program::Program;
use crate::segment::reads;
use crate::strided::Strided;

impl Program {
    /// Whether a call may write the output at one position into the very memory of the input at another. What
    /// lies beyond the new positions then keeps its values, where a buffer of its own would get zeros.
    pub fn can_append_in_place(&self, output: usize, input: usize) -> bool {
        let Procedure { slots, steps, outputs, .. } = self.procedure();
        let is_input = |slot: anyshape_program::Slot| matches!(slots[slot.get()], Storage::Input(own) if own == input);
        let mut readers = steps.iter().filter(|step| reads(step).any(is_input));
        !self.is_on_device()
            && outputs.iter().filter(|(_, view)| view.slot == outputs[output].1.slot).count() == 1
            && !outputs.iter().any(|(_, view)| is_input(view.slot))
            && matches!((readers.next(), readers.next()), (Some(Step::Launch(launch)), None)
                if launch.outputs == [outputs[output].1.slot]
                    && launch.append.as_ref().is_some_and(|it| is_input(launch.inputs[it.past])))
    }
}

impl Call<'_, '_> {
    /// Does the work of `launch` if it appends to the buffer that it reads, and returns whether it has.
    pub(super) fn append_in_place(
        &self,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
    ) -> Result<bool, RunError> {
        let Some(Append { past, new, starts, added }) = &launch.append else { return Ok(false) };
        let [past, new, starts] = [past, new, starts].map(|&at| launch.inputs[at]);
        let present = self.address(frame, launch.outputs[0]);
        let Some(past) = frame.tensor(self.program, past).filter(|it| it.start() == present) else {
            return Ok(false);
        };
        let (shape, dtype) = (&planned.outputs[0].shape, past.dtype());
        if past.shape() != shape {
            let problem = format!("a cache of shape {:?} has no room for {shape:?}", past.shape());
            return Err(RunError::Inputs(problem));
        }
        let added = anyshape_program::run::sizes(std::slice::from_ref(added), &frame.syms)?[0];
        // SAFETY: the launch reads one `i64` for each item from this buffer.
        let start = |item: usize| unsafe {
            self.address(frame, starts).cast::<i64>().add(item).read_unaligned()
        };
        // The kernel reports a start that is out of range.
        let fits = |item| {
            usize::try_from(start(item)).is_ok_and(|start| start.saturating_add(added) <= shape[2])
        };
        if !(0..shape[0]).all(fits) {
            return Ok(false);
        }
        let from =
            Strided::dense(self.address(frame, new), dtype, &[shape[0], shape[1], added, shape[3]]);
        for item in 0..shape[0] {
            let to = Strided::dense(present, dtype, shape).at(0, item).at(2, start(item) as usize);
            // SAFETY: both buffers have the shapes that the launch states, and the start was checked.
            unsafe { to.copy_from(&from.clone().at(0, item), &[1, shape[1], added, shape[3]]) };
        }
        Ok(true)
    }
}
