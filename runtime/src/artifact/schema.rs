//! What a description holds, field by field.
//!
//! Any change here is a new format version, and the reader must go on reading the earlier ones.

use anyshape_core::dim::{Atom, Symbol};
use anyshape_core::{Cond, DType, Guard, Index, Port as Input, Sym, Tensor, TensorType};
use anyshape_program::run::{Fault, Signature};
use anyshape_program::{
    About, Block, Call, Kind, Launch, Native, Procedure, Slot, Step, Storage, Variant, View,
};

use super::wire::{Reader, Wire, Writer, choices, records, stored_as};
use crate::image::{TargetCode, WeightEntry};
use crate::model::{Binding, Bindings, Interface};
use crate::{Port, Size};

fn id(number: usize) -> Option<usize> {
    u32::try_from(number).is_ok().then_some(number)
}

stored_as! {
    DType as String: |dtype| dtype.name().into(), |name| DType::from_name(&name);
    u32 as usize: |number| *number as usize, |n| u32::try_from(n).ok();
    Slot as usize: |slot| slot.get(), |n| id(n).map(Slot::new);
    Sym as usize: |sym| sym.get(), |n| id(n).map(Sym::new);
    Index as usize: |index| index.get(), |n| id(n).map(Index::new);
    Tensor as (DType, (Vec<usize>, Vec<u8>)):
        |tensor| (tensor.dtype(), (tensor.shape().into(), tensor.as_bytes().into())),
        |(dtype, (shape, bytes))| Tensor::from_bytes(dtype, &shape, &bytes).ok();
}

records! {
    Interface { inputs, outputs, shapes, metadata, shared_names, bindings }
    Port { name, dtype, shape }
    Bindings { all, signature, types }
    Binding { output, input, growth }
    WeightEntry { dtype, shape, range }
    Procedure { signature, inherited, guards, slots, steps, outputs }
    Signature { inputs, symbols }
    Input { name, ty }
    TensorType { dtype, shape }
    Symbol { name, min, max }
    Guard { cond, origin }
    View { slot, ty }
    Launch { inputs, output, variants, about }
    About { number, operator, nodes, flops, bytes }
    Variant { when, schedule, kernel, dims, scratch, tasks, phases, work, faults }
    Native { name, signature, attributes, sizes }
    Call { kind, bodies, args, results, first_result, binds, origin }
}

impl Wire for Block {
    fn put(&self, to: &mut Writer) {
        (self.threads, (self.shared_bytes, u8::from(self.starts_early))).put(to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        let (threads, shared_bytes) = Wire::get(from)?;
        Some(Self { threads, shared_bytes, starts_early: from.version >= 2 && u8::get(from)? != 0 })
    }
}

impl Wire for TargetCode {
    fn put(&self, to: &mut Writer) {
        let Self { target, kernels, objects, cubins, blocks, procedure } = self;
        target.put(to);
        kernels.put(to);
        objects.put(to);
        blocks.put(to);
        procedure.put(to);
        cubins.put(to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            target: Wire::get(from)?,
            kernels: Wire::get(from)?,
            objects: Wire::get(from)?,
            blocks: Wire::get(from)?,
            procedure: Wire::get(from)?,
            cubins: if from.version >= 2 { Wire::get(from)? } else { Vec::new() },
        })
    }
}

choices! {
    Size { 0 => Fixed(size), 1 => Symbolic(text), 2 => Unknown, }
    Storage {
        0 => Input(position),
        1 => Weight(position),
        2 => CallNumber,
        3 => Computed(ty),
        4 => Result,
        5 => Seed,
    }
    Step { 0 => Launch(launch), 1 => Bind(slot), 2 => Call(call), }
    Kind { 0 => If(cond), 1 => Loop { carried }, 2 => Native(native), }
    Fault { 0 => Index(extent), 1 => DivisionByZero, }
    Atom {
        0 => Sym(sym),
        1 => Index(index),
        2 => Div(a, b),
        3 => Min(a, b),
        4 => Max(a, b),
        5 => Select(cond, then, otherwise),
    }
    Cond { 0 => Zero(dim), 1 => NonZero(dim), 2 => NonNegative(dim), 3 => All(parts), 4 => Any(parts), }
}
