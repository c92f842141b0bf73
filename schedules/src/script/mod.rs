//! Hand-written kernels. A user writes a kernel's loops in a subset of Python, and this lowers them to the loop IR
//! with the same builder, scopes and task mappings as the templates.
//!
//! ```text
//! def double(x, y):
//!     for i in tasks(x.shape[0]):
//!         y[i] = 2 * x[i]
//! ```
//!
//! In the graph a kernel is a call of the operator [`OPERATOR`], with its source as an attribute. So the passes leave
//! it alone, as they do a native operator, and `.any` files and cache keys hold it. The compiler then makes it a
//! launch like any other.
//!
//! Integers stay symbolic wherever they can, so the prover removes most bounds checks and masks. The rest are made
//! at run time.

mod arithmetic;
mod builtins;
mod interpret;
mod memory;
mod statements;
mod syntax;
mod value;

use anyshape_core::{Tensor, TensorError, TensorType};
use anyshape_graph::{Graph, Group, NodeId, Op};
use anyshape_loops::{Builder, Nest};
use anyshape_program::{About, Attributes, Kind, Native, Variant};
pub use interpret::interpret;

use self::statements::Grid;
use self::syntax::Function;
use crate::kernel::{Job, Summary};
use crate::{Processor, Target};

/// The name of the operator that runs a hand-written kernel.
pub const OPERATOR: &str = "anyshape.Kernel";

/// The threads in a GPU's block where each runs a task of its own.
const THREADS: u32 = 128;

/// Why a kernel cannot be lowered.
#[derive(Debug)]
struct Error {
    /// The line of the source, once it is known.
    line: Option<usize>,
    problem: String,
}

type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    fn at(line: usize, problem: impl Into<String>) -> Self {
        Self { line: Some(line), problem: problem.into() }
    }
}

impl<T: Into<String>> From<T> for Error {
    fn from(problem: T) -> Self {
        Self { line: None, problem: problem.into() }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.line.iter().try_for_each(|line| write!(f, "line {line}: "))?;
        f.write_str(&self.problem)
    }
}

/// The attributes of a call of [`OPERATOR`] that runs `source`.
pub fn attributes(source: &str) -> Result<Attributes, TensorError> {
    Ok([("source".to_owned(), Tensor::new(&[source.len()], source.as_bytes())?)].into())
}

/// The call that `op` is and the types of its results, if it runs a hand-written kernel.
pub fn call_of(op: &Op) -> Option<(&Native, &[TensorType])> {
    let Op::Control(control) = op else { return None };
    let Kind::Native(native) = &control.kind else { return None };
    (native.name == OPERATOR).then_some((native, &control.results))
}

/// Describes the kernel that `node` calls, as the launch with this number.
pub fn about(graph: &Graph, node: NodeId, number: usize) -> About {
    let (_, results) = call_of(&graph[node].op).expect("the node calls a kernel");
    let types = graph[node].args.iter().map(|&arg| graph.ty(arg)).chain(results.iter().cloned());
    let bytes = types.map(|ty| ty.count() * ty.dtype.size()).sum();
    let nodes = vec![graph[node].origin.clone()];
    About { number, operator: "kernel".into(), nodes, flops: 0.into(), bytes }
}

/// A parsed kernel: a function over `tasks`, one over a GPU's `blocks`, or both.
pub struct Script<'s> {
    portable: Option<Function<'s>>,
    for_gpu: Option<Function<'s>>,
}

impl<'s> Script<'s> {
    /// Checks the syntax of `source`. Types are checked when it is scheduled.
    pub fn parse(source: &'s str) -> Result<Self, String> {
        let mut script = Self { portable: None, for_gpu: None };
        let add = |function: Function<'s>| {
            let (line, is_for_gpu) = (function.line, Grid::of(&function)?.threads.is_some());
            let slot = if is_for_gpu { &mut script.for_gpu } else { &mut script.portable };
            let twice = "a kernel has at most one function over `tasks`, and one over `blocks`";
            slot.replace(function).map_or(Ok(()), |_| Err(Error::at(line, twice)))
        };
        let parsed = syntax::parse(source).and_then(|all| all.into_iter().try_for_each(add));
        parsed.map(|()| script).map_err(|error| format!("in a kernel, {error}"))
    }

    fn of(call: &'s Native) -> Result<Self, String> {
        let source =
            call.attributes.get("source").and_then(|it| str::from_utf8(it.as_slice().ok()?).ok());
        Self::parse(source.ok_or("a kernel needs the attribute `source`, as text")?)
    }

    /// The name of its first function.
    pub fn name(&self) -> &'s str {
        self.portable.as_ref().or(self.for_gpu.as_ref()).map_or("", |it| it.name)
    }

    /// Whether it has a function that a CPU can run.
    pub fn is_portable(&self) -> bool {
        self.portable.is_some()
    }
}

/// The nest of the hand-written kernel that `node` calls. Its buffers are the node's operands and then its results.
pub fn schedule(graph: &Graph, node: NodeId, target: Target) -> Result<(Nest, Variant), String> {
    let script = Script::of(call_of(&graph[node].op).expect("the node calls a kernel").0)?;
    let is_gpu = matches!(target.processor, Processor::Gpu { .. });
    let function = script.for_gpu.as_ref().filter(|_| is_gpu).or(script.portable.as_ref());
    let lacking = || {
        format!(
            "the kernel `{}` runs only on a GPU: give it a function over `tasks`",
            script.name()
        )
    };
    let function = function.ok_or_else(lacking)?;
    let named = |error: Error| format!("in the kernel `{}`, {error}", function.name);
    if !graph[node].op.binds().is_empty() {
        return Err(named("each size of an output must follow from those of the inputs".into()));
    }

    let inputs = graph[node].args.clone();
    let group =
        Group { chain: vec![node], nodes: Vec::new(), inputs, stores: Vec::new(), pooled: None };
    // A thread of a GPU computes scalars, unless the kernel asks for vectors.
    let job = Job {
        graph,
        group: &group,
        target: Target { lanes: if is_gpu { 1 } else { target.lanes }, ..target },
    };
    let mut failure = None;
    let builder = if is_gpu { Builder::for_gpu(THREADS) } else { job.builder() };
    let (nest, variant) = job.write_with(builder, |scope| {
        let nothing = |error| {
            failure = Some(error);
            Summary { schedule: String::new(), tasks: 0.into(), work: 0.into() }
        };
        statements::lower(scope, function).unwrap_or_else(nothing)
    });
    let verified = || match target.processor {
        Processor::Cpu(cpu) => nest.verify_for(cpu),
        Processor::Gpu { gpu, .. } => nest.verify_for_gpu(gpu),
    };
    failure.map_or_else(|| verified().map_err(Error::from), Err).map_err(named)?;
    Ok((nest, variant))
}
