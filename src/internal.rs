//! What the Python package and the fuzzers need beyond the public interface. It changes without
//! notice.

use std::collections::BTreeMap;
use std::path::Path;

use anyshape_graph::Graph;
use anyshape_onnx::{self as onnx, Contents, Files};
use anyshape_runtime::unstable::Artifact;
pub use anyshape_runtime::unstable::Checkpoint;

use crate::calibration::Calibration;
use crate::document::Document;
pub use crate::document::contents as read_file;
use crate::error::Explain;
use crate::snapshot::{Accepted, Snapshot};
use crate::source::Source;
pub use crate::source::holds_text;
pub use crate::tensor_files::decode as decode_tensors;
use crate::tuning::Tuning;
use crate::{Model, Options, Port, Result, Stats};

/// Makes `options` take an artifact only from a file whose name ends in `.anyshape`.
pub fn only_named_artifacts(mut options: Options) -> Options {
    if options.accepted == Accepted::Any {
        options.accepted = Accepted::NamedArtifacts;
    }
    options
}

/// A model that has been read, and can be loaded any number of times.
pub struct Opened(Snapshot);

impl Opened {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        Snapshot::open(path, options).map(Self)
    }

    pub fn from_bytes(bytes: &[u8], options: &Options) -> Result<Self> {
        Snapshot::from_bytes(bytes, options).map(Self)
    }

    /// From the contents of another one's [`Opened::files`].
    pub fn from_parts<'b>(
        model: &[u8],
        data: impl IntoIterator<Item = (String, &'b [u8])>,
    ) -> Result<Self> {
        let mut files = Files::from_bytes(model)?;
        for (location, bytes) in data {
            files.data.insert(location, Ok(Contents::new(bytes)?));
        }
        Snapshot::of_files(files, &Options::new()).map(Self)
    }

    /// `None` for an artifact.
    fn source(&self) -> Option<&Source> {
        if let Snapshot::Source(source) = &self.0 { Some(source) } else { None }
    }

    /// `None` unless it is an ONNX model.
    pub fn onnx(&self) -> Option<&onnx::Model> {
        if let Source::Onnx(model) = self.source()? { Some(model) } else { None }
    }

    /// `None` for an artifact.
    pub fn files(&self) -> Option<&Files> {
        self.source()?.files()
    }

    /// A hash of its files. `None` for an artifact.
    pub fn digest(&self) -> Option<String> {
        Some(crate::cache::digest(self.files()?).to_string())
    }

    /// `compiled` is the artifact that an earlier load with these options gave.
    pub fn load(&self, options: &Options, compiled: Option<&[u8]>) -> Result<Model> {
        let Some(source) = self.source() else { return Model::of(self.0.clone(), options) };
        let source = source.clone().with_operators(&options.operators);
        match compiled.map(Artifact::from_bytes).transpose()? {
            Some(artifact) => Model::resumed(source, artifact.into(), Stats::default(), options),
            None => Model::new(source, options),
        }
    }

    /// The inputs, the outputs and the metadata as the file states them, unless it is an artifact.
    pub fn declared(&self) -> Option<Declared> {
        let interface = self.source()?.interface(&onnx::Options::default());
        Some(([interface.inputs, interface.outputs], interface.metadata))
    }

    /// The nodes, inputs and outputs of an ONNX model that are known not to compile. With
    /// `imports`, also one that only importing the model shows.
    pub fn unsupported(&self, options: &Options, imports: bool) -> Vec<onnx::Unsupported> {
        let Some(model) = self.onnx() else { return Vec::new() };
        let model = model.clone().with_operators(options.operators.definitions.clone());
        let known = model.unsupported();
        match (imports && known.is_empty()).then(|| model.import(&options.import)) {
            Some(Err(onnx::Error::Unsupported(found))) => found,
            _ => known,
        }
    }

    /// The external data of a serialised `TensorProto` of an ONNX model.
    pub fn external_data(&self, tensor: &[u8]) -> Result<&[u8]> {
        self.onnx().map_or(Ok(&[]), |model| model.external_data(tensor).map_err(Explain::explain))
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
