//! What the commands that study a model do, as functions that return data: verification, the search
//! for NaN, calibration, tuning and profiling.
//!
//! The command line and the Python package share this module. It changes without notice.

mod calibrate;
mod compare;
mod engine;
pub(crate) mod kernels;
mod nan;
pub(crate) mod network;
mod onnxruntime;
pub(crate) mod profile;
mod reduce;
mod report;
pub(crate) mod samples;
pub(crate) mod seeded;
mod shrink;
pub(crate) mod study;
mod tune;
mod verify;

use std::path::Path;

pub use anyshape_compiler::calibration::Calibration;
pub use anyshape_compiler::tuning::Tuning;
pub use calibrate::{Method, calibrate};
pub use compare::{Agreement, Comparison, Thresholds, Worst, compare, compare_values};
pub use nan::{NonFinite, Summary, find_nan};
pub use network::Divergence;
pub use onnxruntime::OnnxRuntime;
pub use profile::{KernelCost, profile};
pub use reduce::Reduced;
pub use report::{CallReport, OutputReport, Report, ScoreReport};
pub use shrink::Shrink;
pub use study::Accuracy;
pub use tune::{Tuned, tune};
pub use verify::{Reference, Verification};

use crate::document::Document;
use crate::model_file::Kind;
use crate::source::Source;
use crate::{AnyValue, Error, ErrorKind, Model, ModelFile, Options, Result, Tensor, replace};

/// A callback that receives a description of each stage of a long task.
pub type Progress<'p> = &'p dyn Fn(&str);

/// The named inputs or outputs of a call.
pub type Values = Vec<(String, AnyValue)>;

/// One call of a model.
#[derive(Clone, Default)]
pub struct Case {
    /// Where the inputs came from, for messages. Empty if this is the only call that there could be.
    pub label: String,
    /// The tensors that encode the inputs.
    pub inputs: Vec<(String, Tensor)>,
    /// The outputs that the call should give, if they are known.
    pub expected: Option<Values>,
}

/// Gives the calls to study. It receives the loaded model, whose inputs it must know to read them.
pub trait Cases: FnOnce(&Model) -> Result<Vec<Case>> {}

impl<F: FnOnce(&Model) -> Result<Vec<Case>>> Cases for F {}

/// Fails if `output` is protected, or is a file that `model` or `options` were read from.
pub fn require_spare(model: &ModelFile, options: &Options, output: &Path) -> Result<()> {
    let own = model.source().map(Source::paths).unwrap_or_default();
    replace::spare(&[own, options.files_read()].concat(), output)?;
    replace::require_writable(output)
}

/// Writes the file that [`Options::calibration`] reads.
pub fn write_calibration(calibration: &Calibration, path: &Path) -> Result<()> {
    calibration.write(path)
}

/// Writes the file that [`Options::tuning`] reads.
pub fn write_tuning(tuning: &Tuning, path: &Path) -> Result<()> {
    tuning.write(path)
}

/// The model in `file`, for work that an artifact is of no use to.
fn source_for(work: &str, file: &ModelFile, options: &Options) -> Result<Source> {
    let Kind::Source(source) = &file.0 else {
        return Err(usage(format!("{work} needs the model itself, and this is an artifact")));
    };
    Ok(source.clone().with_operators(&options.operators))
}

pub(crate) fn usage(problem: impl ToString) -> Error {
    Error::new(ErrorKind::Options, problem)
}
