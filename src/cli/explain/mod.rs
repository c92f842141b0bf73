//! `anyshape explain`: lists a program's kernels, and profiles them.

mod gpu;
mod profile;
mod svg;

use std::path::PathBuf;

use anyshape_compiler::peak;
use anyshape_core::dim::Names;
use anyshape_program::{Launch, Procedure, Step, Storage};
use anyshape_runtime::unstable::{ModelExt, TargetExt, is_artifact, thread_count};
use anyshape_targets::Gpu;
use clap::Args;

use super::args::{ModelArgs, import};
use super::inputs::InputArgs;
use super::{files, say, usage};
use crate::{Options, Result, compile, replace, source};
use profile::Profile;

#[derive(Args)]
pub struct Explain {
    /// Time each kernel on the given inputs, beside the machine's measured limits
    #[arg(long)]
    profile: bool,
    /// Write one call's kernels as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Draw the kernels as a graph, coloured by time if there are inputs
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

/// A launch, and the procedure that it is a step of.
#[derive(Clone, Copy)]
struct Kernel<'p> {
    procedure: &'p Procedure,
    launch: &'p Launch,
}

impl Kernel<'_> {
    /// Every launch of `procedure` and of its bodies, in order.
    fn all(procedure: &Procedure) -> Vec<Kernel<'_>> {
        let mut kernels = Vec::new();
        for step in &procedure.steps {
            match step {
                Step::Launch(launch) => kernels.push(Kernel { procedure, launch }),
                Step::Call(call) => kernels.extend(call.bodies.iter().flat_map(Kernel::all)),
                Step::Bind(_) | Step::Define(_) => {}
            }
        }
        kernels
    }

    fn names(&self) -> Names<'_> {
        Names(&self.procedure.signature.symbols)
    }

    /// The launch's number, operator and result type.
    fn title(&self) -> String {
        let about = &self.launch.about;
        let Storage::Computed(ty) = &self.procedure.slots[self.launch.outputs[0].get()] else {
            return format!("#{} {}", about.number, about.operator);
        };
        format!("#{} {} {}", about.number, about.operator, self.names().show(ty))
    }

    /// Prints the launch and its variants, and marks the variant `ran`.
    fn print(&self, ran: Option<usize>, facts: Option<&gpu::Facts<'_>>) -> Result<()> {
        say(self.title())?;
        if !self.launch.about.nodes.is_empty() {
            say(format_args!("  nodes: {}", self.launch.about.nodes.join(", ")))?;
        }
        let variants = &self.launch.variants;
        variants.iter().enumerate().try_for_each(|(position, variant)| {
            let when = match position + 1 == variants.len() {
                true if position == 0 => "always".to_owned(),
                true => "otherwise".to_owned(),
                false => format!("when {}", self.names().show(&variant.when)),
            };
            let mark = if ran == Some(position) && variants.len() > 1 { " (ran)" } else { "" };
            say(format_args!("  {when}{mark}: kernel {}, {}", variant.kernel, variant.schedule))?;
            facts.map_or(Ok(()), |facts| say(format_args!("    {}", facts.describe(self, variant))))
        })
    }
}

impl Explain {
    /// Prints the static facts of each GPU kernel. This needs no GPU.
    fn print_facts(&self, gpu: Gpu, options: &Options) -> Result<()> {
        let graph = import(&self.model.source(options)?, options)?;
        let optimized = compile::optimize(graph, options, &|_: &str| {})?;
        let lowered = optimized.lower(options.first_processor()?, options.choose_backend()?);
        let facts = gpu::Facts::new(gpu, &lowered)?;
        Kernel::all(&lowered.procedure)
            .iter()
            .try_for_each(|kernel| kernel.print(None, Some(&facts)))
    }

    pub fn run(self) -> Result<()> {
        if self.inputs.count() > 1 {
            return Err(usage("explain takes the inputs of one call"));
        }
        let options = self.model.options()?;
        let is_plain =
            !self.profile && self.trace.is_none() && self.svg.is_none() && !self.inputs.are_given();
        if let Some(gpu) = options.choose_target()?.gpu().filter(|_| is_plain)
            && !is_artifact(&source::sniff(&self.model.model))
        {
            return self.print_facts(gpu, &options);
        }
        let model = self.model.load()?;
        self.svg.iter().chain(&self.trace).try_for_each(|path| self.inputs.spare(&model, path))?;
        if let Some((svg, trace)) = self.svg.as_ref().zip(self.trace.as_ref())
            && replace::resolved(svg) == replace::resolved(trace)
        {
            return Err(usage("--svg and --trace name the same file"));
        }
        let parts = model.internals();
        let (program, profile) = match &parts.program {
            Some(program) if !self.profile && self.trace.is_none() && !self.inputs.are_given() => {
                (program.clone(), None)
            }
            _ if parts.interface.bindings.is_some() => {
                return Err(usage("a model with state cannot be timed; leave out --bind"));
            }
            _ => {
                let inputs =
                    parts.interface.in_order(self.inputs.cases(&model)?.remove(0).inputs)?;
                let (program, inputs) = parts.program_for(inputs)?;
                let profile = Profile::take(&program, &inputs)?;
                (program.into_owned(), Some(profile))
            }
        };
        let kernels = Kernel::all(program.procedure());
        if let Some(path) = &self.svg {
            files::write(path, svg::draw(program.procedure(), profile.as_ref()))?;
        }
        if let Some((path, profile)) = self.trace.as_ref().zip(profile.as_ref()) {
            files::write(path, profile.trace(&kernels))?;
        }
        let Some(profile) = profile.filter(|_| self.profile) else {
            return kernels.iter().try_for_each(|kernel| kernel.print(None, None));
        };
        let on_host = !program.is_on_device();
        let limits = on_host
            .then(|| peak::measure(options.host_cpu()?, thread_count(options.threads)))
            .transpose()?;
        for kernel in &kernels {
            let cost = profile.of(kernel.launch);
            kernel.print(cost.map(|cost| cost.variant), None)?;
            say(format_args!(
                "  {}",
                cost.map_or("did not run".into(), |cost| profile.describe(cost, limits.as_ref()))
            ))?;
        }
        profile.summary(&kernels, limits.as_ref()).into_iter().try_for_each(say)
    }
}
