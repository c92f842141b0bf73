//! The methods that call a [`Model`]: `run` and its variants.

use super::Arguments;
use crate::sink::{Delivered, Sink};
use crate::{AnyValue, Buffer, Error, ErrorKind, Model, Outputs, Result, State, Tensor};

impl Model {
    /// Runs the model on a tensor for each input, given by name in any order. A model with state
    /// starts from an empty state, which is then dropped.
    pub fn run<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Outputs> {
        self.run_arguments(self.internals.interface.in_order(inputs)?)
    }

    pub(super) fn run_arguments(&self, arguments: Arguments) -> Result<Outputs> {
        self.tensors(arguments, self.sinks(|| Sink::Tensor), None)
    }

    /// Runs the model like [`Model::run`], on values of any kind: tensors, strings, sequences and maps.
    /// The other call methods take and return such a value as the tensors that encode it.
    pub fn run_values<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, impl Into<AnyValue>)>,
    ) -> Result<Outputs<AnyValue>> {
        let (interface, mut tensors) = (&self.internals.interface, Vec::new());
        for (name, value) in inputs {
            tensors.extend(interface.encode(name.as_ref(), value.into())?);
        }
        interface.decode(self.run(tensors)?)
    }

    /// Runs the model like [`Model::run`], but leaves outputs that a GPU computed on that GPU. Any
    /// call accepts such tensors as inputs without a copy.
    pub fn run_on_device<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Outputs> {
        self.tensors(self.internals.interface.in_order(inputs)?, self.sinks(|| Sink::InPlace), None)
    }

    /// Copies `tensor` to the model's GPU, for an input that serves many calls. The tensor stays on
    /// the host if the model runs on a CPU, or is compiled only in its first call.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(self
            .internals
            .program
            .as_ref()
            .map_or_else(|| tensor.to_host(), |it| it.place(tensor))?)
    }

    /// Runs the model for the named outputs only, and skips the work that only the others need.
    pub fn run_only<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        outputs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Outputs> {
        let mut sinks = self.sinks(|| Sink::Skip);
        for name in outputs {
            sinks[self.internals.interface.output(name.as_ref())?] = Sink::Tensor;
        }
        self.tensors(self.internals.interface.in_order(inputs)?, sinks, None)
    }

    /// Runs the model, writes each named output at the start of its buffer, and returns their
    /// shapes in the same order. The other outputs are skipped. After an error the buffers may hold
    /// anything.
    ///
    /// ```
    /// # use anyshape_runtime::{Model, Tensor};
    /// let model = Model::load("tests/stored/version1.anyshape")?;
    /// let (x, mut y) = (Tensor::new(&[3, 4], &[0.5f32; 12])?, vec![0f32; 1000]);
    /// assert_eq!(model.run_into([("x", x)], [("y", (&mut y).into())])?, [[3, 2]]);
    /// # Ok::<(), anyshape_runtime::Error>(())
    /// ```
    pub fn run_into<'b, N: AsRef<str>, O: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        outputs: impl IntoIterator<Item = (O, Buffer<'b>)>,
    ) -> Result<Vec<Vec<usize>>> {
        let (mut sinks, mut order) = (self.sinks(|| Sink::Skip), Vec::new());
        for (name, buffer) in outputs {
            let (name, position) = (name.as_ref(), self.internals.interface.output(name.as_ref())?);
            if let Sink::Into(_) = std::mem::replace(&mut sinks[position], Sink::Into(buffer)) {
                return Err(Error::new(
                    ErrorKind::Inputs,
                    format!("output `{name}` was given two buffers"),
                ));
            }
            order.push(position);
        }
        let delivered = self.call(self.internals.interface.in_order(inputs)?, sinks, None)?;
        let shape = |position: usize| {
            if let Delivered::Written(shape) = &delivered[position] {
                Some(shape.clone())
            } else {
                None
            }
        };
        Ok(order.into_iter().filter_map(shape).collect())
    }

    /// Makes an empty state for [`Model::run_with_state`]. Fails unless the model was compiled with
    /// an output bound to an input.
    pub fn new_state(&self) -> Result<State> {
        let unbound = || {
            Error::new(
                ErrorKind::Options,
                "the model has no state: compile it with `Options::bind` or --bind",
            )
        };
        Ok(State::new(self.internals.interface.bindings.as_ref().ok_or_else(unbound)?.clone()))
    }

    /// Runs the model with its bound inputs taken from `state`, and stores the bound outputs there.
    pub fn run_with_state<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        state: &mut State,
    ) -> Result<Outputs> {
        if !self
            .internals
            .interface
            .bindings
            .as_ref()
            .is_some_and(|bindings| state.is_for(bindings))
        {
            return Err(Error::new(ErrorKind::Inputs, "the state is of another model"));
        }
        self.tensors(
            self.internals.interface.in_order(inputs)?,
            self.sinks(|| Sink::Tensor),
            Some(state),
        )
    }

    fn sinks<'b>(&self, each: impl Fn() -> Sink<'b>) -> Vec<Sink<'b>> {
        self.internals.interface.outputs.iter().map(|_| each()).collect()
    }

    fn tensors(
        &self,
        inputs: Arguments,
        sinks: Vec<Sink<'_>>,
        state: Option<&mut State>,
    ) -> Result<Outputs> {
        let delivered =
            self.internals.interface.outputs.iter().zip(self.call(inputs, sinks, state)?);
        Ok(Outputs(
            delivered
                .filter_map(|(port, one)| Some((port.name().to_owned(), one.into_tensor()?)))
                .collect(),
        ))
    }

    /// Runs the model. `inputs`, `sinks` and the result leave out the inputs and outputs that are
    /// state.
    fn call(
        &self,
        inputs: Arguments,
        sinks: Vec<Sink<'_>>,
        state: Option<&mut State>,
    ) -> Result<Vec<Delivered>> {
        let (program, inputs) = self.internals.program_for(inputs)?;
        let Some(bindings) = self.internals.interface.bindings.as_ref() else {
            return Ok(program.run_to(&inputs, &sinks)?);
        };
        let (mut given, positions) = (sinks.into_iter(), 0..program.procedure().outputs.len());
        let sink = |position| {
            if bindings.has_output(position) { Some(Sink::InPlace) } else { given.next() }
        };
        let sinks: Vec<Sink<'_>> = positions.filter_map(sink).collect();
        let delivered = state.unwrap_or(&mut self.new_state()?).step(
            inputs,
            |cache| Ok(program.place(cache)?),
            |inputs| Ok(program.run_to(inputs, &sinks)?),
            |one| if let Delivered::Tensor(tensor) = one { Some(tensor) } else { None },
        )?;
        let free = delivered
            .into_iter()
            .enumerate()
            .filter(|(position, _)| !bindings.has_output(*position));
        Ok(free.map(|(_, one)| one).collect())
    }
}
