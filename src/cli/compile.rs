//! `anyshape compile`.

use std::path::PathBuf;

use clap::Args;

use super::args::ModelArgs;
use super::{in_bytes, say, with_progress};
use crate::{Result, compile};

#[derive(Args)]
pub struct Compile {
    /// The artifact to write [default: the model's path, ending in .anyshape]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

impl Compile {
    pub fn run(self) -> Result<()> {
        let (model, options) = (&self.model.model, self.model.options()?);
        let output = self.output.unwrap_or_else(|| model.with_extension("anyshape"));
        let artifact =
            with_progress(|progress| compile::to_file(model, &output, &options, progress))?;
        let cpus: Vec<&str> =
            artifact.image.machines.iter().map(|machine| &*machine.target).collect();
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
