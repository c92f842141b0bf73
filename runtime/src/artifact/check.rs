//! Validates an artifact's description: every index of a buffer, weight, kernel or input must be in
//! range.
//!
//! This makes loading safe for any file. Running the file's machine code still needs trust.

use anyshape_program::{Call, Kind, Launch, Procedure, Slot, Step, Storage};

use crate::image::TargetCode;
use crate::model::Interface;

pub fn is_consistent(interface: &Interface, targets: &[TargetCode], weights: usize) -> bool {
    let mut shared = interface.shared_names.values().flatten();
    let fits = |TargetCode { kernels, procedure, .. }: &TargetCode| {
        procedure.inherited == 0 && Counts { kernels: *kernels, weights }.cover(procedure)
    };
    !targets.is_empty()
        && targets.iter().all(fits)
        && shared.all(|&(input, _)| input < interface.inputs.len())
        && interface
            .bindings
            .iter()
            .all(|it| targets.iter().all(|code| it.describe(&code.procedure)))
}

#[derive(Clone, Copy)]
struct Counts {
    kernels: usize,
    weights: usize,
}

impl Counts {
    fn cover(self, procedure: &Procedure) -> bool {
        let Procedure { signature, inherited, slots, steps, outputs, .. } = procedure;
        let exists = |slot: &Slot| slot.get() < slots.len();
        let is_stored = |storage: &Storage| match *storage {
            Storage::Input(position) => position < signature.inputs.len(),
            Storage::Weight(position) => position < self.weights,
            _ => true,
        };
        let can_run = |step: &Step| match step {
            Step::Launch(Launch { inputs, outputs, variants, append, .. }) => {
                let is_writable = |output: &Slot| {
                    matches!(
                        slots.get(output.get()),
                        Some(Storage::Computed(_) | Storage::Input(_))
                    )
                };
                !outputs.is_empty()
                    && outputs.iter().all(is_writable)
                    && inputs.iter().all(exists)
                    && append.iter().all(|it| it.past.max(it.new).max(it.starts) < inputs.len())
                    && variants.iter().all(|variant| variant.kernel < self.kernels)
            }
            Step::Bind(slot) => exists(slot),
            Step::Define(_) => true,
            Step::Call(Call { kind, bodies, args, results, first_result, binds, .. }) => {
                let has_bodies = match kind {
                    Kind::If(_) => bodies.len() == 2,
                    Kind::Loop { carried } => bodies.len() == 1 && *carried <= results.len(),
                    Kind::Native(_) => bodies.is_empty(),
                };
                has_bodies
                    && *binds <= signature.symbols.len()
                    && first_result.get() + results.len() <= slots.len()
                    && args.iter().all(|arg| exists(&arg.slot))
                    && bodies.iter().all(|body| self.cover(body))
            }
        };
        *inherited <= signature.symbols.len()
            && slots.iter().all(is_stored)
            && steps.iter().all(can_run)
            && !steps.windows(2).any(|pair| matches!(pair, [Step::Launch(_), Step::Define(_)]))
            && outputs.iter().all(|(_, view)| exists(&view.slot))
    }
}
