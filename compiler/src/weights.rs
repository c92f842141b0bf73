//! Runs a program's set-up, which packs its constants into one block of weights.
//!
//! In one block even small weights can lie on huge pages, and the block depends on no file.

use std::sync::Arc;

use anyshape_core::{AlignedBytes, Tensor, TensorError};
use anyshape_program::run;
use anyshape_runtime::unstable::{BufferExt, Program, Sink, WeightEntry, WeightMemory, Weights};
use anyshape_runtime::{Buffer, Error, ErrorKind, Result};

pub fn pack(setup: &Program, constants: &[Tensor]) -> Result<Weights> {
    let (mut entries, mut end) = (Vec::new(), 0u128);
    for (_, view) in &setup.procedure().outputs {
        let (dtype, shape) = (view.ty.dtype, run::sizes(&view.ty.shape, &[]).map_err(unfit)?);
        let len = shape.iter().fold(dtype.size() as u128, |len, &n| len.saturating_mul(n as u128));
        let start = end.next_multiple_of(AlignedBytes::ALIGN as u128);
        end = start.saturating_add(len);
        let stop = usize::try_from(end).map_err(|_| TensorError::Memory(end))?;
        entries.push(WeightEntry { dtype, shape, range: start as usize..stop });
    }
    let mut block = AlignedBytes::zeroed(end as usize)?;
    let (mut rest, mut used, mut sinks) = (&mut block[..], 0, Vec::new());
    for WeightEntry { dtype, range, .. } in &entries {
        let room;
        (room, rest) = rest[range.start - used..].split_at_mut(range.len());
        sinks.push(Sink::Into(Buffer::of_bytes(*dtype, room)));
        used = range.end;
    }
    setup.run_to(constants, &sinks).map_err(unfit)?;
    constants.iter().for_each(Tensor::release_pages);
    Ok(Weights { entries, memory: WeightMemory::Owned(Arc::new(block)) })
}

/// Converts a failure of the set-up into an error in the model, since the set-up's inputs are the
/// model's constants.
fn unfit(error: run::RunError) -> Error {
    match Error::from(error) {
        error if error.kind() == ErrorKind::Inputs => Error::new(ErrorKind::Model, error),
        other => other,
    }
}
