//! The arguments that say what to run a model on: folders, files, or seeded values of given sizes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyshape_runtime::unstable::ModelExt;
use clap::Args;

use super::args::{pair, size};
use super::files::{self, Role};
use crate::analysis::Case;
use crate::analysis::seeded::{At, seeded};
use crate::replace::{self, Input};
use crate::{AnyValue, Model, Port, Result};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Inputs")]
pub struct InputArgs {
    /// One call, on a .npz or .safetensors file, or on the files input_0.pb, input_1.pb... in a
    /// folder. Or many calls, in a folder of such files or folders. Repeatable
    #[arg(long = "inputs", value_name = "PATH", conflicts_with = "at")]
    folders: Vec<PathBuf>,
    /// An input of every call, from a .npy, .npz, .safetensors or .pb file. Repeatable
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = pair)]
    files: Vec<(String, String)>,
    /// One call, on seeded inputs of these sizes, as in batch=1,seq=7, or of these shapes, as in
    /// x=1,3,640,640. Repeatable
    #[arg(long, value_name = "SIZES", value_parser = at)]
    at: Vec<At>,
}

/// A number with no name before it is the next size of a shape.
fn at(text: &str) -> Result<At, String> {
    let mut values: Vec<(String, Vec<usize>)> = Vec::new();
    for part in text.split_terminator(',') {
        match (part.rsplit_once('='), values.last_mut()) {
            (Some((name, value)), _) => values.push((name.trim().to_owned(), vec![size(value)?])),
            (None, Some((_, shape))) => shape.push(size(part)?),
            (None, None) => return Err("expected NAME=SIZE,... or INPUT=SIZE,SIZE,...".into()),
        }
    }
    Ok(At { text: text.to_owned(), values })
}

impl InputArgs {
    pub fn of(folders: Vec<PathBuf>) -> Self {
        Self { folders, ..Self::default() }
    }

    /// The file or the folder of each call that is read from one.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let each = self.folders.iter().map(|path| files::calls_at(path, Role::Input));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Whether the calls are those within one folder.
    pub fn is_folder_of_calls(&self) -> Result<bool> {
        Ok(self.folders.len() == 1 && self.paths()? != self.folders)
    }

    /// Whether some input is given apart from the calls' own files.
    pub fn has_single_files(&self) -> bool {
        !self.files.is_empty()
    }

    /// As [`InputArgs::cases`], but a path with no inputs is an error.
    pub fn samples(&self, model: &Model) -> Result<Vec<Case>> {
        self.folders.iter().try_for_each(|path| files::require_samples(path))?;
        self.cases(model)
    }

    /// The files that the inputs are read from.
    pub fn files(&self) -> Vec<Input> {
        let single = self.files.iter().map(|(_, file)| (file.into(), "an input"));
        self.folders.iter().flat_map(|folder| files::sample_files(folder)).chain(single).collect()
    }

    /// Fails if `output` is protected, or is a file that `model` or these inputs are read from.
    pub fn spare(&self, model: &Model, output: &Path) -> Result<()> {
        replace::spare(&[model.read.clone(), self.files()].concat(), output)?;
        replace::require_writable(output)
    }

    /// How many calls are asked for.
    pub fn count(&self) -> Result<usize> {
        Ok((self.paths()?.len() + self.at.len()).max(1))
    }

    /// Whether any input arguments were given.
    pub fn are_given(&self) -> bool {
        self.folders.len() + self.files.len() + self.at.len() > 0
    }

    /// The calls that the arguments give.
    pub fn cases(&self, model: &Model) -> Result<Vec<Case>> {
        let (interface, mut given) = (&model.internals().interface, Vec::new());
        for (name, file) in &self.files {
            let value = files::read_named(file.as_ref(), name, model.inputs())?;
            given.extend(interface.encode(name, value)?);
        }
        let mut cases = Vec::new();
        for folder in &self.paths()? {
            let mut inputs = Vec::new();
            for (name, value) in read_call(folder, model.inputs(), Role::Input)? {
                let mut ports = model.inputs().iter().chain(model.inputs_with_defaults());
                let is_input = ports.any(|port| port.name() == name);
                match value {
                    _ if self.files.iter().any(|(other, _)| *other == name) => {}
                    Err(error) if !is_input => tracing::warn!("`{name}` is left out: {error}"),
                    Ok(AnyValue::Strings(_)) if !is_input => {
                        tracing::warn!("`{name}` is left out: it holds strings, and is no input");
                    }
                    value => inputs.extend(interface.encode(&name, value?)?),
                }
            }
            cases.push(Case {
                label: folder.display().to_string(),
                inputs: [inputs, given.clone()].concat(),
                expected: None,
            });
        }
        let unsized_call = [At::default()];
        let sizes = if cases.is_empty() && self.at.is_empty() && given.is_empty() {
            &unsized_call[..]
        } else {
            &self.at
        };
        for at in sizes {
            cases.push(Case {
                label: at.text.clone(),
                inputs: seeded(model, at, &given)?,
                expected: None,
            });
        }
        cases.extend(cases.is_empty().then(|| Case { inputs: given, ..Case::default() }));
        Ok(cases)
    }
}

/// The inputs or the outputs of the call at `path`. An unnamed one gets the name of the port at its
/// position. If another has that name, it gets that of the next port that has no value.
pub fn read_call(
    path: &Path,
    ports: &[Port],
    role: Role,
) -> Result<Vec<(String, Result<AnyValue>)>> {
    let sample = files::read_call(path, ports, role)?;
    let mut taken: BTreeSet<String> = sample.iter().filter_map(|(name, _)| name.clone()).collect();
    let named = sample.into_iter().enumerate().map(|(position, (name, tensor))| {
        let mut ports = ports.iter().skip(position).map(|port| port.name().to_owned());
        let name = name.or_else(|| ports.find(|name| taken.insert(name.clone())));
        (name.unwrap_or_else(|| format!("{role}_{position}")), tensor)
    });
    Ok(named.collect())
}
