//! What the compiler hands to the runtime: steps over numbered buffers, with sizes still symbolic.

mod kernel;
mod native;
pub mod run;

use std::sync::Arc;

use anyshape_core::{Cond, DType, Dim, Guard, Index, TensorType, id};

use crate::run::{Fault, Signature};

pub use kernel::{Block, KernelFn, PANEL, TileArgs, WIDEST_ACCESS, kernel_symbol};
pub use native::{Attributes, Native, NativeCall};

id!(
    /// One of a procedure's buffers.
    Slot
);

/// A graph, or the body of an If or a Loop, ready to run.
#[derive(Clone, Debug, Default)]
pub struct Procedure {
    /// The inputs, and the symbols that they bind.
    pub signature: Signature,
    /// In a body, how many symbols belong to the procedures around it.
    pub inherited: usize,
    /// Each is checked as soon as its symbols are bound.
    pub guards: Vec<Guard>,
    /// Indexed by [`Slot`].
    pub slots: Vec<Storage>,
    /// In the order that they run.
    pub steps: Vec<Step>,
    /// The outputs, with their names.
    pub outputs: Vec<(String, View)>,
}

/// Where a buffer's elements come from.
#[derive(Clone, Debug)]
pub enum Storage {
    /// The procedure's input at this position.
    Input(usize),
    /// The program's weight at this position.
    Weight(usize),
    /// How often the program was called before.
    CallNumber,
    /// See [`anyshape_graph::Op::Seed`].
    Seed,
    /// One [`Launch`] writes it.
    Computed(TensorType),
    /// A [`Call`] gives it.
    Result,
}

/// A buffer read as a tensor. Reshapes are views of one buffer.
#[derive(Clone, Debug)]
pub struct View {
    /// The buffer.
    pub slot: Slot,
    /// Has as many elements as the buffer.
    pub ty: TensorType,
}

/// One thing that a procedure does.
#[derive(Clone, Debug)]
pub enum Step {
    /// Runs a kernel.
    Launch(Launch),
    /// Gives the next symbol the value of an `i64` scalar.
    Bind(Slot),
    /// Runs an If, a Loop or a native operator.
    Call(Call),
}

/// Computes one buffer from others.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The kernel's first buffers.
    pub inputs: Vec<Slot>,
    /// Its next buffer: a computed one, or an input that it updates. Scratch buffers follow.
    pub output: Slot,
    /// The first whose condition holds is run. That of the last always does.
    pub variants: Vec<Variant>,
    /// What `explain` says of it.
    pub about: About,
}

/// A launch in the model's terms. Running it needs none of this.
#[derive(Clone, Debug)]
pub struct About {
    /// Unique within the program.
    pub number: usize,
    /// The operator that picked the schedule.
    pub operator: String,
    /// The source nodes that were fused into it.
    pub nodes: Vec<Arc<str>>,
    /// The arithmetic that those nodes stand for. A schedule may get by with less.
    pub flops: Dim,
    /// The size of what it reads and writes.
    pub bytes: Dim,
}

/// In a [`Variant`]'s dims and tasks, stands for the most threads of the call.
pub const THREADS: Index = Index::new(0);

/// In the same places, stands for the number of the phase; see [`Variant::phases`].
pub const PHASE: Index = Index::new(1);

/// A kernel, and how to call it.
#[derive(Clone, Debug)]
pub struct Variant {
    /// The sizes that it is for.
    pub when: Cond,
    /// How it is scheduled, in words.
    pub schedule: String,
    /// Its number in the program's code.
    pub kernel: usize,
    /// What it is told of the sizes.
    pub dims: Vec<Dim>,
    /// The type and length of each scratch buffer. Every thread gets its own.
    pub scratch: Vec<(DType, Dim)>,
    /// How many tasks there are.
    pub tasks: Dim,
    /// How often a GPU launches the kernel in a row, which is how its blocks wait for each other.
    /// 1 on a CPU.
    pub phases: Dim,
    /// Roughly how many operations on single elements they take together.
    pub work: Dim,
    /// For each status from 1 on, the node that failed and how.
    pub faults: Vec<(Arc<str>, Fault)>,
}

/// An If, a Loop or a native operator; see [`anyshape_graph::Control`].
#[derive(Clone, Debug)]
pub struct Call {
    /// How the bodies are run.
    pub kind: Kind,
    /// The two branches, or the loop's body.
    pub bodies: Vec<Procedure>,
    /// What the bodies are given.
    pub args: Vec<View>,
    /// The types of the results, which may bind symbols.
    pub results: Vec<TensorType>,
    /// The slot of the first result. The others follow it.
    pub first_result: Slot,
    /// How many symbols the results bind.
    pub binds: usize,
    /// The node's name in the model.
    pub origin: Arc<str>,
}

/// How a [`Call`] runs its bodies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Runs the first body if the condition holds, else the second. The arguments are the first
    /// body's inputs and then the second's.
    If(Cond),
    /// The arguments are the most iterations (`i64`), whether to start (`bool`), the carried values
    /// and what else the body reads. The body takes the iteration's number and then the arguments
    /// from the third on. It gives whether to go on, the carried values and values to stack.
    /// The results are the last carried values and the stacks.
    Loop {
        /// How many values are carried.
        carried: usize,
    },
    /// There are no bodies: the operator is given the arguments.
    Native(Native),
}
