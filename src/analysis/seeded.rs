//! Makes the inputs of a call from their sizes alone.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_compiler::profiles::{bound_by, find_symbol};
use anyshape_core::dim::{Atom, Env};
use anyshape_core::{Dim, Scalar};
use anyshape_program::run::Signature;
use anyshape_runtime::unstable::ModelExt;

use super::usage;
use crate::{DType, Model, Port, Result, Tensor};

/// The sizes of one call.
#[derive(Clone, Default)]
pub struct At {
    /// As they were typed.
    pub text: String,
    /// The name of a size with its one value, or the name of an input with its whole shape.
    pub values: Vec<(String, Vec<usize>)>,
}

/// Floats from -1 to 1, or integers that are 0 or 1, which are valid both as a mask and as an index.
fn random_tensor(random: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let element = |_| {
        if dtype.is_float() { Scalar::from(2.0 * random.f32() - 1.0) } else { random.bool().into() }
    };
    Ok(Tensor::from_fn(dtype, shape, element)?)
}

/// `given`, and seeded values for every other input. State inputs are seeded too if `at` gives them a
/// shape, or a size of their own.
pub fn seeded(model: &Model, at: &At, given: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
    let parts = model.internals();
    let state = parts.interface.bindings.iter().flat_map(|it| &it.signature.inputs);
    let types = parts.interface.inputs.iter().map(|port| (port.name(), port.dtype()));
    let types: BTreeMap<&str, Option<DType>> =
        types.chain(state.map(|port| (&*port.name, Some(port.ty.dtype)))).collect();
    let symbols = parts.program.iter().flat_map(|it| &it.procedure().signature.symbols);
    let (mut random, mut inputs, mut sizes) =
        (fastrand::Rng::with_seed(0), given.to_vec(), Vec::new());
    for (name, values) in &at.values {
        // Where a size and an input share a name, one value is the size.
        let is_size = symbols.clone().any(|symbol| *symbol.name == **name);
        match (types.get(&**name), &values[..]) {
            (input, &[size]) if input.is_none() || is_size => sizes.push((name, size)),
            (None, _) => {
                return Err(usage(format!("`{name}` is given a shape, but is not an input")));
            }
            _ if inputs.iter().any(|(own, _)| own == name) => {
                return Err(usage(format!("`{name}` is given twice")));
            }
            (Some(dtype), shape) => {
                let dtype = dtype.ok_or_else(|| usage(format!("`{name}` has no declared type")))?;
                inputs.push((name.clone(), random_tensor(&mut random, dtype, shape)?));
            }
        }
    }
    // Whole shapes are enough even for a model that is compiled only in its first call.
    let is_given = |port: &Port| inputs.iter().any(|(name, _)| name == port.name());
    if sizes.is_empty() && parts.program.is_none() && parts.interface.inputs.iter().all(is_given) {
        return Ok(inputs);
    }
    completed(model, (&at.text, &sizes), &inputs, &mut random)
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

/// `given`, with the inputs whose shapes follow from theirs and from `sizes`, which were typed as `text`.
fn completed(
    model: &Model,
    (text, sizes): (&str, &[(&String, usize)]),
    given: &[(String, Tensor)],
    random: &mut fastrand::Rng,
) -> Result<Vec<(String, Tensor)>> {
    let artifact = model.first_artifact()?;
    let Signature { inputs, symbols } = &artifact.image.targets[0].procedure.signature;
    let bindings = artifact.interface.bindings.as_deref();
    // The program of a model with state has more inputs, and more sizes, than the user knows of.
    let inputs = bindings.map_or(inputs, |bindings| &bindings.signature.inputs);
    let port = |name: &str| inputs.iter().find(|own| own.name == name);
    let known = bound_by(inputs, symbols);
    let mut named: BTreeMap<usize, i64> = BTreeMap::new();
    for (name, value) in sizes {
        if named.insert(find_symbol(known, name)?.get(), *value as i64).is_some() {
            return Err(usage(format!("`{}` gives one size twice", text)));
        }
    }
    let asked = named.clone();
    for (port, tensor) in given.iter().filter_map(|(name, it)| Some((port(name)?, it))) {
        for (size, &value) in port.ty.shape.iter().zip(tensor.shape()) {
            let Some(sym) = size.as_sym().map(|sym| sym.get()) else { continue };
            if asked.get(&sym).is_some_and(|&asked| asked != value as i64) {
                let (input, size) = (&port.name, &symbols[sym].name);
                return Err(usage(format!("`{input}` has {size}={value}, against --at {}", text)));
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
    let mut inputs = given.to_vec();
    for (port, inferred) in needed {
        // A size that was asked for stands even if the model fixes it, so that the run says why not.
        let asked = |declared: &Dim| named.get(&declared.as_sym()?.get()).copied();
        let size = |(declared, inferred): (&Dim, &Dim)| {
            asked(declared).or(inferred.eval(Env::new(&syms)))?.try_into().ok()
        };
        let shape: Option<Vec<usize>> = port.ty.shape.iter().zip(inferred).map(size).collect();
        let shape = shape
            .ok_or_else(|| usage(format!("`{}` gives `{}` an impossible size", text, port.name)))?;
        inputs.push((port.name.clone(), random_tensor(random, port.ty.dtype, &shape)?));
    }
    Ok(inputs)
}
