//! The symbols and buffers of one routine while it runs.

use std::borrow::Cow;

use anyshape_core::{DType, Tensor};
use anyshape_program::{Slot, Storage};

use crate::program::Program;
use crate::segment::SegmentedProcedure;
use crate::sink::{Buffer, Sink};

pub struct Frame<'r> {
    pub routine: &'r SegmentedProcedure,
    pub inputs: Cow<'r, [Tensor]>,
    /// For each output. A body has none.
    pub sinks: &'r [Sink<'r>],
    /// For each slot, unless all are needed.
    pub needed: Option<Vec<bool>>,
    pub syms: Vec<i64>,
    /// For each slot: the tensor, if it is owned, and else its place in the workspace.
    pub tensors: Vec<Option<Tensor>>,
    pub addresses: Vec<*mut u8>,
    /// The bytes of those tensors.
    pub held: usize,
}

impl Frame<'_> {
    /// `None` for a buffer in the workspace.
    pub fn tensor<'t>(&'t self, program: &'t Program, slot: Slot) -> Option<&'t Tensor> {
        match self.routine.procedure.slots[slot.get()] {
            Storage::Input(position) => Some(&self.inputs[position]),
            Storage::Weight(position) => Some(&program.weights[position]),
            _ => self.tensors[slot.get()].as_ref(),
        }
    }

    /// The caller's memory for the output in `slot`, if there is some and it is large enough.
    pub fn buffer_for(&self, slot: Slot, dtype: DType, shape: &[usize]) -> Option<*mut [u8]> {
        let mut sinks = self.sinks.iter().zip(&self.routine.procedure.outputs);
        let buffer: &Buffer<'_> = sinks.find_map(|(sink, (_, view))| match sink {
            Sink::Into(buffer) if view.slot == slot => Some(buffer),
            _ => None,
        })?;
        buffer.room_for(dtype, shape)
    }

    pub fn keep(&mut self, slot: usize, tensor: Tensor) {
        self.held += tensor.byte_len();
        self.tensors[slot] = Some(tensor);
    }

    pub fn release(&mut self, step: usize) {
        for slot in &self.routine.last_uses[step] {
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
