//! [`Model`], the public handle to a compiled model, and its statistics.

mod batcher;
mod calls;
mod composites;
mod interface;
mod outputs;
mod packed;
mod port;
mod queue;
mod stats;
mod steps;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use batcher::Batcher;
pub use interface::{Arguments, Interface};
pub use outputs::Outputs;
pub use port::{Port, Size};
pub use stats::Stats;

use crate::program::Program;
use crate::sink::{Delivered, Sink};
use crate::state::Schema;
use crate::unstable::ModelExt;
use crate::unstable::StatsExt;
use crate::{Options, Result, Tensor};

/// A compiled model. It may be called from many threads at once.
pub struct Model {
    internals: ModelInternals,
    /// The result of [`Interface::ports`].
    ports: [Vec<Port>; 2],
    /// What its states have in common, if it has any.
    schema: Option<Arc<Schema>>,
    tally: stats::Tally,
}

/// The contents of a [`Model`]. It has a program, a JIT compiler, or both.
pub struct ModelInternals {
    /// The model's inputs, outputs and metadata.
    pub interface: Interface,
    /// The program from load time. It serves every call in which axes that share a name are equal.
    pub program: Option<Arc<Program>>,
    /// Compiles programs for the calls that `program` cannot serve.
    pub compiler: Option<Box<dyn Compiler>>,
    /// The compiles that loading took.
    pub loading: Stats,
}

/// A JIT compiler, for the calls that the program from load time cannot serve.
pub trait Compiler: Send + Sync {
    /// Returns a program for `arguments`, with those of them that are not compiled into it as
    /// constants.
    fn program_for(
        &self,
        interface: &Interface,
        arguments: Arguments,
    ) -> Result<(Arc<Program>, Vec<Tensor>)>;

    /// The statistics of its compiles and of the programs that it made.
    fn stats(&self) -> Stats;
}

impl Model {
    /// Loads an artifact, with the default [`Options`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(path)
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.ports[0]
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.ports[1]
    }

    /// The inputs of an ONNX model that have an initializer. A call may give them other values. The
    /// first call that does so compiles another program, which an artifact cannot.
    pub fn inputs_with_defaults(&self) -> &[Port] {
        &self.internals.interface.defaults
    }

    /// An ONNX model's `metadata_props`, and those of these that it sets: `producer_name`,
    /// `producer_version`, `domain`, `model_version`, `doc_string`, `graph_name`, `graph_doc_string`,
    /// `ir_version` and `opset`. Where a property has such a name too, the field is `ModelProto.<name>`.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.internals.interface.metadata
    }

    /// Counts of calls, errors, compiles, plans and memory.
    pub fn stats(&self) -> Stats {
        let ModelInternals { program, compiler, loading, .. } = &self.internals;
        let later = compiler.iter().map(|compiler| compiler.stats());
        self.tally.added_to(
            program.iter().map(|program| program.stats()).chain(later).fold(*loading, Stats::plus),
        )
    }
}

impl ModelInternals {
    /// Wraps these contents in the public type.
    pub fn into_model(self) -> Model {
        let source = self.interface.provenance.get("source").cloned().unwrap_or_default();
        let parts = self.interface.bindings.clone().zip(self.program.as_ref());
        let schema = parts.map(|(bindings, program)| Schema::new(bindings, program, source).into());
        Model { ports: self.interface.ports(), schema, tally: Default::default(), internals: self }
    }

    /// Returns the program for `arguments`, compiling it if needed, and the tensors to pass to it.
    pub fn program_for(
        &self,
        arguments: Arguments,
    ) -> Result<(Cow<'_, Arc<Program>>, Vec<Tensor>)> {
        match (&self.program, &self.compiler, self.interface.beyond_first_program(&arguments)) {
            (Some(program), _, None) => Ok((Cow::Borrowed(program), arguments.tensors)),
            (_, Some(compiler), _) => {
                let (program, inputs) = compiler.program_for(&self.interface, arguments)?;
                Ok((Cow::Owned(program), inputs))
            }
            (_, None, Some(error)) => Err(error),
            (None, None, None) => unreachable!("a model has a program or a compiler"),
        }
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

impl ModelExt for Model {
    fn internals(&self) -> &ModelInternals {
        &self.internals
    }

    fn run_to(&self, arguments: Arguments, sinks: Vec<Sink<'_>>) -> Result<Vec<Delivered>> {
        self.tally.count(|| self.call(arguments, sinks, None))
    }
}
