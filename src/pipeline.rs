//! The compiler, from a graph to a program that runs.

use std::sync::Arc;

use anyshape_codegen as codegen;
use anyshape_ir::Cpu;
use anyshape_ir::graph::{Graph, Op};
use anyshape_passes as passes;
use anyshape_runtime::{Code, Program};
use anyshape_schedules::Target;

use crate::error::Explain;
use crate::lower::Lowering;
use crate::{Error, ErrorKind, Options, Result, weights};

/// Compiles `graph`. Also gives the number of kernels.
pub fn compile(graph: &Graph, options: &Options) -> Result<(Program, usize)> {
    let (backend, cpu) = (options.choose_backend()?, options.choose_cpu()?);
    if Cpu::host().is_none_or(|host| host < cpu) {
        return Err(Error::new(
            ErrorKind::Options,
            format!("this machine cannot run code for {cpu}"),
        ));
    }
    let (graph, setup) = optimize(graph)?;
    // One table of kernels serves both, and in it each distinct nest appears once.
    let mut lowering = Lowering::new(target(backend, cpu));
    let main = lowering.lower(&passes::fuse(graph));
    let packing = lowering.lower(&passes::fuse(setup.graph));
    let nests = lowering.into_nests();
    let objects = codegen::compile(backend, cpu, &nests).map_err(Explain::explain)?;
    let code = Arc::new(Code::load(&objects, nests.len()).map_err(Error::bug)?);

    // SAFETY: the steps were made with these kernels, for a CPU that this machine has.
    let packing = unsafe { Program::new(code.clone(), packing, Vec::new(), options.threads) };
    let weights = weights::pack(&packing, &setup.constants)?;
    // SAFETY: as above, and these are the weights that the set-up was made to give.
    Ok((unsafe { Program::new(code, main, weights, options.threads) }, nests.len()))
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
