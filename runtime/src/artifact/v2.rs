//! Version 2 of the artifact format, which is the one that is written.
//!
//! It adds a buffer for the random seed, cubins, and GPU kernels that start early. The types that
//! contain none of these are version 1's, and its machine code imports the same tile routines.
//! Once a release has written this version, the module is frozen like [`super::v1`].

use std::sync::Arc;

pub use super::v1::{
    About, Atom, Binding, Bindings, Cond, DType, Dim, Fault, Guard, Input, Interface, Kind, Launch,
    Native, Polynomial, Port, Signature, Size, Slot, Symbol, Tensor, TensorType, Variant, View,
    WeightEntry,
};
use super::wire::{enums, structs};

structs! {
    Description { interface: Interface, targets: Vec<TargetCode>, weights: Vec<WeightEntry> }
    TargetCode {
        target: String,
        kernels: usize,
        objects: Vec<Vec<u8>>,
        blocks: Vec<Block>,
        procedure: Procedure,
        cubins: Vec<Vec<u8>>,
    }
    Block { threads: u32, shared_bytes: u32, starts_early: bool }
    Procedure {
        signature: Signature,
        inherited: usize,
        guards: Vec<Guard>,
        slots: Vec<Storage>,
        steps: Vec<Step>,
        outputs: Vec<(String, View)>,
    }
    Call {
        kind: Kind,
        bodies: Vec<Procedure>,
        args: Vec<View>,
        results: Vec<TensorType>,
        first_result: Slot,
        binds: usize,
        origin: Arc<str>,
    }
}

enums! {
    Storage {
        0 => Input(position: usize),
        1 => Weight(position: usize),
        2 => CallNumber,
        3 => Computed(ty: TensorType),
        4 => Result,
        5 => Seed,
    }
    Step { 0 => Launch(launch: Launch), 1 => Bind(slot: Slot), 2 => Call(call: Call), 3 => Define(size: Dim), }
}
