//! Sample calls, with the graphs that they run.

use anyshape_graph::Graph;
use anyshape_runtime::unstable::{ModelExt, OptionsExt, StateExt};

use super::{Case, Cases};
use crate::jit::{Assumed, Jit};
use crate::source::Source;
use crate::{Error, ErrorKind, Model, Options, Outputs, Result, State, Tensor, compile};

pub struct Sample {
    /// Where the sample came from, for messages.
    pub label: String,
    /// The inputs, in the order of the graph's.
    pub inputs: Vec<Tensor>,
}

/// Samples with their graphs. There is one graph, unless the samples differ in what the model's
/// file leaves open.
pub struct Samples {
    pub groups: Vec<(Graph, Vec<Sample>)>,
}

impl Samples {
    /// The calls that `cases` gives. State is not bound in the model that it gets, so every input is
    /// given.
    pub fn gather(source: Source, options: &Options, cases: impl Cases) -> Result<Self> {
        let model = Model::new(source.clone(), &plain(options))?;
        Self::new((source, &model), options, cases(&model)?)
    }

    /// `model` is `source`, loaded without state.
    pub fn new(
        (source, model): (Source, &Model),
        options: &Options,
        calls: impl IntoIterator<Item = Case>,
    ) -> Result<Self> {
        let jit = Jit::new(source, options.clone());
        let interface = &model.internals().interface;
        let (mut groups, mut assumptions) = (Vec::new(), Vec::<Assumed>::new());
        for Case { label, inputs, .. } in calls {
            let inputs = interface.in_order(inputs).map_err(|error| within(&label, error))?;
            let known = assumptions.iter().position(|assumed| assumed.hold_for(interface, &inputs));
            if known.is_none() {
                let (graph, assumed) = jit.import_for(interface, &inputs)?;
                groups.push((graph.tidied().map_err(Error::bug)?, Vec::new()));
                assumptions.push(assumed);
            }
            let group = known.unwrap_or(groups.len() - 1);
            groups[group]
                .1
                .push(Sample { label, inputs: assumptions[group].remaining(inputs.tensors) });
        }
        Ok(Self { groups })
    }

    pub fn all(&self) -> impl Iterator<Item = &Sample> {
        self.groups.iter().flat_map(|(_, samples)| samples)
    }

    /// Fails if an input has NaN.
    pub fn require_numbers(&self) -> Result<()> {
        for (graph, samples) in &self.groups {
            for sample in samples {
                let has_nan =
                    |x: &Tensor| x.dtype().is_float() && x.scalars().any(|x| x.to_f64().is_nan());
                if let Some(at) = sample.inputs.iter().position(has_nan) {
                    let problem = format!("`{}` has NaN", graph.inputs()[at].0.name);
                    return Err(within(&sample.label, Error::new(ErrorKind::Inputs, problem)));
                }
            }
        }
        Ok(())
    }
}

impl Sample {
    pub fn run(&self, compiled: &Compiled) -> Result<Vec<Tensor>> {
        compiled.run(&self.inputs).map_err(|error| within(&self.label, error))
    }
}

/// A graph's program, with the state that the options bind. It is called as the graph itself is,
/// with every input, and gives every output.
pub struct Compiled {
    model: anyshape_runtime::Model,
    /// The names of the graph's inputs.
    inputs: Vec<String>,
}

impl Compiled {
    pub fn new(graph: &Graph, options: &Options) -> Result<Self> {
        let inputs = graph.inputs().iter().map(|(port, _)| port.name.clone()).collect();
        let artifact =
            compile::for_host(graph.clone(), options.choose_backend()?, options)?.artifact;
        // SAFETY: the artifact was just compiled, and its program is called only through the model.
        Ok(Self { model: unsafe { options.linking().link(&artifact) }?.into_model(), inputs })
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let named = self.inputs.iter().cloned().zip(inputs.iter().cloned()).collect();
        let outputs = Call::new(&self.model, named)?.all_outputs()?;
        Ok(outputs.into_iter().map(|(_, tensor)| tensor).collect())
    }
}

type Named = Vec<(String, Tensor)>;

/// Takes the bound inputs out of `inputs`, and makes a state of them if the model has one.
pub fn with_state(
    model: &anyshape_runtime::Model,
    mut inputs: Vec<(String, Tensor)>,
) -> Result<(Named, Option<State>)> {
    let Some(bindings) = &model.internals().interface.bindings else { return Ok((inputs, None)) };
    let mut state = model.new_state()?;
    state.set(inputs.extract_if(.., |(name, _)| bindings.has_name(name)))?;
    Ok((inputs, Some(state)))
}

/// One call that can be repeated. The inputs that are bound are its state at the start.
pub struct Call<'m> {
    model: &'m anyshape_runtime::Model,
    inputs: Vec<(String, Tensor)>,
    state: Option<State>,
    start: Option<State>,
}

impl<'m> Call<'m> {
    pub fn new(model: &'m anyshape_runtime::Model, inputs: Vec<(String, Tensor)>) -> Result<Self> {
        let (inputs, state) = with_state(model, inputs)?;
        Ok(Self { model, inputs, start: state.clone(), state })
    }

    /// The outputs that are not bound.
    pub fn run(&mut self) -> Result<Outputs> {
        let inputs = self.inputs.iter().map(|(name, tensor)| (name, tensor.clone()));
        let Some((state, start)) = self.state.as_mut().zip(self.start.as_ref()) else {
            return self.model.run(inputs);
        };
        state.rewind(start);
        self.model.run_with_state(inputs, state)
    }

    /// Every output, where those that are bound come from the state after the call.
    pub fn all_outputs(&mut self) -> Result<Vec<(String, Tensor)>> {
        let mut outputs = Vec::from_iter(self.run()?);
        let parts = self.model.internals();
        let (Some(state), Some(bindings), Some(program)) =
            (&self.state, &parts.interface.bindings, &parts.program)
        else {
            return Ok(outputs);
        };
        let mut bound: Vec<_> = bindings.all.iter().map(|it| (it.output, it.input)).collect();
        bound.sort_unstable();
        for (output, input) in bound {
            let name = program.procedure().outputs[output].0.clone();
            let value = state.get(&bindings.signature.inputs[input].name)?;
            outputs.splice(output..output, value.map(|value| (name, value)));
        }
        Ok(outputs)
    }
}

/// `options` in full precision, without state, and for this machine.
pub fn plain(options: &Options) -> Options {
    let mut plain = options.clone().in_full_precision().without_state();
    plain.cpus.retain(|cpu| cpu.runs_here());
    plain
}

/// `error`, as having happened in the sample `label`.
pub fn within(label: &str, error: Error) -> Error {
    if label.is_empty() {
        error
    } else {
        Error::new(error.kind(), format!("in the sample `{label}`: {error}"))
    }
}
