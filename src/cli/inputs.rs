//! The arguments that say what to run a model on: folders, files, or seeded values of given sizes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape_ir::dim::{Atom, Env};
use anyshape_ir::run::Signature;
use anyshape_ir::{Dim, Scalar};
use clap::Args;

use super::args::{Sizes, pair, sizes};
use super::{files, usage};
use crate::profiles::{bound_by, find_symbol};
use crate::{Model, Result, Tensor};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Inputs")]
pub struct InputArgs {
    /// One call, on a .npz or .safetensors file, or on the files input_0.pb, input_1.pb... in a
    /// folder. Repeatable
    #[arg(long = "inputs", value_name = "PATH", conflicts_with = "at")]
    folders: Vec<PathBuf>,
    /// An input of every call, from a .npy, .npz, .safetensors or .pb file. Repeatable
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = pair)]
    files: Vec<(String, String)>,
    /// One call, on seeded inputs of these sizes, as in batch=1,seq=7. Repeatable
    #[arg(long, value_name = "SIZES", value_parser = sizes)]
    at: Vec<Sizes>,
}

/// The inputs of one call.
pub struct Case {
    /// The folder or the sizes that it came from. Empty if it is the only call there could be.
    pub label: String,
    pub inputs: Vec<(String, Tensor)>,
}

impl InputArgs {
    pub fn of(folders: Vec<PathBuf>) -> Self {
        Self { folders, ..Self::default() }
    }

    /// As [`InputArgs::cases`], but a folder may also hold a folder for each of many calls.
    pub fn samples(&self, model: &Model) -> Result<Vec<Case>> {
        let mut folders = Vec::new();
        for folder in &self.folders {
            folders.extend(files::read_samples(folder)?.into_iter().map(|(path, _)| path));
        }
        Self { folders, ..self.clone() }.cases(model)
    }

    /// How many calls are asked for.
    pub fn count(&self) -> usize {
        (self.folders.len() + self.at.len()).max(1)
    }

    /// Whether any were given.
    pub fn are_given(&self) -> bool {
        self.folders.len() + self.files.len() + self.at.len() > 0
    }

    pub fn cases(&self, model: &Model) -> Result<Vec<Case>> {
        let read = |(name, file): &(String, String)| {
            Ok((name.clone(), files::read_named(file.as_ref(), name)?))
        };
        let given: Vec<(String, Tensor)> = self.files.iter().map(read).collect::<Result<_>>()?;
        let mut cases = Vec::new();
        for folder in &self.folders {
            let mut inputs = Vec::new();
            for (position, (name, tensor)) in files::read_call(folder)?.into_iter().enumerate() {
                let port = model.inputs().get(position).map(|port| port.name().to_owned());
                inputs.push((name.or(port).unwrap_or_else(|| format!("input_{position}")), tensor));
            }
            inputs.retain(|(name, _)| given.iter().all(|(other, _)| other != name));
            cases.push(Case {
                label: folder.display().to_string(),
                inputs: [inputs, given.clone()].concat(),
            });
        }
        let unsized_call = [Sizes::default()];
        let sizes = if cases.is_empty() && self.at.is_empty() && given.is_empty() {
            &unsized_call[..]
        } else {
            &self.at
        };
        for at in sizes {
            cases.push(Case { label: at.text.clone(), inputs: seeded(model, at, &given)? });
        }
        cases.extend(cases.is_empty().then(|| Case { label: String::new(), inputs: given }));
        Ok(cases)
    }
}

/// `given`, and for every other input, floats from -1 to 1 or integers that are 0 or 1, which are
/// valid both as a mask and as an index.
pub fn seeded(
    model: &Model,
    at: &Sizes,
    given: &[(String, Tensor)],
) -> Result<Vec<(String, Tensor)>> {
    let artifact = model.artifact()?;
    let Signature { inputs, symbols } = &artifact.image.machines[0].procedure.signature;
    let mut named: BTreeMap<usize, i64> = BTreeMap::new();
    let mut needed = Vec::new();
    for (port, shape) in model.inputs().iter().zip(&artifact.interface.shapes) {
        let Some(port) = inputs.iter().find(|own| own.name == port.name()) else { continue };
        let tensor = given.iter().find(|(name, _)| *name == port.name).map(|(_, tensor)| tensor);
        for (size, &value) in port.ty.shape.iter().zip(tensor.map_or(&[][..], Tensor::shape)) {
            named.extend(size.as_sym().map(|sym| (sym.get(), value as i64)));
        }
        needed.extend(tensor.is_none().then_some((port, shape)));
    }
    let known = bound_by(inputs, symbols);
    for (name, value) in &at.values {
        named.insert(find_symbol(known, name)?.get(), *value as i64);
    }

    let mut missing = Vec::new();
    for size in needed.iter().flat_map(|(_, shape)| *shape) {
        size.visit(&mut |atom| match atom {
            Atom::Sym(sym) if !named.contains_key(&sym.get()) && !missing.contains(sym) => {
                missing.push(*sym)
            }
            _ => {}
        });
    }
    if !missing.is_empty() {
        let sizes: Vec<String> =
            missing.iter().map(|sym| format!("{}=N", symbols[sym.get()].name)).collect();
        return Err(usage(format!(
            "give input files, or their sizes with --at {}",
            sizes.join(",")
        )));
    }

    let syms: Vec<i64> =
        (0..known.len()).map(|sym| named.get(&sym).copied().unwrap_or(0)).collect();
    let (mut random, mut inputs) = (fastrand::Rng::with_seed(0), given.to_vec());
    for (port, inferred) in needed {
        // A size that was asked for stands even if the model fixes it, so that the run says why not.
        let asked = |declared: &Dim| named.get(&declared.as_sym()?.get()).copied();
        let size = |(declared, inferred): (&Dim, &Dim)| {
            asked(declared).or(inferred.eval(Env::new(&syms)))?.try_into().ok()
        };
        let shape: Option<Vec<usize>> = port.ty.shape.iter().zip(inferred).map(size).collect();
        let shape = shape.ok_or_else(|| {
            usage(format!("`{}` gives `{}` an impossible size", at.text, port.name))
        })?;
        let element = |_| {
            if port.ty.dtype.is_float() {
                Scalar::from(2.0 * random.f32() - 1.0)
            } else {
                random.bool().into()
            }
        };
        inputs.push((port.name.clone(), Tensor::from_fn(port.ty.dtype, &shape, element)?));
    }
    Ok(inputs)
}
