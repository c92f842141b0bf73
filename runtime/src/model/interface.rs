//! A model's inputs, outputs and metadata, which are the same for every program compiled for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyshape_core::Shape;
use anyshape_program::run::RunError;

use crate::state::Bindings;
use crate::{Error, ErrorKind, Port, Result, Tensor};

/// The names and types of a model's inputs and outputs, with its metadata and state bindings.
#[derive(Clone, Default)]
pub struct Interface {
    /// The program's input tensors, in order, without those that are state.
    pub inputs: Vec<Port>,
    /// The program's output tensors, in order, without those that are state.
    pub outputs: Vec<Port>,
    /// The model's inputs that are not tensors of numbers. Consecutive `inputs` encode each.
    pub composite_inputs: Vec<Port>,
    /// The model's outputs that are not tensors of numbers. Consecutive `outputs` encode each.
    pub composite_outputs: Vec<Port>,
    /// The model's inputs whose initializers are compiled in.
    pub defaults: Vec<Port>,
    /// The inputs' shapes in the symbols of the program, if one was compiled at load.
    pub shapes: Vec<Shape>,
    /// The metadata from the model's file.
    pub metadata: BTreeMap<String, String>,
    /// For each size name that several axes share and that the program treats as one size, the
    /// input and axis of each use.
    pub shared_names: BTreeMap<String, Vec<(usize, usize)>>,
    /// The outputs that are fed back to inputs as state, if there are any.
    pub bindings: Option<Arc<Bindings>>,
    /// The mask input, if the tokens are packed and requests are proved not to affect each other in a batch.
    pub joined_by: Option<String>,
    /// What it was compiled by and from: the `version` of anyshape, the hash of the `source`, and the `options`.
    pub provenance: BTreeMap<String, String>,
}

/// The tensors of one call.
pub struct Arguments {
    /// A tensor for each of [`Interface::inputs`], and then for each of `fed`.
    pub tensors: Vec<Tensor>,
    /// The positions in [`Interface::defaults`] that the call gives a value, in increasing order.
    pub fed: Vec<usize>,
}

impl Interface {
    /// The position of the input with this name.
    pub fn input(&self, name: &str) -> Option<usize> {
        self.inputs.iter().position(|port| port.name() == name)
    }

    /// The position of the output with this name.
    pub fn output(&self, name: &str) -> Result<usize> {
        let missing = || Error::new(ErrorKind::Inputs, format!("the model has no output `{name}`"));
        self.outputs.iter().position(|port| port.name() == name).ok_or_else(missing)
    }

    /// Sorts named tensors into the order of the inputs. Fails if one is missing, unknown or
    /// repeated.
    pub fn in_order<N: AsRef<str>>(
        &self,
        given: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Arguments> {
        let unfit = |problem: String| {
            let [ports, _] = self.ports();
            let ports: Vec<String> = ports.iter().map(|port| format!("\n  {port}")).collect();
            let taken = if ports.is_empty() { " none".to_owned() } else { ports.concat() };
            Error::from(RunError::Inputs(format!("{problem}; it takes{taken}")))
        };
        let (mut tensors, mut fed) = (vec![None; self.inputs.len()], BTreeMap::new());
        for (next, (name, tensor)) in given.into_iter().enumerate() {
            let name = name.as_ref();
            let in_place = self.inputs.get(next).is_some_and(|port| port.name() == name);
            let default = || self.defaults.iter().position(|port| port.name() == name);
            let earlier = if let Some(at) = in_place.then_some(next).or_else(|| self.input(name)) {
                tensors[at].replace(fitted(tensor, &self.inputs[at])?)
            } else if let Some(at) = default() {
                fed.insert(at, fitted(tensor, &self.defaults[at])?)
            } else {
                return Err(unfit(format!("the model has no input `{name}`")));
            };
            if earlier.is_some() {
                return Err(unfit(format!("`{name}` was given twice")));
            }
        }
        self.complete_optionals(&mut tensors)?;
        let missing = |port: &Port| unfit(format!("`{}` is missing", port.name()));
        let own = tensors.into_iter().zip(&self.inputs);
        let own = own.map(|(tensor, port)| tensor.ok_or_else(|| missing(port)));
        let tensors = own.chain(fed.values().cloned().map(Ok)).collect::<Result<_>>()?;
        Ok(Arguments { tensors, fed: fed.into_keys().collect() })
    }

    /// Why the program from load time cannot serve `arguments`, if it cannot.
    pub(super) fn beyond_first_program(&self, arguments: &Arguments) -> Option<Error> {
        let Some(name) = arguments.fed.first().map(|&at| self.defaults[at].name()) else {
            let name = self.differing(&arguments.tensors).next()?;
            return Some(self.shared_name_error(name, &arguments.tensors));
        };
        Some(Error::from(RunError::Inputs(format!(
            "the default value of `{name}` is compiled in\n\
             to give it another, compile the model with --feed {name}"
        ))))
    }

    /// The shared size names whose axes have different sizes in `inputs`.
    pub fn differing<'a>(&'a self, inputs: &'a [Tensor]) -> impl Iterator<Item = &'a String> {
        let differ = |places: &[(usize, usize)]| {
            let mut sizes =
                places.iter().filter_map(|&(input, axis)| inputs[input].shape().get(axis));
            sizes.next().is_some_and(|first| sizes.any(|size| size != first))
        };
        self.shared_names.iter().filter(move |(_, places)| differ(places)).map(|(name, _)| name)
    }

    /// The error for `inputs` in which the axes called `name` differ, where the program needs them
    /// equal.
    fn shared_name_error(&self, name: &str, inputs: &[Tensor]) -> Error {
        let mut sizes = BTreeMap::new();
        for &(input, axis) in &self.shared_names[name] {
            if let Some(size) = inputs[input].shape().get(axis) {
                let input = self.inputs[input].name();
                sizes.entry(size).or_insert_with(|| format!("`{input}` axis {axis} is {size}"));
            }
        }
        let sizes = Vec::from_iter(sizes.into_values()).join(" and ");
        Error::from(RunError::Inputs(format!(
            "{sizes}, but the model calls each `{name}`\n\
             if they may differ, compile it with --split-dim {name}"
        )))
    }
}

/// Some callers cannot make a tensor of rank 0, and ONNX Runtime lets them pass shape `[1]`.
fn fitted(tensor: Tensor, port: &Port) -> Result<Tensor> {
    let is_scalar = port.shape().is_some_and(<[_]>::is_empty);
    Ok(if is_scalar && tensor.shape() == [1] { tensor.reshaped(&[])? } else { tensor })
}
