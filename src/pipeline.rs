//! The compiler, from a graph to a program that runs.

use anyshape_codegen as codegen;
use anyshape_ir::graph::{Fused, Graph, Op};
use anyshape_ir::run::RunError;
use anyshape_ir::{Cpu, cancel, parallel};
use anyshape_passes as passes;
use anyshape_runtime::internal::{Image, Machine, Program};
use anyshape_schedules::Target;

use crate::error::Explain;
use crate::lower::Lowering;
use crate::options::warn;
use crate::profiles::Profile;
use crate::{Error, ErrorKind, Options, Result, weights};

/// Is told of each stage as it begins.
pub type Progress<'p> = &'p dyn Fn(&str);

/// Runs work that compiles, which a [`crate::Canceller`] may then stop.
pub fn cancellable<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    cancel::catch(work).unwrap_or_else(|| Err(RunError::Cancelled.into()))
}

/// Compiles `graph` for each of `cpus`, which are in increasing order.
pub fn compile(
    graph: &Graph,
    profile: &Profile,
    cpus: &[Cpu],
    options: &Options,
    progress: Progress<'_>,
) -> Result<Image> {
    let backend = options.choose_backend()?;
    let tuning = &profile.tuning;
    if !tuning.choices.is_empty() && cpus.iter().all(|cpu| cpu.name() != tuning.cpu) {
        warn(&format!("the tuning is not used: it is for {}", tuning.cpu));
    }
    progress("optimising the graph");
    let (graph, setup) = optimize(graph)?;
    let (graph, packing) = (passes::fuse(graph), passes::fuse(setup.graph));

    // The layout of the weights is the same at every level, so any that runs here can pack them.
    let packer = Options::new().host_cpu()?.min(cpus[cpus.len() - 1]);
    let pack = || {
        let packing = machine(&packing, &Profile::default(), backend, packer)?;
        // SAFETY: it has no weights of its own, and this machine has the CPU.
        weights::pack(&unsafe { packing.link(Vec::new(), options.threads)? }, &setup.constants)
    };
    let generate = |&cpu| {
        progress(&format!("generating code for {cpu}"));
        machine(&graph, profile, backend, cpu)
    };
    let generate_all = || {
        let machines = cpus.iter().map(generate).collect::<Result<_>>();
        progress("packing the weights");
        machines
    };
    let (machines, weights) = parallel::join(generate_all, pack);
    Ok(Image { machines: machines?, weights: weights? })
}

/// Compiles `graph` to run here. Also gives the number of kernels.
pub fn program(graph: Graph, options: &Options) -> Result<(Program, usize)> {
    let (graph, profile) = options.profiles.apply(graph)?;
    let image = compile(&graph, &profile, &[options.host_cpu()?], options, &|_| {})?;
    // SAFETY: it is as the compiler made it.
    Ok((unsafe { image.link(&options.linking())? }, image.machines[0].kernels))
}

/// The steps and the code of a fused graph.
pub fn machine(
    graph: &Fused,
    profile: &Profile,
    backend: codegen::Backend,
    cpu: Cpu,
) -> Result<Machine> {
    let (procedure, nests) = Lowering::run(graph, profile, target(backend, cpu));
    let objects = codegen::compile(backend, cpu, &nests).map_err(Explain::explain)?;
    Ok(Machine { target: cpu.name().into(), kernels: nests.len(), objects, procedure })
}

/// The passes before fusion. Gives the graph that each call runs, and the one that runs at load.
pub fn optimize(graph: &Graph) -> Result<(Graph, passes::Setup)> {
    graph.verify().map_err(|error| Error::new(ErrorKind::Model, error))?;
    if has_weights(graph) {
        let problem =
            "`weight` stands for what the compiler makes: an optimised dump cannot be run";
        return Err(Error::new(ErrorKind::Model, problem));
    }
    let graph = passes::optimize(graph).map_err(Error::bug)?;
    let (graph, setup) = passes::hoist_constants(&graph).map_err(Error::bug)?;
    graph.verify().map_err(Error::bug)?;
    Ok((graph, setup))
}

fn has_weights(graph: &Graph) -> bool {
    graph.ids().any(|id| match &graph[id].op {
        Op::Control(control) => control.bodies.iter().any(has_weights),
        op => matches!(op, Op::Weight(..)),
    })
}

/// What the schedules must know of a back end and a CPU.
pub fn target(backend: codegen::Backend, cpu: Cpu) -> Target {
    Target::new(cpu, backend.lanes(cpu))
}
