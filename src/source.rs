//! [`Source`], a model before it is compiled, and its import into a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyshape_core::foreign::strip_bom;
use anyshape_graph::Graph;
use anyshape_onnx::{self as onnx, Files};
use anyshape_runtime::unstable::Interface;

use crate::error::Explain;
use crate::replace::Input;
use crate::{Error, ErrorKind, Operators, Port, Result, Size, ports};

/// A model before it is compiled. It depends on no file, and clones share its weights.
#[derive(Clone)]
pub enum Source {
    Onnx(Box<onnx::OnnxFile>),
    /// A graph, with the text file that it was parsed from unless the builder made it.
    Graph(Box<Graph>, Option<Files>),
}

/// Enough of a file to get past the comments before a text model's first line.
const SNIFFED: u64 = 4096;

/// Whether `start` is the beginning of a model in the text form.
fn is_text(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(strip_bom(&start[..start.len().min(SNIFFED as usize)]));
    let mut lines = text.lines().map(str::trim);
    lines
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .is_some_and(|line| line.starts_with("anyshape"))
}

/// Reads the first bytes of a file. They are empty on an error, which the real read then reports.
pub fn sniff(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    // Check the type first, since `open` would block on a pipe.
    if path.is_file() {
        let _ = std::fs::File::open(path).map(|file| file.take(SNIFFED).read_to_end(&mut start));
    }
    start
}

pub fn ends_in(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// Whether `path` is to be read in the text form.
pub fn holds_text(path: &Path) -> bool {
    is_text(&sniff(path)) || ends_in(path, "any")
}

impl Source {
    /// Parses the model in `files`. The text form is accepted only if `may_be_text` is set.
    pub fn new(files: Files, may_be_text: bool) -> Result<Self> {
        let is_named_so = files.path.as_ref().is_some_and(|path| ends_in(path, "any"));
        if !may_be_text || !is_named_so && !is_text(&files.model) {
            return Ok(Self::Onnx(
                onnx::OnnxFile::from_files(files).map_err(Explain::explain)?.into(),
            ));
        }
        let name =
            files.name.as_ref().map_or("the model".into(), |it| format!("`{}`", it.display()));
        let not_text =
            |_| Error::new(ErrorKind::File, format!("cannot read {name}: it is not UTF-8 text"));
        let graph = Graph::parse(str::from_utf8(&files.model).map_err(not_text)?);
        let graph = graph.map_err(|error| Error::new(ErrorKind::Model, format!("{name}, {error}")));
        Ok(Self::Graph(graph?.into(), Some(files)))
    }

    /// Makes the user's `operators` available to the model.
    pub fn with_operators(self, operators: &Operators) -> Self {
        match self {
            Self::Onnx(model) => {
                Self::Onnx(model.with_operators(operators.definitions.clone()).into())
            }
            graph => graph,
        }
    }

    /// The files that the model was read from, or `None` if the builder made it.
    pub fn files(&self) -> Option<&Files> {
        match self {
            Self::Onnx(model) => Some(model.files()),
            Self::Graph(_, files) => files.as_ref(),
        }
    }

    /// The paths of its files.
    pub fn paths(&self) -> Vec<Input> {
        let Some(files) = self.files() else { return Vec::new() };
        let data = files.data.keys().filter_map(|location| files.data_path(location));
        let model = files.path.clone().map(|path| (path, "the model itself"));
        model.into_iter().chain(data.map(|path| (path, "the model's external data"))).collect()
    }

    /// Whether the model uses an operator that the user registered.
    pub fn uses_registered(&self) -> bool {
        matches!(self, Self::Onnx(model) if model.uses_registered())
    }

    /// The model's interface, as the file and `options` declare it.
    pub fn interface(&self, options: &onnx::Options) -> Interface {
        let model = match self {
            Self::Onnx(model) => model,
            Self::Graph(graph, _) => {
                let [inputs, outputs] = anyshape_compiler::ports(graph);
                return Interface { inputs, outputs, ..Interface::default() };
            }
        };
        let mut outputs = model.outputs();
        for name in &model.values_matching(&options.expose) {
            if outputs.iter().all(|output| output.name != *name) {
                outputs.push(onnx::Declared { name: name.clone(), ..Default::default() });
            }
        }
        let (inputs, composite_inputs) =
            ports::encoded(model.inputs_for(options), &options.constants);
        let (outputs, composite_outputs) = ports::encoded(outputs, &BTreeMap::new());
        let mut defaults = model.inputs_with_defaults();
        defaults.retain(|it| {
            !options.fed.contains(&it.name) && !options.constants.contains_key(&it.name)
        });
        let mut shared_names = shared_names(&inputs);
        shared_names.retain(|name, _| !options.split_dims.contains(name));
        Interface {
            inputs,
            outputs,
            composite_inputs,
            composite_outputs,
            defaults: defaults.into_iter().map(ports::declared).collect(),
            metadata: model.metadata().clone(),
            shared_names,
            ..Interface::default()
        }
    }

    /// Imports the graph, and returns it with the shared size names that had to be split.
    pub fn import(
        &self,
        options: &onnx::Options,
    ) -> Result<(Graph, BTreeSet<String>), onnx::Error> {
        let model = match self {
            Self::Onnx(model) => model,
            Self::Graph(graph, _)
                if *options
                    == (onnx::Options {
                        binds_state: options.binds_state,
                        fixed_sizes: options.fixed_sizes.clone(),
                        ..Default::default()
                    }) =>
            {
                return Ok((Graph::clone(graph), BTreeSet::new()));
            }
            Self::Graph(..) => {
                let problem = "only an ONNX model takes shapes, constants, inputs to feed, names to split or values to expose";
                return Err(onnx::Error::Options(problem.into()));
            }
        };
        let expose = model.values_matching(&options.expose);
        let options = &onnx::Options { expose, ..options.clone() };
        let error = match model.import(options) {
            Ok(graph) => return Ok((graph, options.split_dims.clone())),
            Err(error) => error,
        };
        // An exporter may have given one name to sizes that the operators need to differ.
        let shared = self.interface(options).shared_names.into_keys();
        let split_dims: BTreeSet<String> = shared.chain(options.split_dims.clone()).collect();
        if !matches!(error, onnx::Error::Node { .. }) || split_dims.is_subset(&options.split_dims) {
            return Err(error);
        }
        let apart = onnx::Options { split_dims, ..options.clone() };
        model.import(&apart).map(|graph| (graph, apart.split_dims)).or(Err(error))
    }
}

/// For each name that several axes of `inputs` share: the input and axis of each.
fn shared_names(inputs: &[Port]) -> BTreeMap<String, Vec<(usize, usize)>> {
    let mut places: BTreeMap<String, Vec<(usize, usize)>> = BTreeMap::new();
    for (input, port) in inputs.iter().enumerate() {
        for (axis, size) in port.shape().unwrap_or_default().iter().enumerate() {
            if let Size::Symbolic(name) = size {
                places.entry(name.clone()).or_default().push((input, axis));
            }
        }
    }
    places.retain(|_, places| places.len() > 1);
    places
}
