//! What the Python package and the fuzzers need beyond the public interface. It changes without
//! notice.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape_ir::graph::Graph;
use anyshape_onnx as onnx;
use anyshape_runtime::internal::is_artifact;

use crate::calibration::Calibration;
use crate::document::Document;
use crate::source::{self, Source};
pub use crate::tensor_files::decode as decode_tensors;
use crate::tuning::Tuning;
use crate::{Model, Operators, Options, Port, Result};

/// Where a model is.
pub enum Place<'b> {
    File(PathBuf),
    Memory(&'b [u8]),
}

impl Place<'_> {
    pub fn load(&self, options: &Options) -> Result<Model> {
        match self {
            Self::File(path) => options.load(path),
            Self::Memory(bytes) => options.load_bytes(bytes),
        }
    }

    /// `None` for an artifact.
    fn source(&self, operators: &Operators) -> Result<Option<Source>> {
        match self {
            Self::File(path) if !source::holds_artifact(path)? => {
                Source::open(path, operators).map(Some)
            }
            Self::Memory(bytes) if !is_artifact(bytes) => {
                Source::from_bytes(bytes, operators).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The inputs, the outputs and the metadata as the file states them, unless it is an artifact.
    pub fn declared(&self) -> Result<Option<Declared>> {
        let interface = self
            .source(&Operators::new())?
            .map(|source| source.interface(&onnx::Options::default()));
        Ok(interface.map(|it| ([it.inputs, it.outputs], it.metadata)))
    }

    /// The nodes, inputs and outputs of an ONNX model that are known not to compile. With
    /// `imports`, also one that only importing the model shows.
    pub fn unsupported(&self, options: &Options, imports: bool) -> Result<Vec<onnx::Unsupported>> {
        let Some(Source::Onnx(model)) = self.source(&options.operators)? else {
            return Ok(Vec::new());
        };
        let known = model.unsupported();
        match (imports && known.is_empty()).then(|| model.import(&options.import)) {
            Some(Err(onnx::Error::Unsupported(found))) => Ok(found),
            _ => Ok(known),
        }
    }
}

pub type Declared = ([Vec<Port>; 2], BTreeMap<String, String>);

/// Optimises the graph in `text` with the calibration or the tuning in `bytes`.
pub fn optimize_with_document(text: &str, mut options: Options, bytes: &[u8]) -> Option<Graph> {
    match Calibration::parse(bytes) {
        Ok(calibration) => options.narrowing.calibration = Some(calibration.into()),
        Err(_) => options.profiles.tuning = Tuning::parse(bytes).ok()?,
    }
    let (graph, _) = options.profiles.apply(Graph::parse(text).ok()?).ok()?;
    Some(crate::pipeline::optimize(&graph, &options).ok()?.0)
}
