//! What the back ends need to know about a CPU's instruction set, beyond its [`CpuSpec`].
//!
//! A new architecture is one more module that implements [`Isa`], and its arms in the two functions
//! here; CONTRIBUTING.md lists the other places. A new CPU of a known architecture needs nothing here.

mod aarch64;
mod x86_64;

use anyshape_loops::Dot;
use anyshape_targets::{Architecture, CpuSpec, Word};
use cranelift_codegen::settings::SetResult;
use cranelift_codegen::{ir as clif, isa};
use cranelift_frontend::FunctionBuilder;

use crate::llvm::{Emitted, IrBuilder, IrValue};

/// Emits a register tile's multiply-add on the widest vectors. The operands are two factors and the sum.
pub(crate) type MultiplyAdd =
    for<'c> fn(&IrBuilder<'c>, &CpuSpec, Word, [IrValue<'c>; 3]) -> Emitted<'c>;

/// The parts of code generation that differ between instruction sets.
pub(crate) trait Isa {
    /// Enables the instructions of `cpu` in Cranelift's settings.
    fn configure_cranelift(&self, cpu: &CpuSpec, settings: &mut isa::Builder) -> SetResult<()>;

    /// The type as which Cranelift must load a `vector` from an address that may be unaligned.
    fn cranelift_load_type(&self, cpu: &CpuSpec, vector: clif::Type) -> clif::Type;

    /// Emits an integer dot product of 128-bit vectors. The operands are two factors and the sum.
    fn cranelift_dot(
        &self,
        builder: &mut FunctionBuilder<'_>,
        kind: Dot,
        operands: [clif::Value; 3],
    ) -> clif::Value;

    /// Registers LLVM's back end for the architecture.
    fn initialize_llvm(&self);

    /// Emits an integer dot product of vectors with `lanes` 32-bit words. The operands are two
    /// factors and the sum.
    fn llvm_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        cpu: &CpuSpec,
        kind: Dot,
        lanes: u16,
        operands: [IrValue<'c>; 3],
    ) -> Emitted<'c>;

    /// LLVM's name for the processor to compile for, and the features that it needs beyond that name.
    fn llvm_machine(&self, cpu: &CpuSpec) -> (&'static str, String);

    /// Whether vectors are loaded and stored under a mask well enough to leave that to LLVM.
    fn has_masked_access(&self) -> bool;

    /// The multiply-add from which LLVM builds microkernels. `None` if the runtime's routines are as
    /// good, so that LLVM's code calls them as Cranelift's does.
    fn llvm_multiply_add(&self) -> Option<MultiplyAdd>;

    /// Decodes machine code into the byte range and the assembly text of each instruction.
    fn disassemble(&self, code: &[u8]) -> Vec<(std::ops::Range<u64>, String)>;
}

/// The instruction set of `cpu`.
pub(crate) fn of(cpu: &CpuSpec) -> &'static dyn Isa {
    match cpu.architecture {
        Architecture::X86_64 => &x86_64::X86_64,
        Architecture::Aarch64 => &aarch64::Aarch64,
    }
}

/// The instruction set of an object file, if it is one that code is generated for.
pub(crate) fn of_object(machine: object::Architecture) -> Option<&'static dyn Isa> {
    match machine {
        object::Architecture::X86_64 => Some(&x86_64::X86_64),
        object::Architecture::Aarch64 => Some(&aarch64::Aarch64),
        _ => None,
    }
}
