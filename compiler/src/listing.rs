//! A lowered program as text, for `anyshape dump`.

use anyshape_codegen as codegen;
use anyshape_loops::Nest;
use anyshape_program::{Call, Kind, Procedure, Step, kernel_symbol};
use anyshape_runtime::unstable::TargetExt;
use anyshape_runtime::{Error, ErrorKind, Result};

use crate::{Lowered, Processor, codegen_error};

/// The forms in which a lowered program can be printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// The launches, and the loop nest of each kernel.
    Loops,
    /// The back end's own IR: CLIF or LLVM IR.
    BackendIr,
    /// A CPU's machine code, disassembled.
    Assembly,
    /// A GPU's PTX.
    Ptx,
}

impl Lowered {
    /// The program in one of its forms. It is an error if its processor has no such form.
    pub fn listing(&self, form: Listing) -> Result<String> {
        let Self { procedure, nests, processor, backend } = self;
        let gpu = if let Processor::Gpu(target) = processor { target.gpu() } else { None };
        let refuse = |problem: String| Err(Error::new(ErrorKind::Options, problem));
        match (form, *processor, gpu) {
            (Listing::Loops, ..) => Ok(loops(procedure, nests)),
            (Listing::Ptx, _, Some(gpu)) => {
                codegen::ptx(gpu, nests).map(|modules| modules.concat())
            }
            (Listing::Ptx, _, None) => {
                return refuse("PTX needs --target cuda, or one such as cuda:sm_80".into());
            }
            (Listing::BackendIr, _, Some(gpu)) if *backend == codegen::Backend::Llvm => {
                codegen::gpu_listing(gpu, nests)
            }
            (Listing::BackendIr, Processor::Cpu(cpu), _) => codegen::listing(*backend, cpu, nests),
            (Listing::Assembly, Processor::Cpu(cpu), _) => {
                codegen::compile(*backend, cpu, nests).and_then(|code| codegen::disassemble(&code))
            }
            _ => return refuse(format!("{processor} has no such stage")),
        }
        .map_err(codegen_error)
    }
}

fn loops(procedure: &Procedure, nests: &[Nest]) -> String {
    let kernels =
        nests.iter().enumerate().map(|(n, nest)| format!("\n{} = {nest}", kernel_symbol(n)));
    launches(procedure, "").into_iter().chain(kernels).collect()
}

fn launches(procedure: &Procedure, indent: &str) -> Vec<String> {
    let (names, mut lines) = (anyshape_core::dim::Names(&procedure.signature.symbols), Vec::new());
    for step in &procedure.steps {
        match step {
            Step::Launch(launch) => {
                let [inputs, outputs] = [&launch.inputs, &launch.outputs].map(|slots| {
                    Vec::from_iter(slots.iter().map(|slot| format!("b{}", slot.get()))).join(", ")
                });
                lines.push(format!("{indent}{outputs} = launch {inputs}\n"));
                lines.extend(launch.variants.iter().map(|variant| {
                    let (when, tasks, dims) = (
                        names.show(&variant.when),
                        names.show(&variant.tasks),
                        names.show(&variant.dims),
                    );
                    let phases = (variant.phases != 1)
                        .then(|| format!(" in {} phases", names.show(&variant.phases)));
                    let phases = phases.unwrap_or_default();
                    format!(
                        "{indent}  when {when}: {}, {tasks} tasks{phases}, dims {dims}\n",
                        kernel_symbol(variant.kernel)
                    )
                }));
            }
            Step::Define(size) => lines.push(format!("{indent}define {}\n", names.show(size))),
            Step::Bind(slot) => lines.push(format!("{indent}bind b{}\n", slot.get())),
            Step::Call(Call { kind: Kind::Native(native), origin, .. }) => {
                lines.push(format!("{indent}native {} of `{origin}`\n", native.name));
            }
            Step::Call(call) => {
                for (number, body) in call.bodies.iter().enumerate() {
                    lines.push(format!("{indent}body {number} of `{}`\n", call.origin));
                    lines.extend(launches(body, &format!("{indent}  ")));
                }
            }
        }
    }
    lines
}
