//! The JIT: a compiled model, and the rare cases in which a call needs another compile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyshape_ir::graph::Graph;
use anyshape_ir::run::RunError;
use anyshape_onnx as onnx;
use anyshape_runtime::Program;

use crate::error::Explain;
use crate::source::Source;
use crate::state::Bindings;
use crate::{Error, ErrorKind, Options, Port, Result, Tensor, pipeline};

/// How many programs a model keeps beside its first.
const MAX_SPECIALISED: usize = 32;

/// A compiled model. It may be called from many threads at once.
///
/// One compile serves every size. A call compiles only where an ONNX file leaves open what the
/// code depends on: an input has no declared rank, an input's values decide a rank or axes, or
/// axes that share a name differ. Those programs are kept too.
pub struct Model {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    metadata: BTreeMap<String, String>,
    /// Kept while a call might need another compile.
    source: Option<Source>,
    options: Options,
    /// For each name that several axes share, the input and axis of each.
    shared_names: BTreeMap<String, Vec<(usize, usize)>>,
    first: Option<Arc<Compiled>>,
    /// The most recently used is last.
    specialised: Mutex<Vec<Arc<Compiled>>>,
    kernels_compiled: AtomicUsize,
    bindings: Option<Arc<Bindings>>,
}

/// What a model has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels that were turned into machine code, at load included.
    pub kernels_compiled: usize,
    /// How often the plan for a call's sizes was found in the cache.
    pub plan_hits: u64,
    /// How often it had to be made.
    pub plan_misses: u64,
    /// Memory that is kept for the intermediate values of the next calls.
    pub workspace_bytes: usize,
}

/// What a program assumes of a call, beyond its guards. Inputs are given by position.
#[derive(Default)]
pub(crate) struct Assumed {
    values: BTreeMap<usize, Tensor>,
    ranks: BTreeMap<usize, usize>,
    apart: BTreeSet<String>,
}

pub(crate) struct Compiled {
    pub program: Program,
    pub assumed: Assumed,
}

impl Assumed {
    /// The inputs that are not compiled in.
    pub(crate) fn remaining(&self, inputs: Vec<Tensor>) -> Vec<Tensor> {
        let free = inputs.into_iter().enumerate().filter(|(at, _)| !self.values.contains_key(at));
        free.map(|(_, tensor)| tensor).collect()
    }

    fn hold_for(&self, inputs: &[Tensor], differing: &BTreeSet<String>) -> bool {
        differing.is_subset(&self.apart)
            && self.ranks.iter().all(|(&at, &rank)| inputs[at].shape().len() == rank)
            && self.values.iter().all(|(&at, value)| inputs[at] == *value)
    }
}

impl Model {
    /// Reads and compiles an ONNX or `.any` file, with the default [`Options`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(path)
    }

    /// Compiles the contents of such a file, with the default [`Options`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Options::new().load_bytes(bytes)
    }

    pub(crate) fn new(source: Source, options: &Options) -> Result<Self> {
        let [inputs, outputs] = source.declared(&options.import);
        let mut model = Self {
            inputs,
            outputs,
            metadata: source.metadata(),
            shared_names: source.shared_names(&options.import),
            source: None,
            options: options.clone(),
            first: None,
            specialised: Mutex::default(),
            kernels_compiled: 0.into(),
            bindings: None,
        };
        match source.import(&options.import) {
            Ok((mut graph, apart)) => {
                [model.inputs, model.outputs] = Port::inferred(&graph);
                if !options.bindings.is_empty() {
                    graph = model.bind(&graph)?;
                }
                model.first = Some(model.compile(&graph, Assumed { apart, ..Assumed::default() })?);
            }
            // The first call will tell, but a missing back end can be reported now.
            Err(onnx::Error::NeedsShape { .. } | onnx::Error::NeedsValue { .. })
                if options.bindings.is_empty() =>
            {
                _ = options.choose_backend()?
            }
            Err(error) => return Err(error.explain()),
        }
        model.source = (model.first.is_none() || !model.shared_names.is_empty()).then_some(source);
        Ok(model)
    }

    /// Hides the bound ports, and gives the graph to compile. A state fits only that one program.
    fn bind(&mut self, graph: &Graph) -> Result<Graph> {
        let (graph, bindings) = Bindings::new(graph, &self.options.bindings)?;
        let (mut input, mut output) = (0.., 0..);
        self.inputs.retain(|_| input.next().is_some_and(|at| !bindings.has_input(at)));
        self.outputs.retain(|_| output.next().is_some_and(|at| !bindings.has_output(at)));
        self.shared_names.clear();
        self.bindings = Some(bindings.into());
        Ok(graph)
    }

    pub(crate) fn bindings(&self) -> Option<&Arc<Bindings>> {
        self.bindings.as_ref()
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// An ONNX model's `metadata_props`, and those of these that it sets: `producer_name`,
    /// `producer_version`, `domain`, `model_version`, `doc_string`, `graph_name`, `ir_version`
    /// and `opset`.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Counts of compiles, plans and memory.
    pub fn stats(&self) -> Stats {
        let mut total =
            Stats { kernels_compiled: self.kernels_compiled.load(Relaxed), ..Stats::default() };
        for stats in self.first.iter().chain(self.specialised().iter()).map(|c| c.program.stats()) {
            total.plan_hits += stats.plan_hits;
            total.plan_misses += stats.plan_misses;
            total.workspace_bytes += stats.workspace_bytes;
        }
        total
    }

    pub(crate) fn in_order<N: AsRef<str>>(
        &self,
        given: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Vec<Tensor>> {
        let unfit = |problem: String| {
            let ports: Vec<String> = self.inputs.iter().map(|port| format!("\n  {port}")).collect();
            let taken = if ports.is_empty() { " none".to_owned() } else { ports.concat() };
            RunError::Inputs(format!("{problem}; it takes{taken}")).explain()
        };
        let mut tensors = vec![None; self.inputs.len()];
        for (next, (name, tensor)) in given.into_iter().enumerate() {
            let name = name.as_ref();
            let in_place = self.inputs.get(next).is_some_and(|port| port.name() == name);
            let position = in_place
                .then_some(next)
                .or_else(|| self.position(name))
                .ok_or_else(|| unfit(format!("the model has no input `{name}`")))?;
            if tensors[position].replace(tensor).is_some() {
                return Err(unfit(format!("`{name}` was given twice")));
            }
        }
        let missing = |port: &Port| unfit(format!("`{}` is missing", port.name()));
        tensors
            .into_iter()
            .zip(&self.inputs)
            .map(|(tensor, port)| tensor.ok_or_else(|| missing(port)))
            .collect()
    }

    /// The program that was compiled at load, unless that had to wait for a call.
    pub(crate) fn first(&self) -> Option<Arc<Compiled>> {
        self.first.clone()
    }

    fn position(&self, input: &str) -> Option<usize> {
        self.inputs.iter().position(|port| port.name() == input)
    }

    fn specialised(&self) -> MutexGuard<'_, Vec<Arc<Compiled>>> {
        self.specialised.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The shared names whose axes differ in `inputs`.
    fn differing(&self, inputs: &[Tensor]) -> BTreeSet<String> {
        let differ = |places: &[(usize, usize)]| {
            let mut sizes =
                places.iter().filter_map(|&(input, axis)| inputs[input].shape().get(axis));
            sizes.next().is_some_and(|first| sizes.any(|size| size != first))
        };
        self.shared_names
            .iter()
            .filter(|(_, places)| differ(places))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(crate) fn program_for(&self, inputs: &[Tensor]) -> Result<Arc<Compiled>> {
        let differing = self.differing(inputs);
        let fits = |compiled: &Arc<Compiled>| compiled.assumed.hold_for(inputs, &differing);
        if let Some(first) = self.first.as_ref().filter(|first| fits(first)) {
            return Ok(first.clone());
        }
        // Holding the lock keeps concurrent callers from compiling the same program.
        let mut kept = self.specialised();
        let compiled = match kept.iter().rposition(fits) {
            Some(position) => kept.remove(position),
            None => {
                let source =
                    self.source.as_ref().expect("kept unless the first program always fits");
                let (graph, assumed) = self.import_for(source, inputs)?;
                self.compile(&graph, assumed)?
            }
        };
        if kept.len() == MAX_SPECIALISED {
            kept.remove(0);
        }
        kept.push(compiled.clone());
        Ok(compiled)
    }

    /// Imports the model, taking from `inputs` whatever the importer asks for.
    pub(crate) fn import_for(
        &self,
        source: &Source,
        inputs: &[Tensor],
    ) -> Result<(Graph, Assumed)> {
        let (mut options, mut assumed) = (self.options.import.clone(), Assumed::default());
        options.split_dims.extend(self.differing(inputs));
        loop {
            let error = match source.import(&options) {
                Ok((graph, apart)) => return Ok((graph, Assumed { apart, ..assumed })),
                Err(error) => error,
            };
            match &error {
                onnx::Error::NeedsShape { input } if let Some(at) = self.position(input) => {
                    assumed.ranks.insert(at, inputs[at].shape().len());
                    options
                        .shapes
                        .insert(input.clone(), vec!["?".into(); inputs[at].shape().len()]);
                }
                onnx::Error::NeedsValue { input, .. } if let Some(at) = self.position(input) => {
                    assumed.values.insert(at, inputs[at].clone());
                    options.constants.insert(input.clone(), inputs[at].clone());
                }
                onnx::Error::Options(_) | onnx::Error::Node { .. } => {
                    return Err(Error::new(ErrorKind::Inputs, error));
                }
                _ => return Err(error.explain()),
            }
        }
    }

    fn compile(&self, graph: &Graph, assumed: Assumed) -> Result<Arc<Compiled>> {
        let (program, kernels) = pipeline::compile(graph, &self.options)?;
        self.kernels_compiled.fetch_add(kernels, Relaxed);
        Ok(Arc::new(Compiled { program, assumed }))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}
