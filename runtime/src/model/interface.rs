//! A model's inputs, outputs and metadata, which are the same for every program compiled for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyshape_core::Shape;
use anyshape_program::run::RunError;

use super::Bindings;
use crate::{Error, ErrorKind, Port, Result, Tensor};

/// The names and types of a model's inputs and outputs, with its metadata and state bindings.
#[derive(Clone, Default)]
pub struct Interface {
    /// The inputs, in order, without those that are state.
    pub inputs: Vec<Port>,
    /// The outputs, in order, without those that are state.
    pub outputs: Vec<Port>,
    /// The inputs' shapes in the symbols of the program, if one was compiled at load.
    pub shapes: Vec<Shape>,
    /// The metadata from the model's file.
    pub metadata: BTreeMap<String, String>,
    /// For each size name that several axes share and that the program treats as one size, the
    /// input and axis of each use.
    pub shared_names: BTreeMap<String, Vec<(usize, usize)>>,
    /// The outputs that are fed back to inputs as state, if there are any.
    pub bindings: Option<Arc<Bindings>>,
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
    ) -> Result<Vec<Tensor>> {
        let unfit = |problem: String| {
            let ports: Vec<String> = self.inputs.iter().map(|port| format!("\n  {port}")).collect();
            let taken = if ports.is_empty() { " none".to_owned() } else { ports.concat() };
            Error::from(RunError::Inputs(format!("{problem}; it takes{taken}")))
        };
        let mut tensors = vec![None; self.inputs.len()];
        for (next, (name, tensor)) in given.into_iter().enumerate() {
            let name = name.as_ref();
            let in_place = self.inputs.get(next).is_some_and(|port| port.name() == name);
            let position = in_place
                .then_some(next)
                .or_else(|| self.input(name))
                .ok_or_else(|| unfit(format!("the model has no input `{name}`")))?;
            // Some callers cannot make a tensor of rank 0, and ONNX Runtime lets them pass shape [1].
            let is_scalar = self.inputs[position].shape().is_some_and(<[_]>::is_empty);
            let tensor =
                if is_scalar && tensor.shape() == [1] { tensor.reshaped(&[])? } else { tensor };
            if tensors[position].replace(tensor).is_some() {
                return Err(unfit(format!("`{name}` was given twice")));
            }
        }
        let missing = |port: &Port| unfit(format!("`{}` is missing", port.name()));
        tensors
            .into_iter()
            .zip(&self.inputs)
            .map(|(tensor, port)| tensor.ok_or_else(|| missing(port)))
            .collect()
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
    pub(super) fn shared_name_error(&self, name: &str, inputs: &[Tensor]) -> Error {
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
