//! Guard pages: a test mode in which an out-of-bounds access by a kernel crashes the process.
//!
//! Each kernel runs twice on copies of its buffers: once with an inaccessible page right before
//! each buffer, and once with one right after it. Inputs are read-only. Output and scratch start as
//! NaN.

use anyshape_core::TensorError;
use anyshape_program::run::{self, RunError};
use anyshape_program::{Launch, Slot, Storage};
use memmap2::{MmapMut, MmapRaw};

use super::host::Pointers;
use super::{Call, CpuExecutor, Frame};
use crate::os::{self, Protection};
use crate::plan::LaunchPlan;
use crate::segment::SegmentedProcedure;

/// The guard's size on each side: whole pages on any system, and longer than a few stray rows.
const MARGIN: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Edge {
    Start,
    End,
}

/// A buffer with one edge against a guard page.
struct Guarded {
    _pages: MmapRaw,
    start: *mut u8,
}

impl Guarded {
    /// Maps `len` bytes, lets `fill` initialise them, and then restricts them to `access`.
    fn new(
        len: usize,
        edge: Edge,
        access: Protection,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self, TensorError> {
        let (room, lacking) = (len.next_multiple_of(MARGIN), TensorError::Memory(len as u128));
        let Ok(mut pages) = MmapMut::map_anon(room + 2 * MARGIN) else { return Err(lacking) };
        let offset = MARGIN + if let Edge::End = edge { room - len } else { 0 };
        fill(&mut pages[offset..][..len]);
        let pages = MmapRaw::from(pages);
        os::protect(&pages, 0..pages.len(), Protection::NoAccess)
            .and_then(|()| os::protect(&pages, MARGIN..MARGIN + room, access))
            .map_err(|_| lacking)?;
        Ok(Self { start: pages.as_mut_ptr().wrapping_add(offset), _pages: pages })
    }
}

impl Call<'_, '_> {
    pub(super) fn compute_guarded(
        &self,
        host: CpuExecutor<'_>,
        frame: &Frame<'_>,
        launch: &Launch,
        planned: &LaunchPlan,
    ) -> Result<(), RunError> {
        let (read, write) = (Protection::ReadOnly, Protection::ReadWrite);
        let unwritten = |len, edge| Guarded::new(len, edge, write, |bytes| bytes.fill(0xff));
        let copy = |slot, edge, access| {
            let fill = |bytes: &mut [u8]| {
                // SAFETY: `bytes` is a fresh mapping, so the ranges are disjoint, and `length` gave
                // it the size of the slot's buffer.
                unsafe { self.address(frame, slot).copy_to(bytes.as_mut_ptr(), bytes.len()) }
            };
            Ok::<_, RunError>(Guarded::new(self.length(frame, slot)?, edge, access, fill)?)
        };
        let SegmentedProcedure { procedure, writers, .. } = frame.segmented;
        // An output that holds more than this launch writes must keep the rest.
        let is_partial = |slot: Slot| {
            matches!(procedure.slots[slot.get()], Storage::Input(_)) || writers[slot.get()] > 1
        };
        for edge in [Edge::Start, Edge::End] {
            let inputs = launch.inputs.iter().map(|&slot| copy(slot, edge, read));
            let inputs: Vec<Guarded> = inputs.collect::<Result<_, _>>()?;
            let result = |&slot: &Slot| match is_partial(slot) {
                true => copy(slot, edge, write),
                false => Ok(unwritten(self.length(frame, slot)?, edge)?),
            };
            let results: Vec<Guarded> =
                launch.outputs.iter().map(result).collect::<Result<_, _>>()?;
            let scratch = (0..planned.threads).flat_map(|_| &planned.scratch);
            let scratch: Vec<Guarded> =
                scratch.map(|at| unwritten(at.len(), edge)).collect::<Result<_, _>>()?;
            let pointers = Pointers {
                buffers: inputs.iter().chain(&results).map(|buffer| buffer.start).collect(),
                scratch: &|thread, number| scratch[thread * planned.scratch.len() + number].start,
            };
            Self::run_kernel(host, frame, launch, planned, &pointers)?;
            for (&slot, result) in launch.outputs.iter().zip(&results) {
                // SAFETY: the plan gave the slot room for its length, and `result` is a separate
                // mapping of that length.
                unsafe {
                    self.address(frame, slot).copy_from(result.start, self.length(frame, slot)?)
                };
            }
        }
        Ok(())
    }

    fn length(&self, frame: &Frame<'_>, slot: Slot) -> Result<usize, RunError> {
        Ok(match &frame.segmented.procedure.slots[slot.get()] {
            Storage::Computed(ty) => run::sizes(&[ty.count()], &frame.syms)?[0] * ty.dtype.size(),
            _ => frame.tensor(self.program, slot).map_or(0, |tensor| tensor.as_bytes().len()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_beyond_the_edge_cannot_be_read() {
        for (edge, inside, outside) in [(Edge::Start, 0, -1), (Edge::End, 11, 12)] {
            let buffer =
                Guarded::new(12, edge, Protection::ReadOnly, |bytes| bytes.fill(1)).unwrap();
            assert!(os::is_readable(buffer.start.wrapping_offset(inside)));
            assert!(!os::is_readable(buffer.start.wrapping_offset(outside)));
        }
    }
}
