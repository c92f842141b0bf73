//! The activation record of a running procedure: its symbol values and its buffers.

use std::borrow::Cow;

use anyshape_core::{DType, Tensor};
use anyshape_program::{Launch, Slot, Storage};

use crate::program::Program;
use crate::segment::SegmentedProcedure;
use crate::sink::{Buffer, Sink};

pub struct Frame<'r> {
    pub segmented: &'r SegmentedProcedure,
    pub inputs: Cow<'r, [Tensor]>,
    /// The destination of each output. It is empty in the body of an If or a Loop.
    pub sinks: &'r [Sink<'r>],
    /// For each slot, whether a requested output depends on it. `None` if all outputs are
    /// requested.
    pub needed: Option<Vec<bool>>,
    pub syms: Vec<i64>,
    /// For each slot that is owned, its tensor. The other slots have an entry in `addresses`.
    pub tensors: Vec<Option<Tensor>>,
    pub addresses: Vec<*mut u8>,
    /// The total bytes of `tensors`.
    pub held: usize,
}

impl Frame<'_> {
    /// The tensor in `slot`, or `None` for a buffer in the workspace.
    pub fn tensor<'t>(&'t self, program: &'t Program, slot: Slot) -> Option<&'t Tensor> {
        match self.segmented.procedure.slots[slot.get()] {
            Storage::Input(position) => Some(&self.inputs[position]),
            Storage::Weight(position) => Some(&program.weights[position]),
            _ => self.tensors[slot.get()].as_ref(),
        }
    }

    /// The caller's memory for the output in `slot`, if there is some and it is large enough.
    pub fn buffer_for(&self, slot: Slot, dtype: DType, shape: &[usize]) -> Option<*mut [u8]> {
        let mut sinks = self.sinks.iter().zip(&self.segmented.procedure.outputs);
        let buffer: &Buffer<'_> = sinks.find_map(|(sink, (_, view))| match sink {
            Sink::Into(buffer) if view.slot == slot => Some(buffer),
            _ => None,
        })?;
        buffer.room_for(dtype, shape)
    }

    /// Whether a requested output depends on `launch`.
    pub fn needs(&self, launch: &Launch) -> bool {
        self.needed
            .as_ref()
            .is_none_or(|needed| launch.outputs.iter().any(|slot| needed[slot.get()]))
    }

    pub fn keep(&mut self, slot: usize, tensor: Tensor) {
        self.held += tensor.byte_len();
        self.tensors[slot] = Some(tensor);
    }

    pub fn release(&mut self, step: usize) {
        for slot in &self.segmented.last_uses[step] {
            let bytes = self.tensors[slot.get()].take().map_or(0, |tensor| tensor.byte_len());
            self.held = self.held.saturating_sub(bytes);
            // While weights are packed, this drops each mapped constant as soon as its packed copy
            // exists.
            if let Storage::Input(position) = self.segmented.procedure.slots[slot.get()]
                && !self.sinks.is_empty()
            {
                self.inputs[position].release_pages();
            }
        }
    }
}
