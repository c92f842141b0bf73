//! `anyshape compile`: compiles a model to an artifact.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::args::{ModelArgs, share};
use super::inputs::InputArgs;
use super::{accuracy, in_bytes, say, with_progress};
use crate::{Result, compile};

#[derive(Args)]
pub struct Compile {
    /// The artifact to write [default: the model's path, ending in .anyshape]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// With a lower precision, keep enough layers in f32 for the error on --inputs to be at most this
    #[arg(long, value_name = "E", value_parser = share, requires = "inputs", help_heading = "Precision")]
    max_error: Option<f64>,
    /// For --max-error: a folder with one sample, or with a folder for each of many. Repeatable
    #[arg(long, value_name = "DIR", requires = "max_error", help_heading = "Precision")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

impl Compile {
    pub fn run(self) -> Result<()> {
        let (model, mut options) = (&self.model.model, self.model.options()?);
        if self.max_error.is_some() {
            let inputs = InputArgs::of(self.inputs);
            options.read.extend(inputs.files());
            let (samples, mut of_trials) =
                self.model.samples(|model: &crate::Model| inputs.samples(model))?;
            // Any CPU level that runs here rounds the operands in the same way.
            of_trials.cpus.retain(|cpu| cpu.runs_here());
            // The artifact may be going to standard output.
            let tell = |line| writeln!(std::io::stderr(), "{line}").or(Ok(()));
            accuracy::report(&samples, &of_trials, self.max_error, tell)?
                .adopt(&mut options.settings.precision);
        }
        let output = self.output.unwrap_or_else(|| model.with_extension("anyshape"));
        let artifact =
            with_progress(|progress| compile::to_file(model, &output, &options, &progress))?;
        let cpus: Vec<&str> =
            artifact.image.targets.iter().map(|machine| &*machine.target).collect();
        // A summary must not follow an artifact that went to standard output.
        let Some(file) = output.metadata().ok().filter(|about| about.is_file()) else {
            return Ok(());
        };
        say(format_args!(
            "wrote {}: {}, for {}",
            output.display(),
            in_bytes(file.len()),
            cpus.join(", ")
        ))
    }
}
