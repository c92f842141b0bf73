//! Just-in-time compilation for the rare calls that the first program cannot serve: open ranks, fed
//! values, replaced initializers and split size names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyshape_core::dim::Env;
use anyshape_core::fork::Lock;
use anyshape_graph::Graph;
use anyshape_graph::Op;
use anyshape_onnx::{self as onnx, Contents};
use anyshape_program::run;
use anyshape_runtime::unstable::ModelInternals;
use anyshape_runtime::unstable::{Arguments, Compiler, Interface, Program, StatsExt};

use crate::cache::Lookup;
use crate::error::Explain;
use crate::source::Source;
use crate::tiers::{Job, Tiers};
use crate::{Error, ErrorKind, Options, Result, Stats, Tensor, compile};

/// How many programs a model keeps beside its first.
const MAX_PROGRAMS: usize = 32;

pub struct Jit {
    source: Source,
    options: Options,
    kept: Lock<Kept>,
}

#[derive(Default)]
struct Kept {
    /// The compiled programs, with the most recently used last.
    programs: Vec<(Assumed, Arc<Program>, Job)>,
    compiles: Stats,
    /// The process in which a thread is compiling. A child of `fork` does not wait for its parent's.
    compiling: Option<u32>,
}

/// What a program assumes of a call, beyond its guards. Inputs are given by their position in
/// [`Arguments::tensors`].
#[derive(Default)]
pub struct Assumed {
    values: BTreeMap<usize, Tensor>,
    ranks: BTreeMap<usize, usize>,
    apart: BTreeSet<String>,
    fed: Vec<usize>,
}

impl Assumed {
    /// The inputs that are not compiled in.
    pub fn remaining(&self, inputs: Vec<Tensor>) -> Vec<Tensor> {
        let free = inputs.into_iter().enumerate().filter(|(at, _)| !self.values.contains_key(at));
        free.map(|(_, tensor)| tensor).collect()
    }

    pub fn hold_for(&self, interface: &Interface, arguments: &Arguments) -> bool {
        let inputs = &arguments.tensors;
        self.fed == arguments.fed
            && interface.differing(inputs).all(|name| self.apart.contains(name))
            && self.ranks.iter().all(|(&at, &rank)| interface.rank(at, inputs) == rank)
            && self.values.iter().all(|(&at, value)| inputs[at] == *value)
    }
}

impl Jit {
    pub fn new(source: Source, options: Options) -> Self {
        Self { source, options, kept: Lock::default() }
    }

    /// Imports the model, taking from `arguments` whatever the importer asks for.
    pub fn import_for(
        &self,
        interface: &Interface,
        arguments: &Arguments,
    ) -> Result<(Graph, Assumed)> {
        let (graph, assumed, _) = self.import_with_options(interface, arguments)?;
        Ok((graph, assumed))
    }

    /// As [`Self::import_for`], with the options that gave the graph.
    fn import_with_options(
        &self,
        interface: &Interface,
        arguments: &Arguments,
    ) -> Result<(Graph, Assumed, onnx::Options)> {
        // Reading a mapped file that has been cut short would end the process.
        if self.source.files().is_some_and(|files| files.contents().any(Contents::are_stale)) {
            let problem =
                "this call needs a compile, but the model's file has changed since it was loaded";
            return Err(Error::new(ErrorKind::File, problem));
        }
        let (mut options, inputs) = (self.options.import.clone(), &arguments.tensors);
        let mut assumed = Assumed { fed: arguments.fed.clone(), ..Assumed::default() };
        let fed = || arguments.fed.iter().map(|&at| &interface.defaults[at]);
        let position =
            |name: &str| interface.inputs.iter().chain(fed()).position(|it| it.name() == name);
        options.fed.extend(fed().map(|port| port.name().to_owned()));
        options.split_dims.extend(interface.differing(inputs).cloned());
        loop {
            let error = match self.source.import(&options) {
                Ok((graph, apart)) => return Ok((graph, Assumed { apart, ..assumed }, options)),
                Err(error) => error,
            };
            match &error {
                onnx::Error::NeedsShape { input } if let Some(at) = position(input) => {
                    let rank = interface.rank(at, inputs);
                    assumed.ranks.insert(at, rank);
                    options.shapes.insert(input.clone(), vec!["?".into(); rank]);
                }
                onnx::Error::NeedsValue { input, .. } if let Some(at) = position(input) => {
                    let value = inputs[at].clone().detached()?;
                    assumed.values.insert(at, value.clone());
                    options.constants.insert(input.clone(), value);
                }
                onnx::Error::Options(_) | onnx::Error::Node { .. } => {
                    return Err(Error::new(ErrorKind::Inputs, error));
                }
                _ => return Err(error.explain()),
            }
        }
    }

    /// Finds the program for `graph` in the disk cache, or compiles it.
    fn link(&self, graph: Graph, import: &onnx::Options) -> Result<(Tiers, ModelInternals)> {
        let mut options = self.options.clone();
        let kept = self.kept.lock();
        let earlier = kept.programs.iter().filter(|(_, program, _)| !program.is_on_device());
        options
            .known_weights
            .extend(earlier.flat_map(|(_, program, _)| program.weights()).cloned());
        drop(kept);
        let lookup = Lookup::new(&self.source, &self.options).and_then(|it| it.with_import(import));
        let lookup =
            lookup.map(|it| if self.source.uses_registered() { it.and(&graph) } else { it });
        match Tiers::find(lookup.as_ref(), &options)? {
            Some(found) => Ok(found),
            None => Tiers::compile(lookup, &options, |backend| {
                compile::for_host(graph, backend, &self.options)
            }),
        }
    }
}

impl Compiler for Jit {
    fn program_for(
        &self,
        interface: &Interface,
        arguments: Arguments,
    ) -> Result<(Arc<Program>, Vec<Tensor>)> {
        // One thread compiles at a time, so that concurrent callers do not compile the same program.
        loop {
            let mut kept = self.kept.lock();
            let Kept { programs, compiling, .. } = &mut *kept;
            if let Some(found) =
                programs.iter().rposition(|(assumed, ..)| assumed.hold_for(interface, &arguments))
            {
                programs[found..].rotate_left(1);
                let (assumed, program, _) = &programs[programs.len() - 1];
                return Ok((program.clone(), assumed.remaining(arguments.tensors)));
            } else if compiling.replace(std::process::id()) != Some(std::process::id()) {
                break;
            }
            drop(kept);
            run::proceed()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        let _turn = Turn(&self.kept);
        self.options.loading(|| {
            let (graph, assumed, import) = self.import_with_options(interface, &arguments)?;
            let inputs = assumed.remaining(arguments.tensors);
            accept(&graph, &self.options, &inputs)?;
            let (tiers, linked) = self.link(graph, &import)?;
            let (program, mut kept) =
                (linked.program.expect("an artifact has a program"), self.kept.lock());
            kept.compiles = kept.compiles.plus(linked.loading);
            kept.programs.push((assumed, program.clone(), tiers.into_job()));
            // Freeing a program may run the user's code, which must not hold the lock.
            let oldest = (kept.programs.len() > MAX_PROGRAMS).then(|| kept.programs.remove(0));
            drop((kept, oldest));
            Ok((program, inputs))
        })
    }

    fn stats(&self) -> Stats {
        let Kept { programs, compiles, .. } = &*self.kept.lock();
        programs.iter().rev().map(|(_, program, _)| program.stats()).fold(*compiles, Stats::plus)
    }
}

/// One thread's turn to compile.
struct Turn<'k>(&'k Lock<Kept>);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.lock().compiling = None;
    }
}

/// Refuses `inputs` whose types or sizes the program for `graph` would refuse, before it is compiled.
fn accept(graph: &Graph, options: &Options, inputs: &[Tensor]) -> Result<()> {
    let (graph, profile) = options.settings.shapes.apply(graph.clone())?;
    let (graph, mut syms) = (graph.with_symbols_in_binding_order(), Vec::new());
    let signature = graph.signature();
    signature.accept(&mut syms, inputs)?;
    for id in graph.ids().filter(|&id| !graph[id].op.binds().is_empty()) {
        // The sizes from here on may depend on data.
        let Op::Define(_, size) = &graph[id].op else { break };
        let Some(value) = size.eval(Env::new(&syms)) else { break };
        syms.push(value);
    }
    let mut due = profile
        .ranges
        .iter()
        .chain(graph.guards())
        .filter(|guard| guard.cond.syms_needed() <= syms.len());
    Ok(due.try_for_each(|guard| signature.check(guard, &syms))?)
}
