//! Cuts a procedure into segments, and computes the liveness of its buffers.
//!
//! A segment is a run of launches whose sizes are all known when it starts. It ends at a step that
//! may give a symbol its value: a bind, an If, a Loop or a native operator.

use std::collections::BTreeSet;
use std::mem::take;
use std::ops::Range;
use std::sync::OnceLock;

use anyshape_core::TensorType;
use anyshape_core::dim::{Atom, Env};
use anyshape_core::{Dim, Guard, Sym};
use anyshape_program::run::{RunError, Signature, overflow};
use anyshape_program::{Call, Procedure, Slot, Step, Storage, View};
use anyshape_program::{Launch, RangeMap};

use crate::plan::{BufferLayout, PlanCache};

/// A procedure with its segments and liveness, which are computed once at load.
pub struct SegmentedProcedure {
    pub procedure: Procedure,
    /// The segments, in order. Each but the last is followed by a bind or a call.
    pub segments: Vec<Segment>,
    /// For each slot, whether it is *owned*: a tensor with its own allocation. The other computed
    /// slots live within one segment, in the workspace.
    pub owned: Vec<bool>,
    /// For each slot, how many launches write it.
    pub writers: Vec<u32>,
    /// For each step, the slots that it is the last to read.
    pub last_uses: Vec<Vec<Slot>>,
    /// See [`SegmentedProcedure::symbols_of_steps`].
    symbols: OnceLock<Vec<Vec<Sym>>>,
}

/// A run of launches that one plan covers.
pub struct Segment {
    pub steps: Range<usize>,
    /// The expressions that give the next symbols their values when the segment starts.
    definitions: Vec<Dim>,
    /// The guards to check first: those whose last symbol was bound just before the segment.
    pub guards: Vec<Guard>,
    /// The symbols that the plan depends on. Their values are the key of `plans`.
    pub symbols: Vec<Sym>,
    pub plans: PlanCache,
    /// See [`crate::footprint::worst_case_layout`].
    pub worst_case_layout: OnceLock<Option<BufferLayout>>,
    /// The bodies of the If or Loop that follows the segment.
    pub bodies: Vec<SegmentedProcedure>,
}

/// The slots that `step` reads.
pub fn reads(step: &Step) -> impl Iterator<Item = Slot> {
    let (slots, views): (&[Slot], &[View]) = match step {
        Step::Launch(launch) => (&launch.inputs, &[]),
        Step::Bind(slot) => (std::slice::from_ref(slot), &[]),
        Step::Define(_) => (&[], &[]),
        Step::Call(call) => (&[], &call.args),
    };
    slots.iter().copied().chain(views.iter().map(|view| view.slot))
}

/// Whether an If or a Loop must run, given which slots are needed.
pub fn is_needed(call: &Call, needed: &[bool]) -> bool {
    call.binds > 0 || needed[call.first_result.get()..][..call.results.len()].contains(&true)
}

impl SegmentedProcedure {
    pub fn new(procedure: Procedure) -> Self {
        let (slots, steps) = (procedure.slots.len(), procedure.steps.len());
        let declared = procedure.signature.inputs.iter().flat_map(|port| &port.ty.shape);
        let mut bound = declared.map(Dim::syms_needed).fold(procedure.inherited, usize::max);
        let (mut segments, mut guards) = (Vec::new(), procedure.guards.clone());
        let (mut owned, mut born, mut last_read) =
            (vec![false; slots], vec![usize::MAX; slots], vec![None; slots]);

        let (mut start, mut definitions, mut writers) = (0, Vec::new(), vec![0; slots]);
        for position in 0..=steps {
            let step = procedure.steps.get(position);
            for slot in step.into_iter().flat_map(reads) {
                let is_cut = matches!(step, Some(Step::Bind(_) | Step::Call(_)));
                owned[slot.get()] |= is_cut || born[slot.get()] < start;
                last_read[slot.get()] = Some(position);
            }
            if let Some(Step::Launch(launch)) = step {
                for slot in &launch.outputs {
                    born[slot.get()] = born[slot.get()].min(position);
                    writers[slot.get()] += 1;
                }
                continue;
            }
            if let Some(Step::Define(size)) = step {
                definitions.push(size.clone());
                (start, bound) = (position + 1, bound + 1);
                continue;
            }
            let due = guards.extract_if(.., |guard| guard.cond.syms_needed() <= bound).collect();
            let mut segment =
                Segment::new(&procedure, start..position, take(&mut definitions), due);
            match step {
                Some(Step::Call(call)) => {
                    segment.bodies =
                        call.bodies.iter().cloned().map(SegmentedProcedure::new).collect();
                    bound += call.binds;
                }
                _ => bound += 1,
            }
            segments.push(segment);
            start = position + 1;
        }

        for (_, view) in &procedure.outputs {
            (owned[view.slot.get()], last_read[view.slot.get()]) = (true, None);
        }
        let mut last_uses = vec![Vec::new(); steps];
        for (slot, step) in last_read.into_iter().enumerate() {
            step.into_iter().for_each(|step| last_uses[step].push(Slot::new(slot)));
        }
        Self { procedure, segments, owned, writers, last_uses, symbols: OnceLock::new() }
    }

    /// For each launch among the steps, the symbols that it or the sizes of its buffers depend on.
    pub fn symbols_of_steps(&self) -> &[Vec<Sym>] {
        let of = |step: &Step| {
            let mut symbols = BTreeSet::new();
            if let Step::Launch(launch) = step {
                note_symbols(&self.procedure, launch, &mut symbols);
                let types = launch.inputs.iter().filter_map(|&slot| type_of(&self.procedure, slot));
                types
                    .flat_map(|ty| &ty.shape)
                    .for_each(|size| size.visit(&mut note_in(&mut symbols)));
            }
            Vec::from_iter(symbols)
        };
        anyshape_core::fork::delayed(|| {
            self.symbols.get_or_init(|| self.procedure.steps.iter().map(of).collect())
        })
    }

    /// For each slot, whether these outputs depend on it. A step that binds a symbol always runs.
    pub fn needed_for(&self, outputs: impl Iterator<Item = usize>) -> Vec<bool> {
        let mut needed = vec![false; self.procedure.slots.len()];
        outputs.for_each(|output| needed[self.procedure.outputs[output].1.slot.get()] = true);
        for step in self.procedure.steps.iter().rev() {
            let runs = match step {
                Step::Launch(launch) => launch.outputs.iter().any(|slot| needed[slot.get()]),
                Step::Bind(_) | Step::Define(_) => true,
                Step::Call(call) => is_needed(call, &needed),
            };
            if runs {
                reads(step).for_each(|slot| needed[slot.get()] = true);
            }
        }
        needed
    }
}

/// The type of an input or of what a launch computes.
pub fn type_of(procedure: &Procedure, slot: Slot) -> Option<&TensorType> {
    match &procedure.slots[slot.get()] {
        Storage::Computed(ty) => Some(ty),
        Storage::Input(position) => Some(&procedure.signature.inputs[*position].ty),
        _ => None,
    }
}

fn note_in(symbols: &mut BTreeSet<Sym>) -> impl FnMut(&Atom) {
    |atom| symbols.extend(if let Atom::Sym(sym) = atom { Some(*sym) } else { None })
}

/// Adds the symbols that the plan of `launch` depends on.
fn note_symbols(procedure: &Procedure, launch: &Launch, symbols: &mut BTreeSet<Sym>) {
    let note = &mut note_in(symbols);
    for output in &launch.outputs {
        if let Storage::Computed(ty) = &procedure.slots[output.get()] {
            ty.shape.iter().for_each(|size| size.visit(note));
        }
    }
    for variant in &launch.variants {
        variant.when.visit(note);
        let lengths = variant.scratch.iter().map(|(_, length)| length);
        let counts = [&variant.tasks, &variant.phases, &variant.work];
        let bounds = variant.accesses.iter().flat_map(|it| &it.maps).flat_map(RangeMap::dims);
        variant
            .dims
            .iter()
            .chain(lengths)
            .chain(counts)
            .chain(bounds)
            .for_each(|dim| dim.visit(note));
    }
}

impl Segment {
    fn new(
        procedure: &Procedure,
        steps: Range<usize>,
        definitions: Vec<Dim>,
        guards: Vec<Guard>,
    ) -> Self {
        let mut symbols = BTreeSet::new();
        guards.iter().for_each(|guard| guard.cond.visit(&mut note_in(&mut symbols)));
        for step in &procedure.steps[steps.clone()] {
            if let Step::Launch(launch) = step {
                note_symbols(procedure, launch, &mut symbols);
            }
        }
        let symbols = symbols.into_iter().collect();
        let (plans, worst_case_layout, bodies) = Default::default();
        Self { steps, definitions, guards, symbols, plans, worst_case_layout, bodies }
    }

    /// Appends to `syms` the values of the symbols that the segment defines.
    pub fn define_symbols(
        &self,
        signature: &Signature,
        syms: &mut Vec<i64>,
    ) -> Result<(), RunError> {
        for size in &self.definitions {
            let Some(value) = size.eval(Env::new(syms)) else {
                // If a divisor is 0, its guard names the cause.
                let mut due = self.guards.iter().filter(|it| it.cond.syms_needed() <= syms.len());
                due.try_for_each(|guard| signature.check(guard, syms))?;
                return Err(overflow());
            };
            syms.push(value);
        }
        Ok(())
    }
}
