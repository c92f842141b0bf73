//! `anyshape explain`: lists a program's kernels, and profiles them.

mod diagram;
mod gpu;
mod svg;

use std::path::PathBuf;

use anyshape_compiler::peak;
use anyshape_runtime::unstable::{ModelExt, TargetExt, thread_count};
use anyshape_targets::Gpu;
use clap::Args;

use super::args::{ModelArgs, import};
use super::inputs::InputArgs;
use super::{files, say, usage};
use crate::analysis::kernels::{Kernel, Kernels};
use crate::analysis::profile::Profile;
use crate::source::Source;
use crate::{ModelFile, Options, Result, compile, replace};
use diagram::Diagram;

#[derive(Args)]
pub struct Explain {
    /// Time each kernel on the given inputs, beside the machine's measured limits
    #[arg(long)]
    profile: bool,
    /// Write one call's kernels as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Draw the kernels as a graph with repeated layers folded, coloured by time if there are inputs
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

impl Kernel<'_> {
    /// Prints the launch and its variants, and marks the variant `ran`.
    fn print(&self, ran: Option<usize>, facts: Option<&gpu::Facts<'_>>) -> Result<()> {
        say(self.title())?;
        if !self.nodes.is_empty() {
            say(format_args!("  nodes: {}", self.nodes.join(", ")))?;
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

impl Kernels<'_> {
    fn print_the_rest(&self) -> Result<()> {
        if self.elsewhere.is_empty() {
            return Ok(());
        }
        say(format_args!(
            "in no kernel (constants, sizes, views and calls)\n  nodes: {}",
            self.elsewhere.join(", ")
        ))
    }
}

/// Says whether padding is computed. A model that is compiled only in a call says nothing.
fn print_padding(source: &Source, options: &Options) -> Result<()> {
    let Ok((graph, _)) = source.import(&options.import) else { return Ok(()) };
    compile::optimize(graph, options, &|_: &str| {})?.padding.lines().into_iter().try_for_each(say)
}

/// Prints the static facts of each GPU kernel. This needs no GPU.
fn print_facts(source: &Source, gpu: Gpu, options: &Options) -> Result<()> {
    let optimized = compile::optimize(import(source, options)?, options, &|_: &str| {})?;
    let lowered = optimized.lower(options.first_processor()?, options.choose_backend()?)?;
    let (facts, kernels) =
        (gpu::Facts::new(gpu, &lowered)?, Kernels::of(&lowered.procedure, Some(source))?);
    kernels.all.iter().try_for_each(|kernel| kernel.print(None, Some(&facts)))?;
    kernels.print_the_rest()
}

impl Explain {
    pub fn run(self) -> Result<()> {
        if self.inputs.count()? > 1 {
            return Err(usage("explain takes the inputs of one call"));
        }
        let options = self.model.options()?;
        let file = ModelFile::open(&self.model.model, &options)?;
        file.source().map_or(Ok(()), |source| print_padding(source, &options))?;
        let is_plain =
            !self.profile && self.trace.is_none() && self.svg.is_none() && !self.inputs.are_given();
        if let Some(gpu) = options.choose_target()?.gpu().filter(|_| is_plain)
            && let Some(source) = file.source()
        {
            return print_facts(source, gpu, &options);
        }
        let model = file.load(&options.untiered())?;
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
            _ => {
                let (program, profile) =
                    Profile::of_call(&model, self.inputs.cases(&model)?.remove(0))?;
                (program, Some(profile))
            }
        };
        let kernels = Kernels::of(program.procedure(), file.source())?;
        if let Some(path) = &self.svg {
            files::write(
                path,
                svg::draw(&Diagram::new(program.procedure(), &kernels.all, profile.as_ref())),
            )?;
        }
        if let Some((path, profile)) = self.trace.as_ref().zip(profile.as_ref()) {
            files::write(path, profile.trace(&kernels.all))?;
        }
        let Some(profile) = profile.filter(|_| self.profile) else {
            kernels.all.iter().try_for_each(|kernel| kernel.print(None, None))?;
            return kernels.print_the_rest();
        };
        let on_host = !program.is_on_device();
        let limits = on_host
            .then(|| peak::measure(options.host_cpu()?, thread_count(options.threads)))
            .transpose()?;
        for kernel in &kernels.all {
            let cost = profile.of(kernel.launch);
            kernel.print(cost.map(|cost| cost.variant), None)?;
            say(format_args!(
                "  {}",
                cost.map_or("did not run".into(), |cost| profile.describe(cost, limits.as_ref()))
            ))?;
        }
        kernels.print_the_rest()?;
        profile.summary(&kernels.all, limits.as_ref()).into_iter().try_for_each(say)
    }
}
