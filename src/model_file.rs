//! A model's files, read once into memory, and the decision whether they may hold machine code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyshape_onnx::{self as onnx, Contents, Files};
use anyshape_runtime::unstable::{Artifact, is_artifact};

use crate::error::Explain;
use crate::source::{Source, ends_in, sniff};
use crate::{Error, ErrorKind, Model, Options, Port, Result};

/// An ONNX model, a `.any` file or an artifact, as it was when it was read. It can be inspected
/// without a compile, and loaded any number of times. Clones share its memory.
///
/// ```
/// use anyshape::{ModelFile, Options};
///
/// let file = ModelFile::open("examples/block.any", &Options::new())?;
/// assert_eq!(file.declared().unwrap().inputs[0].name(), "x");
/// let model = file.load(&Options::new().threads(1))?;
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone)]
pub struct ModelFile(pub(crate) Kind);

#[derive(Clone)]
pub(crate) enum Kind {
    Artifact(Arc<Artifact>),
    Source(Source),
}

/// What a model's file says of its interface, before any shape is inferred.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Declared {
    /// The inputs that have no initializer.
    pub inputs: Vec<Port>,
    /// The outputs.
    pub outputs: Vec<Port>,
    /// An ONNX model's producer, description and custom properties.
    pub metadata: BTreeMap<String, String>,
}

/// A part of an ONNX model that anyshape cannot compile.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unsupported {
    /// The operator, or the kind of port.
    pub operator: String,
    /// The name of the first node or port of this kind.
    pub node: String,
    /// Why it is refused.
    pub reason: String,
}

/// The kinds of model that a load accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Accepted {
    #[default]
    Any,
    /// An artifact only from a file whose name ends in `.anyshape`.
    NamedArtifacts,
    Onnx,
}

fn machine_code(name: &str, accepted: Accepted) -> Error {
    let advice = match accepted {
        Accepted::Onnx => "only an ONNX model is accepted here",
        _ => "if you trust it, load it from a file whose name ends in .anyshape",
    };
    let problem = "it is an artifact, which holds machine code";
    Error::new(ErrorKind::File, format!("cannot read {name}: {problem}; {advice}"))
}

impl ModelFile {
    /// Reads the file at `path`, with any external data.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let path = path.as_ref();
        let (is_one, is_named) = (is_artifact(&sniff(path)), ends_in(path, "anyshape"));
        // Whoever opens a model from a stranger does not mean to run their machine code.
        let may_be_one = match options.accepted {
            Accepted::Any => !ends_in(path, "onnx") && !ends_in(path, "any"),
            Accepted::NamedArtifacts => is_named,
            Accepted::Onnx => false,
        };
        if may_be_one && (is_one || is_named) {
            return Ok(Self(Kind::Artifact(Artifact::open(path, options.share_weights)?.into())));
        } else if is_one {
            return Err(machine_code(&format!("`{}`", path.display()), options.accepted));
        }
        Self::of_files(Files::open(path, options.share_weights).map_err(Explain::explain)?, options)
    }

    /// Copies the contents of a file. An ONNX model cannot have external data.
    pub fn from_bytes(bytes: &[u8], options: &Options) -> Result<Self> {
        match options.accepted {
            _ if !is_artifact(bytes) => Self::of_files(Files::from_bytes(bytes)?, options),
            Accepted::Any => Ok(Self(Kind::Artifact(Artifact::from_bytes(bytes)?.into()))),
            accepted => Err(machine_code("the model", accepted)),
        }
    }

    /// Copies an ONNX or `.any` model and its external data, as [`ModelFile::bytes`] and
    /// [`ModelFile::data_files`] give them.
    pub fn from_parts<'b>(
        bytes: &[u8],
        data_files: impl IntoIterator<Item = (String, &'b [u8])>,
    ) -> Result<Self> {
        let mut files = Files::from_bytes(bytes)?;
        for (location, bytes) in data_files {
            files.data.insert(location, Ok(Contents::new(bytes)?));
        }
        Self::of_files(files, &Options::new())
    }

    /// The model in `files`, for this workspace's execution provider.
    #[doc(hidden)]
    pub fn of_files(files: Files, options: &Options) -> Result<Self> {
        let source = Source::new(files, options.accepted != Accepted::Onnx)?;
        Ok(Self(Kind::Source(source.with_operators(&options.operators))))
    }

    /// Compiles the model, or links it if it is an artifact.
    pub fn load(&self, options: &Options) -> Result<Model> {
        match &self.0 {
            Kind::Artifact(artifact) => Model::linked(artifact.clone(), options),
            Kind::Source(source) => {
                Model::new(source.clone().with_operators(&options.operators), options)
            }
        }
    }

    /// Loads the model with no compile, from the [`Model::to_bytes`] of an earlier load with the same
    /// options. Unlike a plain artifact, the result can still compile in a call.
    ///
    /// `compiled` holds machine code. Trust it only as you would a shared library.
    pub fn load_compiled(&self, options: &Options, compiled: &[u8]) -> Result<Model> {
        let Some(source) = self.source() else { return self.load(options) };
        let source = source.clone().with_operators(&options.operators);
        Model::resumed(source, Artifact::from_bytes(compiled)?.into(), options)
    }

    /// The contents of the model's own file. `None` for an artifact.
    pub fn bytes(&self) -> Option<&[u8]> {
        Some(&self.files()?.model)
    }

    /// The location and the contents of each file of external data.
    pub fn data_files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let all = self.files().into_iter().flat_map(|files| &files.data);
        all.filter_map(|(location, contents)| Some((location.as_str(), &**contents.as_ref().ok()?)))
    }

    /// The external data that a serialised `TensorProto` of this ONNX model refers to.
    pub fn external_data(&self, tensor: &[u8]) -> Result<&[u8]> {
        self.onnx().map_or(Ok(&[]), |model| model.external_data(tensor).map_err(Explain::explain))
    }

    /// Whether it came from files that have names on a disk, as opposed to memory or a memfd.
    pub fn is_on_disk(&self) -> bool {
        self.files().is_some_and(|files| files.are_named)
    }

    /// A hash of the contents of all its files. `None` for an artifact.
    pub fn digest(&self) -> Option<String> {
        Some(crate::cache::digest(self.files()?).to_string())
    }

    /// The interface as the file states it. `None` for an artifact.
    pub fn declared(&self) -> Option<Declared> {
        let interface = self.source()?.interface(&onnx::Options::default());
        let [mut inputs, outputs] = interface.ports();
        // The importer may rename sizes.
        if let Some(model) = self.onnx() {
            inputs = model.inputs().into_iter().map(crate::ports::declared).collect();
        }
        Some(Declared { inputs, outputs, metadata: interface.metadata })
    }

    /// The names of an ONNX model's initializers.
    pub fn initializer_names(&self) -> BTreeSet<&str> {
        self.onnx().map(|model| model.initializer_names()).unwrap_or_default()
    }

    /// The nodes and ports of an ONNX model that cannot be compiled, as far as their types and
    /// attributes tell. With `imports`, also one that only importing the whole model shows.
    pub fn unsupported(&self, options: &Options, imports: bool) -> Vec<Unsupported> {
        let Some(model) = self.onnx() else { return Vec::new() };
        let model = model.clone().with_operators(options.operators.definitions.clone());
        let known = model.unsupported();
        let all = match (imports && known.is_empty()).then(|| model.import(&options.import)) {
            Some(Err(onnx::Error::Unsupported(found))) => found,
            _ => known,
        };
        all.into_iter()
            .map(|it| Unsupported { operator: it.operator, node: it.node, reason: it.reason })
            .collect()
    }

    /// The nodes at which the import stops, whether they are unsupported or break a rule.
    #[doc(hidden)]
    pub fn failing_nodes(&self, options: &Options) -> Vec<String> {
        match self.source().map(|source| source.import(&options.import)) {
            Some(Err(onnx::Error::Node { node, .. })) => vec![node],
            Some(Err(onnx::Error::Unsupported(all))) => all.into_iter().map(|it| it.node).collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn source(&self) -> Option<&Source> {
        if let Kind::Source(source) = &self.0 { Some(source) } else { None }
    }

    fn onnx(&self) -> Option<&onnx::OnnxFile> {
        if let Source::Onnx(model) = self.source()? { Some(model) } else { None }
    }

    fn files(&self) -> Option<&Files> {
        self.source()?.files()
    }
}

/// The model at `path`, for work that an artifact is of no use to.
pub(crate) fn source(path: &Path, options: &Options) -> Result<Source> {
    let Kind::Source(source) = ModelFile::open(path, options)?.0 else {
        let problem = format!(
            "`{}` is an artifact, and this needs the model that it was compiled from",
            path.display()
        );
        return Err(Error::new(ErrorKind::Options, problem));
    };
    Ok(source)
}
