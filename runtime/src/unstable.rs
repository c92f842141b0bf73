//! The runtime's interface to the compiler and the language bindings. It changes without notice.
//!
//! The `...Ext` traits hold those methods of public types that are no part of the public API.

use std::sync::Arc;

use anyshape_core::TensorType;
use anyshape_program::run::RunError;
use anyshape_program::{Attributes, Native, NativeCall};
use anyshape_targets::Gpu;

pub use crate::account::Account;
pub use crate::artifact::{Artifact, is_artifact};
pub use crate::call_numbers::CallNumbers;
pub use crate::code::{Code, LoadError};
pub use crate::cuda::{driver, exchange, has_driver};
pub use crate::footprint::Footprint;
pub use crate::image::{Image, TargetCode, WeightEntry, WeightMemory, Weights};
pub use crate::model::{Arguments, Compiler, Interface, ModelInternals};
pub use crate::native::{NativeContext, native_calls};
pub use crate::pool::thread_count;
pub use crate::program::{Event, Program};
pub use crate::sink::{Delivered, Sink};
pub use crate::state::{Binding, Bindings, Family, Keeping};
use crate::{DType, Error, Operators, Result, Size, Tensor, ValueKind};

/// Unstable methods of [`crate::Buffer`].
pub trait BufferExt<'a> {
    /// Lends `bytes` as room for elements of `dtype`. They need not be aligned.
    fn of_bytes(dtype: DType, bytes: &'a mut [u8]) -> Self;
}

/// Unstable methods of [`crate::Model`].
pub trait ModelExt {
    /// The model's interface, program and JIT compiler.
    fn internals(&self) -> &ModelInternals;

    /// Makes a call without state, and delivers each output to its sink.
    fn run_to(&self, arguments: Arguments, sinks: Vec<Sink<'_>>) -> Result<Vec<Delivered>>;
}

/// Unstable methods of [`Operators`].
pub trait OperatorsExt {
    /// The error for an operator name that is registered twice.
    fn twice(name: &str) -> Error;

    /// Adds the operator `name` from `other`, if `other` has it.
    fn share(&mut self, other: &Self, name: &str) -> Result<()>;

    /// The name and signature of each operator whose signature is the same for every node.
    fn fixed_signatures(&self) -> impl Iterator<Item = (&str, &str)>;

    /// Asks the operator `name` for its signature at a node with these input types and attributes.
    fn signature(
        &self,
        name: &str,
        types: &[TensorType],
        attributes: &Attributes,
    ) -> Result<String, String>;

    /// Calls the operator that `native` names, and returns its outputs.
    fn run(
        &self,
        native: &Native,
        call: NativeCall<'_>,
        context: NativeContext<'_>,
    ) -> Result<Vec<Tensor>, RunError>;
}

/// Unstable methods of [`crate::Options`].
pub trait OptionsExt {
    /// Makes the programs that are linked with these options parts of one model: they share `account`, and
    /// use each of `known_weights` in place of an equal one of their own.
    fn sharing(self, account: Option<Arc<Account>>, known_weights: Vec<Tensor>) -> Self;

    /// The native operators that programs are linked against.
    fn operators_mut(&mut self) -> &mut Operators;

    /// Links the artifact's code for this machine.
    ///
    /// # Safety
    ///
    /// The artifact must be the compiler's unchanged output, or have been read from a file that is.
    /// If it has state bindings, its program writes to the tensors that hold the state, so call it
    /// only through a [`crate::Model`], which owns those tensors.
    unsafe fn link(&self, artifact: &Artifact) -> Result<ModelInternals>;
}

/// Unstable methods of [`crate::Port`].
pub trait PortExt {
    /// Describes an input or output. `None` stands for an unknown element type or rank.
    fn new(name: String, dtype: Option<DType>, shape: Option<Vec<Size>>) -> Self;

    /// The same port, for a value that is not a tensor of numbers.
    fn of_kind(self, kind: ValueKind) -> Self;
}

/// Unstable methods of [`crate::State`].
pub trait StateExt {
    /// Returns to `earlier`, a clone of this state, so that the next call appends in place again. Nothing but
    /// calls on this state may have happened since.
    fn rewind(&mut self, earlier: &Self);

    /// The element type of a bound input.
    fn dtype(&self, input: &str) -> Option<DType>;

    /// Lends the inputs that the program would get in a call on the inputs `free`, which `work` may repeat.
    fn with_arguments<T>(
        &self,
        program: &Program,
        free: Vec<Tensor>,
        work: impl FnOnce(&[Tensor]) -> Result<T>,
    ) -> Result<T>;
}

/// Unstable methods of [`crate::Stats`].
pub trait StatsExt {
    /// The counts for one compile that produced this many kernels.
    fn of_compile(kernels: usize) -> Self;

    /// Adds the counts of two programs of one model.
    fn plus(self, other: Self) -> Self;
}

/// Unstable methods of [`crate::Target`].
pub trait TargetExt {
    /// The GPU architecture that PTX is generated for. `None` for a CPU, a simulator and plain `cuda`.
    fn gpu(self) -> Option<Gpu>;

    /// The GPU architecture that is simulated, if the target is a simulator.
    fn simulated(self) -> Option<Gpu>;

    /// Fails if the target is a GPU architecture whose code the numbered device cannot run.
    fn check_device(self, device: usize) -> Result<()>;
}
