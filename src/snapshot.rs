//! Reads what a path or some bytes hold, and decides whether it may be machine code.

use std::path::Path;
use std::sync::Arc;

use anyshape_onnx::Files;
use anyshape_runtime::unstable::{Artifact, is_artifact};

use crate::error::Explain;
use crate::source::{Source, ends_in, sniff};
use crate::{Error, ErrorKind, Options, Result};

/// A model as it was when it was read.
#[derive(Clone)]
pub enum Snapshot {
    Artifact(Arc<Artifact>),
    Source(Source),
}

/// The kinds of model that a load accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Accepted {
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

impl Snapshot {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        let (is_one, is_named) = (is_artifact(&sniff(path)), ends_in(path, "anyshape"));
        // Whoever opens a model from a stranger does not mean to run their machine code.
        let may_be_one = match options.accepted {
            Accepted::Any => !ends_in(path, "onnx") && !ends_in(path, "any"),
            Accepted::NamedArtifacts => is_named,
            Accepted::Onnx => false,
        };
        if may_be_one && (is_one || is_named) {
            return Ok(Self::Artifact(Artifact::open(path, options.share_weights)?.into()));
        } else if is_one {
            return Err(machine_code(&format!("`{}`", path.display()), options.accepted));
        }
        Self::of_files(Files::open(path, options.share_weights).map_err(Explain::explain)?, options)
    }

    pub fn from_bytes(bytes: &[u8], options: &Options) -> Result<Self> {
        match options.accepted {
            _ if !is_artifact(bytes) => Self::of_files(Files::from_bytes(bytes)?, options),
            Accepted::Any => Ok(Self::Artifact(Artifact::from_bytes(bytes)?.into())),
            accepted => Err(machine_code("the model", accepted)),
        }
    }

    pub fn of_files(files: Files, options: &Options) -> Result<Self> {
        let source = Source::new(files, options.accepted != Accepted::Onnx)?;
        Ok(Self::Source(source.with_operators(&options.operators)))
    }
}

/// The model at `path`, for work that an artifact is of no use to.
pub fn source(path: &Path, options: &Options) -> Result<Source> {
    let Snapshot::Source(source) = Snapshot::open(path, options)? else {
        let problem = format!(
            "`{}` is an artifact, and this needs the model that it was compiled from",
            path.display()
        );
        return Err(Error::new(ErrorKind::Options, problem));
    };
    Ok(source)
}
