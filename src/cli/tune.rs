//! `anyshape tune`: searches for the fastest cache blocking of each kind of kernel.

use std::path::PathBuf;
use std::time::Duration;

use anyshape_compiler::tuning::Choice;
use clap::Args;

use super::args::ModelArgs;
use super::bench::seconds;
use super::inputs::InputArgs;
use super::{say, with_progress};
use crate::analysis::{Tuned, tune};
use crate::document::Document;
use crate::{Model, ModelFile, Result};

#[derive(Args)]
pub struct Tune {
    /// The file to write [default: the model's path, ending in .tuning.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The time budget. Nothing new starts after it
    #[arg(long, visible_alias = "budget", value_name = "S", default_value = "60", value_parser = seconds)]
    seconds: Duration,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

impl Tune {
    pub fn run(self) -> Result<()> {
        let output = self.output.clone().unwrap_or(self.model.model.with_extension("tuning.json"));
        let options = self.model.options()?;
        let file = ModelFile::open(&self.model.model, &options)?;
        let cases = |model: &Model| {
            self.inputs.spare(model, &output)?;
            if self.inputs.are_given() { self.inputs.samples(model) } else { Ok(Vec::new()) }
        };
        let Tuned { tuning, contests: timed } =
            with_progress(|progress| tune(&file, &options, cases, self.seconds, progress))?;
        tuning.write(&output)?;
        for Choice { kernel, min_flops, rows, depth, width, .. } in &tuning.choices {
            let blocks = format!("{rows} rows, depth {depth}, width {width}");
            say(format_args!("{kernel}, from {min_flops} operations: {blocks}"))?;
        }
        let (output, wins) = (output.display(), tuning.choices.len());
        say(format_args!("wrote {output}: in {wins} of {timed} contests the default was beaten"))
    }
}
