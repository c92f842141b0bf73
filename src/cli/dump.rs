//! `anyshape dump`.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyshape_compiler::{Backend, Listing, Observer};
use anyshape_graph::Graph;
use clap::{Args, ValueEnum};

use super::args::{ModelArgs, import};
use super::{say, usage};
use crate::{Options, Result, compile};

#[derive(Args)]
pub struct Dump {
    /// What to print
    #[arg(long, default_value = "optimized")]
    stage: Stage,
    /// Print the graph as this pass leaves it
    #[arg(long, value_name = "PASS", conflicts_with = "stage")]
    after: Option<String>,
    /// Compile the model, and list each pass with its time and the nodes that it leaves
    #[arg(long, conflicts_with_all = ["stage", "after"])]
    passes: bool,
    /// In a graph, print large constants too, which makes the import stage a whole .any model
    #[arg(long)]
    whole: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// The graph as it was read
    Import,
    /// The graph after every pass, with its constants packed into weights
    Optimized,
    /// The optimised graph, grouped into kernels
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

/// Records the passes of one compile, and keeps the graph after one of them.
#[derive(Default)]
struct Recorder<'a> {
    wanted: Option<&'a str>,
    kept: RefCell<Option<Graph>>,
    /// The name and time of each, and its number of nodes if it gives a graph.
    passes: RefCell<Vec<(String, Duration, Option<usize>)>>,
}

impl Observer for Recorder<'_> {
    fn finished(&self, pass: &str, time: Duration, result: Option<&Graph>) {
        if self.wanted == Some(pass) {
            self.kept.replace(result.cloned());
        }
        self.passes.borrow_mut().push((pass.to_owned(), time, result.map(Graph::len)));
    }
}

impl Dump {
    pub fn run(self) -> Result<()> {
        let (options, start) = (self.model.options()?, Instant::now());
        let recorder = Recorder { wanted: self.after.as_deref(), ..Recorder::default() };
        let graph = import(&self.model.source(&options)?, &options)?;
        recorder.finished("import", start.elapsed(), Some(&graph));
        let text = if self.passes {
            compile::graph(
                graph,
                Default::default(),
                &options.all_processors()?,
                options.choose_backend()?,
                &options,
                &recorder,
            )?;
            table(&recorder.passes.take(), start.elapsed())
        } else if let Some(pass) = &self.after {
            compile::optimize(graph, &options, &recorder)?;
            self.graph(&recorder.kept.take().ok_or_else(|| unknown_pass(pass, &recorder))?)
        } else {
            self.stage(graph, &options)?
        };
        say(text.trim_end())
    }

    fn graph(&self, graph: &Graph) -> String {
        if self.whole { graph.text() } else { graph.outline() }.to_string()
    }

    fn stage(&self, graph: Graph, options: &Options) -> Result<String> {
        if self.stage == Stage::Import {
            return Ok(self.graph(&options.settings.shapes.apply(graph)?.0));
        }
        let optimized = compile::optimize(graph, options, &|_: &str| {})?;
        let (form, backend) = match self.stage {
            Stage::Import | Stage::Optimized => return Ok(self.graph(&optimized.fused.graph)),
            Stage::Fused => return Ok(optimized.fused.to_string()),
            Stage::Loops => (Listing::Loops, options.choose_backend()?),
            Stage::Clif => (Listing::BackendIr, Backend::Cranelift),
            Stage::Llvm => (Listing::BackendIr, Backend::Llvm),
            Stage::Asm => (Listing::Assembly, options.choose_backend()?),
            Stage::Ptx => (Listing::Ptx, options.choose_backend()?),
        };
        optimized.lower(options.first_processor()?, backend)?.listing(form)
    }
}

fn unknown_pass(name: &str, recorder: &Recorder<'_>) -> crate::Error {
    let passes = recorder.passes.borrow();
    let names = passes.iter().filter(|(.., nodes)| nodes.is_some()).map(|(name, ..)| name.as_str());
    usage(format!(
        "`{name}` is not a pass that gives a graph; those are {}",
        Vec::from_iter(names).join(", ")
    ))
}

/// The total is less than the sum of the lines, since weights are packed while code is generated.
fn table(passes: &[(String, Duration, Option<usize>)], total: Duration) -> String {
    let line = |name: &str, time: Duration, nodes: Option<usize>| {
        let nodes = nodes.map(|nodes| format!(" {nodes:>8} nodes")).unwrap_or_default();
        format!("{name:<24} {:>10.2} ms{nodes}\n", time.as_secs_f64() * 1e3)
    };
    let lines = passes.iter().map(|(name, time, nodes)| line(name, *time, *nodes));
    lines.chain([line("total", total, None)]).collect()
}
