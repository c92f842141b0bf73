//! `anyshape calibrate`: measures activation ranges on samples, for int8.

mod histogram;
mod observe;

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::args::{ModelArgs, share};
use super::inputs::InputArgs;
use super::{say, usage, with_progress};
use crate::Result;
use crate::document::Document;
use histogram::Method;
use observe::calibrate;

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
        let method = match (self.method, self.percentile) {
            (MethodName::MinMax, None) => Method::MinMax,
            (MethodName::Entropy, None) => Method::Entropy,
            (MethodName::Percentile, None) => Method::Percentile(99.999),
            (MethodName::Percentile, Some(kept @ 50.0..=100.0)) => Method::Percentile(kept),
            (MethodName::Percentile, _) => return Err(usage("--percentile is from 50 to 100")),
            _ => return Err(usage("--percentile needs --method percentile")),
        };
        let inputs = InputArgs::of(self.inputs);
        let (samples, options) = self.model.samples(|model| {
            inputs.spare(model, &self.output)?;
            inputs.samples(model)
        })?;
        let options = options.in_full_precision().without_state();
        samples.require_numbers()?;
        let found = with_progress(|progress| calibrate(&samples, method, &options, progress))?;
        found.write(&self.output)?;
        say(format_args!(
            "wrote {}: {} layers, from {} samples",
            self.output.display(),
            found.layers.len(),
            found.samples
        ))
    }
}
