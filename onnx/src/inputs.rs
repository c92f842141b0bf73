//! Turns a model's declared inputs into the graph's inputs and symbols.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_core::dim::Symbol;
use anyshape_core::{Dim, Tensor, TensorType, limits};
use anyshape_graph::{Graph, NodeId};
use anyshape_program::run;
use rustc_hash::FxHashMap;

use crate::error::Error;
use crate::onnx_file::{Declared, OnnxFile, UNNAMED, declared};

/// The user's overrides of what a model declares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Replaces the declared shapes of inputs. Each size is a number, a name, or `?`.
    pub shapes: BTreeMap<String, Vec<String>>,
    /// Fixes sizes of inputs, each by its name or a unique prefix. An unknown name has no effect.
    pub fixed_sizes: BTreeMap<String, i64>,
    /// Fixes the values of inputs. They are then not inputs of the graph.
    pub constants: BTreeMap<String, Tensor>,
    /// Names that stand for a different size in each place.
    pub split_dims: BTreeSet<String>,
    /// Whether outputs are fed back as state. A cache must then keep the sizes of what is appended to
    /// it, even while it is empty, so that it can grow in place.
    pub binds_state: bool,
    /// Intermediate values to append to the outputs.
    pub expose: Vec<String>,
}

/// Adds the model's inputs to `graph`. Returns each one's name and node, including the inputs that
/// `options` fix as constants.
pub fn declare<'m>(
    graph: &mut Graph,
    model: &'m OnnxFile,
    options: &'m Options,
) -> Result<Vec<(&'m str, NodeId)>, Error> {
    check(model, options)?;
    let mut symbols: FxHashMap<String, Dim> = FxHashMap::default();
    let mut values = Vec::new();
    for input in model.fed_inputs().filter(|input| !options.constants.contains_key(&input.name)) {
        let Declared { name, dtype, shape } = declared(input);
        let dtype = dtype.ok_or_else(|| Error::Invalid(format!("input `{name}` has no type")))?;
        let sizes = options.shapes.get(&name).or(shape.as_ref());
        let sizes = sizes.ok_or_else(|| Error::NeedsShape { input: name.clone() })?;
        if sizes.len() > limits::RANK {
            let problem = format!("has {} axes, and the limit is {}", sizes.len(), limits::RANK);
            return Err(Error::Invalid(format!("input `{name}` {problem}")));
        }
        let size = |(axis, size): (usize, &String)| match size.parse::<i64>() {
            Ok(value @ 0..) => value.into(),
            number if number.is_ok() || size.is_empty() || size == UNNAMED => {
                graph.symbol(&format!("{name}_{axis}")).into()
            }
            _ if options.split_dims.contains(size) => graph.symbol(size).into(),
            _ => symbols.entry(size.clone()).or_insert_with(|| graph.symbol(size).into()).clone(),
        };
        let shape: Vec<Dim> = sizes.iter().enumerate().map(size).collect();
        if shape.iter().product::<Dim>().is_undefined() {
            return Err(Error::Invalid(format!("input `{name}` has too many elements to count")));
        }
        values.push((input.name.as_str(), graph.input(&name, TensorType::new(dtype, shape))));
    }
    for (name, &value) in &options.fixed_sizes {
        let Some(sym) = Symbol::find(graph.facts().symbols(), name) else { continue };
        let text = format!("{}={value}", graph.names().show(&Dim::from(sym)));
        graph.set_origin(format!("{} {text}", run::DECLARED));
        let fixed = graph.require(Dim::from(sym).equals(value));
        fixed.map_err(|_| Error::Options(format!("the model accepts no {text}")))?;
        graph.set_origin("");
    }
    for (name, value) in &options.constants {
        let mut inputs = model.graph.input.iter().map(declared);
        let is_scalar = inputs.any(|input| input.name == *name && input.shape == Some(vec![]));
        let scalar = value.reshaped(&[]).ok().filter(|_| is_scalar);
        values.push((name.as_str(), graph.constant(scalar.unwrap_or_else(|| value.clone()))));
    }
    Ok(values)
}

fn check(model: &OnnxFile, options: &Options) -> Result<(), Error> {
    let refuse = |problem: String| Err(Error::Options(problem));
    let inputs = model.inputs();
    let unknown = |name: &str| {
        let names: Vec<String> = inputs.iter().map(|input| format!("`{}`", input.name)).collect();
        refuse(format!("the model has no input `{name}`; it has {}", names.join(", ")))
    };
    for (name, given) in &options.shapes {
        match inputs.iter().find(|input| input.name == *name).map(|input| &input.shape) {
            None => return unknown(name),
            Some(Some(shape)) if shape.len() != given.len() => {
                let (rank, given) = (shape.len(), given.join(", "));
                return refuse(format!(
                    "input `{name}` has rank {rank}, so it cannot be [{given}]"
                ));
            }
            Some(_) => {}
        }
    }
    for (name, value) in &options.constants {
        // An input that has an initializer may be given another value.
        let Some(input) = model.graph.input.iter().find(|input| input.name == *name) else {
            return unknown(name);
        };
        let Declared { dtype, shape, .. } = declared(input);
        if let Some(dtype) = dtype.filter(|&dtype| dtype != value.dtype()) {
            return refuse(format!("input `{name}` {}", run::mismatch(value.dtype(), dtype)));
        }
        let fits = |sizes: &[String]| {
            let same =
                |(size, &given): (&String, _)| size.parse().ok().is_none_or(|n: usize| n == given);
            sizes.len() == value.shape().len() && sizes.iter().zip(value.shape()).all(same)
                || sizes.is_empty() && value.shape() == [1]
        };
        if let Some(sizes) = options.shapes.get(name).or(shape.as_ref()).filter(|s| !fits(s)) {
            let (given, sizes) = (value.shape(), sizes.join(", "));
            return refuse(format!("input `{name}` has shape {given:?}, but must be [{sizes}]"));
        }
    }
    let declared = inputs.iter().filter_map(|input| input.shape.as_ref());
    let sizes: Vec<&String> = declared.chain(options.shapes.values()).flatten().collect();
    match options.split_dims.iter().find(|name| !sizes.contains(name)) {
        Some(name) => refuse(format!("no input has a size called `{name}`")),
        None => Ok(()),
    }
}
