//! Version 1 of the artifact format. **This module is frozen**: released files depend on it.
//!
//! The order of each type's fields and the tags of its variants are the file's layout. The types
//! are plain data, and use none of the compiler's or the runtime's own. [`upgrade`] converts them
//! to version 2, and [`tiles`] has the routines that the stored machine code imports.

#[cfg(target_arch = "x86_64")]
pub mod tiles;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::v2;
use super::wire::{enums, structs};

/// An element type, by its name in the text format.
pub type DType = String;

/// A buffer's position in [`Procedure::slots`].
pub type Slot = u32;

/// A symbolic size, by its position in the file's table of [`Polynomial`]s.
#[derive(Clone, Copy)]
pub struct Dim(pub usize);

structs! {
    Description { interface: Interface, targets: Vec<TargetCode>, weights: Vec<WeightEntry> }
    WeightEntry { dtype: DType, shape: Vec<usize>, range: Range<usize> }

    Interface {
        inputs: Vec<Port>,
        outputs: Vec<Port>,
        shapes: Vec<Vec<Dim>>,
        metadata: BTreeMap<String, String>,
        shared_names: BTreeMap<String, Vec<(usize, usize)>>,
        bindings: Option<Bindings>,
    }
    Port { name: String, dtype: Option<DType>, shape: Option<Vec<Size>> }
    Bindings { all: Vec<Binding>, signature: Signature, types: Vec<TensorType> }
    Binding { output: usize, input: usize, growth: Option<(usize, Dim)> }

    TargetCode {
        target: String,
        kernels: usize,
        objects: Vec<Vec<u8>>,
        blocks: Vec<Block>,
        procedure: Procedure,
    }
    Block { threads: u32, shared_bytes: u32 }
    Procedure {
        signature: Signature,
        inherited: usize,
        guards: Vec<Guard>,
        slots: Vec<Storage>,
        steps: Vec<Step>,
        outputs: Vec<(String, View)>,
    }
    Signature { inputs: Vec<Input>, symbols: Vec<Symbol> }
    Input { name: String, ty: TensorType }
    TensorType { dtype: DType, shape: Vec<Dim> }
    Symbol { name: Arc<str>, min: Option<i64>, max: Option<i64> }
    Guard { cond: Cond, origin: Arc<str> }
    View { slot: Slot, ty: TensorType }
    Launch { inputs: Vec<Slot>, output: Slot, variants: Vec<Variant>, about: About }
    About { number: usize, operator: String, nodes: Vec<Arc<str>>, flops: Dim, bytes: Dim }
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
    Native {
        name: String,
        signature: String,
        attributes: BTreeMap<String, Tensor>,
        sizes: Vec<String>,
    }
    Tensor { dtype: DType, shape: Vec<usize>, bytes: Vec<u8> }

    // An undefined size has no constant. Each term is a coefficient and its factors.
    Polynomial { constant: Option<i64>, terms: Vec<(i64, Vec<Atom>)> }
}

enums! {
    Size { 0 => Fixed(size: usize), 1 => Symbolic(text: String), 2 => Unknown, }
    Storage {
        0 => Input(position: usize),
        1 => Weight(position: usize),
        2 => CallNumber,
        3 => Computed(ty: TensorType),
        4 => Result,
    }
    Step { 0 => Launch(launch: Launch), 1 => Bind(slot: Slot), 2 => Call(call: Call), }
    Kind { 0 => If(cond: Cond), 1 => Loop(carried: usize), 2 => Native(native: Native), }
    Fault { 0 => Index(extent: Dim), 1 => DivisionByZero, }
    Atom {
        0 => Sym(position: u32),
        1 => Index(position: u32),
        2 => Div(a: Dim, b: Dim),
        3 => Min(a: Dim, b: Dim),
        4 => Max(a: Dim, b: Dim),
        5 => Select(cond: Cond, then: Dim, otherwise: Dim),
    }
    Cond {
        0 => Zero(dim: Dim),
        1 => NonZero(dim: Dim),
        2 => NonNegative(dim: Dim),
        3 => All(parts: Vec<Cond>),
        4 => Any(parts: Vec<Cond>),
    }
}

/// Converts a description to version 2. It gets no cubins, and none of its GPU kernels starts early.
pub fn upgrade(Description { interface, targets, weights }: Description) -> v2::Description {
    fn each<A, B>(items: Vec<A>, convert: impl FnMut(A) -> B) -> Vec<B> {
        items.into_iter().map(convert).collect()
    }

    fn upgrade_variant(old: Variant) -> v2::Variant {
        let Variant { when, schedule, kernel, dims, scratch, tasks, phases, work, faults } = old;
        let accesses = Vec::new();
        v2::Variant { when, schedule, kernel, dims, scratch, tasks, phases, work, faults, accesses }
    }

    fn upgrade_procedure(old: Procedure) -> v2::Procedure {
        let Procedure { signature, inherited, guards, slots, steps, outputs } = old;
        let slots = each(slots, |storage| match storage {
            Storage::Input(position) => v2::Storage::Input(position),
            Storage::Weight(position) => v2::Storage::Weight(position),
            Storage::CallNumber => v2::Storage::CallNumber,
            Storage::Computed(ty) => v2::Storage::Computed(ty),
            Storage::Result => v2::Storage::Result,
        });
        let steps = each(steps, |step| match step {
            Step::Launch(Launch { inputs, output, variants, about }) => {
                v2::Step::Launch(v2::Launch {
                    inputs,
                    outputs: vec![output],
                    variants: each(variants, upgrade_variant),
                    about,
                    append: None,
                })
            }
            Step::Bind(slot) => v2::Step::Bind(slot),
            Step::Call(Call { kind, bodies, args, results, first_result, binds, origin }) => {
                let bodies = each(bodies, upgrade_procedure);
                v2::Step::Call(v2::Call {
                    kind,
                    bodies,
                    args,
                    results,
                    first_result,
                    binds,
                    origin,
                })
            }
        });
        let dropped_axes = Vec::new();
        v2::Procedure { signature, inherited, guards, slots, steps, outputs, dropped_axes }
    }

    let targets = each(targets, |TargetCode { target, kernels, objects, blocks, procedure }| {
        let blocks = each(blocks, |Block { threads, shared_bytes }| v2::Block {
            threads,
            shared_bytes,
            starts_early: false,
        });
        let procedure = upgrade_procedure(procedure);
        v2::TargetCode {
            target,
            kernels,
            objects,
            blocks,
            procedure,
            cubins: Vec::new(),
            backend: String::new(),
        }
    });
    let Interface { inputs, outputs, shapes, metadata, shared_names, bindings } = interface;
    let tensor = |Port { name, dtype, shape }| v2::Port {
        name,
        dtype,
        shape,
        kind: v2::ValueKind { tag: 0, parts: Vec::new() },
    };
    let binding = |Binding { output, input, growth }| {
        let (axis, length) = growth.unzip();
        let replaced = || v2::Keeping::Replaced("the artifact does not say why".into());
        v2::Binding {
            output,
            input,
            axis,
            keeping: length.map_or_else(replaced, v2::Keeping::InPlace),
        }
    };
    let bindings = bindings.map(|Bindings { all, signature, types }| {
        let (families, joint_launches, ties) = Default::default();
        v2::Bindings { all: each(all, binding), signature, types, families, joint_launches, ties }
    });
    let interface = v2::Interface {
        inputs: each(inputs, tensor),
        outputs: each(outputs, tensor),
        shapes,
        metadata,
        shared_names,
        bindings,
        composite_inputs: Vec::new(),
        composite_outputs: Vec::new(),
        defaults: Vec::new(),
        joined_by: None,
        provenance: BTreeMap::new(),
    };
    v2::Description { interface, targets, weights }
}
