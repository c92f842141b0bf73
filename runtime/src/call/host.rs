//! Launches kernels on the CPU, and spreads their tasks over the thread pool.

use std::ops::Range;
use std::sync::OnceLock;

use anyshape_core::Tensor;
use anyshape_program::run::{self, RunError};
use anyshape_program::{Launch, Storage};
use smallvec::SmallVec;

use super::{Call, Frame, guarded};
use crate::code::Code;
use crate::plan::LaunchPlan;
use crate::pool;

#[derive(Clone, Copy)]
pub struct CpuExecutor<'p> {
    pub code: &'p Code,
    pub caller: &'p pool::Caller,
}

pub type Addresses = SmallVec<[*mut u8; 16]>;

/// The pointers for one kernel, which its tasks share.
pub struct Pointers<'p> {
    /// The inputs, and then the output.
    pub buffers: Addresses,
    /// Returns the address of a scratch buffer, given a thread's number and the buffer's number.
    pub scratch: &'p dyn Fn(usize, usize) -> *mut u8,
}

// SAFETY: sharing must cause no data race. Kernels only read their inputs, their tasks write
// disjoint elements of the output, and each thread has its own scratch. Both `scratch` closures
// only read immutable captures.
unsafe impl Sync for Pointers<'_> {}

impl Call<'_, '_> {
    pub(super) fn launch(
        &self,
        host: CpuExecutor<'_>,
        frame: &mut Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
        workspace: *mut u8,
    ) -> Result<(), RunError> {
        let slot = launch.output.get();
        let shape = &planned.shape;
        match &frame.segmented.procedure.slots[slot] {
            Storage::Computed(ty) if frame.segmented.owned[slot] => {
                let tensor = match frame.buffer_for(launch.output, ty.dtype, shape) {
                    Some(buffer) => {
                        self.compute(host, frame, launch, planned, workspace, buffer.cast())?;
                        // SAFETY: `borrowed` needs the bytes valid and unchanged while the tensor
                        // lives. The caller lends the buffer for the whole call, only this launch
                        // writes to it, and `run_main` copies any tensor that would outlive the
                        // call.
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
                frame.addresses[slot] = workspace.wrapping_add(planned.output);
                self.compute(host, frame, launch, planned, workspace, frame.addresses[slot])?;
            }
        }
        Ok(())
    }

    fn compute(
        &self,
        host: CpuExecutor<'_>,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
        workspace: *mut u8,
        output: *mut u8,
    ) -> Result<(), RunError> {
        if *guarded::IS_ENABLED {
            return self.compute_guarded(host, frame, launch, planned, output);
        }
        let inputs = launch.inputs.iter().map(|&slot| self.address(frame, slot));
        let scratch = &|thread: usize, number: usize| {
            workspace.wrapping_add(planned.scratch[number].start + thread * planned.scratch_stride)
        };
        let pointers = Pointers { buffers: inputs.chain([output]).collect(), scratch };
        Self::run_kernel(host, frame, launch, planned, &pointers)
    }

    pub(super) fn run_kernel(
        host: CpuExecutor<'_>,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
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
                // SAFETY: the kernel needs buffers of the sizes that its step states, and dims that
                // pass the guards. The plan ensures both, and `Program::new` requires the steps to
                // describe the kernels.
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
}
