//! The executable program that the compiler hands to the runtime: steps over numbered buffers, with
//! sizes still symbolic.

mod access;
pub mod host;
mod kernel;
mod native;
pub mod run;
pub mod strings;
pub mod values;

use std::sync::Arc;

use anyshape_core::{Cond, DType, Dim, Guard, Index, TensorType, id};

use crate::run::{Fault, Signature};

pub use access::{Access, RangeMap, Window};
pub use kernel::{
    Block, CANCELLED, KernelFn, PANEL, POLL_SYMBOL, TileArgs, WIDEST_ACCESS, kernel_symbol,
};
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
    /// The guards. Each is checked as soon as its symbols are bound.
    pub guards: Vec<Guard>,
    /// The buffers, indexed by [`Slot`].
    pub slots: Vec<Storage>,
    /// The steps, in execution order.
    pub steps: Vec<Step>,
    /// The outputs, with their names.
    pub outputs: Vec<(String, View)>,
    /// For each output whose rank varies: its position, and how many leading axes a call drops.
    pub dropped_axes: Vec<(usize, Dim)>,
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
    /// An output of a [`Launch`].
    Computed(TensorType),
    /// A result of a [`Call`].
    Result,
}

/// A buffer read as a tensor. Reshapes are views of one buffer.
#[derive(Clone, Debug)]
pub struct View {
    /// The buffer.
    pub slot: Slot,
    /// The tensor's type, with as many elements as the buffer.
    pub ty: TensorType,
}

/// One thing that a procedure does.
#[derive(Clone, Debug)]
pub enum Step {
    /// Runs a kernel.
    Launch(Launch),
    /// Gives the next symbol the value of an `i64` scalar.
    Bind(Slot),
    /// Gives the next symbol the value of a size expression. It never follows a launch, so that one
    /// plan covers all the launches after it.
    Define(Dim),
    /// Runs an If, a Loop or a native operator.
    Call(Call),
}

/// A kernel launch, which computes some buffers from others.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The kernel's first buffers.
    pub inputs: Vec<Slot>,
    /// The kernel's next buffers: computed ones, or an input that it updates in place. Scratch
    /// buffers follow. Several launches may each write a part of one output.
    pub outputs: Vec<Slot>,
    /// The kernel's variants. The first whose condition holds is run, and the last always applies.
    pub variants: Vec<Variant>,
    /// The description that `explain` prints.
    pub about: About,
    /// Set if all that the launch does is to append to a cache.
    pub append: Option<Append>,
}

/// Describes a launch whose output, `[batch, heads, capacity, width]`, has some of each item's past positions,
/// then its new ones, then zeros. The operands are given by their positions among the launch's inputs.
#[derive(Clone, Debug)]
pub struct Append {
    /// The past positions.
    pub past: usize,
    /// The new positions.
    pub new: usize,
    /// An `i64` for each item: how many of its past positions stay.
    pub starts: usize,
    /// The number of new positions.
    pub added: Dim,
}

/// Describes a launch in the model's terms. Running the launch needs none of this.
#[derive(Clone, Debug)]
pub struct About {
    /// The launch's number, unique within the program.
    pub number: usize,
    /// The anchor: the operator that picked the schedule.
    pub operator: String,
    /// The names of the source nodes that were fused into the kernel.
    pub nodes: Vec<Arc<str>>,
    /// The arithmetic of those nodes by their definition. A schedule such as Winograd's does less.
    pub flops: Dim,
    /// The bytes that the launch reads and writes.
    pub bytes: Dim,
}

/// In a [`Variant`]'s dims and tasks, stands for the most threads of the call.
pub const THREADS: Index = Index::new(0);

/// In a [`Variant`]'s dims and tasks, stands for the number of the phase; see [`Variant::phases`].
pub const PHASE: Index = Index::new(1);

/// One schedule of a launch: a kernel, the sizes that it is for, and its arguments.
#[derive(Clone, Debug)]
pub struct Variant {
    /// The condition on sizes under which this variant is chosen.
    pub when: Cond,
    /// A description of the schedule, for `explain`.
    pub schedule: String,
    /// The kernel's number in the program's code.
    pub kernel: usize,
    /// The size arguments that are passed to the kernel.
    pub dims: Vec<Dim>,
    /// The type and length of each scratch buffer. Every thread gets its own.
    pub scratch: Vec<(DType, Dim)>,
    /// The number of parallel tasks.
    pub tasks: Dim,
    /// How often a GPU launches the kernel in a row, which is how its blocks wait for each other.
    /// 1 on a CPU.
    pub phases: Dim,
    /// Roughly the number of scalar operations in all tasks together.
    pub work: Dim,
    /// For each status from 1 on, the node that failed and how.
    pub faults: Vec<(Arc<str>, Fault)>,
    /// The parts of its buffers that a range of tasks touches, as far as that is known.
    pub accesses: Vec<Access>,
}

/// A call to an If, a Loop or a native operator.
#[derive(Clone, Debug)]
pub struct Call {
    /// How the bodies are run.
    pub kind: Kind,
    /// The two branches, or the loop's body.
    pub bodies: Vec<Procedure>,
    /// The arguments of the bodies.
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
    /// The results are the last carried values and the stacks. A stack that has the rank of its parts,
    /// and not one more, joins them along their first axis.
    Loop {
        /// How many values are carried.
        carried: usize,
    },
    /// There are no bodies: the operator is given the arguments.
    Native(Native),
}
