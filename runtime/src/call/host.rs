//! Launches kernels on the CPU, and spreads their tasks over the thread pool.

use std::ops::Range;
use std::sync::OnceLock;

use anyshape_core::Tensor;
use anyshape_program::run::{self, RunError};
use anyshape_program::{Launch, Storage};
use smallvec::SmallVec;

use super::{Call, Frame};
use crate::code::Code;
use crate::plan::LaunchPlan;
use crate::plan::OutputPlan;
use crate::pool;
use crate::test_modes::is_guarded;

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
    /// Gives each output of a launch its memory.
    pub(super) fn place_outputs(
        &self,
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
                        self.program.account.recycler.for_tensor(ty.dtype, shape)?,
                    )?,
                };
                frame.keep(slot.get(), tensor);
            }
        }
        Ok(())
    }

    pub(super) fn launch(
        &self,
        host: CpuExecutor<'_>,
        frame: &mut Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
        workspace: *mut u8,
    ) -> Result<(), RunError> {
        self.place_outputs(frame, launch, planned, workspace)?;
        if planned.tasks == 0 || self.append_in_place(frame, launch, planned)? {
            return Ok(());
        } else if is_guarded() {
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
        let (failure, syms) = (OnceLock::new(), &frame.syms);
        host.spread(
            [planned.tasks, planned.unchecked],
            planned.threads,
            &failure,
            &|thread, chunks| {
                let Pointers { buffers, scratch } = pointers;
                let scratch = (0..planned.scratch.len()).map(|number| scratch(thread, number));
                let buffers: Addresses = buffers.iter().copied().chain(scratch).collect();
                for tasks in chunks {
                    // SAFETY: the plan has placed each buffer, and has checked the guards.
                    unsafe { host.run_tasks((launch, planned), syms, &buffers, tasks, &failure) };
                }
            },
        )
    }
}

impl CpuExecutor<'_> {
    /// Hands out `tasks` to `work`, at `most` so many between two checks for cancellation, and reports a `failure`.
    pub(super) fn spread(
        self,
        [tasks, most]: [i64; 2],
        threads: usize,
        failure: &OnceLock<RunError>,
        work: &pool::Work<'_>,
    ) -> Result<(), RunError> {
        run::proceed()?;
        let pace = pool::Pace { most, is_backwards: self.is_backwards };
        let is_done = pool::run_cancellable(self.caller.share(threads), 0..tasks, pace, work);
        failure.get().cloned().or((!is_done).then_some(RunError::Cancelled)).map_or(Ok(()), Err)
    }

    /// Runs some tasks of a launch on this thread, and records a `failure`.
    ///
    /// # Safety
    ///
    /// `buffers` must hold what these tasks touch at `syms`, which must pass the guards and be what the launch
    /// was planned for. No other thread may run the same tasks or use the same scratch.
    pub(super) unsafe fn run_tasks(
        self,
        (launch, planned): (&Launch, &LaunchPlan),
        syms: &[i64],
        buffers: &[*mut u8],
        tasks: Range<i64>,
        failure: &OnceLock<RunError>,
    ) {
        let (variant, mut detail) = (&launch.variants[planned.variant], 0);
        let (kernel, dims) = (self.code.kernel(variant.kernel), planned.dims.as_ptr());
        // SAFETY: the caller vouches for the buffers and the dims, and `Program::new` requires the steps to
        // describe the kernels.
        let status = unsafe { kernel(buffers.as_ptr(), dims, tasks.start, tasks.end, &mut detail) };
        if status == anyshape_program::CANCELLED {
            failure.get_or_init(|| RunError::Cancelled);
        } else if let Some(number) = (status as usize).checked_sub(1) {
            let (node, fault) = &variant.faults[number];
            failure.get_or_init(|| fault.error(node, detail, syms));
        }
    }
}
