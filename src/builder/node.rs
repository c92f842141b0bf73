//! Defining an operator with the builder, and using one in it.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use anyshape_core::Scalar;
use anyshape_graph::{self as ir, NodeId, ensure};
use anyshape_program::Attributes;
use anyshape_runtime::unstable::OperatorsExt;

use super::operand::Argument;
use super::state::State;
use super::{Graph, Operand, Value, Values};
use crate::{Kernel, Operators, Tensor, TensorError};

/// One use of an operator that [`Operators::define`] builds.
///
/// An attribute that the node lacks is `None`. Reading an attribute as the wrong kind is an error.
#[derive(Debug)]
pub struct Node {
    graph: Graph,
    inputs: Vec<Value>,
    attributes: Attributes,
}

impl Node {
    /// Adds to `graph` what `build` makes of one node.
    pub(crate) fn expand<T: Values>(
        graph: &mut ir::Graph,
        args: &[NodeId],
        attributes: &Attributes,
        build: &dyn Fn(&Node) -> T,
    ) -> Result<Vec<NodeId>, String> {
        let mut state = State::new(take(graph));
        state.is_operator = true;
        let lent = Graph(Rc::new(state.into()));
        let inputs = args.iter().map(|&arg| lent.value(Some(arg))).collect();
        let node = Node { graph: lent.clone(), inputs, attributes: attributes.clone() };
        let built = catch_unwind(AssertUnwindSafe(|| build(&node).to_list()));
        let state = &mut *lent.0.borrow_mut();
        let outputs = match (state.failure.take(), built) {
            (Some(problem), _) => Err(problem),
            (None, Ok(values)) => state.nodes(&values).map_err(|error| error.message),
            (None, Err(payload)) => Err(anyshape_plugin::panic_message(&*payload)),
        };
        *graph = state.take_graph();
        outputs
    }

    /// The graph to add constants and `compute`s to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The inputs, of which there must be `N`: `let [x, w] = node.inputs();`.
    #[track_caller]
    pub fn inputs<const N: usize>(&self) -> [Value; N] {
        self.inputs.clone().try_into().unwrap_or_else(|given: Vec<Value>| {
            self.refuse(format_args!("it has {N} inputs, not {}", given.len()));
            std::array::from_fn(|_| self.graph.value(None))
        })
    }

    /// The inputs, however many there are.
    pub fn all_inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// Makes loading the model fail at this node.
    #[track_caller]
    pub fn refuse(&self, problem: impl std::fmt::Display) {
        self.graph.attempt(|g| Err::<(), _>(g.error(problem.to_string())));
    }

    /// An attribute of any kind. Text is a vector of `u8`.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.attributes.get(name)
    }

    /// An attribute that is one number.
    #[track_caller]
    pub fn float(&self, name: &str) -> Option<f64> {
        self.read(name, "one number", |found| (found.len() == 1).then(|| found.get(0).to_f64()))
    }

    /// An attribute that is one integer.
    #[track_caller]
    pub fn int(&self, name: &str) -> Option<i64> {
        self.read(name, "one integer", |found| Some(found.as_slice().ok()?.as_array::<1>()?[0]))
    }

    /// An attribute that is a list of integers.
    #[track_caller]
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.read(name, "integers", |found| found.as_slice().ok())
    }

    /// An attribute that is text.
    #[track_caller]
    pub fn text(&self, name: &str) -> Option<&str> {
        self.read(name, "text", |found| str::from_utf8(found.as_slice().ok()?).ok())
    }

    #[track_caller]
    fn read<'n, T>(
        &'n self,
        name: &str,
        kind: &str,
        read: fn(&'n Tensor) -> Option<T>,
    ) -> Option<T> {
        let value = read(self.tensor(name)?);
        if value.is_none() {
            self.refuse(format_args!("the attribute `{name}` must be {kind}"));
        }
        value
    }
}

/// An attribute for [`Graph::call`], from a number, a list of them, text or a [`Tensor`].
#[derive(Clone, Debug)]
pub struct Attribute(Result<Tensor, TensorError>);

macro_rules! conversions {
    ($($($from:ty),* => |$x:ident| $tensor:expr;)*) => {$($(
        impl From<$from> for Attribute {
            fn from($x: $from) -> Self {
                Self($tensor)
            }
        }
    )*)*};
}

conversions! {
    f32, i64 => |number| Ok(Tensor::scalar(Scalar::from(number)));
    &[f32], &[i64] => |list| Tensor::new(&[list.len()], list);
    &str => |text| Tensor::new(&[text.len()], text.as_bytes());
    Tensor => |tensor| tensor.detached();
}

impl Graph {
    /// The `N` outputs of a hand-written kernel: `let [c] = g.launch(&matmul, [&a, &b])`. **Experimental**, as
    /// [`Kernel`] is.
    #[track_caller]
    pub fn launch<const N: usize>(
        &self,
        kernel: &Kernel,
        inputs: impl IntoIterator<Item: Operand>,
    ) -> [Value; N] {
        let inputs: Vec<Argument> = inputs.into_iter().map(Argument::of).collect();
        let outputs = self.build_all(N, |g| {
            let outputs = g.launch(kernel, &inputs)?;
            ensure!(g, outputs.len() == N, "the kernel has {} outputs, not {N}", outputs.len());
            Ok(outputs)
        });
        outputs.try_into().expect("there are N")
    }

    /// The `N` outputs of one of `operators`: `let [y] = g.call(&ops, "com.example.Swish", [&x], [])`.
    #[track_caller]
    pub fn call<'a, const N: usize>(
        &self,
        operators: &Operators,
        name: &str,
        inputs: impl IntoIterator<Item: Operand>,
        attributes: impl IntoIterator<Item = (&'a str, Attribute)>,
    ) -> [Value; N] {
        let inputs: Vec<Argument> = inputs.into_iter().map(Argument::of).collect();
        let named = attributes.into_iter().map(|(name, value)| Ok((name.to_owned(), value.0?)));
        let attributes: Result<Attributes, TensorError> = named.collect();
        let outputs = self.build_all(N, |g| {
            let unknown = || g.error(format!("`{name}` is not registered"));
            let definition = operators.definitions.get(name).ok_or_else(unknown)?;
            let attributes = attributes.map_err(|error| g.error(error.to_string()))?;
            let args: ir::Result<Vec<_>> =
                inputs.chunks(1).map(|input| Ok(g.promoted(input)?[0])).collect();
            let outputs = definition(g, &args?, &attributes).map_err(|problem| g.error(problem))?;
            ensure!(g, outputs.len() == N, "`{name}` has {} outputs, not {N}", outputs.len());
            let shared = g.natives.share(&operators.natives, name);
            shared.map(|()| outputs).map_err(|error| g.error(error.to_string()))
        });
        outputs.try_into().expect("there are N")
    }
}

impl State {
    pub fn launch(&mut self, kernel: &Kernel, inputs: &[Argument]) -> ir::Result<Vec<NodeId>> {
        let args: ir::Result<Vec<_>> =
            inputs.iter().map(|input| self.operand(input.clone())).collect();
        kernel.add_to(self, &args?)
    }
}
