//! What a model is compiled from, and how that becomes a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyshape_ir::graph::Graph;
use anyshape_onnx as onnx;
use anyshape_runtime::internal::{Interface, is_artifact};

use crate::error::Explain;
use crate::{Error, ErrorKind, Operators, Port, Result, Size, ports};

pub enum Source {
    Onnx(Box<onnx::Model>),
    Graph(Box<Graph>),
}

/// Enough of a file to get past the comments before a text model's first line.
const SNIFFED: u64 = 4096;

/// Whether `start` is the beginning of a model in the text form.
fn is_text(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&start[..start.len().min(SNIFFED as usize)]);
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .is_some_and(|line| line.starts_with("anyshape"))
}

/// The start of a file. Its reader says what is wrong with one that cannot be read.
fn sniff(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    // Asking first keeps `open` from waiting on a pipe.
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

/// Whether `path` is to be loaded as an artifact.
pub fn holds_artifact(path: &Path) -> Result<bool> {
    let is_one = is_artifact(&sniff(path));
    // Whoever opens a model from a stranger does not mean to run their machine code.
    if is_one && (ends_in(path, "onnx") || ends_in(path, "any")) {
        let problem = format!(
            "cannot read `{}`: it is an artifact, which holds machine code; \
             if you trust it, rename it to end in .anyshape",
            path.display()
        );
        return Err(Error::new(ErrorKind::File, problem));
    }
    Ok(is_one || ends_in(path, "anyshape"))
}

impl Source {
    pub fn open(path: &Path, operators: &Operators) -> Result<Self> {
        if holds_artifact(path)? {
            let problem = format!(
                "`{}` is an artifact, and this needs the model that it was compiled from",
                path.display()
            );
            return Err(Error::new(ErrorKind::Options, problem));
        }
        if !holds_text(path) {
            return Self::onnx(onnx::Model::open(path), operators);
        }
        let name = format!("`{}`", path.display());
        let unreadable =
            |error| Error::new(ErrorKind::File, format!("cannot read {name}: {error}"));
        Self::parse(&std::fs::read(path).map_err(unreadable)?, &name)
    }

    pub fn from_bytes(bytes: &[u8], operators: &Operators) -> Result<Self> {
        if is_text(bytes) {
            return Self::parse(bytes, "the model");
        }
        Self::onnx(onnx::Model::from_bytes(bytes), operators)
    }

    fn onnx(model: Result<onnx::Model, onnx::Error>, operators: &Operators) -> Result<Self> {
        let model = model.map_err(Explain::explain)?;
        Ok(Self::Onnx(model.with_operators(operators.definitions.clone()).into()))
    }

    /// Whether its graph depends on what the user's operators do.
    pub fn uses_registered(&self) -> bool {
        matches!(self, Self::Onnx(model) if model.uses_registered())
    }

    fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        let not_text =
            |_| Error::new(ErrorKind::File, format!("cannot read {name}: it is not UTF-8 text"));
        let graph = Graph::parse(str::from_utf8(bytes).map_err(not_text)?);
        Ok(Self::Graph(
            graph.map_err(|error| Error::new(ErrorKind::Model, format!("{name}, {error}")))?.into(),
        ))
    }

    /// As the file and `options` state it.
    pub fn interface(&self, options: &onnx::Options) -> Interface {
        let [inputs, outputs] = self.declared(options);
        let metadata = match self {
            Self::Onnx(model) => model.metadata().clone(),
            Self::Graph(_) => BTreeMap::new(),
        };
        let mut shared_names = self.shared_names(options);
        shared_names.retain(|name, _| !options.split_dims.contains(name));
        Interface { inputs, outputs, metadata, shared_names, ..Interface::default() }
    }

    /// The inputs and the outputs as the file and `options` state them.
    pub fn declared(&self, options: &onnx::Options) -> [Vec<Port>; 2] {
        let model = match self {
            Self::Onnx(model) => model,
            Self::Graph(graph) => return ports::inferred(graph),
        };
        let inputs =
            model.inputs().into_iter().filter(|input| !options.constants.contains_key(&input.name));
        let given = |input: onnx::Declared| onnx::Declared {
            shape: options.shapes.get(&input.name).cloned().or(input.shape),
            ..input
        };
        let mut outputs = model.outputs();
        for name in &options.expose {
            if outputs.iter().all(|output| output.name != *name) {
                outputs.push(onnx::Declared { name: name.clone(), dtype: None, shape: None });
            }
        }
        [
            inputs.map(given).map(ports::declared).collect(),
            outputs.into_iter().map(ports::declared).collect(),
        ]
    }

    /// For each name that several axes of an ONNX model's inputs share: the input and axis of each.
    fn shared_names(&self, options: &onnx::Options) -> BTreeMap<String, Vec<(usize, usize)>> {
        let mut places: BTreeMap<String, Vec<(usize, usize)>> = BTreeMap::new();
        let [inputs, _] = self.declared(options);
        for (input, port) in inputs.iter().enumerate().filter(|_| matches!(self, Self::Onnx(_))) {
            for (axis, size) in port.shape().unwrap_or_default().iter().enumerate() {
                if let Size::Symbolic(name) = size {
                    places.entry(name.clone()).or_default().push((input, axis));
                }
            }
        }
        places.retain(|_, places| places.len() > 1);
        places
    }

    /// The graph, and the shared names that had to be taken apart to get one.
    pub fn import(
        &self,
        options: &onnx::Options,
    ) -> Result<(Graph, BTreeSet<String>), onnx::Error> {
        let model = match self {
            Self::Onnx(model) => model,
            Self::Graph(graph) if *options == onnx::Options::default() => {
                return Ok((Graph::clone(graph), BTreeSet::new()));
            }
            Self::Graph(_) => {
                let problem = "only an ONNX model takes shapes, constants, names to split or values to expose";
                return Err(onnx::Error::Options(problem.into()));
            }
        };
        let error = match model.import(options) {
            Ok(graph) => return Ok((graph, options.split_dims.clone())),
            Err(error) => error,
        };
        // An exporter may have given one name to sizes that the operators need to differ.
        let split_dims: BTreeSet<String> = self.shared_names(options).into_keys().collect();
        if !matches!(error, onnx::Error::Node { .. }) || split_dims.is_subset(&options.split_dims) {
            return Err(error);
        }
        let apart = onnx::Options { split_dims, ..options.clone() };
        model.import(&apart).map(|graph| (graph, apart.split_dims)).or(Err(error))
    }
}
