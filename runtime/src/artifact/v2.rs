//! Version 2 of the artifact format, which is the one that is written.
//!
//! `docs/artifact-format.md` lists what it adds. The types that contain none of that are version 1's,
//! and its machine code imports the same tile routines.
//! Once a release has written this version, the module is frozen like [`super::v1`].

use std::collections::BTreeMap;
use std::sync::Arc;

pub use super::v1::{
    About, Atom, Cond, DType, Dim, Fault, Guard, Input, Kind, Native, Polynomial, Signature, Size,
    Slot, Symbol, Tensor, TensorType, View, WeightEntry,
};
use super::wire::{enums, structs};

structs! {
    Description { interface: Interface, targets: Vec<TargetCode>, weights: Vec<WeightEntry> }
    Interface {
        inputs: Vec<Port>,
        outputs: Vec<Port>,
        shapes: Vec<Vec<Dim>>,
        metadata: BTreeMap<String, String>,
        shared_names: BTreeMap<String, Vec<(usize, usize)>>,
        bindings: Option<Bindings>,
        composite_inputs: Vec<Port>,
        composite_outputs: Vec<Port>,
        defaults: Vec<Port>,
        joined_by: Option<String>,
        provenance: BTreeMap<String, String>,
    }
    Bindings {
        all: Vec<Binding>,
        signature: Signature,
        types: Vec<TensorType>,
        families: Vec<Family>,
        joint_launches: Vec<usize>,
        ties: Vec<Dim>,
    }
    Binding { output: usize, input: usize, axis: Option<usize>, keeping: Keeping }
    Family { block: usize, strides: Vec<usize>, grows: bool, length: Option<Dim> }
    Port { name: String, dtype: Option<DType>, shape: Option<Vec<Size>>, kind: ValueKind }
    // The tags are 0 for a tensor, 1 for strings, 2 for a sequence, 3 for a map and 4 for an optional.
    ValueKind { tag: u8, parts: Vec<ValueKind> }
    TargetCode {
        target: String,
        kernels: usize,
        objects: Vec<Vec<u8>>,
        blocks: Vec<Block>,
        procedure: Procedure,
        cubins: Vec<Vec<u8>>,
        backend: String,
    }
    Block { threads: u32, shared_bytes: u32, starts_early: bool }
    Procedure {
        signature: Signature,
        inherited: usize,
        guards: Vec<Guard>,
        slots: Vec<Storage>,
        steps: Vec<Step>,
        outputs: Vec<(String, View)>,
        dropped_axes: Vec<(usize, Dim)>,
    }
    Launch { inputs: Vec<Slot>, outputs: Vec<Slot>, variants: Vec<Variant>, about: About, append: Option<Append> }
    Variant {
        when: Cond,
        schedule: String,
        kernel: usize,
        dims: Vec<Dim>,
        scratch: Vec<(DType, Dim)>,
        tasks: Dim,
        phases: Dim,
        work: Dim,
        faults: Vec<(Arc<str>, Fault)>,
        accesses: Vec<Access>,
    }
    Access { buffer: usize, maps: Vec<RangeMap> }
    RangeMap { from: Dim, to: Dim, window: Option<Window> }
    Window { step: i64, before: Dim, reach: i64 }
    Append { past: usize, new: usize, starts: usize, added: Dim }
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
    Keeping { 0 => Replaced(why: String), 1 => InPlace(length: Dim), 2 => Paged(family: usize), }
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
