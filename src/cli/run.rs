//! `anyshape run`: runs a model, and prints or saves its outputs.

use std::path::PathBuf;
use std::time::Instant;

use anyshape_runtime::unstable::ModelExt;
use clap::Args;

use super::args::ModelArgs;
use super::files::{OutputFolders, Role};
use super::inputs::InputArgs;
use super::{say, usage, with_progress};
use crate::analysis::samples::{Call, within};
use crate::analysis::{Summary, find_nan};
use crate::{Error, ErrorKind, ModelFile, Result};

#[derive(Args)]
pub struct Run {
    /// Save a call's outputs in this folder, as output_0.pb and so on. Give one for each call, or
    /// for a folder of calls one, which gets a folder for each
    #[arg(long, value_name = "DIR")]
    outputs: Vec<PathBuf>,
    /// Name the first node that makes NaN or an infinity, and fail if there is one
    #[arg(long)]
    find_nan: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

impl Run {
    /// The folder for each call's outputs. It is empty if they are to be printed.
    fn folders(&self) -> Result<Vec<PathBuf>> {
        let (calls, paths) = (self.inputs.count()?, self.inputs.paths()?);
        match &self.outputs[..] {
            [parent] if self.inputs.is_folder_of_calls()? => {
                let name = |path: &PathBuf| {
                    if path.is_dir() { path.file_name() } else { path.file_stem() }
                        .map(|it| parent.join(it))
                };
                Ok(paths.iter().filter_map(name).collect())
            }
            all if all.is_empty() || all.len() == calls => Ok(all.to_vec()),
            all => Err(usage(format!(
                "give one --outputs for each call: there are {} for {calls}",
                all.len()
            ))),
        }
    }

    pub fn run(self) -> Result<()> {
        let (folders, options, start) = (self.folders()?, self.model.options()?, Instant::now());
        let file = ModelFile::open(&self.model.model, &options)?;
        let model = file.load(&options)?;
        let (took, kernels) = (start.elapsed(), model.stats().kernels_compiled);
        // The file is a second copy of the weights.
        let file = self.find_nan.then_some(file);
        let cases = self.inputs.cases(&model)?;
        let read = [model.read.clone(), self.inputs.files()].concat();
        let mut saved = OutputFolders::new(&folders, read, Role::Output)?;
        if folders.is_empty() {
            match model.stats().compiles {
                0 => say(format_args!("loaded in {took:.0?}"))?,
                _ => say(format_args!("compiled {kernels} kernels in {took:.0?}"))?,
            }
        }
        for (number, case) in cases.iter().enumerate() {
            let label = if cases.len() > 1 { &case.label } else { "" };
            let mut call = Call::new(&model, case.inputs.clone())?;
            let start = Instant::now();
            let outputs = call.run().map_err(|error| within(label, error))?;
            let outputs = Vec::from_iter(model.internals().interface.decode(outputs)?);
            let took = start.elapsed();
            if let Some(folder) = folders.get(number) {
                saved.write(folder, &outputs, model.outputs())?;
            } else {
                say(format!("ran {} in {took:.1?}", case.label).replace("  ", " "))?;
                for (name, value) in &outputs {
                    say(format_args!("  {name}: {value}"))?;
                    let summary = Summary::of(value);
                    if summary.count + summary.nans > 0 {
                        say(format_args!("    {summary}"))?;
                    }
                }
            }
            let Some(file) = &file else { continue };
            match with_progress(|progress| find_nan((file, &model), &options, case, progress))? {
                Some(found) => return Err(within(label, Error::new(ErrorKind::Inputs, found))),
                None => say("no node makes NaN or an infinity")?,
            }
        }
        Ok(())
    }
}
