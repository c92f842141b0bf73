//! Compiles a model to an artifact: the program, and what its callers must know.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyshape_graph::Graph;
use anyshape_onnx as onnx;
use anyshape_runtime::unstable::{Artifact, Interface, TargetExt};

use crate::error::Explain;
use crate::pipeline::{self, Progress};
use crate::source::Source;
use crate::{Cpu, Error, ErrorKind, Options, Result, Target, bindings, ports, replace, snapshot};

/// Says how to give what the importer lacks.
pub fn with_advice(error: onnx::Error) -> Error {
    let advice = match &error {
        onnx::Error::NeedsShape { input } => format!("as in --shape {input}=batch,3"),
        onnx::Error::NeedsValue { input, .. } => format!("with --const {input}=FILE.npy"),
        _ => return error.explain(),
    };
    Error::new(ErrorKind::Options, format!("{error}, {advice}"))
}

/// Compiles what [`Source::import`] gave, for each of `cpus`.
pub fn artifact(
    source: &Source,
    (graph, apart): (Graph, BTreeSet<String>),
    cpus: &[Cpu],
    options: &Options,
    progress: Progress<'_>,
) -> Result<Artifact> {
    let mut interface = source.interface(&options.import);
    interface.shared_names.retain(|name, _| !apart.contains(name));
    self::graph(graph, interface, cpus, options, progress)
}

/// Compiles `graph`, whose ports complete `interface`.
pub fn graph(
    graph: Graph,
    interface: Interface,
    cpus: &[Cpu],
    options: &Options,
    progress: Progress<'_>,
) -> Result<Artifact> {
    let (graph, profile) = options.profiles.apply(graph)?;
    let (graph, interface) = wired(graph, interface, options)?;
    Ok(Artifact { interface, image: pipeline::compile(&graph, &profile, cpus, options, progress)? })
}

/// `graph` with the state that `options` bind, and `interface` with the ports that remain.
pub fn wired(
    mut graph: Graph,
    interface: Interface,
    options: &Options,
) -> Result<(Graph, Interface)> {
    let [inputs, outputs] = ports::inferred(&graph);
    let shapes = graph.inputs().iter().map(|(_, id)| graph.shape(*id)).collect();
    let mut interface = Interface { inputs, outputs, shapes, ..interface };
    if !options.bindings.is_empty() {
        let bindings;
        (graph, bindings) = bindings::wire(&graph, &options.bindings)?;
        remove_at(&mut interface.inputs, |at| bindings.has_input(at));
        remove_at(&mut interface.shapes, |at| bindings.has_input(at));
        remove_at(&mut interface.outputs, |at| bindings.has_output(at));
        // A state fits only this one program.
        interface.shared_names.clear();
        interface.bindings = Some(Arc::new(bindings));
    }
    Ok((graph, interface))
}

fn remove_at<T>(list: &mut Vec<T>, goes: impl Fn(usize) -> bool) {
    let mut positions = 0..;
    list.retain(|_| !positions.next().is_some_and(&goes));
}

pub fn write(artifact: &Artifact, path: &Path) -> Result<()> {
    if artifact.image.targets.iter().any(|it| it.kind().simulated().is_some()) {
        return Err(Error::new(ErrorKind::Options, "a program for the simulator cannot be stored"));
    }
    replace::output(path, |file| artifact.write(file))
}

pub fn to_file(
    model: &Path,
    output: &Path,
    options: &Options,
    progress: Progress<'_>,
) -> Result<Artifact> {
    progress("reading the model");
    let source = snapshot::source(model, options)?;
    replace::spare(&[source.paths(), options.files_read()].concat(), output)?;
    replace::require_writable(output)?;
    let imported = source.import(&options.import).map_err(with_advice)?;
    let compile = |options: &Options| {
        artifact(&source, imported.clone(), &options.all_cpus()?, options, progress)
    };
    let mut alone = options.clone();
    alone.cpus.retain(|_| !options.is_for_gpu());
    let mut artifact = compile(&alone)?;
    crate::ptxas::add_cubins(&mut artifact.image.targets[0], progress);
    if options.is_for_gpu() && !options.cpus.is_empty() {
        artifact.image =
            compile(&options.clone().target(Target::Cpu))?.image.joined(artifact.image)?;
    }
    progress("writing the file");
    write(&artifact, output).map(|()| artifact)
}
