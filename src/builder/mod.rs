//! Tensor programs written in Rust, with NumPy's names and rules.

mod axes;
pub mod binding;
mod compute;
mod control;
mod create;
mod dim;
mod elementwise;
mod functions;
mod layers;
mod linear;
mod movement;
mod node;
mod operand;
mod order;
mod promote;
mod random;
mod reduce;
mod shape;
mod state;
mod subscript;
mod value;

use std::cell::RefCell;
use std::panic::Location;
use std::rc::Rc;

use anyshape_core::TensorType;
use anyshape_graph::{self as ir, NodeId, ensure};
use anyshape_runtime::unstable::OperatorsExt;

pub use axes::{Axes, keepdims};
pub use compute::{Coordinate, Coordinates, Expr};
pub use control::Values;
pub use dim::{Condition, Dim};
pub use layers::{Attention, Conv};
pub use linear::Csr;
pub use node::{Attribute, Node};
pub use operand::Operand;
pub use random::Rng;
pub use shape::{Extent, Shape};
pub use subscript::Subscript;
pub use value::Value;

use crate::source::Source;
use crate::{DType, Error, ErrorKind, Model, Options, Result};
use state::State;

/// A tensor program under construction. Operators broadcast and promote as in NumPy.
///
/// Nothing fails while it is built: [`Graph::compile`] reports the first error, with the line of
/// your source that caused it.
///
/// ```
/// use anyshape::{DType, Graph, Tensor};
///
/// let w = Tensor::new(&[2, 2], &[1.0f32, 0.0, 0.0, 2.0])?;
/// let g = Graph::new();
/// let x = g.input("x", DType::F32, ("rows", 2));
/// let y = (x.matmul(&w) - 1.0).relu().sum(-1);
/// let model = g.compile([("y", y)])?;
///
/// let outputs = model.run([("x", Tensor::new(&[2, 2], &[3.0f32, 4.0, 0.0, 1.0])?)])?;
/// assert_eq!(outputs["y"].as_slice::<f32>()?, [9.0, 1.0]);
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph(Rc<RefCell<State>>);

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl Graph {
    /// An empty program, whose default float is `f32`.
    pub fn new() -> Self {
        Self(Rc::new(State::new(ir::Graph::new()).into()))
    }

    /// An empty program in which a float function of integers gives `float`: `f32` or `f64`.
    #[track_caller]
    pub fn with_default_float(float: DType) -> Self {
        let graph = Self::new();
        graph.attempt(|g| {
            let valid = matches!(float, DType::F32 | DType::F64);
            ensure!(g, valid, "the default float is f32 or f64, not {float}");
            g.float = float;
            Ok(())
        });
        graph
    }

    /// Adds an input. Axes that share a name must have the same size in a call.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Shape) -> Value {
        self.build(|g| {
            ensure!(
                g,
                g.takes_inputs(),
                "an input cannot be added within a branch, loop or operator"
            );
            let taken = g.inputs().iter().any(|(port, _)| port.name == name);
            ensure!(g, !taken, "there is already an input `{name}`");
            let shape = g.declare(name, shape)?;
            Ok(g.input(name, TensorType::new(dtype, shape)))
        })
    }

    /// The size that an input's axis gave this name.
    #[track_caller]
    pub fn dim(&self, name: &str) -> Dim {
        self.attempt(|g| Ok(g.public(g.named(name)?))).unwrap_or(Dim::from(0))
    }

    /// Makes a call fail unless its sizes meet `condition`. Later operators may rely on it.
    #[track_caller]
    pub fn require(&self, condition: Condition) {
        self.attempt(|g| {
            let cond = g.condition(&condition)?;
            g.require(cond)
        });
    }

    /// Compiles the program that gives these outputs, with the default [`Options`].
    #[track_caller]
    pub fn compile<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Result<Model> {
        self.compile_with(outputs, &Options::new())
    }

    /// Compiles the program that gives these outputs.
    #[track_caller]
    pub fn compile_with<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
        options: &Options,
    ) -> Result<Model> {
        let (graph, mut options) = (self.finish(outputs)?, options.clone());
        let called = &self.0.borrow().natives;
        called.names().try_for_each(|name| options.operators.natives.share(called, name))?;
        Model::new(Source::Graph(graph.into(), None), &options)
    }

    /// The program as the contents of a `.any` file, which the command line can explain, or
    /// compile to an artifact.
    #[track_caller]
    pub fn to_text<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Result<String> {
        Ok(self.finish(outputs)?.text().to_string())
    }

    #[track_caller]
    fn finish<N: AsRef<str>>(
        &self,
        outputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Result<ir::Graph> {
        let outputs: Vec<(N, Value)> = outputs.into_iter().collect();
        let state = &mut *self.0.borrow_mut();
        let invalid = |problem| Error::new(ErrorKind::Model, problem);
        if let Some(problem) = &state.failure {
            return Err(invalid(problem.clone()));
        }
        let named = |g: &mut State| {
            ensure!(g, g.takes_inputs(), "a branch, loop or operator cannot be compiled alone");
            ensure!(g, !outputs.is_empty(), "a program needs an output");
            let mut graph = ir::Graph::clone(g);
            for (name, value) in &outputs {
                let name = name.as_ref();
                let taken = graph.outputs().iter().any(|(known, _)| known == name);
                ensure!(g, !taken, "there is already an output `{name}`");
                graph.output(name, g.node(value)?);
            }
            anyshape_core::float_mode::standard(|| graph.tidied())
        };
        let place = state.line(Location::caller());
        named(state).map_err(|error| invalid(format!("{place}: {}", error.message)))
    }

    /// Runs `step`, and attributes the nodes that it adds, or its failure, to the user's source
    /// line.
    #[track_caller]
    fn attempt<T>(&self, step: impl FnOnce(&mut State) -> ir::Result<T>) -> Option<T> {
        let state = &mut *self.0.borrow_mut();
        let caller = Location::caller();
        state.locate(caller);
        // Adding a node folds constants.
        let outcome = anyshape_core::float_mode::standard(|| step(state));
        outcome.inspect_err(|error| state.fail(caller, error)).ok()
    }

    #[track_caller]
    fn build(&self, add: impl FnOnce(&mut State) -> ir::Result<NodeId>) -> Value {
        self.value(self.attempt(add))
    }

    /// Builds `count` values with `add`. If it fails, they are placeholders.
    #[track_caller]
    fn build_all(
        &self,
        count: usize,
        add: impl FnOnce(&mut State) -> ir::Result<Vec<NodeId>>,
    ) -> Vec<Value> {
        match self.attempt(add) {
            Some(nodes) => nodes.into_iter().map(|node| self.value(Some(node))).collect(),
            None => vec![self.value(None); count],
        }
    }

    fn value(&self, node: Option<NodeId>) -> Value {
        Value { graph: self.clone(), scope: self.0.borrow().scope(), node }
    }

    fn has_failed(&self) -> bool {
        self.0.borrow().failure.is_some()
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0.borrow().outline())
    }
}
