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
use crate::plan::OutputPlan;
use crate::pool;

#[derive(Clone, Copy)]
pub struct CpuExecutor<'p> {
    pub code: &'p Code,
    pub caller: &'p pool::Caller,
    /// Whether tasks run from the last. It alternates in a loop, whose weights would otherwise each leave a
    /// cache that is a little too small just before their next use.
    pub is_backwards: bool,
}

pub type Addresses = SmallVec<[*mut u8; 16]>;

/// The pointers for one kernel, which its tasks share.
pub struct Pointers<'p> {
    /// The inputs, and then the outputs.
    pub buffers: Addresses,
    /// Returns the address of a scratch buffer, given a thread's number and the buffer's number.
    pub scratch: &'p dyn Fn(usize, usize) -> *mut u8,
}

// SAFETY: sharing must cause no data race. Kernels only read their inputs, their tasks write
// disjoint elements of the outputs, and each thread has its own scratch. Both `scratch` closures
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
        for (&slot, OutputPlan { shape, offset }) in launch.outputs.iter().zip(&planned.outputs) {
            let Storage::Computed(ty) = &frame.segmented.procedure.slots[slot.get()] else {
                continue;
            };
            if !frame.segmented.owned[slot.get()] {
                frame.addresses[slot.get()] = workspace.wrapping_add(*offset);
            } else if frame.tensors[slot.get()].is_none() {
                let tensor = match frame.buffer_for(slot, ty.dtype, shape) {
                    // SAFETY: `borrowed` needs the bytes valid while the tensor lives, and unchanged while
                    // they are read. The caller lends the buffer for the whole call, its launches run before
                    // any reader, and `run_main` copies any tensor that would outlive the call.
                    Some(buffer) => unsafe { Tensor::borrowed(ty.dtype, shape, buffer)? },
                    None => Tensor::from_aligned(
                        ty.dtype,
                        shape,
                        self.program.recycler.for_tensor(ty.dtype, shape)?,
                    )?,
                };
                frame.keep(slot.get(), tensor);
            }
        }
        if planned.tasks == 0 {
            return Ok(());
        } else if *guarded::IS_ENABLED {
            return self.compute_guarded(host, frame, launch, planned);
        }
        let buffers =
            launch.inputs.iter().chain(&launch.outputs).map(|&slot| self.address(frame, slot));
        let scratch = &|thread: usize, number: usize| {
            workspace.wrapping_add(planned.scratch[number].start + thread * planned.scratch_stride)
        };
        let pointers = Pointers { buffers: buffers.collect(), scratch };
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
            pool::run_in_order(
                host.caller.share(planned.threads),
                edge(round)..edge(round + 1),
                host.is_backwards,
                &work,
            );
        }
        if let Some((status, detail)) = failure.into_inner() {
            let (node, fault) = &variant.faults[status - 1];
            return Err(fault.error(node, detail, &frame.syms));
        }
        Ok(())
    }
}
