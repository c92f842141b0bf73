//! The arguments that say what to run a model on: folders, files, or seeded values of given sizes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyshape_compiler::profiles::{bound_by, find_symbol};
use anyshape_core::dim::{Atom, Env};
use anyshape_core::{Dim, Scalar};
use anyshape_program::run::Signature;
use anyshape_runtime::unstable::ModelExt;
use clap::Args;

use super::args::{Sizes, pair, sizes};
use super::{files, usage};
use crate::replace::{self, Input};
use crate::{AnyValue, Model, Port, Result, Tensor};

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
    /// The folder or the sizes that the inputs came from. Empty if this is the only call that there
    /// could be.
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
            folders.extend(
                files::read_samples(folder, model.inputs())?.into_iter().map(|(path, _)| path),
            );
        }
        Self { folders, ..self.clone() }.cases(model)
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
    pub fn count(&self) -> usize {
        (self.folders.len() + self.at.len()).max(1)
    }

    /// Whether any input arguments were given.
    pub fn are_given(&self) -> bool {
        self.folders.len() + self.files.len() + self.at.len() > 0
    }

    pub fn cases(&self, model: &Model) -> Result<Vec<Case>> {
        let (interface, mut given) = (&model.internals().interface, Vec::new());
        for (name, file) in &self.files {
            let value = files::read_named(file.as_ref(), name, model.inputs())?;
            given.extend(interface.encode(name, value)?);
        }
        let mut cases = Vec::new();
        for folder in &self.folders {
            let mut inputs = Vec::new();
            for (name, value) in with_names(files::read_call(folder, model.inputs())?, model) {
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

/// Gives each unnamed tensor the name of the input at its position. If another tensor has that name,
/// it gets that of the next input that has no tensor.
fn with_names(sample: files::Sample, model: &Model) -> Vec<(String, Result<AnyValue>)> {
    let mut taken: BTreeSet<String> = sample.iter().filter_map(|(name, _)| name.clone()).collect();
    let named = sample.into_iter().enumerate().map(|(position, (name, tensor))| {
        let mut ports = model.inputs().iter().skip(position).map(|port| port.name().to_owned());
        let name = name.or_else(|| ports.find(|name| taken.insert(name.clone())));
        (name.unwrap_or_else(|| format!("input_{position}")), tensor)
    });
    named.collect()
}

/// The tensors that encode `composites`, which get no seeded values. Fails if one is needed and not `given`.
fn unseeded(composites: &[Port], given: &[(String, Tensor)]) -> Result<BTreeSet<String>> {
    let mut unseeded = BTreeSet::new();
    for port in composites {
        // An optional that is not given stays empty.
        if port.kind() == port.kind().held() && given.iter().all(|(name, _)| name != port.name()) {
            return Err(usage(format!(
                "give a file for `{}`, which is {}",
                port.name(),
                port.kind()
            )));
        }
        unseeded.extend(port.kind().tensor_names(port.name()));
    }
    Ok(unseeded)
}

/// `given`, and seeded values for every other input: floats from -1 to 1, or integers that are 0 or
/// 1, which are valid both as a mask and as an index. State inputs are seeded too if `at` gives
/// them a size of their own.
pub fn seeded(
    model: &Model,
    at: &Sizes,
    given: &[(String, Tensor)],
) -> Result<Vec<(String, Tensor)>> {
    let artifact = model.artifact()?;
    let Signature { inputs, symbols } = &artifact.image.targets[0].procedure.signature;
    let bindings = artifact.interface.bindings.as_deref();
    // The program of a model with state has more inputs, and more sizes, than the user knows of.
    let inputs = bindings.map_or(inputs, |bindings| &bindings.signature.inputs);
    let port = |name: &str| inputs.iter().find(|own| own.name == name);
    let known = bound_by(inputs, symbols);
    let mut named: BTreeMap<usize, i64> = BTreeMap::new();
    for (name, value) in &at.values {
        if named.insert(find_symbol(known, name)?.get(), *value as i64).is_some() {
            return Err(usage(format!("`{}` gives one size twice", at.text)));
        }
    }
    let asked = named.clone();
    for (port, tensor) in given.iter().filter_map(|(name, it)| Some((port(name)?, it))) {
        for (size, &value) in port.ty.shape.iter().zip(tensor.shape()) {
            let Some(sym) = size.as_sym().map(|sym| sym.get()) else { continue };
            if asked.get(&sym).is_some_and(|&asked| asked != value as i64) {
                let (input, size) = (&port.name, &symbols[sym].name);
                return Err(usage(format!(
                    "`{input}` has {size}={value}, against --at {}",
                    at.text
                )));
            }
            named.insert(sym, value as i64);
        }
    }

    let unseeded = unseeded(&artifact.interface.composite_inputs, given)?;
    let free = artifact.interface.inputs.iter().zip(&artifact.interface.shapes);
    let free = free.filter(|(port, _)| !unseeded.contains(port.name()));
    let mut needed: Vec<_> =
        free.filter_map(|(it, shape)| Some((port(it.name())?, shape))).collect();
    let is_own = |size: &Dim| {
        size.as_sym().is_some_and(|sym| named.contains_key(&sym.get()))
            && needed.iter().all(|(port, _)| !port.ty.shape.contains(size))
    };
    let state = bindings.iter().flat_map(|bindings| {
        bindings.all.iter().map(|it| (&inputs[it.input], &bindings.types[it.input].shape))
    });
    let state: Vec<_> = state.filter(|(port, _)| port.ty.shape.iter().any(is_own)).collect();
    needed.extend(state);
    needed.retain(|(port, _)| given.iter().all(|(name, _)| *name != port.name));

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
