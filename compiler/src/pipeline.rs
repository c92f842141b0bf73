//! The stages of a compile, in order: optimise the graph, lower it to loop nests, generate code, and
//! pack the weights.

use std::sync::Once;
use std::time::{Duration, Instant};

use anyshape_codegen::{self as codegen, Backend};
use anyshape_core::{cancel, float_mode, parallel};
use anyshape_graph::{Fused, Graph};
use anyshape_loops::Nest;
use anyshape_passes::Padding;
use anyshape_passes::{self as passes, Device, Setup};
use anyshape_program::Procedure;
use anyshape_program::run::RunError;
use anyshape_runtime::unstable::{Artifact, Image, Interface, TargetCode, TargetExt, Weights};
use anyshape_runtime::{Error, ErrorKind, Result, Target};
use anyshape_schedules as schedules;
use anyshape_targets::{Cpu, CpuSpec, Gpu};

use crate::lower::Lowering;
use crate::profiles::{ShapeOptions, ShapeProfile};
use crate::tuning::Tuning;
use crate::{PrecisionOptions, bind_state, codegen_error, warn, weights};

/// Constants of fewer bytes than this are packed on one thread.
const SHORT_SETUP_BYTES: usize = 24 << 20;

/// A thread with less stack than this compiles on a new one.
const LEAST_STACK_BYTES: usize = 1536 << 10;

/// Runs `work` in the standard floating-point mode and with enough stack, and lets a `Canceller` stop it.
pub fn cancellable<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let work = || stacker::maybe_grow(LEAST_STACK_BYTES, parallel::STACK_BYTES, work);
    float_mode::standard(|| cancel::catch(work)).unwrap_or_else(|| Err(RunError::Cancelled.into()))
}

/// The user's choices that change the compiled program, apart from its processor and back end.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Settings {
    /// Whether a GPU may round the operands of `f32` matmuls for its tensor cores.
    pub tf32: bool,
    /// Which layers compute in a narrower type.
    pub precision: PrecisionOptions,
    /// Declared ranges, sizes to specialise for, and tuned schedules.
    pub shapes: ShapeOptions,
    /// Pairs of an output and the input that it feeds in the next call, by name.
    pub bindings: Vec<(String, String)>,
    /// The input that is 0 at padded positions, if the outputs are to be zero there.
    pub skip_padding: Option<String>,
    /// Whether the state is kept as a GPU keeps it, since one artifact has code for both.
    pub shares_state_with_gpu: bool,
}

impl Settings {
    /// `graph` with the outputs that these settings define: zeros at padded positions, if that is asked.
    pub fn with_padding_zeroed(&self, graph: Graph) -> Result<Graph> {
        let Some(name) = &self.skip_padding else { return Ok(graph) };
        let refuse = |why: String| {
            Error::new(ErrorKind::Options, format!("cannot skip padding by `{name}`: {why}"))
        };
        let mask = graph.inputs().iter().find(|(port, _)| port.name == *name).map(|(_, id)| *id);
        let mask = mask.ok_or_else(|| refuse("the model has no such input".into()))?;
        if graph.rank(mask) != 2 {
            let ty = graph.ty(mask);
            return Err(refuse(format!("it is {}, and not [batch, seq]", graph.names().show(&ty))));
        }
        passes::zero_padding(&graph, mask).map_err(Error::bug)
    }
}

/// What one set of kernels is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// A CPU level.
    Cpu(Cpu),
    /// A GPU architecture, real or simulated.
    Gpu(Target),
}

impl Processor {
    /// The GPU architecture, whether it is real or simulated.
    pub fn gpu(self) -> Option<Gpu> {
        let Self::Gpu(target) = self else { return None };
        target.gpu().or(target.simulated())
    }
}

impl std::fmt::Display for Processor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu(cpu) => cpu.fmt(f),
            Self::Gpu(target) => target.fmt(f),
        }
    }
}

/// Follows the progress of a compile. A closure that takes the name of each stage is one.
pub trait Observer {
    /// Receives a description of the stage that begins, for a progress line.
    fn starting(&self, _stage: &str) {}

    /// Receives each pass that has ended, with its time, and its result if that is a graph.
    fn finished(&self, _pass: &str, _time: Duration, _result: Option<&Graph>) {}
}

impl<F: Fn(&str)> Observer for F {
    fn starting(&self, stage: &str) {
        self(stage);
    }
}

/// Compiles graphs with one choice of settings.
#[derive(Clone, Copy)]
pub struct Compiler<'a> {
    /// The user's choices.
    pub settings: &'a Settings,
    /// The threads and the memory limit of the kernels that pack the weights.
    pub linking: &'a anyshape_runtime::Options,
    /// Receives the name of each stage, and the result of each pass.
    pub observer: &'a dyn Observer,
}

/// The result of a compile.
pub struct Compiled {
    /// The code, the weights and the model's interface.
    pub artifact: Artifact,
    /// For a simulated GPU, the loop nests that it runs in place of PTX.
    pub simulated: Option<Vec<Nest>>,
    /// Generates the code for the last processor again, with another back end, for the same weights.
    pub regenerate: Box<dyn FnOnce(Backend) -> Result<TargetCode> + Send>,
}

/// A graph after every pass, for CPUs or for a GPU.
pub struct Optimized {
    /// The inputs and outputs that callers see.
    pub interface: Interface,
    /// The graph that each call runs, grouped into kernels.
    pub fused: Fused,
    /// Whether only the real tokens of a padded batch are computed.
    pub padding: Padding,
    setup: Setup,
    profile: ShapeProfile,
    tf32: bool,
}

/// A program as loop nests, with the steps that launch them.
pub struct Lowered {
    /// The steps.
    pub procedure: Procedure,
    /// The loop nests, indexed by kernel number.
    pub nests: Vec<Nest>,
    pub(crate) processor: Processor,
    pub(crate) backend: Backend,
}

impl Compiler<'_> {
    /// Compiles `graph` for `processors`: CPU levels in increasing order, and then at most one GPU.
    /// The graph's ports complete `interface`.
    pub fn compile(
        self,
        graph: Graph,
        interface: Interface,
        processors: &[Processor],
        backend: Backend,
    ) -> Result<Compiled> {
        // CPUs share one graph and one layout of the weights. A GPU has its own.
        if let [cpus @ .., gpu @ Processor::Gpu(_)] = processors
            && !cpus.is_empty()
        {
            let for_gpu = self.compile(graph.clone(), interface.clone(), &[*gpu], backend)?;
            let settings = &Settings { shares_state_with_gpu: true, ..self.settings.clone() };
            let mut artifact =
                Compiler { settings, ..self }.compile(graph, interface, cpus, backend)?.artifact;
            artifact.image = artifact.image.joined(for_gpu.artifact.image)?;
            return Ok(Compiled { artifact, ..for_gpu });
        }
        let tuning = &self.settings.shapes.tuning;
        if !tuning.choices.is_empty() && !processors.iter().any(|it| tuning.is_for(*it)) {
            warn(&format!("the tuning is not used: it is for {}", tuning.cpu));
        }

        if let Some(advice) = self.settings.precision.precision.advice(processors) {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| warn(&advice));
        }
        self.observer.starting("optimising the graph");
        let optimized = self.optimize(graph, interface, processors[0])?;
        let (mut targets, mut simulated) = (Vec::new(), None);
        let generate = || {
            for &processor in processors {
                self.observer.starting(&format!("generating code for {processor}"));
                let lowered = self.timed("schedule", || optimized.lower(processor, backend))?;
                targets.push(self.timed("generate_code", || lowered.generate())?);
                simulated = lowered.is_simulated().then_some(lowered.nests);
            }
            self.observer.starting("packing the weights");
            Ok::<(), Error>(())
        };
        let linking = self.linking;
        let pack = || with_time(|| pack_weights(&optimized.setup, processors, backend, linking));
        let (generated, (weights, time)) = parallel::join(generate, pack);
        generated?;
        self.observer.finished("pack_weights", time, None);

        let image = Image { targets, weights: weights?, simulated: None };
        let (Optimized { interface, fused, profile, tf32, .. }, last) =
            (optimized, processors[processors.len() - 1]);
        let regenerate = Box::new(move |backend| {
            lower(&fused, &profile, last, backend, target(last, backend, tf32))?.generate()
        });
        Ok(Compiled { artifact: Artifact { interface, image }, simulated, regenerate })
    }

    /// Runs every pass on `graph`. Only the kind of `processor` matters, and not a CPU's level.
    pub fn optimize(
        self,
        graph: Graph,
        interface: Interface,
        processor: Processor,
    ) -> Result<Optimized> {
        let Settings { tf32, ref precision, ref shapes, ref bindings, ref skip_padding, .. } =
            *self.settings;
        let device = if processor.gpu().is_some() { Device::Gpu { tf32 } } else { Device::Cpu };
        graph.verify_logical().map_err(|error| Error::new(ErrorKind::Model, error))?;

        let (graph, profile) =
            self.pass("declare_sizes", || shapes.apply(self.settings.with_padding_zeroed(graph)?))?;
        let (mut graph, mut interface) = self.pass("bind_state", || {
            bind_state(
                graph,
                interface,
                bindings,
                device != Device::Cpu || self.settings.shares_state_with_gpu,
            )
        })?;
        let pack = |graph: Graph| {
            self.pass("pack_tokens", || {
                let (packed, padding) =
                    passes::pack_tokens(&graph, skip_padding.as_deref()).map_err(Error::bug)?;
                Ok((packed.unwrap_or(graph), padding))
            })
        };
        let mut padding = Padding::default();
        // Packing is proved of the model as it is stated, so it comes before any rounding.
        if precision.is_asked() {
            let prepared =
                passes::precision::prepare(&graph).and_then(|it| passes::hoist_slices(&it));
            let (packed, verdict) = pack(prepared.map_err(Error::bug)?)?;
            graph = if let Padding::Packed { .. } = verdict { packed } else { graph };
            padding = verdict;
        }
        (graph, ()) = self.pass("lower_precision", || Ok((precision.apply(graph)?, ())))?;
        for pass in passes::pipeline(device) {
            let run = || Ok((pass.run(&graph, device).map_err(Error::bug)?, ()));
            (graph, ()) = self.pass(pass.name, run)?;
            if pass.name == passes::BEFORE_PACKING && !precision.is_asked() {
                (graph, padding) = pack(graph)?;
            }
        }
        if let Padding::Packed { mask, joins: true } = &padding {
            interface.joined_by = Some(mask.clone());
        }
        let hoist = || passes::hoist_constants(&graph).map_err(Error::bug);
        let (graph, setup) = self.pass("hoist_constants", hoist)?;
        graph.verify().map_err(Error::bug)?;
        let graph = graph.with_symbols_in_binding_order().into_owned();
        let fused = self.timed("fuse", || passes::fuse(graph, device));
        crate::state::note_joint_launches(&mut interface, &fused);
        Ok(Optimized { interface, fused, padding, setup, profile, tf32 })
    }

    /// Runs a pass that gives a graph and something more, and reports it to the observer.
    fn pass<T>(self, name: &str, run: impl FnOnce() -> Result<(Graph, T)>) -> Result<(Graph, T)> {
        let (result, time) = with_time(run);
        result.inspect(|(graph, _)| self.observer.finished(name, time, Some(graph)))
    }

    /// Runs a stage that gives no graph, and reports it to the observer.
    fn timed<T>(self, name: &str, run: impl FnOnce() -> T) -> T {
        let (result, time) = with_time(run);
        self.observer.finished(name, time, None);
        result
    }
}

fn with_time<T>(run: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (run(), start.elapsed())
}

/// Compiles the graph that computes the weights from the model's constants, and runs it here.
fn pack_weights(
    setup: &Setup,
    processors: &[Processor],
    backend: Backend,
    linking: &anyshape_runtime::Options,
) -> Result<Weights> {
    let no_host =
        || Error::new(ErrorKind::Options, "anyshape needs an x86-64 processor with SSE 4.2");
    let mut packer = CpuSpec::of(Cpu::host().ok_or_else(no_host)?);
    // The layout is the same at every level. The target's own level rounds as its kernels do.
    if let Some(&Processor::Cpu(best)) = processors.last()
        && packer.includes(CpuSpec::of(best).baseline)
    {
        packer = CpuSpec::of(best);
    }
    let fused = passes::fuse(setup.graph.clone(), Device::Cpu);
    let processor = Processor::Cpu(packer.baseline);
    // The set-up runs once, so it has most to gain from fewer kernels.
    let target = schedules::Target { passes_sizes: true, ..target(processor, backend, false) };
    let code = lower(&fused, &ShapeProfile::default(), processor, backend, target)?.generate()?;
    // A short set-up ends while the other cores still generate code, and a thread that waits for one spins.
    let is_short =
        setup.constants.iter().map(|it| it.as_bytes().len()).sum::<usize>() < SHORT_SETUP_BYTES;
    let linking = &if is_short { linking.clone().threads(1) } else { linking.clone() };
    // SAFETY: `link` needs unaltered output of the compiler, for these weights and for a CPU that this
    // machine runs. `code` was just compiled, it has no weights, and the host includes `packer`.
    let program = unsafe { code.link(Vec::new(), linking)? };
    weights::pack(&program, &setup.constants)
}

impl Optimized {
    /// Schedules each kernel for `processor`, which is of the kind that the graph was optimised for.
    pub fn lower(&self, processor: Processor, backend: Backend) -> Result<Lowered> {
        lower(&self.fused, &self.profile, processor, backend, target(processor, backend, self.tf32))
    }

    /// Schedules each kernel as `tuning` says, with no specialised variants.
    pub fn lower_tuned(
        &self,
        tuning: Tuning,
        processor: Processor,
        backend: Backend,
    ) -> Result<Lowered> {
        let target = target(processor, backend, self.tf32);
        lower(&self.fused, &ShapeProfile::tuned(tuning), processor, backend, target)
    }
}

fn target(processor: Processor, backend: Backend, tf32: bool) -> schedules::Target {
    match (processor, processor.gpu()) {
        (Processor::Cpu(cpu), _) if backend == Backend::Llvm => schedules::Target::whole(cpu),
        (Processor::Cpu(cpu), _) => schedules::Target::new(cpu, backend.lanes(cpu)),
        (_, gpu) => schedules::Target::gpu(gpu.expect("the GPU has been resolved"), tf32),
    }
}

fn lower(
    fused: &Fused,
    profile: &ShapeProfile,
    processor: Processor,
    backend: Backend,
    target: schedules::Target,
) -> Result<Lowered> {
    let (procedure, nests) =
        Lowering::run(fused, profile, target, profile.tuning.is_for(processor))?;
    Ok(Lowered { procedure, nests, processor, backend })
}

impl Lowered {
    fn is_simulated(&self) -> bool {
        matches!(self.processor, Processor::Gpu(target) if target.simulated().is_some())
    }

    /// Generates the machine code, or the PTX. A simulated GPU gets none.
    pub fn generate(&self) -> Result<TargetCode> {
        let objects = match (self.processor, self.processor.gpu()) {
            (Processor::Cpu(cpu), _) => codegen::compile(self.backend, cpu, &self.nests),
            (_, Some(gpu)) if !self.is_simulated() => codegen::ptx(gpu, &self.nests)
                .map(|all| all.into_iter().map(String::into_bytes).collect()),
            _ => Ok(Vec::new()),
        };
        let on_gpu = self.nests.iter().filter(|_| self.processor.gpu().is_some());
        Ok(TargetCode {
            target: self.processor.to_string(),
            backend: if self.backend == Backend::Llvm || self.processor.gpu().is_some() {
                "llvm"
            } else {
                "cranelift"
            }
            .into(),
            kernels: self.nests.len(),
            objects: objects.map_err(codegen_error)?,
            cubins: Vec::new(),
            blocks: on_gpu.map(Nest::block).collect(),
            procedure: self.procedure.clone(),
        })
    }
}
