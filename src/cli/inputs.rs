//! The arguments that say what to run a model on: folders, files, or seeded values of given sizes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyshape_ir::dim::{Atom, Env};
use anyshape_ir::graph::Graph;
use anyshape_ir::{Dim, Scalar};
use clap::Args;

use super::args::{ModelArgs, pair};
use super::{files, usage};
use crate::{Model, Result, Tensor};

#[derive(Args)]
#[command(next_help_heading = "Inputs")]
pub struct InputArgs {
    /// One call, on the files input_0.pb, input_1.pb... in this folder. Repeatable
    #[arg(long = "inputs", value_name = "DIR", conflicts_with = "at")]
    folders: Vec<PathBuf>,
    /// An input of every call, from a .npy or .pb file. Repeatable
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = pair)]
    files: Vec<(String, String)>,
    /// One call, on seeded inputs of these sizes, as in batch=1,seq=7. Repeatable
    #[arg(long, value_name = "SIZES")]
    at: Vec<String>,
}

/// The inputs of one call.
pub struct Case {
    /// The folder or the sizes that it came from. Empty if it is the only call there could be.
    pub label: String,
    pub inputs: Vec<(String, Tensor)>,
}

impl InputArgs {
    /// How many calls are asked for.
    pub fn count(&self) -> usize {
        (self.folders.len() + self.at.len()).max(1)
    }

    /// Whether any were given.
    pub fn are_given(&self) -> bool {
        self.folders.len() + self.files.len() + self.at.len() > 0
    }

    pub fn cases(&self, args: &ModelArgs, model: &Model) -> Result<Vec<Case>> {
        let read = |(name, file): &(String, String)| {
            Ok((name.clone(), files::read_tensor(file.as_ref())?.1))
        };
        let given: Vec<(String, Tensor)> = self.files.iter().map(read).collect::<Result<_>>()?;
        let mut cases = Vec::new();
        for folder in &self.folders {
            let mut inputs = Vec::new();
            for (position, (name, tensor)) in files::read_folder(folder)?.into_iter().enumerate() {
                let port = model.inputs().get(position).map(|port| port.name().to_owned());
                inputs.push((name.or(port).unwrap_or_else(|| format!("input_{position}")), tensor));
            }
            inputs.retain(|(name, _)| given.iter().all(|(other, _)| other != name));
            cases.push(Case {
                label: folder.display().to_string(),
                inputs: [inputs, given.clone()].concat(),
            });
        }
        let unsized_call = [String::new()];
        let sizes = if cases.is_empty() && self.at.is_empty() && given.is_empty() {
            &unsized_call[..]
        } else {
            &self.at
        };
        if !sizes.is_empty() {
            let graph = args.import()?;
            for at in sizes {
                cases.push(Case { label: at.clone(), inputs: seeded(&graph, at, &given)? });
            }
        }
        cases.extend(cases.is_empty().then(|| Case { label: String::new(), inputs: given }));
        Ok(cases)
    }
}

/// `given`, and for every other input, floats from -1 to 1 or integers that are 0 or 1, which are
/// valid both as a mask and as an index.
fn seeded(graph: &Graph, at: &str, given: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
    let symbols = graph.facts().symbols();
    let mut named: BTreeMap<usize, i64> = BTreeMap::new();
    let mut needed = Vec::new();
    for (port, id) in graph.inputs() {
        let tensor = given.iter().find(|(name, _)| *name == port.name).map(|(_, tensor)| tensor);
        for (size, &value) in port.ty.shape.iter().zip(tensor.map_or(&[][..], Tensor::shape)) {
            named.extend(size.as_sym().map(|sym| (sym.get(), value as i64)));
        }
        needed.extend(tensor.is_none().then(|| (port, graph.shape(*id))));
    }
    let declared = graph.inputs().iter().flat_map(|(port, _)| &port.ty.shape);
    let known = &symbols[..declared.map(Dim::syms_needed).max().unwrap_or(0)];
    for size in at.split_terminator(',') {
        let (name, value) =
            pair(size.trim()).map_err(|_| usage(format!("--at takes NAME=SIZE, not `{size}`")))?;
        let value = value
            .parse()
            .ok()
            .filter(|value| *value >= 0)
            .ok_or_else(|| usage(format!("`{size}` is not a size")))?;
        named.insert(find_symbol(known, &name)?, value);
    }

    let mut missing = Vec::new();
    for size in needed.iter().flat_map(|(_, shape)| shape) {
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
        let shape: Option<Vec<usize>> = port.ty.shape.iter().zip(&inferred).map(size).collect();
        let shape = shape
            .ok_or_else(|| usage(format!("`{at}` gives `{}` an impossible size", port.name)))?;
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

/// The symbol called `name`, or else the only one that starts with it.
fn find_symbol(symbols: &[anyshape_ir::dim::Symbol], name: &str) -> Result<usize> {
    let starting: Vec<usize> =
        (0..symbols.len()).filter(|&n| symbols[n].name.starts_with(name)).collect();
    let exact = starting.iter().find(|&&n| *symbols[n].name == *name);
    exact
        .or(starting.first().filter(|_| starting.len() == 1 && !name.is_empty()))
        .copied()
        .ok_or_else(|| {
            let names: Vec<String> =
                symbols.iter().map(|symbol| format!("`{}`", symbol.name)).collect();
            let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            usage(format!("`{name}` is not one of the model's sizes; it has {names}"))
        })
}
