//! What a model is compiled from, and how that becomes a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyshape_ir::graph::Graph;
use anyshape_onnx as onnx;

use crate::error::Explain;
use crate::{Error, ErrorKind, Port, Result, Size};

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

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let mut start = Vec::new();
        // The ONNX reader says what is wrong with a file that cannot be read.
        let _ = std::fs::File::open(path).map(|file| file.take(SNIFFED).read_to_end(&mut start));
        if !is_text(&start)
            && !path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("any"))
        {
            return Ok(Self::Onnx(onnx::Model::open(path).map_err(Explain::explain)?.into()));
        }
        let name = format!("`{}`", path.display());
        let unreadable =
            |error| Error::new(ErrorKind::File, format!("cannot read {name}: {error}"));
        Self::parse(&std::fs::read(path).map_err(unreadable)?, &name)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if is_text(bytes) {
            return Self::parse(bytes, "the model");
        }
        Ok(Self::Onnx(onnx::Model::from_bytes(bytes).map_err(Explain::explain)?.into()))
    }

    fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        let not_text =
            |_| Error::new(ErrorKind::File, format!("cannot read {name}: it is not UTF-8 text"));
        let graph = Graph::parse(str::from_utf8(bytes).map_err(not_text)?);
        Ok(Self::Graph(
            graph.map_err(|error| Error::new(ErrorKind::Model, format!("{name}, {error}")))?.into(),
        ))
    }

    pub fn metadata(&self) -> BTreeMap<String, String> {
        if let Self::Onnx(model) = self { model.metadata().clone() } else { BTreeMap::new() }
    }

    /// The inputs and the outputs as the file and `options` state them.
    pub fn declared(&self, options: &onnx::Options) -> [Vec<Port>; 2] {
        let model = match self {
            Self::Onnx(model) => model,
            Self::Graph(graph) => return Port::inferred(graph),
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
            inputs.map(given).map(Port::declared).collect(),
            outputs.into_iter().map(Port::declared).collect(),
        ]
    }

    /// For each name that several axes of an ONNX model's inputs share: the input and axis of each.
    pub fn shared_names(&self, options: &onnx::Options) -> BTreeMap<String, Vec<(usize, usize)>> {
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
                let problem = "only an ONNX model takes shapes, constants or values to expose";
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
