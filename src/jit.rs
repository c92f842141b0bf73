//! Just-in-time compilation for the rare calls that the first program cannot serve: open ranks, fed
//! values, replaced initializers and split size names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_graph::Graph;
use anyshape_onnx::{self as onnx, Contents};
use anyshape_runtime::unstable::ModelInternals;
use anyshape_runtime::unstable::{Arguments, Compiler, Interface, Program, StatsExt};

use crate::cache::Lookup;
use crate::error::Explain;
use crate::source::Source;
use crate::tiers::Tiers;
use crate::{Error, ErrorKind, Options, Result, Stats, Tensor, compile};

/// How many programs a model keeps beside its first.
const MAX_PROGRAMS: usize = 32;

pub struct Jit {
    source: Source,
    options: Options,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// The compiled programs, with the most recently used last.
    programs: Vec<(Assumed, Arc<Program>, Tiers)>,
    compiles: Stats,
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
        Self { source, options, kept: Mutex::default() }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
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
        let lookup = Lookup::new(&self.source, &self.options).and_then(|it| it.with_import(import));
        let lookup =
            lookup.map(|it| if self.source.uses_registered() { it.and(&graph) } else { it });
        match Tiers::find(lookup.as_ref(), &self.options)? {
            Some(found) => Ok(found),
            None => Tiers::compile(lookup, &self.options, |backend| {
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
        // Holding the lock keeps concurrent callers from compiling the same program.
        let Kept { programs, compiles } = &mut *self.kept();
        let found =
            programs.iter().rposition(|(assumed, ..)| assumed.hold_for(interface, &arguments));
        let (assumed, program, tiers) = match found {
            Some(position) => programs.remove(position),
            None => anyshape_compiler::cancellable(|| {
                let (graph, assumed, import) = self.import_with_options(interface, &arguments)?;
                let (tiers, linked) = self.link(graph, &import)?;
                *compiles = compiles.plus(linked.loading);
                Ok((assumed, linked.program.expect("an artifact has a program"), tiers))
            })?,
        };
        if programs.len() == MAX_PROGRAMS {
            programs.remove(0);
        }
        let inputs = assumed.remaining(arguments.tensors);
        programs.push((assumed, program.clone(), tiers));
        Ok((program, inputs))
    }

    fn stats(&self) -> Stats {
        let Kept { programs, compiles } = &*self.kept();
        programs.iter().map(|(_, program, _)| program.stats()).fold(*compiles, Stats::plus)
    }
}
