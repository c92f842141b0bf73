//! Turns a model's declared inputs into the graph's inputs and symbols.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_core::dim::Symbol;
use anyshape_core::{Dim, Tensor, TensorType, limits};
use anyshape_graph::{Graph, NodeId};
use anyshape_program::run;
use rustc_hash::FxHashMap;

use crate::error::Error;
use crate::onnx_file::OnnxFile;
use crate::order;
use crate::ports::{Declared, UNNAMED};
use crate::value::Value;

/// The user's overrides of what a model declares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Replaces the declared shapes of inputs. Each size is a number, a name, or `?`.
    pub shapes: BTreeMap<String, Vec<String>>,
    /// Fixes sizes of inputs, each by its name or a unique prefix. An unknown name has no effect.
    pub fixed_sizes: BTreeMap<String, i64>,
    /// Fixes the values of inputs. They are then not inputs of the graph.
    pub constants: BTreeMap<String, Tensor>,
    /// Inputs whose initializers are ignored. They come after the other inputs, in this order.
    pub fed: Vec<String>,
    /// Names that stand for a different size in each place.
    pub split_dims: BTreeSet<String>,
    /// Whether outputs are fed back as state. A cache must then keep the sizes of what is appended to
    /// it, even while it is empty, so that it can grow in place.
    pub binds_state: bool,
    /// Intermediate values to append to the outputs.
    pub expose: Vec<String>,
}

fn is_name(size: &str) -> bool {
    size != UNNAMED && size.parse::<i64>().is_err()
}

impl OnnxFile {
    /// The inputs of the graph that `options` give, with those that they fix as constants.
    pub fn inputs_for(&self, options: &Options) -> Vec<Declared> {
        let mut fed = self.inputs_with_defaults();
        fed.retain(|input| options.fed.contains(&input.name));
        fed.sort_by_cached_key(|input| options.fed.iter().position(|name| *name == input.name));
        // A default's size names are ignored, since a call may replace it by a tensor of other sizes.
        let names = fed.iter_mut().flat_map(|input| input.shape.iter_mut().flatten());
        names.filter(|size| size.parse::<u64>().is_err()).for_each(|size| *size = UNNAMED.into());
        let given = |input: Declared| Declared {
            shape: options.shapes.get(&input.name).cloned().or(input.shape),
            ..input
        };
        let mut inputs = self.inputs();
        // A state starts empty, with the sizes that it shares with other inputs.
        if !options.binds_state {
            self.untie_placeholders(&mut inputs, options);
        }
        inputs.into_iter().chain(fed).map(given).collect()
    }

    /// Renames the sizes that an input shares with others, if only one branch of an If reads it.
    ///
    /// A call that takes the other branch passes a placeholder, as with the cache of a merged decoder.
    /// Its lengths are arbitrary, so they must not be tied to those of real inputs. The first axis
    /// stays tied, since placeholders keep the batch and the kernels gain from knowing it.
    fn untie_placeholders(&self, inputs: &mut [Declared], options: &Options) {
        let mut readers: FxHashMap<&str, Option<(usize, &str)>> = FxHashMap::default();
        let mut note = |name, reader| {
            let known = readers.entry(name).or_insert(reader);
            *known = known.filter(|_| *known == reader);
        };
        self.graph.output_names().into_iter().for_each(|name| note(name, None));
        for (n, node) in self.graph.node.iter().enumerate() {
            node.input.iter().for_each(|name| note(name, None));
            for (attribute, body) in
                node.attribute.iter().filter_map(|it| Some((it, it.g.as_ref()?)))
            {
                let reader = (node.op_type == "If").then_some((n, attribute.name.as_str()));
                order::free_names(body).into_iter().for_each(|name| note(name, reader));
            }
        }
        let reader = |input: &Declared| readers.get(input.name.as_str()).copied().flatten();
        let mut users = BTreeMap::<String, BTreeSet<_>>::new();
        for input in &*inputs {
            for size in input.shape.iter().flatten().filter(|size| is_name(size)) {
                users.entry(size.clone()).or_default().insert(reader(input));
            }
        }
        for input in inputs {
            let Some(own) = reader(input) else { continue };
            for size in input.shape.iter_mut().flat_map(|shape| shape.iter_mut().skip(1)) {
                let users = users.get(size).filter(|_| !options.split_dims.contains(size));
                // The first group of inputs keeps the name, and that is those that every call reads.
                if let Some(place @ 1..) =
                    users.and_then(|all| all.iter().position(|it| *it == Some(own)))
                {
                    *size = format!("{size}_{}", place + 1);
                }
            }
        }
    }
}

/// Adds the model's inputs to `graph`. Returns each one's name and value, including the inputs that
/// `options` fix as constants.
pub fn declare<'m>(
    graph: &mut Graph,
    model: &'m OnnxFile,
    options: &Options,
) -> Result<Vec<(&'m str, Value)>, Error> {
    let inputs = model.inputs_for(options);
    check(model, &inputs, options)?;
    let is_free = |input: &&Declared| !options.constants.contains_key(&input.name);
    if let Some(input) = inputs.iter().filter(is_free).find(|input| input.lacks_rank()) {
        let typed =
            input.tensors()[0].dtype.map(|_| Error::NeedsShape { input: input.name.clone() });
        return Err(typed.unwrap_or_else(|| untyped(&input.name)));
    }
    let tensors = Vec::from_iter(inputs.iter().flat_map(Declared::tensors));
    let mut nodes = declare_tensors(graph, tensors.iter().filter(is_free), options)?;
    let inputs: FxHashMap<&str, &Declared> = inputs.iter().map(|it| (&*it.name, it)).collect();
    for (name, value) in &options.constants {
        let mut declared = model.graph.input.iter().map(Declared::of);
        let is_scalar = declared.any(|input| input.name == *name && input.shape == Some(vec![]));
        let scalar = value.reshaped(&[]).ok().filter(|_| is_scalar);
        nodes.insert(name.clone(), graph.constant(scalar.unwrap_or_else(|| value.clone())));
    }
    let value = |name: &str| match inputs.get(name) {
        Some(input) => {
            Some(input.value(input.tensors().iter().map(|it| nodes[&it.name]).collect()))
        }
        None => nodes.get(name).copied().map(Value::Tensor),
    };
    Ok(model.graph.input.iter().filter_map(|it| Some((&*it.name, value(&it.name)?))).collect())
}

fn untyped(name: &str) -> Error {
    Error::Invalid(format!("input `{name}` has no type"))
}

fn declare_tensors<'d>(
    graph: &mut Graph,
    tensors: impl Iterator<Item = &'d Declared>,
    options: &Options,
) -> Result<FxHashMap<String, NodeId>, Error> {
    let (mut symbols, mut nodes) = (FxHashMap::<String, Dim>::default(), FxHashMap::default());
    for Declared { name, dtype, shape, .. } in tensors {
        let (dtype, sizes) = (dtype.ok_or_else(|| untyped(name))?, shape.as_deref().unwrap_or(&[]));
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
        if nodes.insert(name.clone(), graph.input(name, TensorType::new(dtype, shape))).is_some() {
            return Err(Error::Invalid(format!("`{name}` is an input, and a part of another")));
        }
    }
    for (name, &value) in &options.fixed_sizes {
        let Some(sym) = Symbol::find(graph.facts().symbols(), name) else { continue };
        let text = format!("{}={value}", graph.names().show(&Dim::from(sym)));
        graph.set_origin(format!("{} {text}", run::DECLARED));
        let fixed = graph.require(Dim::from(sym).equals(value));
        fixed.map_err(|_| Error::Options(format!("the model accepts no {text}")))?;
        graph.set_origin("");
    }
    Ok(nodes)
}

fn check(model: &OnnxFile, inputs: &[Declared], options: &Options) -> Result<(), Error> {
    let refuse = |problem: String| Err(Error::Options(problem));
    let unknown = |name: &str| {
        let names: Vec<String> = inputs.iter().map(|input| format!("`{}`", input.name)).collect();
        refuse(format!("the model has no input `{name}`; it has {}", names.join(", ")))
    };
    if let Some(name) = options.fed.iter().find(|name| inputs.iter().all(|it| it.name != **name)) {
        return unknown(name);
    }
    let stated = Vec::from_iter(model.graph.input.iter().map(Declared::of));
    for (name, given) in &options.shapes {
        let is_input = inputs.iter().any(|input| input.name == *name);
        match stated.iter().find(|input| is_input && input.name == *name).map(|it| &it.shape) {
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
        let mut tensors = inputs.iter().chain(&stated).flat_map(Declared::tensors);
        let Some(Declared { dtype, shape, .. }) = tensors.find(|input| input.name == *name) else {
            return unknown(name);
        };
        if let Some(dtype) = dtype.filter(|&dtype| dtype != value.dtype()) {
            return refuse(format!("input `{name}` {}", run::mismatch(value.dtype(), dtype)));
        }
        let fits = |sizes: &[String]| {
            let same =
                |(size, &given): (&String, _)| size.parse().ok().is_none_or(|n: usize| n == given);
            sizes.len() == value.shape().len() && sizes.iter().zip(value.shape()).all(same)
                || sizes.is_empty() && value.shape() == [1]
        };
        if let Some(sizes) = shape.filter(|sizes| !fits(sizes)) {
            let (given, sizes) = (value.shape(), sizes.join(", "));
            return refuse(format!("input `{name}` has shape {given:?}, but must be [{sizes}]"));
        }
    }
    let declared = stated.iter().filter_map(|input| input.shape.as_ref());
    let sizes: Vec<&String> = declared.chain(options.shapes.values()).flatten().collect();
    match options.split_dims.iter().find(|name| !sizes.contains(name)) {
        Some(name) => refuse(format!("no input has a size called `{name}`")),
        None => Ok(()),
    }
}
