//! The methods that call a [`Model`]: `run` and its variants.

use std::sync::Arc;

use super::Arguments;
use crate::sink::{Delivered, Sink};
use crate::state::Schema;
use crate::{AnyValue, Buffer, Error, ErrorKind, Model, Outputs, Result, State, Tensor};

impl Model {
    /// Runs the model on a tensor for each input, given by name in any order. A model with state
    /// starts from an empty state, which is then dropped.
    pub fn run<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Outputs> {
        self.tally.count(|| self.run_arguments(self.internals.interface.in_order(inputs)?))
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
        self.tally.count(|| {
            let (interface, mut tensors) = (&self.internals.interface, Vec::new());
            for (name, value) in inputs {
                tensors.extend(interface.encode(name.as_ref(), value.into())?);
            }
            interface.decode(self.run_arguments(interface.in_order(tensors)?)?)
        })
    }

    /// Runs the model like [`Model::run`], but leaves outputs that a GPU computed on that GPU. Any
    /// call accepts such tensors as inputs without a copy.
    pub fn run_on_device<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Outputs> {
        self.tally.count(|| {
            self.tensors(
                self.internals.interface.in_order(inputs)?,
                self.sinks(|| Sink::InPlace),
                None,
            )
        })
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
        self.tally.count(|| {
            let mut sinks = self.sinks(|| Sink::Skip);
            for name in outputs {
                sinks[self.internals.interface.output(name.as_ref())?] = Sink::Tensor;
            }
            self.tensors(self.internals.interface.in_order(inputs)?, sinks, None)
        })
    }

    /// Runs the model, writes each named output at the start of its buffer, and returns their
    /// shapes in the same order. The other outputs are skipped. After an error the buffers may hold
    /// anything.
    ///
    /// ```
    /// # use anyshape_runtime::{Model, Tensor};
    /// let model = Model::load("tests/stored/version2.anyshape")?;
    /// let (x, mut y) = (Tensor::new(&[3, 4], &[0.5f32; 12])?, vec![0f32; 1000]);
    /// assert_eq!(model.run_into([("x", x)], [("y", (&mut y).into())])?, [[3, 2]]);
    /// # Ok::<(), anyshape_runtime::Error>(())
    /// ```
    pub fn run_into<'b, N: AsRef<str>, O: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        outputs: impl IntoIterator<Item = (O, Buffer<'b>)>,
    ) -> Result<Vec<Vec<usize>>> {
        self.tally.count(|| self.write_outputs(inputs, outputs, None))
    }

    /// As [`Model::run_into`], with the bound inputs and outputs in `state`.
    pub fn run_into_with_state<'b, N: AsRef<str>, O: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        outputs: impl IntoIterator<Item = (O, Buffer<'b>)>,
        state: &mut State,
    ) -> Result<Vec<Vec<usize>>> {
        self.tally.count(|| self.write_outputs(inputs, outputs, Some(state)))
    }

    fn write_outputs<'b, N: AsRef<str>, O: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        outputs: impl IntoIterator<Item = (O, Buffer<'b>)>,
        state: Option<&mut State>,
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
        let delivered = self.call(self.internals.interface.in_order(inputs)?, sinks, state)?;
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
        Ok(State { schema: self.schema()?.clone(), rows: Vec::new() })
    }

    pub(super) fn schema(&self) -> Result<&Arc<Schema>> {
        let unbound = || {
            Error::new(
                ErrorKind::Options,
                "the model has no state: compile it with `Options::bind` or --bind",
            )
        };
        self.schema.as_ref().ok_or_else(unbound)
    }

    /// Runs the model with its bound inputs taken from `state`, and stores the bound outputs there.
    ///
    /// Rows of different lengths each get the bits that they would get alone. An input that grows with the cache,
    /// such as a mask, then has the size for the longest row, and a shorter one reads its end.
    pub fn run_with_state<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        state: &mut State,
    ) -> Result<Outputs> {
        self.tally.count(|| {
            self.tensors(
                self.internals.interface.in_order(inputs)?,
                self.sinks(|| Sink::Tensor),
                Some(state),
            )
        })
    }

    pub(super) fn sinks<'b>(&self, each: impl Fn() -> Sink<'b>) -> Vec<Sink<'b>> {
        self.internals.interface.outputs.iter().map(|_| each()).collect()
    }

    pub(super) fn tensors(
        &self,
        inputs: Arguments,
        sinks: Vec<Sink<'_>>,
        state: Option<&mut State>,
    ) -> Result<Outputs> {
        self.call(inputs, sinks, state).map(|delivered| self.named(delivered))
    }

    pub(super) fn named(&self, delivered: Vec<Delivered>) -> Outputs {
        let all = self.internals.interface.outputs.iter().zip(delivered);
        Outputs(
            all.filter_map(|(port, one)| Some((port.name().to_owned(), one.into_tensor()?)))
                .collect(),
        )
    }

    /// Runs the model. `inputs`, `sinks` and the result leave out the inputs and outputs that are
    /// state.
    pub(super) fn call(
        &self,
        inputs: Arguments,
        sinks: Vec<Sink<'_>>,
        state: Option<&mut State>,
    ) -> Result<Vec<Delivered>> {
        let (program, inputs) = self.internals.program_for(inputs)?;
        let Some(state) = state else {
            return Ok(match &self.schema {
                Some(schema) => schema.step(&program, &[], inputs, sinks)?.0,
                None => program.run_to(&inputs, &sinks)?,
            });
        };
        state.check_model(self.schema()?)?;
        let delivered;
        (delivered, state.rows) = state.schema.step(&program, &state.rows, inputs, sinks)?;
        Ok(delivered)
    }
}
