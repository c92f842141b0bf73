//! State: outputs that are fed back to inputs in the next call, such as a key/value cache.

use std::sync::Arc;

use crate::unstable::StateExt;
use anyshape_core::dim::Env;
use anyshape_core::{AlignedBytes, Dim, TensorType};
use anyshape_program::run::{self, RunError, Signature};

use crate::{Error, ErrorKind, Result, Tensor};

/// The tensors that a model carries from one call to the next; see [`crate::Model::new_state`].
///
/// It starts as zeros, with the sizes that the first call's inputs give it and 0 for the others. A
/// call that fails leaves it unchanged. A clone is independent of the original.
#[derive(Clone)]
pub struct State {
    bindings: Arc<Bindings>,
    /// The value of each binding. It is empty before the first call.
    held: Vec<StateValue>,
}

#[derive(Clone)]
struct StateValue {
    /// For a cache that grows in place, this has spare capacity beyond `length`, and is copied on
    /// write.
    tensor: Tensor,
    length: usize,
}

/// A point to which a [`State`] can be rewound. A cache only grows, so only its length is recorded.
pub struct Checkpoint(Vec<(Option<Tensor>, usize)>);

/// The bindings of outputs to inputs that make up a model's state.
pub struct Bindings {
    /// Every binding, in the order in which the program takes the caches as inputs.
    pub all: Vec<Binding>,
    /// The signature of the compiled graph, without its cache inputs.
    pub signature: Signature,
    /// The type of each input of the source graph.
    pub types: Vec<TensorType>,
}

/// An output that is fed back to an input.
pub struct Binding {
    /// The output's position.
    pub output: usize,
    /// The input's position.
    pub input: usize,
    /// For a cache that grows in place: the axis that grows, and its length after a call.
    pub growth: Option<(usize, Dim)>,
}

impl Bindings {
    /// Whether the input at `position` is state.
    pub fn has_input(&self, position: usize) -> bool {
        self.all.iter().any(|binding| binding.input == position)
    }

    /// Whether the input with this name is state.
    pub fn has_name(&self, input: &str) -> bool {
        self.all.iter().any(|binding| self.signature.inputs[binding.input].name == input)
    }

    /// Whether the output at `position` is state.
    pub fn has_output(&self, position: usize) -> bool {
        self.all.iter().any(|binding| binding.output == position)
    }

    fn zeros(&self, given: &[Tensor]) -> Result<Vec<StateValue>> {
        let mut syms = vec![0; self.signature.symbols.len()];
        let free = (0..self.types.len()).filter(|&position| !self.has_input(position));
        for (size, &value) in
            free.zip(given).flat_map(|(at, tensor)| self.types[at].shape.iter().zip(tensor.shape()))
        {
            size.as_sym().into_iter().for_each(|sym| syms[sym.get()] = value as i64);
        }
        let zeros = |Binding { input, growth, .. }: &Binding| {
            let TensorType { dtype, shape } = &self.types[*input];
            let shape = run::sizes(shape, &syms)?;
            let length = growth.as_ref().map_or(0, |(axis, _)| shape[*axis]);
            Ok(StateValue {
                tensor: Tensor::from_aligned(
                    *dtype,
                    &shape,
                    AlignedBytes::for_tensor(*dtype, &shape)?,
                )?,
                length,
            })
        };
        self.all.iter().map(zeros).collect()
    }
}

impl StateValue {
    /// Copies the first `self.length` positions along `axis` into a new tensor with room for
    /// `capacity`.
    fn copied(&self, axis: usize, capacity: usize) -> Result<Tensor> {
        let (dtype, mut shape) = (self.tensor.dtype(), self.tensor.shape().to_vec());
        let step = shape[axis + 1..].iter().product::<usize>() * dtype.size();
        let before = std::mem::replace(&mut shape[axis], capacity);
        let (mut bytes, used) = (AlignedBytes::for_tensor(dtype, &shape)?, self.length * step);
        if used > 0 {
            let old = self.tensor.to_host()?;
            let rows = bytes.chunks_mut(capacity * step).zip(old.as_bytes().chunks(before * step));
            rows.for_each(|(to, from)| to[..used].copy_from_slice(&from[..used]));
        }
        Ok(Tensor::from_aligned(dtype, &shape, bytes)?)
    }
}

impl State {
    pub(crate) fn new(bindings: Arc<Bindings>) -> Self {
        Self { bindings, held: Vec::new() }
    }

    /// Returns the state to how it was before the first call.
    pub fn reset(&mut self) {
        self.held.clear();
    }

    /// Keeps at most the first `length` positions of each cache. Fails if some state is not a cache
    /// that grows in place, since its earlier values are gone.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        if let Some(fixed) = self.bindings.all.iter().find(|binding| binding.growth.is_none()) {
            let name = &self.bindings.signature.inputs[fixed.input].name;
            return Err(Error::new(
                ErrorKind::Inputs,
                format!("`{name}` is replaced by each call, so it cannot be truncated"),
            ));
        }
        self.held.iter_mut().for_each(|held| held.length = held.length.min(length));
        Ok(())
    }

    /// Copies the value that the next call gets for this input. `None` if the input is not bound,
    /// or before the first call.
    pub fn get(&self, input: &str) -> Result<Option<Tensor>> {
        let is_it = |(binding, _): &(&Binding, &StateValue)| {
            self.bindings.signature.inputs[binding.input].name == input
        };
        let copy = |(binding, held): (&Binding, &StateValue)| match binding.growth {
            Some((axis, _)) => held.copied(axis, held.length),
            None => Ok(held.tensor.to_host()?),
        };
        self.bindings.all.iter().zip(&self.held).find(is_it).map(copy).transpose()
    }

    pub(crate) fn is_for(&self, bindings: &Arc<Bindings>) -> bool {
        Arc::ptr_eq(&self.bindings, bindings)
    }

    /// Makes one call with state. `run` gets the `given` inputs merged with the state's, and the
    /// bound outputs among its results become the new state. `place` moves a cache to where `run`
    /// updates it. A cache that a clone shares is copied first, so `run` may write to it.
    pub(crate) fn step<T>(
        &mut self,
        given: Vec<Tensor>,
        place: impl Fn(&Tensor) -> Result<Tensor>,
        run: impl FnOnce(&[Tensor]) -> Result<Vec<T>>,
        tensor_of: impl Fn(&T) -> Option<&Tensor>,
    ) -> Result<Vec<T>> {
        let bindings = &*self.bindings;
        // Keep the initial state only if the call succeeds, so that a retry may have another batch
        // size.
        let mut fresh = if self.held.is_empty() { bindings.zeros(&given)? } else { Vec::new() };
        let held = if self.held.is_empty() { &mut fresh } else { &mut self.held };

        let (mut given, mut inputs) = (given.into_iter(), Vec::new());
        for position in 0..bindings.types.len() {
            inputs.push(
                match bindings.all.iter().zip(&*held).find(|(binding, _)| binding.input == position)
                {
                    Some((
                        Binding { growth: Some((axis, _)), .. },
                        StateValue { tensor, length },
                    )) => {
                        let mut shape = [tensor.shape(), &[0]].concat();
                        shape[*axis] = *length;
                        Tensor::from_bytes(tensor.dtype(), &shape, &[])?
                    }
                    Some((_, held)) => held.tensor.clone(),
                    None => given.next().expect("the model has checked that none is missing"),
                },
            );
        }
        let (mut syms, mut lengths) = (Vec::new(), Vec::new());
        bindings.signature.accept(&mut syms, &inputs)?;
        for (binding, held) in bindings.all.iter().zip(held.iter_mut()) {
            let Some((axis, length)) = &binding.growth else { continue };
            // A length that has no value fails a guard in the call.
            let length = length.eval(Env::new(&syms)).and_then(|n| n.try_into().ok()).unwrap_or(0);
            let capacity = held.tensor.shape()[*axis];
            if length > capacity {
                held.tensor = held.copied(*axis, length.max(2 * capacity))?;
            } else if !held.tensor.is_exclusive() {
                held.tensor = held.copied(*axis, capacity)?;
            }
            if !held.tensor.is_on_device() {
                held.tensor = place(&held.tensor)?;
            }
            inputs.push(held.tensor.clone());
            lengths.push(length);
        }

        let (outputs, mut lengths) = (run(&inputs)?, lengths.into_iter());
        for (binding, held) in bindings.all.iter().zip(held) {
            match (&binding.growth, tensor_of(&outputs[binding.output])) {
                (None, Some(tensor)) => held.tensor = tensor.clone(),
                _ => held.length = lengths.next().expect("one for each cache"),
            }
        }
        self.held.append(&mut fresh);
        Ok(outputs)
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}

impl StateExt for State {
    fn checkpoint(&self) -> Checkpoint {
        let keep = |(binding, held): (&Binding, &StateValue)| {
            (binding.growth.is_none().then(|| held.tensor.clone()), held.length)
        };
        Checkpoint(self.bindings.all.iter().zip(&self.held).map(keep).collect())
    }

    fn rewind(&mut self, checkpoint: &Checkpoint) {
        self.held.truncate(checkpoint.0.len());
        for (held, (replaced, length)) in self.held.iter_mut().zip(&checkpoint.0) {
            held.length = *length;
            replaced.iter().for_each(|tensor| held.tensor = tensor.clone());
        }
    }

    fn start_from(&mut self, values: &[(String, Tensor)], free: &[Tensor]) -> Result<()> {
        let Bindings { all, signature, types } = &*self.bindings;
        let mut state = self.bindings.zeros(free)?;
        for (binding, held) in all.iter().zip(&mut state) {
            let name = &signature.inputs[binding.input].name;
            let Some((_, value)) = values.iter().find(|(own, _)| own == name) else { continue };
            let (shape, rank) = (value.shape(), types[binding.input].shape.len());
            if shape.len() != rank {
                let problem = format!("`{name}` has shape {shape:?}, but must have rank {rank}");
                return Err(RunError::Inputs(problem).into());
            }
            let length = binding.growth.as_ref().map_or(0, |(axis, _)| shape[*axis]);
            *held = StateValue { tensor: value.clone().detached()?, length };
        }
        self.held = state;
        Ok(())
    }
}
