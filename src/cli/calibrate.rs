//! `anyshape calibrate`: measures activation ranges on samples, for int8.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::args::{ModelArgs, share};
use super::inputs::InputArgs;
use super::{say, with_progress};
use crate::analysis::{Method, calibrate};
use crate::document::Document;
use crate::{Model, ModelFile, Result};

#[derive(Args)]
pub struct Calibrate {
    /// Folders that each hold one sample, or a folder for each of many. They may differ in shape
    #[arg(long, value_name = "DIR", num_args = 1.., required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write, for --calibration
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// How a range is chosen
    #[arg(long, default_value = "min-max")]
    method: MethodName,
    /// The percentage of values that --method percentile keeps [default: 99.999]
    #[arg(long, value_name = "P", value_parser = share)]
    percentile: Option<f64>,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum MethodName {
    /// Every value that the samples had
    MinMax,
    /// All but the largest few
    Percentile,
    /// The range that loses the least information
    Entropy,
}

impl Calibrate {
    pub fn run(self) -> Result<()> {
        let name = self.method.to_possible_value().expect("no method is hidden");
        let method = Method::named(name.get_name(), self.percentile)?;
        let (inputs, options) = (InputArgs::of(self.inputs), self.model.options()?);
        let file = ModelFile::open(&self.model.model, &options)?;
        let cases = |model: &Model| {
            inputs.spare(model, &self.output)?;
            inputs.samples(model)
        };
        let found = with_progress(|progress| calibrate(&file, &options, cases, method, progress))?;
        found.write(&self.output)?;
        say(format_args!(
            "wrote {}: {} layers, from {} samples",
            self.output.display(),
            found.layers.len(),
            found.samples
        ))
    }
}
