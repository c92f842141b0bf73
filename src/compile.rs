//! Compiles a model to an artifact: the program, and what its callers must know.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyshape_compiler::Backend;
use anyshape_compiler::{Compiled, Compiler, Observer, Optimized, Processor, ptxas};
use anyshape_core::parallel;
use anyshape_graph::Graph;
use anyshape_onnx as onnx;
use anyshape_runtime::unstable::OptionsExt;
use anyshape_runtime::unstable::{Artifact, Interface, TargetExt};
use anyshape_simulator::SimulatedKernels;

use crate::error::Explain;
use crate::source::Source;
use crate::{Error, ErrorKind, Options, Result, model_file, replace};
use crate::{cache, provenance};

/// Converts an import error, and adds advice on the option that supplies what the importer lacks.
pub fn with_advice(error: onnx::Error) -> Error {
    let advice = match &error {
        onnx::Error::NeedsShape { input } => format!("as in --shape {input}=batch,3"),
        onnx::Error::NeedsValue { input, .. } => format!("with --const {input}=FILE.npy"),
        _ => return error.explain(),
    };
    Error::new(ErrorKind::Options, format!("{error}, {advice}"))
}

/// Compiles what [`Source::import`] gave, for each of `processors`.
pub fn imported(
    source: &Source,
    (graph, apart): (Graph, BTreeSet<String>),
    processors: &[Processor],
    backend: Backend,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Compiled> {
    let mut interface = source.interface(&options.import);
    interface.shared_names.retain(|name, _| !apart.contains(name));
    // The passes run on one core, so hashing costs little beside them.
    let of_graph = source.files().is_none().then(|| cache::digest_of_graph(&graph));
    let (files, compile) =
        (source.files(), || self::graph(graph, interface, processors, backend, options, observer));
    let (compiled, hash) =
        parallel::join(compile, || of_graph.or_else(|| files.map(cache::digest)));
    let mut compiled = compiled?;
    compiled.artifact.interface.provenance = provenance::of(hash, options);
    Ok(compiled)
}

/// Compiles `graph`, whose ports complete `interface`, for each of `processors`.
pub fn graph(
    graph: Graph,
    interface: Interface,
    processors: &[Processor],
    backend: Backend,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Compiled> {
    // Packing the weights is not one of the model's calls.
    let linking = &options.linking().sharing(None, Vec::new());
    let compiler = Compiler { settings: &options.settings, linking, observer };
    let mut compiled = compiler.compile(graph, interface, processors, backend)?;
    let kernels = compiled.simulated.take().zip(processors.last().and_then(|last| last.gpu()));
    compiled.artifact.image.simulated =
        kernels.map(|(nests, gpu)| Arc::new(SimulatedKernels { gpu, nests }) as _);
    Ok(compiled)
}

/// Compiles `graph` to run on this machine.
pub fn for_host(graph: Graph, backend: Backend, options: &Options) -> Result<Compiled> {
    self::graph(
        graph,
        Interface::default(),
        &[options.host_processor()?],
        backend,
        options,
        &|_: &str| {},
    )
}

/// Runs the passes on `graph` and stops there, for the commands that inspect a compile.
pub fn optimize(graph: Graph, options: &Options, observer: &dyn Observer) -> Result<Optimized> {
    let compiler = Compiler { settings: &options.settings, linking: &options.linking(), observer };
    compiler.optimize(graph, Interface::default(), options.first_processor()?)
}

/// `artifact`, unless it is for the simulator, whose kernels no file can hold.
pub fn storable(artifact: &Artifact) -> Result<&Artifact> {
    if artifact.image.targets.iter().any(|it| it.kind().simulated().is_some()) {
        return Err(Error::new(ErrorKind::Options, "a program for the simulator cannot be stored"));
    }
    Ok(artifact)
}

pub fn write(artifact: &Artifact, path: &Path) -> Result<()> {
    let artifact = storable(artifact)?;
    replace::output(path, |file| artifact.write(file))
}

pub fn to_file(
    model: &Path,
    output: &Path,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Artifact> {
    observer.starting("reading the model");
    source_to_file(&model_file::source(model, options)?, output, options, observer)
}

pub fn source_to_file(
    source: &Source,
    output: &Path,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Artifact> {
    replace::spare(&[source.paths(), options.files_read()].concat(), output)?;
    replace::require_writable(output)?;
    let imported = source.import(&options.import).map_err(with_advice)?;
    let (processors, backend) = (options.all_processors()?, options.choose_backend()?);
    let mut artifact =
        self::imported(source, imported, &processors, backend, options, observer)?.artifact;
    artifact.image.targets.iter_mut().for_each(|machine| ptxas::add_cubins(machine, observer));
    observer.starting("writing the file");
    write(&artifact, output).map(|()| artifact)
}
