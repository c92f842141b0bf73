//! `anyshape run`: runs a model, and prints or saves its outputs.

use std::path::PathBuf;
use std::time::Instant;

use anyshape_runtime::unstable::ModelExt;
use clap::Args;

use super::args::ModelArgs;
use super::inputs::InputArgs;
use super::{files, say, usage};
use crate::Result;
use crate::cli::samples::Call;

#[derive(Args)]
pub struct Run {
    /// Save a call's outputs in this folder, as output_0.pb and so on. Give one for each call
    #[arg(long, value_name = "DIR")]
    outputs: Vec<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let (folders, calls) = (self.outputs.len(), self.inputs.count());
        if folders != 0 && folders != calls {
            return Err(usage(format!(
                "give one --outputs for each call: there are {folders} for {calls}"
            )));
        }
        let start = Instant::now();
        let model = self.model.load()?;
        let (took, kernels) = (start.elapsed(), model.stats().kernels_compiled);
        let cases = self.inputs.cases(&model)?;
        let read = [model.read.clone(), self.inputs.files()].concat();
        let mut saved = files::OutputFolders::new(&self.outputs, read)?;
        if folders == 0 {
            match model.stats().compiles {
                0 => say(format_args!("loaded in {took:.0?}"))?,
                _ => say(format_args!("compiled {kernels} kernels in {took:.0?}"))?,
            }
        }
        for (number, case) in cases.into_iter().enumerate() {
            let mut call = Call::new(&model, case.inputs)?;
            let start = Instant::now();
            let outputs = model.internals().interface.decode(call.run()?)?;
            let took = start.elapsed();
            if let Some(folder) = self.outputs.get(number) {
                saved.write(folder, &outputs, model.outputs())?;
                continue;
            }
            say(format!("ran {} in {took:.1?}", case.label).replace("  ", " "))?;
            outputs
                .iter()
                .try_for_each(|(name, tensor)| say(format_args!("  {name}: {tensor}")))?;
        }
        Ok(())
    }
}
