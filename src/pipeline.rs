//! The compiler, from a graph to a program that runs.

use anyshape_codegen as codegen;
use anyshape_core::{cancel, float_mode, parallel};
use anyshape_graph::{Fused, Graph, Op};
use anyshape_loops::Nest;
use anyshape_passes as passes;
use anyshape_program::run::RunError;
use anyshape_runtime::unstable::{Image, Program, TargetCode, TargetExt};
use anyshape_schedules as schedules;
use anyshape_simulator::SimulatedKernels;
use anyshape_targets::{Cpu, CpuSpec};

use crate::error::Explain;
use crate::lower::Lowering;
use crate::options::warn;
use crate::profiles::Profile;
use crate::{Error, ErrorKind, Options, Result, Target, weights};

/// Is told of each stage as it begins.
pub type Progress<'p> = &'p dyn Fn(&str);

/// Runs work that compiles, in the standard floating-point mode. A [`crate::Canceller`] may stop it.
pub fn cancellable<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    float_mode::standard(|| cancel::catch(work)).unwrap_or_else(|| Err(RunError::Cancelled.into()))
}

/// Compiles `graph` for the GPU that `options` name, or else for each of `cpus`, which are in
/// increasing order.
pub fn compile(
    graph: &Graph,
    profile: &Profile,
    cpus: &[Cpu],
    options: &Options,
    progress: Progress<'_>,
) -> Result<Image> {
    let (target, backend) = (options.choose_target()?, options.choose_backend()?);
    let tuning = &profile.tuning;
    let is_tuned = target == Target::Cpu && cpus.iter().any(|cpu| cpu.name() == tuning.cpu);
    if !tuning.choices.is_empty() && !is_tuned {
        warn(&format!("the tuning is not used: it is for {}", tuning.cpu));
    }
    progress("optimising the graph");
    let (graph, setup) = optimize(graph, options)?;
    let (graph, packing) = (fuse(graph, options), passes::fuse(setup.graph));

    // The layout of the weights is the same at every level, so any that runs here can pack them.
    let packer = Options::new().host_cpu()?;
    let packer = CpuSpec::of(packer).baseline.min(CpuSpec::of(cpus[cpus.len() - 1]).baseline);
    let pack = || {
        let packing = machine(&packing, &Profile::default(), backend, packer)?;
        // SAFETY: it has no weights of its own, and this machine has the CPU.
        weights::pack(&unsafe { packing.link(Vec::new(), &options.linking())? }, &setup.constants)
    };
    let generate = |&cpu| {
        progress(&format!("generating code for {cpu}"));
        machine(&graph, profile, backend, cpu)
    };
    let generate_all = || {
        let code = if target == Target::Cpu {
            cpus.iter().map(generate).collect::<Result<_>>().map(|machines| (machines, None))
        } else {
            progress(&format!("generating code for {target}"));
            gpu_machine(&graph, profile, target, options)
                .map(|(machine, nests)| (vec![machine], nests))
        };
        progress("packing the weights");
        code
    };
    let (code, weights) = parallel::join(generate_all, pack);
    let (machines, nests) = code?;
    let simulated = target
        .simulated()
        .zip(nests)
        .map(|(gpu, nests)| std::sync::Arc::new(SimulatedKernels { gpu, nests }) as _);
    Ok(Image { targets: machines, weights: weights?, simulated })
}

/// Compiles `graph` to run here. Also gives the number of kernels.
pub fn program(graph: Graph, options: &Options) -> Result<(Program, usize)> {
    let (graph, profile) = options.profiles.apply(graph)?;
    let image = compile(&graph, &profile, &[options.host_cpu()?], options, &|_| {})?;
    // SAFETY: it is as the compiler made it.
    Ok((unsafe { image.link(&options.linking())? }, image.targets[0].kernels))
}

/// The steps and the code of a fused graph.
pub fn machine(
    graph: &Fused,
    profile: &Profile,
    backend: codegen::Backend,
    cpu: Cpu,
) -> Result<TargetCode> {
    let (procedure, nests) =
        Lowering::run(graph, profile, schedules::Target::new(cpu, backend.lanes(cpu)));
    let objects = codegen::compile(backend, cpu, &nests).map_err(Explain::explain)?;
    Ok(TargetCode {
        target: cpu.name().into(),
        kernels: nests.len(),
        objects,
        cubins: Vec::new(),
        blocks: Vec::new(),
        procedure,
    })
}

/// The same for a GPU. The simulator gets the nests in place of code.
fn gpu_machine(
    graph: &Fused,
    profile: &Profile,
    target: Target,
    options: &Options,
) -> Result<(TargetCode, Option<Vec<Nest>>)> {
    let (procedure, nests) =
        Lowering::run(graph, profile, described(options, codegen::Backend::Llvm)?);
    let ptx =
        target.gpu().map(|gpu| codegen::ptx(gpu, &nests)).transpose().map_err(Explain::explain)?;
    let (objects, blocks) = (
        ptx.into_iter().flatten().map(String::into_bytes).collect(),
        nests.iter().map(Nest::block).collect(),
    );
    let machine = TargetCode {
        target: target.to_string(),
        kernels: nests.len(),
        objects,
        cubins: Vec::new(),
        blocks,
        procedure,
    };
    Ok((machine, target.simulated().map(|_| nests)))
}

/// The passes before fusion. Gives the graph that each call runs, and the one that runs at load.
pub fn optimize(graph: &Graph, options: &Options) -> Result<(Graph, passes::Setup)> {
    graph.verify().map_err(|error| Error::new(ErrorKind::Model, error))?;
    if has_weights(graph) {
        let problem =
            "`weight` stands for what the compiler makes: an optimised dump cannot be run";
        return Err(Error::new(ErrorKind::Model, problem));
    }
    let lowered = options.narrowing.apply(graph)?;
    let graph = lowered.as_ref().unwrap_or(graph);
    let graph = if options.is_for_gpu() {
        passes::optimize_for_gpu(graph, options.tf32)
    } else {
        passes::optimize(graph)
    };
    let graph = graph.map_err(Error::bug)?;
    let (graph, setup) = passes::hoist_constants(&graph).map_err(Error::bug)?;
    graph.verify().map_err(Error::bug)?;
    Ok((graph, setup))
}

/// Groups the nodes of an optimised graph into kernels.
pub fn fuse(graph: Graph, options: &Options) -> Fused {
    if options.is_for_gpu() { passes::fuse_for_gpu(graph) } else { passes::fuse(graph) }
}

fn has_weights(graph: &Graph) -> bool {
    graph.ids().any(|id| match &graph[id].op {
        Op::Control(control) => control.bodies.iter().any(has_weights),
        op => matches!(op, Op::Weight(..)),
    })
}

/// What the schedules must know of the GPU that `options` name, or else of their lowest CPU.
pub fn described(options: &Options, backend: codegen::Backend) -> Result<schedules::Target> {
    let target = options.choose_target()?;
    if let Some(gpu) = target.gpu().or(target.simulated()) {
        return Ok(schedules::Target::gpu(gpu, options.tf32));
    }
    let cpu = options.all_cpus()?[0];
    Ok(schedules::Target::new(cpu, backend.lanes(cpu)))
}
