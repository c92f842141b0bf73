//! Sample calls, with the graphs that they run.

use std::path::Path;

use anyshape_ir::graph::Graph;
use anyshape_runtime::internal::Program;

use crate::jit::{Assumed, Jit};
use crate::source::Source;
use crate::{Error, ErrorKind, Model, Options, Result, Tensor};

pub struct Sample {
    /// Where it came from.
    pub label: String,
    /// In the order of its graph's.
    pub inputs: Vec<Tensor>,
}

/// There is one graph, unless the samples differ in what the model's file leaves open.
pub struct Samples {
    pub groups: Vec<(Graph, Vec<Sample>)>,
}

impl Samples {
    /// `model` is the file at `path`, loaded without state. Each call is a label and named inputs.
    pub fn new(
        (path, model): (&Path, &Model),
        options: &Options,
        calls: impl IntoIterator<Item = (String, Vec<(String, Tensor)>)>,
    ) -> Result<Self> {
        let jit = Jit::new(Source::open(path, &options.operators)?, options.clone());
        let interface = &model.parts().interface;
        let (mut groups, mut assumptions) = (Vec::new(), Vec::<Assumed>::new());
        for (label, inputs) in calls {
            let inputs = interface.in_order(inputs).map_err(|error| within(&label, error))?;
            let known = assumptions.iter().position(|assumed| assumed.hold_for(interface, &inputs));
            if known.is_none() {
                let (graph, assumed) = jit.import_for(interface, &inputs)?;
                groups.push((graph.tidied().map_err(Error::bug)?, Vec::new()));
                assumptions.push(assumed);
            }
            let group = known.unwrap_or(groups.len() - 1);
            groups[group].1.push(Sample { label, inputs: assumptions[group].remaining(inputs) });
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
    pub fn run(&self, program: &Program) -> Result<Vec<Tensor>> {
        program.run(&self.inputs).map_err(|error| within(&self.label, error.into()))
    }
}

fn within(label: &str, error: Error) -> Error {
    if label.is_empty() {
        error
    } else {
        Error::new(error.kind(), format!("in the sample `{label}`: {error}"))
    }
}
