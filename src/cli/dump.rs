//! `anyshape dump`.

use anyshape_codegen::{self as codegen, Backend};
use anyshape_graph::Graph;
use anyshape_loops::Nest;
use anyshape_program::{Call, Kind, Procedure, Step, kernel_symbol};
use anyshape_runtime::unstable::TargetExt;
use clap::{Args, ValueEnum};

use super::args::{ModelArgs, import};
use super::{say, usage};
use crate::error::Explain;
use crate::lower::Lowering;
use crate::profiles::Profile;
use crate::{Options, Result, compile, pipeline};

#[derive(Args)]
pub struct Dump {
    /// What to print
    #[arg(long, default_value = "optimized")]
    stage: Stage,
    /// At the import stage, print large constants too, which makes the text a whole .any model
    #[arg(long)]
    whole: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// The graph as it was read
    Import,
    /// The graph after rewriting, with its constants packed into weights
    Optimized,
    /// The same, grouped into kernels
    Fused,
    /// The launches, and the loop nest of each kernel
    Loops,
    /// Cranelift's IR
    Clif,
    /// LLVM's IR
    Llvm,
    /// The machine code
    Asm,
    /// The code for a GPU
    Ptx,
}

impl Dump {
    pub fn run(self) -> Result<()> {
        let options = self.model.options()?;
        let (graph, profile) = import(&self.model.source(&options)?, &options)?;
        say(self.text(graph, &profile, options)?.trim_end())
    }

    fn text(&self, graph: Graph, profile: &Profile, options: Options) -> Result<String> {
        if self.stage == Stage::Import {
            return Ok(if self.whole { graph.text() } else { graph.outline() }.to_string());
        }
        let (graph, _) = compile::wired(graph, Default::default(), &options)?;
        let (graph, _) = pipeline::optimize(&graph, &options)?;
        let backend = match self.stage {
            Stage::Optimized => return Ok(graph.outline().to_string()),
            Stage::Fused => return Ok(pipeline::fuse(graph, &options).to_string()),
            Stage::Clif => Backend::Cranelift,
            Stage::Llvm => Backend::Llvm,
            _ => options.choose_backend()?,
        };
        let (target, cpu) = (options.choose_target()?, options.all_cpus()?[0]);
        let (procedure, nests) = Lowering::run(
            &pipeline::fuse(graph, &options),
            profile,
            pipeline::described(&options, backend)?,
        );
        match (self.stage, target.gpu()) {
            (Stage::Loops, _) => Ok(loops(&procedure, &nests)),
            (Stage::Ptx, Some(gpu)) => codegen::ptx(gpu, &nests).map(|modules| modules.concat()),
            (Stage::Llvm, Some(gpu)) => codegen::gpu_listing(gpu, &nests),
            (Stage::Ptx, None) => {
                return Err(usage("PTX needs --target cuda, or one such as cuda:sm_80"));
            }
            _ if options.is_for_gpu() => return Err(usage(format!("{target} has no such stage"))),
            (Stage::Asm, _) => {
                codegen::compile(backend, cpu, &nests).and_then(|code| codegen::disassemble(&code))
            }
            _ => codegen::listing(backend, cpu, &nests),
        }
        .map_err(Explain::explain)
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
                let inputs: Vec<String> =
                    launch.inputs.iter().map(|slot| format!("b{}", slot.get())).collect();
                lines.push(format!(
                    "{indent}b{} = launch {}\n",
                    launch.output.get(),
                    inputs.join(", ")
                ));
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
